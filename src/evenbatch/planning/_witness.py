"""Witnesses: checksums of batches, which a sampler's state stores.

On loading, `_restarts` computes them again. If they differ, this release plans other batches than
the one that saved the state, and the state is refused.

A **run** is some consecutive steps. A step's **turns** are the batches that each rank has in it.
A `rank` of None means all ranks.
"""

import zlib

import numpy as np

from ._view import PlanView
from .base import Batches, ceil_div, offsets_of, pinned
from .inputs import Problem
from .schedules import Epoch

_STEPS_AT_ONCE = 64


def epoch_witness(problem: Problem, epoch: Epoch, steps: int) -> int:
    """Return a checksum of a few runs of steps spread over an epoch, or of all of a small one.

    Making every batch of a large epoch would take too long. `steps` is the epoch's number of steps.
    """
    samples = problem.options.num_samples or len(problem.samples)
    # The steps in one run: enough to hold about `WITNESS_RUN_SAMPLES` samples.
    length = min(ceil_div(pinned.WITNESS_RUN_SAMPLES * steps, samples), steps)
    runs = min(pinned.WITNESS_RUNS, ceil_div(steps, length))
    checksum = steps
    for run in range(runs):
        # The runs are evenly spaced, from the start of the epoch to its end.
        start = (steps - length) * run // max(runs - 1, 1)
        checksum = _checksum(
            epoch.batches(start, start + length, _witnessed_rank(problem)), checksum
        )
    return checksum


class StepWitnesses:
    """Checksums of an epoch's single steps.

    A loader may ask for a state after every step, so several steps' batches are made at once.
    """

    def __init__(self, plan: PlanView, epoch: int) -> None:
        self._plan, self._epoch = plan, epoch
        self._steps = range(0)  # the steps whose batches are in `_batches`
        self._batches: Batches
        self._first_places: list[int]  # where each step begins in `_batches`, and then the end

    def of(self, step: int, checksum: int) -> int:
        """Return the running `checksum`, updated with the batches of one step."""
        if step not in self._steps:
            self._make(step)
        at = step - self._steps.start
        first, stop = self._first_places[at : at + 2]
        return _checksum(self._batches.between(first, stop), checksum)

    def _make(self, start: int) -> None:
        """Make and keep the batches of step `start`, and later ones if steps come in order."""
        plan = self._plan
        rank = _witnessed_rank(plan.problem)
        # A single state, as in a checkpoint, needs only its own step.
        follows_kept_steps = start == self._steps.stop and len(self._steps) > 0
        count = _STEPS_AT_ONCE if follows_kept_steps else 1
        self._steps = range(start, min(start + count, plan.num_steps))
        self._batches = plan.epoch(self._epoch).batches(start, self._steps.stop, rank)
        ranks = plan.options.num_replicas if rank is None else 1
        turns = plan.turns(self._epoch, start, self._steps.stop)
        self._first_places = (offsets_of(turns) * ranks).tolist()


def _witnessed_rank(problem: Problem) -> int | None:
    """Return the one rank whose batches count where steps are very large, or None for all."""
    return 0 if problem.options.step_batches > pinned.WITNESS_STEP_BATCHES else None


def _checksum(batches: Batches, checksum: int) -> int:
    """Return the running `checksum`, updated with these batches' members and offsets."""
    for array in batches:
        checksum = zlib.crc32(np.ascontiguousarray(array, "<i8").data, checksum)
    return checksum
