"""Whether batches by size change what a model learns."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from common import print_table
from graph_network import Graph, GraphNetwork, collate, errors

from evenbatch import Plan

CAP, SEEDS = 256, 5
METHODS = ("random batches", "evenbatch, plain mean", "evenbatch, loss weights")
BANDS = {"all": (0, 10**9), "up to 15 atoms": (0, 15), "16 to 50": (16, 50), "over 50": (51, 10**9)}


def train(path: str, method: str, seed: int, epochs: int, device: str) -> np.ndarray:
    """Validation errors: a row for energies and one for forces, a column for each band."""
    torch.set_num_threads(1)
    graphs = [Graph(*(part.to(device) for part in parts)) for parts in torch.load(path)]
    validation, training = graphs[::5], [g for i, g in enumerate(graphs) if i % 5]
    plan = Plan([len(g.numbers) for g in training], max_total=CAP, seed=seed, oversize="alone")
    torch.manual_seed(seed)
    model, steps = GraphNetwork().to(device), plan.num_steps
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, max(epochs * steps, 1))
    for epoch in range(epochs):
        batches, weights = list(plan.batches(epoch)), np.ones((2, steps))
        if method == METHODS[0]:  # the same samples, in as many steps
            order = np.random.RandomState([seed, epoch]).permutation(len(training))
            batches = np.array_split(order, steps)
        elif method == METHODS[2]:
            weights = np.array([plan.loss_weights(epoch, unit=u) for u in ("samples", "size")])
        for batch, (by_structure, by_atom) in zip(batches, weights.T, strict=True):
            energy, force = errors(model, collate([training[i] for i in batch]))
            optimiser.zero_grad()
            (by_structure * energy.mean() + by_atom * force.mean()).backward()
            optimiser.step()
            schedule.step()
    result = []
    with torch.no_grad():
        for low, high in BANDS.values():
            band = [g for g in validation if low <= len(g.numbers) <= high]
            result.append(
                [e.mean().item() for e in errors(model, collate(band))] if band else [np.nan] * 2
            )
    return np.array(result).T


def compare(graphs: list[Graph], epochs: int, device: str) -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        torch.save([tuple(graph) for graph in graphs], path := f"{folder}/graphs.pt")
        runs = {
            method: [
                pool.submit(train, path, method, seed, epochs * (method in METHODS), device)
                for seed in range(SEEDS)
            ]
            for method in ("untrained", *METHODS)
        }
        results = {name: 1000 * np.array([run.result() for run in runs[name]]) for name in runs}
    for row, what in enumerate(["energy error in meV an atom", "force error in meV/Å"]):
        rows = [
            [name, *(f"{band.mean():.0f} ± {band.std(ddof=1):.0f}" for band in found[:, row].T)]
            for name, found in results.items()
        ]
        print_table(f"Validation {what} after {epochs} epochs", ["training", *BANDS], rows)
