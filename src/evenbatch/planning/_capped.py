"""The schedule under `max_total`: lay out classes into batches, anew in each epoch."""

import functools
import warnings

import numpy as np

from .._errors import PlanError
from . import _pinned as pinned
from ._arrays import Batches, Ints, ceil_div, join
from ._bounds import Bounds
from ._bulk import Bulk, bulk_of
from ._dealing import DealtEpoch
from ._fitting import Fitting, dropped, fitted, stirred
from ._problem import Problem
from ._random import derive
from ._schedule import Schedule


class CappedSchedule:
    """The first layout fixes the number of batches, and stands by for epochs that miss it."""

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        self._problem = problem
        self._bounds = Bounds(problem)
        lanes = problem.options.lanes
        self._spare = 4 * lanes
        bulk, self._rest = self._layout_of(steps) if steps else self._first_layout()
        self._drops = len(bulk.rest) - len(self._rest.members)
        self._bulk = bulk._replace(rest=np.empty(0, np.int64))
        self._batches = bulk.batches + len(self._rest.counts)
        self.steps = ceil_div(self._batches, lanes)
        self.holes = self.steps * lanes - self._batches

    def epoch(self, number: int) -> DealtEpoch:
        key = self._problem.key(number)
        bulk, rest = self._layout(key) if number else (self._bulk, self._rest)
        repeats = np.concatenate([bulk.repeats, np.ones(len(rest.counts), np.int64)])
        return DealtEpoch(self._problem, join([bulk.patterns, rest]), repeats, key)

    def filler(self, epoch: int, step: int) -> Ints:
        return self._filler

    @functools.cached_property
    def _filler(self) -> Ints:
        return filler_for(self._bounds, self)

    def _layout_of(self, steps: int) -> tuple[Bulk, Batches]:
        """Exactly this many steps. Algorithm 1 leaves out what does not fit, even unasked."""
        problem, options = self._problem, self._problem.options
        batches = min(steps * options.lanes, int(problem.counts.sum()))
        if options.remainder == "drop":
            batches -= batches % options.lanes
        may_drop = options.remainder == "drop" or options.algorithm == 1
        for drops in (0, len(problem.samples)) if may_drop else (0,):
            if found := self._attempts(problem.key(0), batches, drops, pinned.LAYOUT_ATTEMPTS):
                if drops and options.remainder != "drop":
                    warnings.warn(
                        f"This epoch's draws do not all fit its {steps:,} steps: left_out lists "
                        "the rest. Pass algorithm=2, which leaves no draw out.",
                        stacklevel=2,
                    )
                return found
        raise PlanError(f"No {steps:,} steps are found under {self._bounds.words()}.")

    def _first_layout(self) -> tuple[Bulk, Batches]:
        problem, bounds, options = self._problem, self._bounds, self._problem.options
        key = problem.key(0)
        fewest = bounds.fewest(bounds.load, problem.counts)
        most = bounds.most_batches()
        while True:
            bulk = bulk_of(bounds, self._spare, derive(key, "bulk"))
            fitting = Fitting(bounds, bulk.rest, bulk.batches, key)
            if found := fitting.even():
                return bulk, found
            # More samples outside the bulk leave more freedom, unless counting rules it out.
            if not bulk.batches or most - most % options.lanes < fewest:
                break
            self._spare *= 8
        if options.remainder == "drop":
            if found := fitting.dropping():
                return bulk, found
            raise PlanError(
                f"remainder='drop' would leave out all {problem.counts.sum():,} samples: no step "
                f"could be made for {options.lane_words()} under {bounds.words()}. "
                "Pass remainder='fill', or lower num_replicas or min_total."
            )
        found = fitting.uneven()
        if found is None or options.remainder == "error":
            raise fitting.refusal(even=found is not None)
        return bulk, found

    def _layout(self, key: int) -> tuple[Bulk, Batches]:
        # Where patterns repeat, classes are large, so that dealing alone would be fresh.
        found = self._attempts(
            key,
            self._batches,
            self._drops,
            1 if self._bulk.repeats.max(initial=1) > 1 else pinned.LAYOUT_ATTEMPTS,
        )
        return found or (self._bulk, stirred(self._bounds, self._rest, key))

    def _attempts(
        self, epoch_key: int, total: int, drops: int, attempts: int
    ) -> tuple[Bulk, Batches] | None:
        for attempt in range(attempts):
            key = derive(epoch_key, attempt)
            bulk = bulk_of(self._bounds, self._spare * 8**attempt, derive(key, "bulk"))
            if (batches := total - bulk.batches) <= 0:
                continue  # not pinned: no input is known whose tiles alone exceed the count
            if drops:
                found = dropped(self._bounds, bulk.rest, batches, drops, key)
            else:
                found = fitted(self._bounds, bulk.rest, batches, key)
            if found:
                return bulk, found
        return None


def filler_for(bounds: Bounds, schedule: Schedule) -> Ints:
    problem = bounds.problem
    alone = (bounds.load >= bounds.floors).all(axis=1) & (problem.counts > 0)
    if (alone & ~problem.over).any() or problem.over[problem.counts > 0].all():
        return problem.smallest_sample(alone)
    # No sample meets the floor by itself, so borrow the shortest real batch.
    batches = schedule.epoch(0).batches(0, schedule.steps, None)
    shortest = np.where(batches.counts, batches.counts, len(problem.samples) + 1).argmin()
    return batches.take(np.array([shortest])).members
