"""Pack a buffer of samples into batches, in each loader worker.

This is a batch's second stage. A `BufferPacker` reads a buffer, plans it together with the samples
that waited from the one before, and yields this rank's batches. Each carries its `Turns`: what all
ranks' batches of that moment hold, and what it takes to plan the buffer again after a restart.
"""

import dataclasses
import itertools
import logging
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..planning import Batches, BufferPlan, BufferPlanner, Ints, Options, ceil_div
from ..sizes import random_state_kept
from ..support import PlanError, may_be_same_samples, varying_fields
from ._libraries import PassSeed
from ._reading import BufferMeasurer, IterableSource, Seeds, SourcePass, worker_info
from ._recipe import Recipe
from ._shard_ledger import ShardUpdates, UsedSamples
from ._shards import ShardMixer, Shards

_WITNESSES = 32  # samples at the start that workers compare, where all read the same source
_TELLING_SIZES = 16  # with so many distinct sizes, two sources do not agree by chance
_COMPARED_BY_CONTENT = 16  # samples, where their sizes are too much alike
_MOST_SKIPPED = 1_000_000  # in a row. An endless source of such samples would never answer.
_LEAST_TURNS = 2  # that a buffer must hold, for batches to be full
_NO_NEWS = ShardUpdates()
_log = logging.getLogger("evenbatch")


class BufferStart(NamedTuple):
    """All that it takes to plan a buffer again.

    Attributes:
        buffer: its number, from 0 in each worker.
        source: the source's state before the buffer before it, if there is one.
        held: the samples to plan, counted from the start of the buffer before it, by `bits_of`.
        options: what they were planned under, where a restart may change that.
        digest: of their sizes and batches.
        contents: from `_contents_unless_sizes_tell`.
    """

    buffer: int
    source: Any
    held: bytes
    options: Options | None
    digest: int
    contents: tuple[int, ...] = ()


class FirstSamples(NamedTuple):
    """Checksums of a source's first samples, as one worker has read them."""

    sizes: int
    contents: Sequence[int]

    def check_same(self, other: "FirstSamples") -> None:
        """Raise `PlanError` if another worker has read other samples, or in another order."""
        if self.sizes != other.sizes or not may_be_same_samples(self.contents, other.contents):
            raise PlanError(
                "The loader's workers got different samples from the source, so sharing those "
                "out would lose some. Seed any shuffle or augmentation of its own; or, if it gives "
                "each worker its own part, pass splits_workers=True."
            )


