"""One loader worker's batches: read a buffer, plan it with what waited, and serve this rank's."""

import itertools
import logging
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..planning import BufferPlan, BufferPlanner, Ints, Request, ceil_div
from ..support import PlanError
from ._measuring import Measurer
from ._recipe import Recipe
from ._source import Seeds, worker_info
from ._turns import NOTHING, End, Held, Item, Mark, Start, TurnMaker, bits_of, numbers_in

_WITNESSES = 32  # samples at the start that workers compare, where all read the same source
_TELLING_SIZES = 16  # with so many distinct sizes, two sources do not agree by chance
_LEAST_TURNS = 2  # that a buffer must hold, for batches to be full
_log = logging.getLogger("evenbatch")


class Reader:
    """One pass of one of `workers`. Without loader workers there is one."""

    def __init__(self, recipe: Recipe, worker: int, workers: int) -> None:
        self._recipe, self._worker, self._workers = recipe, worker, workers
        self._measurer = Measurer(recipe.measure)
        self._planner: BufferPlanner | None = None
        self._maker = TurnMaker(recipe, worker, workers)
        self._spare: Item | None = None
        self._skipped = 0
        # Of a source that gives all to every worker, each keeps every n-th sample.
        self._first, self._stride = (0, 1) if recipe.source.splits_workers else (worker, workers)

    def items(self, mark: Mark) -> Iterator[Item | End]:
        start, served = mark or (None, 0)
        number = start.buffer if start else 0
        held, source_before = self._opened(start)
        while True:
            source_now = self._reading.state() if number else None
            new = self._read(number)
            is_last = len(new.samples) < self._recipe.buffer
            held = held.joined(new if start else self._without_oversize(new))
            del new
            if start:
                held, served = self._rest(held, start, served, is_last)
            if held.samples:
                assert self._planner is not None
                plan = self._planned(self._planner, held, number, is_last)
                which = bits_of(held.numbers - (number - 1) * self._recipe.buffer)
                options, digest = self._planner.options, _digest(held, plan)
                now = Start(number, source_before, which, options, digest)
                self._spare = self._maker.spare(held, now)
                yield from itertools.islice(self._maker.items(held, plan, now), served, None)
                held = held.take(plan.waiting)
            if is_last:
                break
            number, source_before, start, served = number + 1, source_now, None, 0
        if self._skipped and self._recipe.seat == 0:
            _log.warning(f"evenbatch: {self._skipped:,} samples exceeded a cap and were left out")
        yield End(self._worker, self._spare)

    def _opened(self, start: Start | None) -> tuple[Held, Any]:
        """Bring the source to the start of a buffer. Returns the one before, and its state."""
        recipe, before = self._recipe, start.buffer - 1 if start else -1
        state = start.source if start and not recipe.source.why_no_state else None
        self._reading = recipe.source.open(recipe.epoch, state, self._seeds("open"))
        if before < 0:
            return NOTHING, None
        if state is None:
            count = recipe.buffer * self._stride
            for number in range(before):
                self._reading.take(count, self._seeds(number), count)
            state = self._reading.state() if before else None
        return self._read(before), state

    def _read(self, number: int) -> Held:
        recipe, stride = self._recipe, self._stride
        how = recipe.buffer * stride, self._seeds(number), self._first, stride
        if number or stride == 1:
            samples = self._reading.take(*how)
        else:
            noted = stride * min(ceil_div(_WITNESSES, stride), recipe.buffer)
            samples, head = self._reading.take_noting(*how, noted)
            self._maker.witness = _crc(self._measurer.sizes_of(head, range(noted)))
        first = number * recipe.buffer
        positions = range(first * stride + self._first, (first + recipe.buffer) * stride, stride)
        sizes = self._measurer.sizes_of(samples, positions)
        if not number and len(np.unique(sizes[:1])) >= _TELLING_SIZES:
            self._maker.opening = _crc(sizes)
        if samples and self._planner is None:
            self._maker.names = self._measurer.names
            self._planner = recipe.planner(self._measurer.names)
        return Held(samples, sizes, np.arange(first, first + len(samples), dtype=np.int64))

    def _without_oversize(self, held: Held) -> Held:
        if not held.samples or self._planner is None or self._planner.options.oversize == "alone":
            return held
        if not (over := self._planner.over(held.sizes)).any():
            return held
        options = self._planner.options
        if options.oversize == "error":
            first = int(over.argmax())
            sizes = dict(zip(self._planner.names, held.sizes[:, first].tolist(), strict=True))
            limit = f"max_total={self._recipe.packing['max_total']}"
            if isinstance(options.shapes, tuple):
                limit = f"the largest width, {options.shapes[-1]}"
            raise PlanError(
                f"The sample at position {held.numbers[first] * self._stride + self._first:,} of "
                f"the stream, with {sizes}, exceeds {limit}. Raise that, or pass "
                f"{Request(options).advice('oversize', 'alone', 'skip')}."
            )
        self._skipped += int(over.sum())
        return held.take(np.flatnonzero(~over))

    def _rest(self, both: Held, start: Start, served: int, is_last: bool) -> tuple[Held, int]:
        """What to plan after a restart, and its turns that are served already."""
        wanted = numbers_in(start.held) + (start.buffer - 1) * self._recipe.buffer
        held = both.take(np.flatnonzero(np.isin(both.numbers, wanted)))
        names, plan = self._measurer.names, None
        if len(held.samples) == len(wanted) and set(start.options.max_total or ()) <= set(names):
            planner = BufferPlanner(start.options, names, self._recipe.cost)
            if start.options.oversize == "alone" or not planner.over(held.sizes).any():
                plan = self._planned(planner, held, start.buffer, is_last)
        if plan is None or _digest(held, plan) != start.digest:
            raise PlanError(
                "The stream cannot be resumed exactly: its source does not give the samples that "
                "it gave before, or measure or cost has changed. Use the same data, with a seed "
                "for any shuffle of its own. If its state_dict is not exact, pass "
                "`lambda: source` as the source, which is then read from its start."
            )
        assert self._planner is not None
        if start.options == self._planner.options:
            return held, served
        self._spare = self._maker.spare(held, start)
        members, offsets = plan.batches
        unseen = np.append(members[offsets[served * start.options.num_replicas] :], plan.waiting)
        return self._without_oversize(held.take(np.sort(unseen))), 0

    def _planned(
        self, planner: BufferPlanner, held: Held, number: int, is_last: bool
    ) -> BufferPlan:
        waited = int(np.searchsorted(held.numbers, number * self._recipe.buffer))
        part = self._recipe.rank if self._recipe.sharded else 0
        key = self._recipe.key("plan", part, self._worker, number)
        plan = planner.plan(held.sizes, waited, key, is_last)
        each = planner.options.num_replicas
        if not number and not is_last and each > 1 and len(plan.cost) < _LEAST_TURNS * each:
            warnings.warn(
                f"buffer={self._recipe.buffer:,} holds fewer than {_LEAST_TURNS} batches for each "
                f"of {each} ranks, so batches will not be full or even. Raise it tenfold.",
                stacklevel=2,
            )
        return plan

    def _seeds(self, purpose: int | str) -> Seeds:
        """The same in all workers that must see the same samples."""
        salt = self._recipe.salt
        if worker_info():  # there torch has seeded all three from its own
            salt = salt[-1:] * len(salt)
        part = self._worker - self._first
        return tuple(self._recipe.source_key(part, purpose, own) for own in salt)


def _digest(held: Held, plan: BufferPlan) -> int:
    return _crc(held.sizes, *plan.batches)


def _crc(*arrays: Ints) -> int:
    return zlib.crc32(b"".join(array.astype("<i8").tobytes() for array in arrays))
