"""One loader worker's batches: read a buffer, plan it with what waited, and serve this rank's."""

import dataclasses
import itertools
import logging
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..planning import BufferPlan, BufferPlanner, Ints, Options, ceil_div
from ..support import PlanError
from ._measuring import Measurer
from ._recipe import Recipe
from ._source import Seeds, worker_info

_WITNESSES = 32  # samples at the start that workers compare, where all read the same source
_TELLING_SIZES = 16  # with so many distinct sizes, two sources do not agree by chance
_LEAST_TURNS = 2  # that a buffer must hold, for batches to be full
_log = logging.getLogger("evenbatch")


class Start(NamedTuple):
    """All that it takes to plan a buffer again.

    Attributes:
        buffer: its number, from 0 in each worker.
        source: the source's state before the buffer before it, if there is one.
        held: the samples to plan, counted from the start of the buffer before it.
        options: what they were planned under.
        digest: of their sizes and batches.
    """

    buffer: int
    source: Any
    held: Ints
    options: Options
    digest: int


Mark = tuple[Start, int] | None
"""How far a worker has got: a buffer and its turns that are served. None is the very start."""


@dataclasses.dataclass(frozen=True)
class Turns:
    """What is known of some turns of one buffer. A turn is one batch for each rank.

    Attributes:
        first: the number in its buffer of the first of these turns.
        offsets: where this rank's batch of each turn lies in `indices` and `sizes`.
        units: for each turn and rank, the batch's samples and its total of each size.
        real: for each turn and rank, whether the batch is no filler.
        cost: of this rank's batches.
        witness: a digest of the source's first samples, if all workers should see the same.
        opening: a digest of the sizes in the worker's first buffer, if they vary.
    """

    worker: int
    start: Start
    first: int
    names: tuple[str, ...]
    offsets: list[int]
    indices: Ints
    sizes: Ints
    units: Ints
    real: Ints
    cost: Ints
    witness: int | None
    opening: int | None

    def only(self, number: int) -> "Turns":
        """To send to another process."""
        own, turn = slice(*self.offsets[number : number + 2]), slice(number, number + 1)
        return dataclasses.replace(
            self,
            first=self.first + number,
            offsets=[0, own.stop - own.start],
            indices=self.indices[own],
            sizes=self.sizes[:, own],
            units=self.units[turn],
            real=self.real[turn],
            cost=self.cost[turn],
        )


Item = tuple[Any, Turns, int]
"""A batch, and which of these turns it belongs to."""


@dataclasses.dataclass(frozen=True)
class End:
    """A worker's last word: its smallest recent sample as a batch, to make fillers of."""

    worker: int
    spare: Item | None


class _Held(NamedTuple):
    """Samples in memory. `numbers` count those that this worker has read."""

    samples: list[Any]
    sizes: Ints
    numbers: Ints

    @property
    def smallest(self) -> Ints:
        """Where the smallest sample is, as an array of one."""
        return np.array([self.sizes.sum(axis=0).argmin()])

    def take(self, which: Ints) -> "_Held":
        samples = [*map(self.samples.__getitem__, which.tolist())]
        return _Held(samples, self.sizes[:, which], self.numbers[which])

    def joined(self, later: "_Held") -> "_Held":
        if not self.samples:
            return later
        sizes, numbers = (
            np.hstack([self.sizes, later.sizes]),
            np.append(self.numbers, later.numbers),
        )
        return _Held(self.samples + later.samples, sizes, numbers)


_NOTHING = _Held([], np.empty((0, 0), np.int64), np.empty(0, np.int64))


