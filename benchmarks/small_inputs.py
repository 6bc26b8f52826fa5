"""Seconds for a plan or a restart of a small input with floors, chunks or mixtures."""

import argparse
import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import print_table

from evenbatch import DistributedBatchSampler, PlanError

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from cases import arguments
from combinations import random_case

COUNTS = (300, 700, 1200, 1900)
HARD_OPTIONS = {"min_total", "min_samples", "chunks", "num_samples", "sources", "weights"}
PATIENCE = 2.0  # seconds


def timed_chain(case: dict[str, Any]) -> dict[str, list[float]]:
    """Time each plan and each restart up to one rank's last batch, or to a refusal."""
    seconds: dict[str, list[float]] = {"a plan": [], "a restart": []}

    @contextlib.contextmanager
    def timing(name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds[name].append(time.perf_counter() - start)

    with contextlib.suppress(PlanError):
        with timing("a plan"):
            sizes, options = arguments(case)
            sampler = DistributedBatchSampler(sizes, rank=0, **options)
            sampler.set_epoch(case["epoch"])
            list(sampler)
        for restart in case["restarts"]:
            steps_left = sampler.plan.num_steps - sampler.start_step
            state = sampler.state_dict(sampler.start_step + int(restart["after"] * steps_left))
            with timing("a plan"):
                sizes, options = arguments(case, restart["changes"])
                sampler = DistributedBatchSampler(sizes, rank=0, **options)
            with timing("a restart"):
                sampler.load_state_dict(state)
                list(sampler)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cases = [random_case(seed, COUNTS) for seed in range(parser.parse_args().seeds)]
    cases = [case for case in cases if HARD_OPTIONS & case["options"].keys()]
    chains = [timed_chain(case) for case in cases]
    # A slow chain is run again, since it may have been the first to need a kernel.
    for number, chain in enumerate(chains):
        if max(chain["a plan"] + chain["a restart"]) > PATIENCE / 2:
            chains[number] = timed_chain(cases[number])
    rows = []
    for name in chains[0]:
        seconds = np.concatenate([chain[name] for chain in chains])
        quantiles = np.quantile(seconds, [0.5, 0.99, 1]).tolist()
        rows.append([name, len(seconds), *quantiles, int((seconds > PATIENCE).sum())])
    header = ["", "calls", "median (s)", "99 in 100 within", "slowest", f"over {PATIENCE:g} s"]
    print_table(f"{len(cases):,} random chains of restarts", header, rows)


if __name__ == "__main__":
    main()
