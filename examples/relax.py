"""Relax many structures with ASE, one model call for a whole batch.

    python examples/relax.py [FILE.extxyz]

Structures need very different numbers of steps. A fixed batch runs on until its slowest member has
converged, ever emptier. Here those that go on are packed anew for every step.
"""

import sys

import ase.build
import ase.io
import numpy as np
import torch
import vesin
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import covalent_radii
from ase.optimize import FIRE

from evenbatch import Stream, predict

CUTOFF, CONVERGED, MOST_STEPS = 4.0, 0.05, 300  # Å, eV/Å
CAPS = {"atoms": 200, "edges": 4000}
BATCHING = {"measure": lambda relaxation: relaxation.sizes, "max_total": CAPS, "oversize": "alone"}


class Relaxation:
    def __init__(self, atoms: ase.Atoms) -> None:
        self.atoms, self.optimiser, self.steps = atoms, FIRE(atoms, logfile=None), 0
        self.find_edges()

    def find_edges(self) -> None:
        box = self.atoms.cell.complete()[:]
        finder = vesin.NeighborList(cutoff=CUTOFF, full_list=True)
        self.edges = finder.compute(self.atoms.positions, box, self.atoms.pbc.tolist(), "ijD")
        self.sizes = {"atoms": len(self.atoms), "edges": len(self.edges[0])}

    def step(self, forces: np.ndarray) -> bool:
        """Move the atoms, and say whether they must go on."""
        self.atoms.calc = SinglePointCalculator(self.atoms, energy=0.0, forces=forces)
        if np.linalg.norm(forces, axis=1).max() < CONVERGED or self.steps == MOST_STEPS:
            return False
        self.optimiser.step()
        self.steps += 1
        self.find_edges()
        return True


def forces_of(batch: list[Relaxation]) -> list[np.ndarray]:
    """One call of the model. A Morse potential stands in for yours."""
    starts = np.cumsum([0, *(len(r.atoms) for r in batch)])
    first, second = (
        np.concatenate([r.edges[end].astype(int) + n for r, n in zip(batch, starts, strict=False)])
        for end in (0, 1)
    )
    radii = covalent_radii[np.concatenate([r.atoms.numbers for r in batch])]
    vectors = torch.tensor(np.concatenate([r.edges[2] for r in batch]), requires_grad=True)
    distance = vectors.norm(dim=1)
    decay = torch.exp(1.4 * (torch.tensor(radii[first] + radii[second]) - distance))
    (decay * (decay - 2) * torch.cos(distance * np.pi / (2 * CUTOFF)) ** 2).sum().backward()
    forces = np.zeros((starts[-1], 3))
    np.add.at(forces, first, vectors.grad.numpy())
    np.add.at(forces, second, -vectors.grad.numpy())
    return np.split(forces, starts[1:-1])


def relax(relaxations: list[Relaxation]) -> int:
    """Relax the structures in place, and return the number of model calls."""
    calls = 0

    def counted(batch: list[Relaxation]) -> list[np.ndarray]:
        nonlocal calls
        calls += 1
        return forces_of(batch)

    while relaxations:
        forces = predict(counted, relaxations, **BATCHING, by="samples")
        relaxations = [r for r, own in zip(relaxations, forces, strict=True) if r.step(own)]
    return calls


def relax_in_fixed_batches(relaxations: list[Relaxation]) -> int:
    """Do the same one batch after another, for comparison."""
    return sum(map(relax, Stream(relaxations, **BATCHING)))


def rattled_crystals(count: int = 120) -> list[ase.Atoms]:
    cells = [ase.build.bulk("Cu") * (2 + n % 3, 1 + n % 4, 2) for n in range(count)]
    for n, cell in enumerate(cells):
        cell.rattle(0.3 * (n * 7 % 10 / 9) ** 4, seed=n)
    return cells


if __name__ == "__main__":
    given = ase.io.read(sys.argv[1], ":") if sys.argv[1:] else rattled_crystals()
    for name, method in (("fixed batches", relax_in_fixed_batches), ("packed anew", relax)):
        print(f"{name}: {method([Relaxation(atoms.copy()) for atoms in given]):,} model calls")
