"""The schedule under one cap where sizes seldom tie: nearly equal ones are packed as one class.

Large classes are what lets one tile stand for millions of samples. A merged class counts as its
largest member, so the cap holds, at the price of about 0.04% more steps.
"""

import numpy as np

from ...support import PlanError
from ..base import BLOCK, Batches, Ints, ceil_div, pinned
from ..inputs import BatchTotals, Problem, ProblemBounds
from . import _merged_kernels as kernels
from ._capped import CappedSchedule, filler_for
from ._schedule import Epoch, NotFound


class MergedSchedule:
    """Packs the problem `merged`, and measures its batches by the true sizes in `problem`."""

    def __init__(self, problem: Problem, merged: Problem) -> None:
        self._problem, self._packed = problem, CappedSchedule(merged)
        self.steps, self.missing = self._packed.steps, self._packed.missing

    def epoch(self, number: int) -> "_MergedEpoch":
        return _MergedEpoch(self._problem, self._packed.epoch(number))

    # not pinned: merged batches hold several samples, so they can always be split into whole steps
    def filler(self, epoch: int, step: int) -> Ints:
        return filler_for(ProblemBounds(self._problem), self)


class _MergedEpoch:
    """An epoch of the merged problem, whose totals go by the true sizes."""

    def __init__(self, problem: Problem, packed: Epoch) -> None:
        self._problem, self._packed = problem, packed

    def run_end(self, start: int, rank: int | None) -> int:
        return self._packed.run_end(start, rank)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        return self._packed.batches(start, stop, rank)

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._problem.totals_of_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        return self._packed.left_out()

    def scheduled(self) -> Ints:
        return self._problem.all_but(self.left_out())


def merged_schedule(problem: Problem, steps: int | None = None) -> MergedSchedule:
    """Return a schedule of merged classes, or raise `NotFound` where that does not pay."""
    options, samples = problem.options, problem.samples
    caps, classes = options.max_total or {}, len(samples.counts)
    if (
        len(caps) != 1
        or options.total.pads
        or options.has_floor
        or options.in_memory
        or options.shapes
    ):
        raise NotFound
    if (
        len(samples) < pinned.MERGED_SAMPLES and not problem.is_large
    ) or classes < pinned.MERGED_CLASSES:
        raise NotFound
    ((name, cap),) = caps.items()
    sizes, cap = samples.sizes[samples.names.index(name)], min(cap, 1 << 62)
    blocks = (slice(start, start + BLOCK) for start in range(0, classes, BLOCK))
    volume = sum(int(problem.counts[at] @ np.minimum(sizes[at], cap)) for at in blocks)
    if pinned.MERGED_PER_BATCH * volume > cap * int(problem.counts.sum()):
        raise NotFound
    opens = np.ones(classes, np.uint8)
    frequent = ceil_div(len(samples), pinned.FREQUENT_CLASS)
    bits = pinned.MERGED_SIZE_BITS - (len(samples) < pinned.MERGED_SAMPLES)
    limits = np.array([bits, pinned.MERGED_COST_BITS, pinned.FEW_IN_A_BATCH])
    kernels.mark_merged(
        opens, sizes, problem.cost, samples.counts, limits.astype(np.int64), frequent, cap
    )
    firsts = np.flatnonzero(opens.view(np.bool_))
    if 3 * len(firsts) > 2 * classes:
        raise NotFound
    try:
        return MergedSchedule(problem, problem.merged(firsts))
    except PlanError:  # not pinned: only the true sizes can prove a refusal
        raise NotFound from None
