"""The schedule under `max_total`: lay out classes into batches, anew in each epoch."""

import numpy as np

from .._errors import PlanError
from ._arrays import Batches, Ints, ceil_div, join
from ._bounds import Bounds
from ._bulk import Bulk, bulk_of
from ._dealing import DealtEpoch
from ._fitting import Fitting, dropped, fitted, stirred
from ._problem import Problem
from ._random import derive

_ATTEMPTS = 3


class CappedSchedule:
    """The first layout fixes the number of batches, and stands by for epochs that miss it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._bounds = Bounds(problem)
        lanes = problem.options.lanes
        self._spare = 4 * lanes
        bulk, self._rest = self._first_layout()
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

    def filler(self) -> Ints:
        problem, bounds = self._problem, self._bounds
        alone = (bounds.load >= bounds.floors).all(axis=1) & (problem.counts > 0)
        if (alone & ~problem.over).any() or problem.over[problem.counts > 0].all():
            return np.array([problem.smallest_sample(alone)], np.int64)
        # No sample meets the floor by itself, so borrow the shortest real batch.
        batches = self.epoch(0).batches(0, self.steps, None)
        shortest = np.where(batches.counts, batches.counts, len(problem.samples) + 1).argmin()
        return batches.take(np.array([shortest])).members

    def _first_layout(self) -> tuple[Bulk, Batches]:
        problem, bounds, options = self._problem, self._bounds, self._problem.options
        key = problem.key(0)
        fewest = bounds.fewest(bounds.load, problem.counts)
        most = bounds.most(bounds.load, problem.counts)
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

    def _layout(self, epoch_key: int) -> tuple[Bulk, Batches]:
        bounds = self._bounds
        # With a bulk, classes are large, so that dealing alone would be fresh.
        for attempt in range(1 if self._bulk.batches else _ATTEMPTS):
            key = derive(epoch_key, attempt)
            bulk = bulk_of(bounds, self._spare, derive(key, "bulk"))
            batches = self._batches - bulk.batches
            if self._drops:
                found = (
                    dropped(bounds, bulk.rest, batches, self._drops, key) if batches > 0 else None
                )
            else:
                found = fitted(bounds, bulk.rest, batches, key)
            if found:
                return bulk, found
        return self._bulk, stirred(bounds, self._rest, epoch_key)
