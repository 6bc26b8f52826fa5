"""Epochs and schedules whose batches are all written out."""

import numpy as np

from ..base import RUN_SAMPLES, Batches, Ints, arange, ceil_div, even_parts, offsets_of, ranges
from ..inputs import BatchTotals, Problem, ProblemBounds
from ._capped import filler_for
from ._counts import counted_filler
from ._schedule import places_in, places_of


class ListedEpoch:
    """An epoch of the given `batches` of sample indices. Missing ones at the end are left off.

    They are in step order, unless `source` says which of them each place has.
    """

    def __init__(self, problem: Problem, batches: Batches, source: Ints | None = None) -> None:
        count = len(batches.counts)
        missing = -count % problem.options.step_batches
        self._problem = problem
        self._batches = Batches(batches.members, np.pad(batches.offsets, (0, missing), "edge"))
        self._source = source if source is None else np.append(source, count + arange(missing))

    def run_end(self, start: int, rank: int | None) -> int:
        samples = len(places_of(self._problem.options, rank)) * len(self._batches.members)
        return start + max(RUN_SAMPLES * len(self._batches.offsets) // samples, 1)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        places = places_in(arange(start, stop), self._problem.options, rank)
        members, offsets = self._taken(places if self._source is None else self._source[places])
        return Batches(members.astype(np.int64, copy=False), offsets)

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._problem.totals_of_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        if len(self._batches.members) == len(self._problem.samples):
            return np.empty(0, np.int64)
        absent = np.ones(len(self._problem.samples), np.bool_)
        absent[self._batches.members] = False
        return np.flatnonzero(absent)

    def scheduled(self) -> Ints:
        return self._problem.all_but(self.left_out())

    def _taken(self, which: Ints) -> Batches:
        """Return the batches with these numbers. A subclass may make them only now."""
        return self._batches.take(which)


class ListedSchedule:
    """Serves the same batches in every epoch, spread evenly over `steps` if that is given."""

    def __init__(self, problem: Problem, batches: Batches, steps: int | None = None) -> None:
        step_batches, real = (
            problem.options.step_batches,
            batches.take(np.flatnonzero(batches.counts)),
        )
        self.steps = steps or ceil_div(len(real.counts), step_batches)
        self.missing = self.steps * step_batches - len(real.counts)
        counts = real.counts
        if steps:
            counts = np.zeros(steps * step_batches, np.int64)
            held = even_parts(len(real.counts), steps)
            counts[ranges(arange(steps) * step_batches, held)] = real.counts
        self._problem = problem
        self._epoch = ListedEpoch(problem, Batches(real.members, offsets_of(counts)))

    def epoch(self, number: int) -> ListedEpoch:
        return self._epoch

    def filler(self, epoch: int, step: int) -> Ints:
        if not self._problem.options.max_total or self._problem.options.has_widths:
            return counted_filler(self._problem)
        return filler_for(ProblemBounds(self._problem), self)
