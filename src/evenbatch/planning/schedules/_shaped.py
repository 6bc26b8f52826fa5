"""The schedule under `shapes` with `padded`: each width's samples are shuffled into whole steps."""

import dataclasses

import numpy as np

from ...support import PlanError
from ..base import (
    RUN_SAMPLES,
    Batches,
    Ints,
    arange,
    ceil_div,
    derive,
    offsets_of,
    owners_of,
    ranges,
)
from ..inputs import BatchTotals, Problem
from ..packing import splitting
from ._counts import missing_in, step_counts
from ._parts import interleaved
from ._schedule import places_of


class ShapedSchedule:
    """Gives each bucket, the samples of one width, whole steps of its own.

    `steps` is for draws, which lie in a single bucket.

    Attributes:
        buckets: the samples with one class for each bucket, and a last one for those skipped.
        held: the samples in each step, bucket by bucket.
        lengths: the steps of each bucket.
    """

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        shapes, self.problem = problem.shapes, problem
        assert shapes is not None
        number = shapes.number_of(problem.lengths[shapes.row])
        number[problem.counts < problem.samples.counts] = len(shapes.widths)
        self.buckets = problem.samples.relabelled(number, len(shapes.widths) + 1)
        pairs = zip(self.buckets.counts.tolist(), shapes.rows.tolist(), strict=False)
        held = [_step_counts(samples, rows, problem, steps) for samples, rows in pairs]
        self.held, self.lengths = np.concatenate(held), np.array([*map(len, held)], np.int64)
        self.steps = len(self.held)
        self.missing = sum(missing_in(int(own[-1]), problem.options) for own in held if len(own))
        if not self.steps:
            raise PlanError(
                f"remainder='drop' would leave out all {problem.counts.sum():,} samples, since no "
                "width has enough for a step. Ask for fewer shapes, or pass remainder='fill'."
            )

    def epoch(self, number: int) -> "ShapedEpoch":
        return ShapedEpoch(self, self.problem.key(number))

    def filler(self, epoch: int, step: int) -> Ints:
        """Return the step's first batch, which has the step's shape."""
        members, offsets = self.epoch(epoch).batches(step, step + 1, None)
        return members[: offsets[1]]


class ShapedEpoch:
    """An epoch that interleaves the buckets' steps, and shuffles each bucket into them."""

    def __init__(self, schedule: ShapedSchedule, key: int) -> None:
        self._schedule, self._problem, self._key = schedule, schedule.problem, derive(key, "deal")
        self._bucket, nth = interleaved(schedule.lengths, key)
        firsts, before = offsets_of(schedule.lengths), offsets_of(schedule.held)
        self._held = schedule.held[firsts[self._bucket] + nth]
        self._first = before[firsts[self._bucket] + nth] - before[firsts[self._bucket]]
        self._used = np.append(np.diff(before[firsts]), 0)

    def run_end(self, start: int, rank: int | None) -> int:
        options = self._problem.options
        samples = len(self._problem.samples) * len(places_of(options, rank))
        return start + max(RUN_SAMPLES * len(self._held) * options.step_batches // samples, 1)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        options = self._problem.options
        table = splitting.even_counts(
            self._held[start:stop], options.step_batches, options.least_samples
        )
        firsts = self._first[start:stop, None] + table.cumsum(axis=1) - table
        counts, firsts = (part[:, places_of(options, rank)] for part in (table, firsts))
        buckets = np.repeat(self._bucket[start:stop], counts.sum(axis=1))
        ordinals = ranges(firsts.ravel(), counts.ravel())
        return Batches(self._deal(buckets, ordinals), offsets_of(counts.ravel()))

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._problem.totals_of_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        unused = self._schedule.buckets.counts - self._used
        return self._deal(owners_of(unused), ranges(self._used, unused))

    def scheduled(self) -> Ints:
        return self._problem.all_but(self.left_out())

    def _deal(self, buckets: Ints, ordinals: Ints) -> Ints:
        """Return the index of member `ordinals[i]` of each bucket, in this epoch's shuffle."""
        return self._schedule.buckets.deal(buckets, ordinals, self._key)


def _step_counts(samples: int, rows: int, problem: Problem, steps: int | None) -> Ints:
    """Return the samples in each step of one bucket, whose shape has this many rows."""
    options = problem.options
    if options.max_total:
        options = dataclasses.replace(
            options, batch_size=min(rows, max(samples, options.least_samples))
        )
        if options.remainder == "drop":  # under a cap, batches need not be full
            least = options.step_batches * options.least_samples
            whole = min(ceil_div(samples, options.step_samples), samples // least)
            samples = min(samples, whole * options.step_samples)
            options = dataclasses.replace(options, remainder="fill")
    if not samples or (options.remainder == "drop" and samples < options.step_samples):
        return arange(0)
    return step_counts(samples, options, problem.request, steps)
