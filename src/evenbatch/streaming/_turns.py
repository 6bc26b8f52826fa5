"""What a worker hands on: each batch, with what is known of it and of the worker's position."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..planning import Batches, BufferPlan, Ints, Options
from ._ledger import News, Use


class Start(NamedTuple):
    """All that it takes to plan a buffer again.

    Attributes:
        buffer: its number, from 0 in each worker.
        source: the source's state before the buffer before it, if there is one.
        held: the samples to plan, counted from the start of the buffer before it, by `bits_of`.
        options: what they were planned under, where a restart may change that.
        digest: of their sizes and batches.
    """

    buffer: int
    source: Any
    held: bytes
    options: Options | None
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
        cost: for each turn and rank.
        witness: a digest of the source's first samples, if all workers should see the same.
        opening: a digest of the sizes in the worker's first buffer, if they vary.
        news: with shards, what goes into the ledger with the buffer's first turn.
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
    news: News = News()  # noqa: RUF009

    def only(self, number: int) -> "Turns":
        """To send to another process."""
        own, turn = self.span_of(number), slice(number, number + 1)
        return dataclasses.replace(
            self,
            first=self.first + number,
            offsets=[0, own.stop - own.start],
            indices=self.indices[own],
            sizes=self.sizes[:, own],
            units=self.units[turn],
            real=self.real[turn],
            cost=self.cost[turn],
            news=self._news_of(number),
        )

    def span_of(self, number: int) -> slice:
        """Return where this rank's batch of a turn lies in `indices` and `sizes`."""
        return slice(*self.offsets[number : number + 2])

    def use_of(self, number: int) -> Use:
        """Return the ledger's entry for this rank's batch of a turn."""
        own = self.span_of(number)
        return Use(self.indices[own], int(self.sizes[0, own.start]), self._news_of(number))

    def _news_of(self, number: int) -> News:
        return News() if self.first + number else self.news


Item = tuple[Any, Turns, int]
"""A batch, and which of these turns it belongs to."""


@dataclasses.dataclass(frozen=True)
class End:
    """A worker's last word.

    Attributes:
        spare: its smallest recent sample as a batch, to make fillers of.
        length: one more than the highest index that it has read.
        skipped: how many samples it left out as too large.
    """

    worker: int
    spare: Item | None
    length: int
    skipped: int


class Held(NamedTuple):
    """Samples in memory. `numbers` count those that this worker has read. Users see `indices`."""

    samples: list[Any]
    sizes: Ints
    numbers: Ints
    indices: Ints

    @property
    def smallest(self) -> Ints:
        """Where the smallest sample is, as an array of one."""
        return np.array([self.sizes.sum(axis=0).argmin()])

    def take(self, which: Ints) -> "Held":
        samples = [*map(self.samples.__getitem__, which.tolist())]
        return Held(samples, self.sizes[:, which], self.numbers[which], self.indices[which])

    def joined(self, later: "Held") -> "Held":
        if not self.samples:
            return later
        tables = (np.hstack(pair) for pair in zip(self[1:], later[1:], strict=True))
        return Held(self.samples + later.samples, *tables)


NOTHING = Held([], np.empty((0, 0), np.int64), np.empty(0, np.int64), np.empty(0, np.int64))


@dataclasses.dataclass
class TurnMaker:
    """For one worker, whose turns have a batch for each of `ranks`.

    Its last four fields are those of `Turns`, once they are known.
    """

    worker: int
    ranks: int
    seat: int
    names: tuple[str, ...] = ()
    witness: int | None = None
    opening: int | None = None
    news: News = dataclasses.field(default_factory=News)

    def items(self, held: Held, plan: BufferPlan, start: Start) -> Iterator[Item]:
        """This rank's batches of a buffer. A filler is the smallest sample."""
        ranks, seat, batches = self.ranks, self.seat, plan.batches
        if not len(real := batches.counts > 0):
            return iter(())
        if not real.all():
            members = np.insert(batches.members, batches.offsets[:-1][~real], held.smallest)
            batches = Batches(members, np.append(0, np.maximum(batches.counts, 1).cumsum()))
        totals = batches.reduce(np.add, held.sizes[:, batches.members])
        units = np.vstack([batches.counts, totals]).T.reshape(-1, ranks, 1 + len(totals))
        members, offsets = batches.take(np.arange(seat, len(real), ranks))
        own, edges, cost = held.take(members), offsets.tolist(), plan.cost.reshape(-1, ranks)
        turns = self._turns(own, start, edges, units, real.reshape(-1, ranks), cost)
        self.news = News()
        lists = map(own.samples.__getitem__, map(slice, edges, edges[1:]))
        return zip(lists, itertools.repeat(turns), itertools.count())

    def spare(self, held: Held, start: Start) -> Item:
        """A turn in which every rank has a filler."""
        one, ranks = held.take(held.smallest), self.ranks
        units = np.tile(np.append(1, one.sizes), (1, ranks, 1))
        real, cost = np.zeros((1, ranks), np.bool_), np.zeros((1, ranks), np.int64)
        turns = self._turns(one, start, [0, 1], units, real, cost)
        return one.samples, dataclasses.replace(turns, news=News()), 0

    def _turns(
        self, own: Held, start: Start, offsets: list[int], units: Ints, real: Ints, cost: Ints
    ) -> Turns:
        of_batches = offsets, own.indices, own.sizes, units, real, cost
        of_worker = self.witness, self.opening, self.news
        return Turns(self.worker, start, 0, self.names, *of_batches, *of_worker)


def bits_of(numbers: Ints) -> bytes:
    """A set of small numbers, in so few bytes that it can go with every batch."""
    return zlib.compress(np.packbits(np.bincount(numbers) > 0).tobytes())


def numbers_in(bits: bytes) -> Ints:
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8)))
