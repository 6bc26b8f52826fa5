"""A graph network on two real ranks, and on many simulated ones."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import peers
import torch
import torch.distributed as dist
from common import keep_freed_memory, memory, print_table, reset_peak_memory
from graph_network import Graph, GraphNetwork, collate, errors
from torch.utils.data import BatchSampler, DistributedSampler

from evenbatch import DistributedBatchSampler

CAP, EPOCHS = 256, 6


def samplers(atoms: np.ndarray, edges: np.ndarray, ranks: int) -> dict[str, Callable[[int], Any]]:
    """For each method, a function from a rank to its sampler. Mean batches are about equal."""

    def random(rank: int) -> BatchSampler:
        indices = DistributedSampler(range(len(atoms)), ranks, rank)
        return BatchSampler(indices, int(CAP / atoms.mean()), drop_last=False)

    def ours(sizes: np.ndarray, **options: Any) -> Callable[[int], Any]:
        return lambda rank: DistributedBatchSampler(sizes, rank=rank, num_replicas=ranks, **options)

    edge_cap = int(CAP * edges.sum() / atoms.sum())
    return {
        "`DistributedSampler`": random,
        "fairchem": lambda rank: peers.fairchem(atoms, CAP, ranks, rank),
        "metatrain": lambda rank: peers.metatrain(atoms, CAP, ranks, rank),
        "evenbatch, cap on atoms": ours(atoms, max_total=CAP),
        "evenbatch, cap on atoms, `cost` = edges": ours(atoms, max_total=CAP, cost=edges),
        "evenbatch, cap on edges": ours(edges, max_total=edge_cap, oversize="alone"),
    }


def set_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch_and_start_iteration"):
        sampler.set_epoch_and_start_iteration(epoch, 0)
    else:
        getattr(sampler, "sampler", sampler).set_epoch(epoch)


def sizes_of(graphs: list[Graph]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([len(g.numbers) for g in graphs]), np.array([len(g.senders) for g in graphs])


def one_rank(rank: int, graphs: list[Graph], store: str, gpu: bool, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    device = torch.device(f"cuda:{rank % torch.cuda.device_count()}" if gpu else "cpu")
    atoms, edges = sizes_of(graphs)
    torch.manual_seed(0)
    model = GraphNetwork(width=64).to(device)
    optimiser = torch.optim.Adam(model.parameters())
    methods = {name: make(rank) for name, make in samplers(atoms, edges, 2).items()}
    runs, peaks, timings = {name: [] for name in methods}, {}, []
    for epoch in range(-1, EPOCHS + 2):  # a warm-up, an epoch for memory, another warm-up, times
        if epoch == 1:
            keep_freed_memory()
        for name, sampler in methods.items():
            set_epoch(sampler, epoch + 1)
            before, waited, seen = reset_peak_memory() if epoch == 0 else 0, 0.0, set()
            if gpu:
                torch.cuda.reset_peak_memory_stats(device)
            dist.barrier()
            start = time.perf_counter()
            for batch in sampler:
                began = time.perf_counter()
                graph = Graph(*(part.to(device) for part in collate([graphs[i] for i in batch])))
                loss = sum(error.mean() for error in errors(model, graph))
                optimiser.zero_grad()
                loss.backward()
                # Gradients are averaged by hand, so that waiting can be told from computing.
                gradient = torch.cat([p.grad.ravel() for p in model.parameters()]).cpu()
                computed = time.perf_counter()
                dist.barrier()
                waited += time.perf_counter() - computed
                dist.all_reduce(gradient)
                parts = gradient.split([p.numel() for p in model.parameters()])
                for parameter, part in zip(model.parameters(), parts, strict=True):
                    parameter.grad.copy_(part.view_as(parameter) / 2)
                optimiser.step()
                seen.update(batch)
                if epoch > 1:
                    timings.append((atoms[batch].sum(), edges[batch].sum(), computed - began))
            seconds = time.perf_counter() - start
            peak = torch.cuda.max_memory_allocated(device) if gpu else memory("VmHWM") - before
            if epoch == 0:
                peaks[name] = peak
            if epoch > 1:
                runs[name].append((seconds, waited, peaks[name], seen))
    results.put((runs, timings))
    dist.destroy_process_group()


def compare(graphs: list[Graph], gpu: bool) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        torch.multiprocessing.get_context("spawn").Manager() as manager,
    ):
        torch.save([tuple(graph) for graph in graphs], f"{folder}/graphs.pt")
        results = manager.Queue()
        torch.multiprocessing.spawn(load_and_run, (folder, gpu, results), nprocs=2)
        (ours, timings), (theirs, _) = results.get(), results.get()
    rows, edges = [], sizes_of(graphs)[1]
    for name in ours:
        seconds, waited, peak, _ = zip(*ours[name], *theirs[name], strict=True)
        trained = [len(a[3] | b[3]) for a, b in zip(ours[name], theirs[name], strict=True)]
        work = [
            edges[list(a[3] | b[3])].sum() for a, b in zip(ours[name], theirs[name], strict=True)
        ]
        rates = np.array(trained) / seconds[:EPOCHS]
        rows.append(
            [
                name,
                f"{np.median(rates):.0f} ({rates.min():.0f} to {rates.max():.0f})",
                round(np.median(np.array(work) / seconds[:EPOCHS]) / 1000),
                f"{sum(waited) / sum(seconds):.0%}",
                round(max(peak) / 1e6),
                f"{np.mean(trained) / len(graphs):.0%}",
            ]
        )
    header = [
        "sampler",
        "samples a second",
        "thousand edges a second",
        "time waiting",
        "peak MB",
        "data trained on",
    ]
    print_table(f"A graph network on two ranks, {'GPU' if gpu else 'CPU'}", header, rows)
    simulate(*sizes_of(graphs), np.array(timings))


def load_and_run(rank: int, folder: str, gpu: bool, results: Any) -> None:
    graphs = [Graph(*parts) for parts in torch.load(f"{folder}/graphs.pt")]
    one_rank(rank, graphs, f"{folder}/store", gpu, results)


def simulate(atoms: np.ndarray, edges: np.ndarray, timings: np.ndarray) -> None:
    """A step takes as long as its slowest rank's batch, by a linear fit of the measured times."""
    known = np.column_stack([np.ones(len(timings)), timings[:, :2]])
    fit = np.linalg.lstsq(known, timings[:, 2], rcond=None)[0]
    error = np.median(abs(known @ fit / timings[:, 2] - 1))
    table: dict[str, list[int]] = {}
    counts = (8, 64, 256, 1024)
    for ranks in counts:
        drawn = np.random.RandomState(0).randint(
            len(atoms), size=int(50 * ranks * CAP / atoms.mean())
        )
        some_atoms, some_edges = atoms[drawn], edges[drawn]
        for name, make in samplers(some_atoms, some_edges, ranks).items():
            batches = every_rank(make(0), ranks)
            totals = np.array(
                [[(some_atoms[b].sum(), some_edges[b].sum()) for b in r] for r in batches]
            )
            seconds = (fit[0] + totals @ fit[1:]).max(axis=0).sum()
            trained = {i for rank in batches for batch in rank for i in batch}
            table.setdefault(name, []).append(round(len(trained) / seconds))
    title = f"Simulated samples a second (the fit's median error is {error:.0%})"
    header = ["sampler", *(f"{ranks:,} ranks" for ranks in counts)]
    print_table(title, header, [[name, *rates] for name, rates in table.items()])


def every_rank(sampler: Any, ranks: int) -> list[list[Any]]:
    """All ranks' batches from rank 0's sampler, which saves planning once for each."""
    if isinstance(sampler, DistributedBatchSampler):
        return [list(sampler.plan.batches(0, rank)) for rank in range(ranks)]
    if isinstance(sampler, BatchSampler):
        order = np.random.RandomState(0).permutation(sampler.sampler.total_size)
        order %= len(sampler.sampler.dataset)
        return [peers.cut(order[rank::ranks], sampler.batch_size) for rank in range(ranks)]
    batches = []
    for sampler.rank in range(ranks):
        batches.append(list(sampler))
    return batches
