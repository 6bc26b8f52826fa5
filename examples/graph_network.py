"""A small message-passing network for energies and forces, and its data, in plain torch."""

from typing import NamedTuple

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.calculators.morse import MorsePotential
from ase.collections import g2, s22
from ase.neighborlist import neighbor_list
from torch import Tensor, nn

CUTOFF = 5.0
ELEMENTS = 119


class Graph(NamedTuple):
    """One structure, or several side by side."""

    numbers: Tensor
    structure: Tensor  # of each atom
    senders: Tensor
    receivers: Tensor
    vectors: Tensor
    energies: Tensor
    forces: Tensor


def load_structures(path: str | None) -> list[Atoms]:
    """The frames of a file, or rattled copies of the molecules that ASE ships."""
    if path:
        return list(ase.io.iread(path))
    structures = [molecule.copy() for molecule in [*g2, *s22] for _ in range(2)]
    for seed, structure in enumerate(structures):
        structure.rattle(0.03, seed=seed)
    return structures


def labels(atoms: Atoms) -> tuple[float, np.ndarray]:
    """The stored energy and forces (NaN if only those lack), or a toy potential's."""
    stored = {**atoms.info, **atoms.arrays, **(atoms.calc.results if atoms.calc else {})}
    for prefix in ("", "REF_"):
        if prefix + "energy" in stored:
            unknown = np.full((len(atoms), 3), np.nan)
            return float(stored[prefix + "energy"]), stored.get(prefix + "forces", unknown)
    toy = MorsePotential(r0=1.4, rho0=2.0)
    return toy.get_potential_energy(atoms), toy.get_forces(atoms)


def as_graphs(structures: list[Atoms]) -> list[Graph]:
    """Graphs whose energies are what a fitted energy for each element leaves unexplained."""
    energies, forces = zip(*map(labels, structures), strict=True)
    formulas = np.array([np.bincount(atoms.numbers, minlength=ELEMENTS) for atoms in structures])
    residuals = energies - formulas @ np.linalg.lstsq(formulas, energies, rcond=None)[0]
    graphs = []
    for atoms, energy, force in zip(structures, residuals, forces, strict=True):
        receivers, senders, vectors = neighbor_list("ijD", atoms, CUTOFF)
        whole = (atoms.numbers, np.zeros(len(atoms)), senders, receivers)
        real = (vectors, [energy], force)
        graphs.append(
            Graph(
                *(torch.tensor(np.asarray(array, np.int64)) for array in whole),
                *(torch.tensor(np.asarray(array, np.float32)) for array in real),
            )
        )
    return graphs


def collate(graphs: list[Graph]) -> Graph:
    shifted, atoms = [], 0
    for number, graph in enumerate(graphs):
        shifted.append(
            graph._replace(
                structure=graph.structure + number,
                senders=graph.senders + atoms,
                receivers=graph.receivers + atoms,
            )
        )
        atoms += len(graph.numbers)
    return Graph(*map(torch.cat, zip(*shifted, strict=True)))


class GraphNetwork(nn.Module):
    """Continuous-filter convolutions, with forces read off the edges."""

    def __init__(self, width: int = 32, depth: int = 2, radial: int = 16) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, CUTOFF, radial), persistent=False)
        self.embed = nn.Embedding(ELEMENTS, width)
        self.filters = nn.ModuleList(nn.Linear(radial, width) for _ in range(depth + 1))
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.energy = nn.Linear(width, 1)

    def forward(self, graph: Graph) -> tuple[Tensor, Tensor]:
        distances = graph.vectors.norm(dim=1, keepdim=True).clamp(min=1e-6)
        basis = torch.exp(-4 * (distances - self.centres) ** 2)
        envelope = torch.cos(distances * (torch.pi / 2 / CUTOFF)) ** 2 / 4
        features = self.embed(graph.numbers)
        for layer, update in zip(self.filters, self.updates, strict=False):
            messages = features.index_select(0, graph.senders) * layer(basis) * envelope
            received = torch.zeros_like(features).index_add(0, graph.receivers, messages)
            features = features + update(received)
        pairs = features.index_select(0, graph.senders) + features.index_select(0, graph.receivers)
        pull = (pairs * self.filters[-1](basis)).sum(dim=1, keepdim=True) * envelope
        forces = torch.zeros_like(graph.forces).index_add(
            0, graph.receivers, pull * graph.vectors / distances
        )
        per_atom = self.energy(features).squeeze(1)
        return torch.zeros_like(graph.energies).index_add(0, graph.structure, per_atom), forces


def errors(model: nn.Module, graph: Graph) -> tuple[Tensor, Tensor]:
    """The absolute error of each structure's energy per atom, and of each atom's force."""
    energies, forces = model(graph)
    atoms = torch.bincount(graph.structure, minlength=len(energies)).clamp(min=1)
    known = torch.where(graph.forces.isnan(), forces.detach(), graph.forces)
    return (energies - graph.energies).abs() / atoms, (forces - known).abs().mean(dim=1)
