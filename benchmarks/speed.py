"""Time and memory to plan, each sampler in a process of its own."""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import peers
from common import memory, print_table, reset_peak_memory, sizes_named

import evenbatch


def ours(sizes: np.ndarray, cap: int, ranks: int, rank: int) -> Any:
    return evenbatch.DistributedBatchSampler(sizes, max_total=cap, num_replicas=ranks, rank=rank)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(make: Callable[..., Any], samples: int, runs: int) -> tuple[float, ...]:
    """Seconds to a process's very first batch, to a later first batch and to an epoch; bytes."""
    import torch  # noqa: F401  (every user has paid for this import already)

    sizes = np.resize(sizes_named("mptrj", None), samples)
    times, peaks = [], []
    for _ in range(runs + 1):
        before, start = reset_peak_memory(), time.perf_counter()
        batches = iter(make(sizes, 1024, 8, 0))
        next(batches)
        first = time.perf_counter() - start
        for _ in batches:
            pass
        times.append((first, time.perf_counter() - start))
        peaks.append((memory("VmHWM") - before) / samples)
        del batches
    first, epoch = map(statistics.median, zip(*times[1:], strict=True))
    return times[0][0], first, epoch, max(peaks[1:])


def planning(samples: int, multipack: Path | None, runs: int = 3) -> None:
    makers = {"evenbatch": ours, "metatrain": peers.metatrain, "fairchem": peers.fairchem}
    if multipack:
        makers["multipack"] = functools.partial(peers.multipack, multipack)
    in_new_process(measure, ours, 1_000_000, 1)  # fills the cache of compiled kernels
    results = {name: in_new_process(measure, make, samples, runs) for name, make in makers.items()}
    rows = [[name, *times, f"{size:.1f}"] for name, (*times, size) in results.items()]
    mine = results.pop("evenbatch")
    ratios = np.min(list(results.values()), axis=0) / np.maximum(mine, 1e-9)
    rows.append(["best peer ÷ evenbatch", *(f"{ratio:.1f}" for ratio in ratios[:3]), ""])
    header = ["sampler", "first batch, new process (s)", "first batch (s)", "whole epoch (s)"]
    title = f"Planning {samples:,} mptrj sizes, cap 1,024, one of 8 ranks"
    print_table(title, [*header, "extra bytes a sample"], rows)
