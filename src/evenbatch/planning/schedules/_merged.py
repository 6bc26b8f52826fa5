"""The schedule under one cap where sizes seldom tie: nearly equal ones are packed as one class.

Large classes are what lets one tile stand for millions of samples. A merged class counts as its
largest member, so the cap holds, at the price of about 0.04% more steps.
"""

import numpy as np

from ...support import PlanError
from ..base import Batches, Ints, in_blocks, pinned
from ..inputs import BatchTotals, Problem, ProblemBounds
from ._capped import CappedSchedule, filler_for
from ._schedule import Epoch, NotFound


class MergedSchedule:
    """Packs `merged`, and measures the batches by the true sizes."""

    def __init__(self, problem: Problem, merged: Problem) -> None:
        self._problem, self._packed = problem, CappedSchedule(merged)
        self.steps, self.missing = self._packed.steps, self._packed.missing

    def epoch(self, number: int) -> "_MergedEpoch":
        return _MergedEpoch(self._problem, self._packed.epoch(number))

    # not pinned: merged batches hold several samples, so they can always be split into whole steps
    def filler(self, epoch: int, step: int) -> Ints:
        return filler_for(ProblemBounds(self._problem), self)


class _MergedEpoch:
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
    """Raises `NotFound` where merging does not apply or does not pay."""
    options, samples = problem.options, problem.samples
    caps, classes = options.max_total or {}, len(samples.counts)
    if len(caps) != 1 or options.total.pads or options.has_floor or options.in_memory:
        raise NotFound
    if len(samples) < pinned.MERGED_SAMPLES or classes < pinned.MERGED_CLASSES:
        raise NotFound
    ((name, cap),) = caps.items()
    sizes, cap = samples.sizes[samples.names.index(name)], min(cap, 1 << 62)
    if pinned.MERGED_PER_BATCH * int(problem.counts @ np.minimum(sizes, cap)) > cap * int(
        problem.counts.sum()
    ):
        raise NotFound
    firsts = np.flatnonzero(in_blocks(classes, 1, lambda at: _opens(problem, sizes, cap, at)))
    if 3 * len(firsts) > 2 * classes:
        raise NotFound
    try:
        return MergedSchedule(problem, problem.merged(firsts))
    except PlanError:  # not pinned: only the true sizes can prove a refusal
        raise NotFound from None


def _opens(problem: Problem, sizes: Ints, cap: int, at: slice) -> Ints:
    """Which of these classes cannot be merged with the one before."""
    some = slice(max(at.start - 1, 0), at.stop)
    keys = (
        _leading(problem.cost[some], pinned.MERGED_COST_BITS),
        _leading(sizes[some], pinned.MERGED_SIZE_BITS),
        np.minimum(cap // np.maximum(sizes[some], 1), pinned.FEW_IN_A_BATCH),
    )
    frequent = problem.samples.counts[some] * pinned.FREQUENT_CLASS >= len(problem.samples)
    opens: Ints = frequent[1:] | frequent[:-1]
    for key in keys:
        opens |= key[1:] != key[:-1]
    return opens if at.start else np.concatenate([[True], opens])


def _leading(values: Ints, bits: int) -> Ints:
    """`values` with all but their leading binary digits cleared."""
    shift = np.maximum(np.frexp(values)[1] - bits, 0)
    result: Ints = values >> shift << shift
    return result