WorkerPosition = tuple[BufferStart, int] | None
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
        witness: the source's first samples, if all workers should see the same.
        opening: a digest of the sizes in the worker's first buffer, if they vary.
        news: with shards, what goes into the ledger with the buffer's first turn.
    """

    worker: int
    start: BufferStart
    first: int
    names: tuple[str, ...]
    offsets: list[int]
    indices: Ints
    sizes: Ints
    units: Ints
    real: Ints
    cost: Ints
    witness: FirstSamples | None
    opening: int | None
    news: ShardUpdates = _NO_NEWS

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

    def use_of(self, number: int) -> UsedSamples:
        """Return the ledger's entry for this rank's batch of a turn."""
        own = self.span_of(number)
        return UsedSamples(self.indices[own], self.sizes[0, own], self._news_of(number))

    def _news_of(self, number: int) -> ShardUpdates:
        return _NO_NEWS if self.first + number else self.news


PackedBatch = tuple[Any, Turns, int]
"""A batch, and which of these turns it belongs to."""


@dataclasses.dataclass(frozen=True)
class EndOfWorker:
    """Marks the end of one worker's batches.

    Attributes:
        spare: its smallest recent sample as a batch, to make fillers of.
        length: one more than the highest index that it has read.
        skipped: how many samples it left out as too large.
    """

    worker: int
    spare: PackedBatch | None
    length: int
    skipped: int


class BufferedSamples(NamedTuple):
    """Samples in memory. `numbers` count those that this worker has read. Users see `indices`."""

    samples: list[Any]
    sizes: Ints
    numbers: Ints
    indices: Ints

    @property
    def smallest(self) -> Ints:
        """Where the smallest sample is, as an array of one."""
        return np.array([self.sizes.sum(axis=0).argmin()])

    def take(self, which: Ints) -> "BufferedSamples":
        samples = [*map(self.samples.__getitem__, which.tolist())]
        return BufferedSamples(
            samples, self.sizes[:, which], self.numbers[which], self.indices[which]
        )

    def joined(self, later: "BufferedSamples") -> "BufferedSamples":
        if not self.samples:
            return later
        tables = (np.hstack(pair) for pair in zip(self[1:], later[1:], strict=True))
        return BufferedSamples(self.samples + later.samples, *tables)


NO_SAMPLES = BufferedSamples(
    [], np.empty((0, 0), np.int64), np.empty(0, np.int64), np.empty(0, np.int64)
)


@dataclasses.dataclass
class TurnMaker:
    """For one worker, whose turns have a batch for each of `ranks`.

    Its last four fields are those of `Turns`, once they are known.
    """

    worker: int
    ranks: int
    seat: int
    names: tuple[str, ...] = ()
    witness: FirstSamples | None = None
    opening: int | None = None
    news: ShardUpdates = dataclasses.field(default_factory=ShardUpdates)

    def items(
        self, held: BufferedSamples, plan: BufferPlan, start: BufferStart
    ) -> Iterator[PackedBatch]:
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
        self.news = ShardUpdates()
        lists = map(own.samples.__getitem__, map(slice, edges, edges[1:]))
        return zip(lists, itertools.repeat(turns), itertools.count())

    def spare(self, held: BufferedSamples, start: BufferStart) -> PackedBatch:
        """A turn in which every rank has a filler."""
        one, ranks = held.take(held.smallest), self.ranks
        units = np.tile(np.append(1, one.sizes), (1, ranks, 1))
        real, cost = np.zeros((1, ranks), np.bool_), np.zeros((1, ranks), np.int64)
        turns = self._turns(one, start, [0, 1], units, real, cost)
        return one.samples, dataclasses.replace(turns, news=ShardUpdates()), 0

    def _turns(
        self,
        own: BufferedSamples,
        start: BufferStart,
        offsets: list[int],
        units: Ints,
        real: Ints,
        cost: Ints,
    ) -> Turns:
        of_batches = offsets, own.indices, own.sizes, units, real, cost
        of_worker = self.witness, self.opening, self.news
        return Turns(self.worker, start, 0, self.names, *of_batches, *of_worker)


def bits_of(numbers: Ints) -> bytes:
    """A set of small numbers, in so few bytes that it can go with every batch."""
    return zlib.compress(np.packbits(np.bincount(numbers) > 0).tobytes())


def numbers_in(bits: bytes) -> Ints:
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8)))


class BufferPacker:
    """One pass of one of `workers`. Without loader workers there is one."""

    def __init__(self, recipe: Recipe, worker: int, workers: int) -> None:
        self._recipe, self._worker, self._workers = recipe, worker, workers
        self._measurer = BufferMeasurer(recipe.measure, recipe.calibration, self._place_of)
        self._planner: BufferPlanner | None = None
        # Under a fixed count, the samples are shared out among the ranks only later.
        ranks, seat = (1, 0) if recipe.step_samples else (recipe.sharing, recipe.seat)
        self._maker = TurnMaker(worker, ranks, seat)
        self._reading: SourcePass | ShardMixer
        self._spare: PackedBatch | None = None
        self._length = self._skipped = self._skipped_in_a_row = 0
        self._newly_skipped: list[int] = []  # indices that the next batch tells the ledger of
        # Of a source that gives all to every worker, each keeps every n-th sample.
        self._first, self._stride = (0, 1) if recipe.source.splits_workers else (worker, workers)

    def items(self, mark: WorkerPosition) -> Iterator[PackedBatch | EndOfWorker]:
        start, served = mark or (None, 0)
        number = start.buffer if start else 0
        with random_state_kept():
            source_before = self._open(start)
        held = self._read(number - 1) if number else NO_SAMPLES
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
                skipped, self._newly_skipped = tuple(self._newly_skipped), []
                self._maker.news = self._maker.news.joined(ShardUpdates(skipped=skipped))
                plan = self._planned(self._planner, held, number, is_last)
                which = bits_of(held.numbers - max(number - 1, 0) * self._recipe.buffer)
                # Only a stream that all ranks read under a cap is ever planned under two sets.
                may_change = not (self._recipe.sharded or self._recipe.step_samples)
                options = self._planner.options if may_change else None
                contents = _contents_unless_sizes_tell(held.samples, held.sizes)
                now = BufferStart(
                    number, source_before, which, options, _digest(held, plan), contents
                )
                self._spare = self._maker.spare(held, now)
                yield from itertools.islice(self._maker.items(held, plan, now), served, None)
                held = held.take(plan.waiting)
            if is_last:
                break
            number, source_before, start, served = number + 1, source_now, None, 0
        self._recipe.source.note_end()
        if self._skipped and self._recipe.seat == 0:
            _log.warning(f"evenbatch: {self._skipped:,} samples exceeded a cap and were left out")
        yield EndOfWorker(self._worker, self._spare, self._length, self._skipped)

    def _open(self, start: BufferStart | None) -> Any:
        """Bring the source to the buffer before that of `start`, and return its state there."""
        recipe, before = self._recipe, start.buffer - 1 if start else -1
        state = start.source if start and not recipe.source.why_no_state else None
        if isinstance(recipe.source, Shards):
            self._reading = ShardMixer(recipe, self._worker, self._workers, state, self._measurer)
        else:
            rank, part = recipe.rank - recipe.seat, self._worker - self._first
            pass_seed = PassSeed(
                recipe.epoch, recipe.source_key("libraries", recipe.pass_seed), rank, part
            )
            self._reading = recipe.source.open(pass_seed, state, self._seeds("open"))
            recipe.check_split(self._reading.splits_ranks)  # a function shows its source only now
        if before < 0:
            return None
        if state is None:
            count = recipe.buffer * self._stride
            for number in range(before):
                self._reading.take(count, self._seeds(number), count)
            state = self._reading.state() if before else None
        return state

    def _read(self, number: int) -> BufferedSamples:
        recipe, stride = self._recipe, self._stride
        how = recipe.buffer * stride, self._seeds(number), self._first, stride
        if number or stride == 1 or isinstance(self._reading, ShardMixer):
            with random_state_kept():
                samples = self._reading.take(*how)
        else:
            noted = stride * min(ceil_div(_WITNESSES, stride), recipe.buffer)
            with random_state_kept():
                samples, head = self._reading.take_noting(*how, noted)
            sizes = self._measurer.sizes_of(head, self._among_ranks(np.arange(noted)))
            self._maker.witness = FirstSamples(
                _crc(sizes), _contents_unless_sizes_tell(head, sizes)
            )
        # A worker's or a rank's own part may well be empty in one epoch and not in another.
        if not (number or recipe.source.splits_workers or (recipe.sharded and recipe.ranks > 1)):
            assert isinstance(recipe.source, IterableSource)
            recipe.source.check_not_used_up(len(samples))
        numbers = np.arange(len(samples), dtype=np.int64) + number * recipe.buffer
        if isinstance(self._reading, ShardMixer):
            indices = self._reading.indices
            self._maker.news = self._maker.news.joined(self._reading.news())
        else:  # the positions of several sources are dealt in turn, to stay distinct
            indices = self._among_ranks(numbers * self._workers + self._worker)
        self._length = max(self._length, int(indices.max(initial=-1)) + 1)
        sizes = self._measurer.sizes_of(samples, indices)
        if not number and len(np.unique(sizes[:1])) >= _TELLING_SIZES:
            self._maker.opening = _crc(sizes)
        if samples and self._planner is None:
            self._maker.names = self._measurer.all_names
            self._planner = recipe.planner(self._measurer.all_names)
        return BufferedSamples(samples, sizes, numbers, indices)

    def _among_ranks(self, indices: Ints) -> Ints:
        recipe = self._recipe
        return indices * recipe.ranks + recipe.rank if recipe.sharded else indices

    def _place_of(self, index: int) -> str:
        """Say where the source has the sample of this index."""
        recipe = self._recipe
        if isinstance(recipe.source, Shards):
            return recipe.source.place_of(index)
        parts = (recipe.ranks if recipe.sharded else 1) * self._workers // self._stride
        return f"position {index // parts:,} of the stream"

    def _without_oversize(self, held: BufferedSamples) -> BufferedSamples:
        if not held.samples or self._planner is None or self._planner.options.oversize == "alone":
            return held
        over = self._planner.over(held.sizes)
        self._skipped_in_a_row = self._skipped_in_a_row + len(over) if over.all() else 0
        if not over.any():
            return held
        if self._planner.options.oversize == "error":
            first = int(over.argmax())
            place = self._place_of(held.indices[first])
            raise self._recipe.oversize_error(self._planner.names, held.sizes[:, first], place)
        if self._skipped_in_a_row > _MOST_SKIPPED:
            raise PlanError(
                f"More than {_MOST_SKIPPED:,} samples in a row exceed the cap, up to "
                f"{self._place_of(held.indices[-1])}, which is the limit for oversize='skip'. "
                "Raise max_total, or filter those samples out in the source."
            )
        self._skipped += int(over.sum())
        if self._recipe.has_shards:
            self._newly_skipped += held.indices[over].tolist()
        return held.take(np.flatnonzero(~over))

    def _rest(
        self, both: BufferedSamples, start: BufferStart, served: int, is_last: bool
    ) -> tuple[BufferedSamples, int]:
        """What to plan after a restart, and its turns that are served already."""
        recipe, wanted = self._recipe, numbers_in(start.held)
        # In a state of format 1, those of the first buffer count from a buffer before it too.
        wanted = (
            wanted + (start.buffer - 1) * recipe.buffer if start.buffer else wanted % recipe.buffer
        )
        held = both.take(np.flatnonzero(np.isin(both.numbers, wanted)))
        planner = self._planner_of(start) if len(held.samples) == len(wanted) else None
        plan = None
        if planner and (recipe.step_samples or _takes(planner, held)):
            plan = self._planned(planner, held, start.buffer, is_last)
        contents = _contents_unless_sizes_tell(held.samples, held.sizes)
        has_same_plan = plan is not None and _digest(held, plan) == start.digest
        if plan is None or not has_same_plan or not may_be_same_samples(contents, start.contents):
            raise PlanError(
                "The stream cannot be resumed exactly: its source does not give the samples that "
                "it gave before, or measure or cost has changed. Use the same data, with a seed "
                "for any shuffle or augmentation of its own, made anew from the epoch in a method "
                "set_epoch. If its state_dict is not exact, pass "
                "`lambda: source` as the source, which is then read from its start."
            )
        if planner is self._planner:
            return self._without_oversize(held), served
        assert start.options is not None
        self._spare = self._maker.spare(held, start)
        members, offsets = plan.batches
        unseen = np.append(members[offsets[served * start.options.num_replicas] :], plan.waiting)
        return self._without_oversize(held.take(np.sort(unseen))), 0

    def _planner_of(self, start: BufferStart) -> BufferPlanner | None:
        """Return the planner that a buffer had before a restart."""
        options, names = start.options, self._measurer.all_names
        if self._planner is None or options in (None, self._planner.options):
            return self._planner
        if options is None or not set(options.max_total or ()) <= set(names):
            return None
        return BufferPlanner(options, names, self._recipe.cost, self._recipe.communicates)

    def _planned(
        self, planner: BufferPlanner, held: BufferedSamples, number: int, is_last: bool
    ) -> BufferPlan:
        waited = int(np.searchsorted(held.numbers, number * self._recipe.buffer))
        part = self._recipe.rank if self._recipe.sharded else 0
        key = self._recipe.key("plan", part, self._worker, number)
        plan = planner.plan(held.sizes, waited, key, is_last)
        each = 1 if self._recipe.step_samples else planner.options.num_replicas
        if not number and not is_last and each > 1 and len(plan.cost) < _LEAST_TURNS * each:
            warnings.warn(
                f"buffer={self._recipe.buffer:,} holds fewer than {_LEAST_TURNS} batches for each "
                f"of {each} ranks, so batches will not be full or even. Raise it tenfold.",
                stacklevel=2,
            )
        return plan

    def _seeds(self, purpose: int | str) -> Seeds:
        """Return seeds for Python, NumPy and torch, under which this worker reads the source.

        Workers that each read the whole source get the same, since they must see the same samples.
        """
        of_python, of_numpy, of_torch = self._recipe.salt
        if worker_info():  # there torch has seeded the other two from its own
            of_python = of_numpy = of_torch
        part = self._worker if self._recipe.source.splits_workers else 0
        salts = of_python, of_numpy, of_torch
        return tuple(self._recipe.source_key(part, purpose, salt) for salt in salts)


def _takes(planner: BufferPlanner, held: BufferedSamples) -> bool:
    return planner.options.oversize == "alone" or not planner.over(held.sizes).any()


def _contents_unless_sizes_tell(samples: list[Any], sizes: Ints) -> tuple[int, ...]:
    """Return checksums of the first samples' fields, if another order might have the same sizes."""
    changes_of_size = np.count_nonzero(np.diff(sizes[:1]))
    if changes_of_size >= _TELLING_SIZES:
        return ()
    return varying_fields(samples[:_COMPARED_BY_CONTENT])


def _digest(held: BufferedSamples, plan: BufferPlan) -> int:
    return _crc(held.sizes, *plan.batches)


def _crc(*arrays: Ints) -> int:
    return zlib.crc32(b"".join(array.astype("<i8").tobytes() for array in arrays))
