"""What a `Watch` itself costs: its time in a step, and its memory over a million steps."""

import itertools
import time
from typing import Any

import numpy as np
import torch
from common import memory, parser_for, print_machine, print_table

from evenbatch import Watch

LAYERS, STEP_SECONDS, SIZES = 100, 0.01, list(range(1, 33))
MB = 10**6


def step_times(model: torch.nn.Module, batches: Any, inputs: torch.Tensor) -> list[float]:
    ends = []
    for _ in batches:
        model(inputs).sum().backward()
        ends.append(time.perf_counter())
    return np.diff(ends)[2:].tolist()


def time_in_a_step(rounds: int) -> None:
    """Watched and bare steps take turns, so that a drift of the machine reaches both alike."""
    rows = []
    for layers, count in ((1, 1), (LAYERS, 128)):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(layers)))
        inputs, batches = torch.ones(count, 64), [SIZES] * 20
        watch = Watch(model, batches, sizes=list)
        medians = np.zeros((rounds, 2))
        for number in range(rounds):
            for side in (number % 2, 1 - number % 2):  # each goes first as often
                medians[number, side] = np.median(step_times(model, (batches, watch)[side], inputs))
        added = np.median(medians[:, 1] - medians[:, 0])
        step = f"{np.median(medians[:, 0]) * 1e3:.2f}"
        rows.append([layers, step, round(added * 1e6), f"{added / STEP_SECONDS:.2%}"])
    print_table("Time", ["layers", "ms a bare step", "µs added", "of a 10 ms step"], rows)


def memory_in_a_long_run(steps: int) -> None:
    model, rows, inputs = torch.nn.Linear(1, 1), [], torch.ones(1)
    watch = Watch(model, itertools.repeat(SIZES, steps), sizes=list)
    for number, _ in enumerate(watch, 1):
        model(inputs).backward()
        if number in (1, steps // 100, steps):
            rows.append([number, round(memory("VmRSS") / MB, 1)])
    print_table("Memory", ["steps", "MB of the process"], rows)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--steps", type=int, default=1_000_000)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    print_machine()
    time_in_a_step(flags.rounds)
    memory_in_a_long_run(flags.steps)