class Reader:
    """One pass of one of `workers`. Without loader workers there is one."""

    def __init__(self, recipe: Recipe, worker: int, workers: int) -> None:
        self._recipe, self._worker, self._workers = recipe, worker, workers
        self._measurer = Measurer(recipe.measure)
        self._planner: BufferPlanner | None = None
        self._witness: int | None = None
        self._opening: int | None = None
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
                offsets = held.numbers - (number - 1) * self._recipe.buffer
                now = Start(
                    number, source_before, offsets, self._planner.options, _digest(held, plan)
                )
                self._keep_spare(held, now)
                yield from itertools.islice(self._served(held, plan, now), served, None)
                held = held.take(plan.waiting)
            if is_last:
                break
            number, source_before, start, served = number + 1, source_now, None, 0
        if self._skipped and self._recipe.seat == 0:
            _log.warning(f"evenbatch: {self._skipped:,} samples exceeded a cap and were left out")
        yield End(self._worker, self._spare)

    def _opened(self, start: Start | None) -> tuple[_Held, Any]:
        """Bring the source to the start of a buffer. Returns the one before, and its state."""
        recipe, before = self._recipe, start.buffer - 1 if start else -1
        state = start.source if start and not recipe.source.why_no_state else None
        self._reading = recipe.source.open(recipe.epoch, state, self._seeds("open"))
        if before < 0:
            return _NOTHING, None
        if state is None:
            count = recipe.buffer * self._stride
            for number in range(before):
                self._reading.take(count, self._seeds(number), count)
            state = self._reading.state() if before else None
        return self._read(before), state

    def _read(self, number: int) -> _Held:
        recipe, stride = self._recipe, self._stride
        how = recipe.buffer * stride, self._seeds(number), self._first, stride
        if number or stride == 1:
            samples = self._reading.take(*how)
        else:
            noted = stride * min(ceil_div(_WITNESSES, stride), recipe.buffer)
            samples, head = self._reading.take_noting(*how, noted)
            self._witness = _crc(self._measurer.sizes_of(head, range(noted)))
        first = number * recipe.buffer
        positions = range(first * stride + self._first, (first + recipe.buffer) * stride, stride)
        sizes = self._measurer.sizes_of(samples, positions)
        if not number and len(np.unique(sizes[:1])) >= _TELLING_SIZES:
            self._opening = _crc(sizes)
        if samples and self._planner is None:
            self._planner = recipe.planner(self._measurer.names)
        return _Held(samples, sizes, np.arange(first, first + len(samples), dtype=np.int64))

    def _without_oversize(self, held: _Held) -> _Held:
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
            alone = (
                "" if options.shapes or options.rows else "oversize='alone' (one batch each) or "
            )
            raise PlanError(
                f"The sample at position {held.numbers[first] * self._stride + self._first:,} of "
                f"the stream, with {sizes}, exceeds {limit}. Raise that, or pass {alone}"
                "oversize='skip' (left out)."
            )
        self._skipped += int(over.sum())
        return held.take(np.flatnonzero(~over))

    def _rest(self, both: _Held, start: Start, served: int, is_last: bool) -> tuple[_Held, int]:
        """What to plan after a restart, and its turns that are served already."""
        wanted = start.held + (start.buffer - 1) * self._recipe.buffer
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
        self._keep_spare(held, start)
        members, offsets = plan.batches
        unseen = np.append(members[offsets[served * start.options.num_replicas] :], plan.waiting)
        return self._without_oversize(held.take(np.sort(unseen))), 0

    def _planned(
        self, planner: BufferPlanner, held: _Held, number: int, is_last: bool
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

    def _served(self, held: _Held, plan: BufferPlan, start: Start) -> Iterator[Item]:
        ranks, seat, batches = self._recipe.sharing, self._recipe.seat, plan.batches
        if not len(real := batches.counts > 0):
            return iter(())
        if not real.all():
            members = np.insert(batches.members, batches.offsets[:-1][~real], held.smallest)
            batches = type(batches)(members, np.append(0, np.maximum(batches.counts, 1).cumsum()))
        units = np.vstack([batches.counts, batches.reduce(np.add, held.sizes[:, batches.members])])
        members, offsets = batches.take(np.arange(seat, len(real), ranks))
        own, edges = held.take(members), offsets.tolist()
        tables = (
            units.T.reshape(-1, ranks, len(units)),
            real.reshape(-1, ranks),
            plan.cost[seat::ranks],
        )
        turns = self._turns(own, start, edges, *tables)
        lists = map(own.samples.__getitem__, map(slice, edges, edges[1:]))
        return zip(lists, itertools.repeat(turns), itertools.count())

    def _keep_spare(self, held: _Held, start: Start) -> None:
        one, ranks = held.take(held.smallest), self._recipe.sharing
        units, real = (
            np.tile(np.append(1, one.sizes), (1, ranks, 1)),
            np.zeros((1, ranks), np.bool_),
        )
        self._spare = (
            one.samples,
            self._turns(one, start, [0, 1], units, real, np.zeros(1, np.int64)),
            0,
        )

    def _turns(self, own: _Held, start: Start, offsets: list[int], *tables: Ints) -> Turns:
        # Where there are several sources, their positions are dealt in turn, to stay distinct.
        recipe, (units, real, cost) = self._recipe, tables
        indices = own.numbers * self._workers + self._worker
        if recipe.sharded:
            indices = indices * recipe.ranks + recipe.rank
        names = self._measurer.names
        return Turns(
            self._worker,
            start,
            0,
            names,
            offsets,
            indices,
            own.sizes,
            units,
            real,
            cost,
            self._witness,
            self._opening,
        )

    def _seeds(self, purpose: int | str) -> Seeds:
        """The same in all workers that must see the same samples."""
        salt = self._recipe.salt
        if worker_info():  # there torch has seeded all three from its own
            salt = salt[-1:] * len(salt)
        part = self._worker - self._first
        return tuple(self._recipe.key("read", part, purpose, own) for own in salt)


def _digest(held: _Held, plan: BufferPlan) -> int:
    return _crc(held.sizes, *plan.batches)


def _crc(*arrays: Ints) -> int:
    return zlib.crc32(b"".join(array.astype("<i8").tobytes() for array in arrays))
