"""Checksums of batches, by which a stored state tells whether a release plans as it expects."""

import zlib

import numpy as np

from .base import Batches, ceil_div, pinned
from .inputs import Problem
from .schedules import Epoch


def epoch_witness(problem: Problem, epoch: Epoch, steps: int) -> int:
    """Of a small epoch's every step, or else of a few runs of steps from its first to its last."""
    samples = problem.options.num_samples or len(problem.samples)
    length = min(ceil_div(pinned.WITNESS_RUN_SAMPLES * steps, samples), steps)
    runs = min(pinned.WITNESS_RUNS, ceil_div(steps, length))
    checksum = steps
    for run in range(runs):
        start = (steps - length) * run // max(runs - 1, 1)
        checksum = _checksum(epoch.batches(start, start + length, _rank(problem)), checksum)
    return checksum


def step_witness(problem: Problem, epoch: Epoch, step: int, checksum: int) -> int:
    """`checksum`, continued over one step."""
    return _checksum(epoch.batches(step, step + 1, _rank(problem)), checksum)


def _rank(problem: Problem) -> int | None:
    return 0 if problem.options.step_batches > pinned.WITNESS_STEP_BATCHES else None


def _checksum(batches: Batches, checksum: int) -> int:
    for array in batches:
        checksum = zlib.crc32(np.ascontiguousarray(array, "<i8").data, checksum)
    return checksum
