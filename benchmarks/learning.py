"""Whether batches by size change what a model learns.

Every method trains from the same initial weights for each seed. A method's runs train side by
side as one stacked network.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from common import keep_freed_memory, print_table
from graph_network import CUTOFF, Graph, GraphNetwork, collate, errors
from torch import Tensor
from torch.nn.functional import silu

from evenbatch import Plan

COUNT, SEEDS, WIDTH, DEPTH, RATE, CHECKS = 9, 10, 24, 2, 1e-2, 5
REACH = 3.2  # in Å. Longer edges are left out, which makes thirty runs affordable.
T_975 = 2.262  # of Student's distribution, for ten pairs
RANDOM, STEPS_UNDER_CAP = "random batches", "`global_batch_size` under the cap"
CAPPED = "cap, loss weights"
# These two tell the effect of the weights from that of the batches.
PLAIN, RANDOM_WEIGHTED = "cap, plain mean", "random batches, weighted as under the cap"
METHODS = (RANDOM, STEPS_UNDER_CAP, CAPPED, PLAIN, RANDOM_WEIGHTED)

Step = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A step's structures, and in its loss the weight of each one's energy and of each of its atoms."""


def steps_of(method: str, sizes: dict[str, np.ndarray], ranks: int, seed: int) -> Any:
    """A function from an epoch to its steps. The cap is the lowest that takes no more of them."""
    atoms, count = sizes["atoms"], COUNT * ranks
    options = {"num_replicas": ranks, "seed": seed, "cost": "edges", "oversize": "alone"}
    wanted = -(-len(atoms) // count)
    for cap in itertools.count(int(atoms.sum()) // (wanted * ranks)):
        options["max_total"] = {"atoms": cap}
        if (plan := Plan(sizes, **options)).num_steps <= wanted:
            break
    if method == STEPS_UNDER_CAP:
        plan = Plan(sizes, global_batch_size=count, **options)

    def random(epoch: int) -> Iterator[Step]:
        order = np.random.RandomState([seed, epoch]).permutation(len(atoms))
        for step in np.split(order, range(count, len(order), count)):
            held = (count, count * atoms.mean())
            if method == RANDOM:
                held = (len(step), atoms[step].sum())
            yield step, np.full(len(step), 1 / held[0]), np.full(len(step), 1 / held[1])

    def planned(epoch: int) -> Iterator[Step]:
        over, turns = "epoch" if method == CAPPED else "step", plan.batches_per_step(epoch)
        steps: list[list[Step]] = [[] for _ in turns]
        for rank in range(ranks):
            weights = [plan.loss_weights(epoch, rank, u, over) for u in ("samples", "atoms")]
            by_structure, by_atom = weights
            numbers = np.repeat(range(len(turns)), turns)
            for step, batch, a, b in zip(
                numbers, plan.batches(epoch, rank), by_structure, by_atom, strict=True
            ):
                each = np.ones(len(batch)) / ranks
                steps[step].append((batch, each * a / len(batch), each * b / atoms[batch].sum()))
        return (tuple(map(np.concatenate, zip(*step, strict=True))) for step in steps)

    return random if method in (RANDOM, RANDOM_WEIGHTED) else planned


class Stack:
    """`GraphNetwork`s whose weights are stacked, and the data that they train on."""

    def __init__(self, models: list[GraphNetwork], graphs: list[Graph], device: str) -> None:
        self.weights = torch.func.stack_module_state([model.to(device) for model in models])[0]
        self.centres, self.device = models[0].centres, device
        self.data = Graph(*(part.to(device) for part in collate(graphs)))
        self.atoms = torch.tensor([len(g.numbers) for g in graphs], device=device)
        self.edges = torch.tensor([len(g.senders) for g in graphs], device=device)

    def loss(self, steps: list[Step]) -> Tensor:
        """The sum of all networks' losses, each on its own step."""
        data, runs, longest = self.data, len(steps), max(len(step[0]) for step in steps)
        table = np.zeros((4, runs, longest))
        for run, step in enumerate(steps):
            table[:3, run, : len(step[0])], table[3, run, : len(step[0])] = step, 1
        structures, by_structure, by_atom, real = torch.tensor(table, device=self.device)
        structures = structures.long()
        atom, slot, has_atom, firsts = self._members(structures, real, self.atoms)
        edge, edge_slot, has_edge, _ = self._members(structures, real, self.edges)
        starts = (self.atoms.cumsum(0) - self.atoms)[structures]
        shift = (firsts - starts).gather(1, edge_slot)
        rows = torch.arange(runs, device=self.device)[:, None]
        senders, receivers = (
            (ends[edge] + shift) * has_edge + rows * atom.shape[1]
            for ends in (data.senders, data.receivers)
        )
        features = self.weights["embed.weight"][rows, data.numbers[atom]]
        per_atom, forces = self._forward(features, senders, receivers, data.vectors[edge], has_edge)
        energies = per_atom.new_zeros(runs, longest).scatter_add(1, slot, per_atom * has_atom)
        energy = (energies - data.energies[structures]).abs() / self.atoms[structures]
        force = (forces - data.forces[atom]).nan_to_num().abs().mean(dim=2) * has_atom
        return (by_structure * energy).sum() + (by_atom.gather(1, slot) * force).sum()

    def _members(self, structures: Tensor, real: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        """Each run's atoms or edges, padded; their structures' slots; a mask; the slots' starts."""
        held = counts[structures] * real.long()
        ends = held.cumsum(1)
        nth = torch.arange(int(ends.max()), device=self.device).repeat(len(held), 1)
        slot = torch.searchsorted(ends, nth, right=True).clamp(max=held.shape[1] - 1)
        starts, mask = (counts.cumsum(0) - counts)[structures], nth < ends[:, -1:]
        return (nth + (starts - ends + held).gather(1, slot)) * mask, slot, mask, ends - held

    def _forward(
        self, features: Tensor, senders: Tensor, receivers: Tensor, vectors: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        def linear(name: str, x: Tensor) -> Tensor:
            weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
            return torch.baddbmm(bias[:, None], x, weight.mT)

        def at(ends: Tensor) -> Tensor:
            return features.flatten(0, 1).index_select(0, ends.flatten()).unflatten(0, ends.shape)

        def received(values: Tensor) -> Tensor:
            zeros = values.new_zeros(features.shape[0] * features.shape[1], values.shape[2])
            total = zeros.index_add(0, receivers.flatten(), values.flatten(0, 1))
            return total.unflatten(0, features.shape[:2])

        distances = vectors.norm(dim=2, keepdim=True).clamp(min=1e-6)
        basis = torch.exp(-4 * (distances - self.centres) ** 2)
        envelope = torch.cos(distances * (torch.pi / 2 / CUTOFF)) ** 2 / 4 * mask[..., None]
        for n in range(DEPTH):
            messages = received(at(senders) * linear(f"filters.{n}", basis) * envelope)
            features = features + linear(f"updates.{n}.2", silu(linear(f"updates.{n}.0", messages)))
        pairs = (at(senders) + at(receivers)) * linear(f"filters.{DEPTH}", basis)
        pull = pairs.sum(dim=2, keepdim=True) * envelope
        return linear("energy", features).squeeze(2), received(pull * vectors / distances)

    @torch.no_grad()
    def validate(self, graph: Graph) -> np.ndarray:
        """Each network's mean errors of energy and force, in meV, by `GraphNetwork` itself."""
        model, found = GraphNetwork(WIDTH, DEPTH).to(self.device), []
        for run in range(len(self.weights["embed.weight"])):
            model.load_state_dict({name: stacked[run] for name, stacked in self.weights.items()})
            found.append([1000 * error.mean().item() for error in errors(model, graph)])
        return np.array(found)


def new_model(seed: int) -> GraphNetwork:
    torch.manual_seed(seed)
    return GraphNetwork(WIDTH, DEPTH)


def train(
    graphs: list[Graph], runs: list[tuple[str, int]], ranks: int, epochs: int, device: str
) -> np.ndarray:
    """Validation errors by check, run and kind."""
    validation = Graph(*(part.to(device) for part in collate(graphs[::5])))
    training = [graph for number, graph in enumerate(graphs) if number % 5]
    sizes = {
        "atoms": np.array([len(graph.numbers) for graph in training]),
        "edges": np.array([len(graph.senders) for graph in training]),
    }
    stack = Stack([new_model(seed) for _, seed in runs], training, device)
    sources = [steps_of(method, sizes, ranks, seed) for method, seed in runs]

    def endless(source: Any) -> Iterator[Step]:
        for epoch in range(2 * epochs):
            yield from source(epoch)

    total = epochs * len(list(steps_of(RANDOM, sizes, ranks, 0)(0))) // CHECKS * CHECKS
    optimiser = torch.optim.Adam(stack.weights.values(), RATE)
    schedule, checks = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, total), []
    for done, *steps in zip(range(1, total + 1), *map(endless, sources), strict=False):
        optimiser.zero_grad()
        stack.loss(steps).backward()
        optimiser.step()
        schedule.step()
        if done % (total // CHECKS) == 0:
            checks.append(stack.validate(validation))
    return np.array(checks)


def within_reach(graph: Graph) -> Graph:
    near = graph.vectors.norm(dim=1) < REACH
    edges = {name: getattr(graph, name)[near] for name in ("senders", "receivers", "vectors")}
    return graph._replace(**edges)


def compare(graphs: list[Graph], ranks: int, epochs: int, device: str) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    graphs = [within_reach(graph) for graph in graphs]
    stacks = [[(method, seed) for seed in range(SEEDS)] for method in METHODS]
    found = np.concatenate(
        [train(graphs, stack, ranks, epochs, device) for stack in stacks], axis=1
    )
    checks, rows = found.reshape(CHECKS, len(METHODS), SEEDS, 2), []
    for method, final in zip(METHODS, checks[-1], strict=True):
        gaps = 100 * (final - checks[-1, 0]) / checks[-1, 0].mean(axis=0)
        rows.append([method])
        for errors_of_kind, gap in zip(final.T, gaps.T, strict=True):
            interval = f"{gap.mean():+.1f}% ± {T_975 * gap.std(ddof=1) / SEEDS**0.5:.1f}"
            rows[-1] += [f"{errors_of_kind.mean():.0f}", interval * (method != RANDOM)]
    header = ["training", "energy, meV an atom", "difference", "force, meV/Å", "difference"]
    print_table(f"Validation error after {epochs} epochs on {ranks} rank(s)", header, rows)
    for kind, curve in zip(("Energy", "Force"), checks[:, 0].mean(axis=1).T, strict=True):
        print(f"\n{kind} with random batches, after each fifth:", *(f"{e:.0f}" for e in curve))
