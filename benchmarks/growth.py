"""Planning time at N and 10 N samples, in every combination of a mode and a grouping."""

import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from common import sizes_named

from evenbatch import Chunks, Plan, PlanError

SMALL = 20_000
Options = Callable[[int], dict[str, Any]]

# Caps are in atoms. "Few batches" grows with N, so that the batches grow instead of their number.
MODES: dict[str, Options] = {
    "cap": lambda n: {"max_total": 512},
    "cap, floor": lambda n: {"max_total": 512, "min_total": 480},
    "cap, floor, drop": lambda n: {"max_total": 512, "min_total": 505, "remainder": "drop"},
    "cap, few batches": lambda n: {"max_total": n, "min_total": n * 8 // 10},
    "padded cap": lambda n: {"max_total": 2048, "padded": True},
    "padded floor": lambda n: {"max_total": 2048, "min_total": 1400, "padded": True},
    "padded floor, few batches": lambda n: {
        "max_total": 2 * n,
        "min_total": 18 * n // 10,
        "padded": True,
    },
    "count": lambda n: {"batch_size": 16, "window": 8},
    "padded count": lambda n: {"global_batch_size": 64, "padded": True},
    "count, few batches": lambda n: {"global_batch_size": n // 5},
}
GROUPINGS: dict[str, Options] = {
    "plain": lambda n: {},
    "distinct costs": lambda n: {"cost": np.arange(n) * 7919 % n + n},
    "chunks of 100": lambda n: {"chunks": Chunks(100, 1, 2)},
    "20 chunks": lambda n: {"chunks": Chunks(n // 20, 2, 2)},
    "a weight each": lambda n: {"weights": np.arange(n) * 7919 % n + n, "num_samples": n // 2},
    "sources apart": lambda n: {"sources": [n // 4] * 4, "one_source_per_batch": True},
    "draws in chunks": lambda n: {"num_samples": n * 3 // 4, "chunks": Chunks(100)},
}


def seconds(sizes: np.ndarray, options: dict[str, Any]) -> float:
    """To make the plan and go through one rank's second epoch, or to be refused."""
    start = time.perf_counter()
    try:
        for _ in Plan(sizes, num_replicas=4, **options).batches(1):
            pass
    except PlanError:
        pass
    return time.perf_counter() - start


def main() -> None:
    warnings.simplefilter("ignore")
    sizes = sizes_named("mptrj", None)
    print(f"Seconds at {SMALL:,} → {10 * SMALL:,} samples\n")
    print("| mode |", " | ".join(GROUPINGS), "|\n|" + "---|" * (len(GROUPINGS) + 1))
    for mode, of_mode in MODES.items():
        cells = []
        for of_grouping in GROUPINGS.values():
            runs = itertools.product((SMALL, 10 * SMALL), range(2))  # the first may compile
            times = [seconds(sizes[:n], of_mode(n) | of_grouping(n)) for n, _ in runs]
            cells.append(f"{min(times[:2]):.2f} → {min(times[2:]):.2f}")
        print(f"| {mode} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
