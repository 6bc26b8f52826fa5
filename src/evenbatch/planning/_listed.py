"""Epochs and schedules whose batches are all written out."""

import numpy as np

from ._arrays import Batches, Ints, arange, ceil_div, even_parts, offsets_of, ranges
from ._bounds import Bounds
from ._capped import filler_for
from ._problem import Measures, Problem
from ._schedule import lanes_in, lanes_of
from ._tuning import BLOCK_SAMPLES


class ListedEpoch:
    """`batches` holds indices of samples, lane by lane, with the holes at the end left off."""

    def __init__(self, problem: Problem, batches: Batches) -> None:
        holes = -len(batches.counts) % problem.options.lanes
        self._problem = problem
        self._batches = Batches(batches.members, np.pad(batches.offsets, (0, holes), "edge"))

    def block_end(self, start: int, rank: int | None) -> int:
        samples = len(lanes_of(self._problem.options, rank)) * len(self._batches.members)
        return start + max(BLOCK_SAMPLES * len(self._batches.offsets) // samples, 1)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        lanes = lanes_in(arange(start, stop), self._problem.options, rank)
        members, offsets = self._batches.take(lanes)
        return Batches(members.astype(np.int64, copy=False), offsets)

    def measure(self, start: int, stop: int, rank: int | None) -> Measures:
        return self._problem.measure_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        if len(self._batches.members) == len(self._problem.samples):
            return np.empty(0, np.int64)
        absent = np.ones(len(self._problem.samples), np.bool_)
        absent[self._batches.members] = False
        return np.flatnonzero(absent)

    def scheduled(self) -> Ints:
        return self._problem.all_but(self.left_out())


class ListedSchedule:
    """These batches in every epoch. With `steps`, they are spread evenly over that many."""

    def __init__(self, problem: Problem, batches: Batches, steps: int | None = None) -> None:
        lanes, real = problem.options.lanes, batches.take(np.flatnonzero(batches.counts))
        self.steps = steps or ceil_div(len(real.counts), lanes)
        self.holes = self.steps * lanes - len(real.counts)
        counts = real.counts
        if steps:
            counts = np.zeros(steps * lanes, np.int64)
            held = even_parts(len(real.counts), steps)
            counts[ranges(arange(steps) * lanes, held)] = real.counts
        self._problem = problem
        self._epoch = ListedEpoch(problem, Batches(real.members, offsets_of(counts)))

    def epoch(self, number: int) -> ListedEpoch:
        return self._epoch

    def filler(self, epoch: int, step: int) -> Ints:
        return filler_for(Bounds(self._problem), self)
