"""The schedule under `max_total`, with chunks."""

import copy
import functools
from collections.abc import Callable

from ....support import PlanError
from ...base import Ints, ceil_div, derive, in_blocks, pinned
from ...inputs import Problem, ProblemBounds
from .._capped import filler_for
from .._listed import ListedEpoch
from .._schedule import NotFound
from ._packing import ChunkPacking, Missed
from ._readers import Readers, chunk_order, in_places, in_steps, matched
from ._run import packed_in_a_run, suits_a_run


class ChunkCappedSchedule:
    """Finds a number of batches that random orders of the chunks fit, then keeps to it."""

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        gives_up_sooner = problem.options.features.shortens_chunk_search
        nodes = pinned.POOL_NODES if gives_up_sooner else None
        self._problem, self._bounds = problem, ProblemBounds(problem, nodes)
        self._trial_bounds = copy.copy(self._bounds)
        # Even in a trial, an epoch that is asked for must have its batches.
        self._trial_bounds.is_trial, self._bounds.is_trial = True, False
        bounds, options, samples = self._bounds, problem.options, int(problem.counts.sum())
        step_batches, most = options.step_batches, bounds.most_batches()
        fewest = bounds.fewest(bounds.load, problem.counts)
        self.steps = steps or ceil_div(fewest + fewest // pinned.SPARE_CHUNK_BATCHES, step_batches)
        tries = pinned.STEP_COUNTS
        if gives_up_sooner and options.has_floor:  # each try lays out that many orders
            tries = pinned.FLOOR_LAYOUTS // (2 * pinned.CHUNK_ORDERS)
        for _ in range(tries):
            self._batches, self._drops = min(self.steps * step_batches, samples), 0
            if self._batches % step_batches and options.remainder == "drop":
                self._drops = samples % step_batches
                self._batches -= self._drops
            if not 0 < self._batches <= most:
                break
            self._readers = Readers.of(options, self._batches)
            try:
                self._first = self._probed(min(pinned.PROBED_CHUNK_SAMPLES // samples + 1, 4))
            except Missed as missed:
                self.steps += ceil_div(missed.batches, step_batches)
                continue
            self.steps = ceil_div(self._batches, step_batches)
            self.missing = self.steps * step_batches - self._batches
            if self.missing and options.remainder == "error":
                raise PlanError(
                    f"An equal share of the {samples:,} samples for {options.rank_words()} that "
                    "keeps to the chunks is not found. "
                    f"Pass {problem.request.advice('remainder', 'fill', 'uneven')}."
                )
            return
        raise NotFound

    def filler(self, epoch: int, step: int) -> Ints:
        return self._filler

    @functools.cached_property
    def _filler(self) -> Ints:
        return filler_for(self._bounds, self)

    def epoch(self, number: int) -> ListedEpoch:
        for attempt in range(2 * pinned.CHUNK_ORDERS * (number > 0)):
            try:
                return self._laid_out(derive(self._problem.key(number), attempt // 2), attempt % 2)
            except Missed:
                continue
        return self._first()

    def _probed(self, orders: int) -> Callable[[], ListedEpoch]:
        """Try this many orders of the chunks, and return a function that gives epoch 0.

        Raise `Missed` if any fails. Under a floor, where some do, it is enough that one works.
        """
        keys = [derive(self._problem.key(0), order) for order in range(pinned.CHUNK_ORDERS * 2)]
        if not self._bounds.has_floor:
            return [self._tried(key) for key in keys[:orders]][0]  # noqa: RUF015
        for key in keys[:-1]:
            try:
                return self._tried(key)
            except Missed:
                continue
        return self._tried(keys[-1])

    def _tried(self, key: int) -> Callable[[], ListedEpoch]:
        """Return a function that gives the epoch of this order, or raise `Missed`."""
        problem = self._problem
        if problem.is_large or problem.counts.sum() > pinned.PROBED_CHUNK_SAMPLES:
            epoch = self._laid_out(key, False)
            return lambda: epoch
        # A small input tries many orders and serves one, so they are only counted for now.
        self._packed(self._trial_bounds, *chunk_order(problem, self._drops, key), False, key)
        return functools.cache(lambda: self._laid_out(key, False))

    def _laid_out(self, key: int, greedy: int) -> ListedEpoch:
        """Return the epoch for the order of chunks that `key` gives, or raise `Missed`."""
        problem, readers = self._problem, self._readers
        order, ends = chunk_order(problem, self._drops, key)
        period = self._batches * (problem.options.in_memory or 1) // len(ends)
        priorities = readers.priorities(problem.options, period, True, key)
        if suits_a_run(self._bounds, self._batches) and (
            found := packed_in_a_run(self._bounds, order, ends, readers, key)
        ):
            made, cost, groups = found
            source = matched(groups, cost, priorities)
            return ListedEpoch(problem, made, in_places(problem, cost, groups, readers, source))
        made, groups = self._packed(self._bounds, order, ends, bool(greedy), key).made()
        return in_steps(problem, order, made, groups, readers, priorities)

    def _packed(
        self, bounds: ProblemBounds, order: Ints, ends: Ints, greedy: bool, key: int
    ) -> ChunkPacking:
        """Pack the samples in `order`, whose chunks stop at `ends`, or raise `Missed`."""
        classes_of = self._problem.samples.classes_of
        classes = in_blocks(len(order), len(bounds.load), lambda at: classes_of(order[at]))
        packing = ChunkPacking(bounds, classes, ends, self._batches, greedy, key)
        packing.run(self._readers.counts)
        return packing
