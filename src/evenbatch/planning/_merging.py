"""The schedule under a cap where sizes seldom tie: nearly equal ones are packed as one class.

Large classes are what lets one tile stand for millions of samples. A merged class counts as its
largest member, so every cap holds, at the price of about 0.03% more steps under one cap.
"""

import copy

import numpy as np

from .._errors import PlanError
from ._arrays import Batches, Ints, in_blocks
from ._bounds import Bounds
from ._capped import CappedSchedule, filler_for
from ._problem import Measures, Problem
from ._schedule import Epoch

_SAMPLES, _CLASSES = 1 << 20, 1 << 13  # below either, exact packing is about as quick
_BITS_ONE_CAP, _BITS_SEVERAL, _BITS_COST = 11, 9, 7  # the leading digits that must agree
_FREQUENT = 4096  # a class with one in this many of the samples stays exact
_FEW = 64  # up to this many in a batch, one more or fewer matters


class MergedSchedule:
    """Packs `merged`, and measures the batches by the true sizes."""

    def __init__(self, problem: Problem, merged: Problem) -> None:
        self._problem, self._packed = problem, CappedSchedule(merged)
        self.steps, self.holes = self._packed.steps, self._packed.holes

    def epoch(self, number: int) -> "_MergedEpoch":
        return _MergedEpoch(self._problem, self._packed.epoch(number))

    def filler(self) -> Ints:
        return filler_for(Bounds(self._problem), self)


class _MergedEpoch:
    def __init__(self, problem: Problem, packed: Epoch) -> None:
        self._problem, self._packed = problem, packed

    def block_end(self, start: int, rank: int | None) -> int:
        return self._packed.block_end(start, rank)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        return self._packed.batches(start, stop, rank)

    def measure(self, start: int, stop: int, rank: int | None) -> Measures:
        return self._problem.measure_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        return self._packed.left_out()

    def scheduled(self) -> Ints:
        return self._problem.all_but(self.left_out())


def merged_schedule(problem: Problem) -> MergedSchedule | None:
    """None where merging does not apply or does not pay."""
    options, samples = problem.options, problem.samples
    applies = options.max_total and not (options.padded or options.min_total or options.in_memory)
    if not applies or len(samples) < _SAMPLES or len(samples.counts) < _CLASSES:
        return None
    firsts = np.flatnonzero(in_blocks(len(samples.counts), 1, lambda at: _opens(problem, at)))
    if 3 * len(firsts) > 2 * len(samples.counts):
        return None
    merged = copy.copy(problem)
    merged.samples = samples.merged(firsts)
    merged.lengths, merged.over = merged.samples.sizes, problem.over[firsts]
    merged.cost = np.maximum.reduceat(problem.cost, firsts)
    merged.counts = np.add.reduceat(problem.counts, firsts)
    try:
        return MergedSchedule(problem, merged)
    except PlanError:  # only the true sizes can prove a refusal
        return None


def _opens(problem: Problem, at: slice) -> Ints:
    """Which of these classes cannot be merged with the one before."""
    some = slice(max(at.start - 1, 0), at.stop)
    caps, samples = problem.options.max_total or {}, problem.samples
    keys = [_leading(problem.cost[some], _BITS_COST)]
    for name, cap in caps.items():
        sizes = samples.sizes[samples.names.index(name), some]
        keys.append(_leading(sizes, _BITS_ONE_CAP if len(caps) == 1 else _BITS_SEVERAL))
        keys.append(np.minimum(min(cap, 1 << 62) // np.maximum(sizes, 1), _FEW))
    frequent = samples.counts[some] * _FREQUENT >= len(samples)
    opens: Ints = frequent[1:] | frequent[:-1]
    for key in keys:
        opens |= key[1:] != key[:-1]
    return opens if at.start else np.concatenate([[True], opens])


def _leading(values: Ints, bits: int) -> Ints:
    """`values` with all but their leading binary digits cleared."""
    shift = np.maximum(np.frexp(values)[1] - bits, 0)
    result: Ints = values >> shift << shift
    return result
