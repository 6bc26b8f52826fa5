"""Time every batch of every rank on one core. A step takes as long as its slowest rank."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from common import Ranks


class Timing(NamedTuple):
    """`seconds` has a row for each step and a column for each rank."""

    seconds: np.ndarray

    @property
    def total(self) -> float:
        return float(self.seconds.max(axis=1).sum())

    @property
    def waiting(self) -> float:
        return float(1 - self.seconds.mean(axis=1).sum() / self.total)


def timed(
    methods: Mapping[str, Ranks],
    collate: Callable[[str, Any], Any],
    step: Callable[[Any], Any],
    clock: Callable[[], float] = time.process_time,
    repeats: int = 1,
) -> dict[str, Timing]:
    """The methods take turns step by step, so that a drift of the machine reaches all alike.

    With `repeats`, the whole epoch is run so often, and each batch's shortest time counts.
    """
    seconds = {
        name: np.full((len(ranks[0]), len(ranks)), np.inf) for name, ranks in methods.items()
    }
    turns = [
        (n / len(table), name, n) for name, table in seconds.items() for n in range(len(table))
    ]
    for name, ranks in methods.items():
        step(collate(name, ranks[0][0]))  # the first calls are slower
    for _, name, number in sorted(turns) * repeats:
        for rank, batches in enumerate(methods[name]):
            batch = collate(name, batches[number])
            start = clock()
            step(batch)
            seconds[name][number, rank] = min(seconds[name][number, rank], clock() - start)
    return {name: Timing(table) for name, table in seconds.items()}


def clock_for(device: Any) -> Callable[[], float]:
    """The processor's time, which other processes do not add to; or a GPU's wall time."""
    import torch

    def synchronised() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    return synchronised if str(device) == "cuda" else time.process_time
