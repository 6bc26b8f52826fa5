"""Pack a buffer of samples into batches, in each loader worker.

This is a batch's second stage. A `BufferPacker` reads a buffer, plans it together with the samples
that waited from the one before, and yields this rank's batches. Each carries its `Turns`: what all
ranks' batches of that moment hold, and what it takes to plan the buffer again after a restart.

Words used here:

- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- A *filler* is a batch of loss weight 0, for a rank that has no *real* one. It repeats the *spare*,
  a small sample that is kept for this.
- A batch's *units* are what a loss may be divided by: its count of samples, and each size's total.
- The *held* samples are those planned together: a new buffer, and those that waited.
- The *ledger* records which samples of the shards are used. A *use* is one batch's entry in it.
- *News* are what else the ledger must hear of: the shards that ended, and the samples skipped.
- A *fixed count* is `global_batch_size`: each step has that many samples over all ranks.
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
from ._shard_reading import ShardMixer
from ._shards import Shards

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
        held: the samples to plan, counted from the start of the buffer before it, as bits.
        options: what they were planned under, where a restart may change that.
        digest: of their sizes and batches.
        contents: checksums of the first samples' fields, if their sizes are too alike to tell.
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

    The ranks are those that share out the buffer. Where each reads its own part, as with shards,
    `units`, `real` and `cost` therefore have one column, which is this rank's.

    Attributes:
        start: what it takes to plan their buffer again.
        first: the number in its buffer of the first of these turns.
        names: of the sizes.
        offsets: where this rank's batch of each turn lies in `indices` and `sizes`.
        indices, sizes: of this rank's samples. `sizes` has a row for each name.
        units: for each turn and rank, the batch's count of samples and its total of each size.
        real: for each turn and rank, whether the batch is no filler.
        cost: for each turn and rank.
        witness: checksums of the source's first samples, if all workers should see the same. It has
            nothing to do with the ledger's witnesses.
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
        """Return the data of one of these turns alone, which is less to send to another process."""
        span = self.span_of(number)
        turn = slice(number, number + 1)
        return dataclasses.replace(
            self,
            first=self.first + number,
            offsets=[0, span.stop - span.start],
            indices=self.indices[span],
            sizes=self.sizes[:, span],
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
        span = self.span_of(number)
        # The first size of each sample is enough to notice a changed shard.
        return UsedSamples(self.indices[span], self.sizes[0, span], self._news_of(number))

    def _news_of(self, number: int) -> ShardUpdates:
        """Return the ledger's updates that go with a turn. Only a buffer's first turn has any."""
        return _NO_NEWS if self.first + number else self.news


PackedBatch = tuple[Any, Turns, int]
"""A batch, its `Turns`, and the number of its turn in those.

It is a plain tuple, since `zip` makes those much faster than named ones.
"""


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
        """The position of the smallest sample, as an array of one."""
        return np.array([self.sizes.sum(axis=0).argmin()])

    def take(self, which: Ints) -> "BufferedSamples":
        """Return the samples at these positions."""
        samples = [*map(self.samples.__getitem__, which.tolist())]
        return BufferedSamples(
            samples, self.sizes[:, which], self.numbers[which], self.indices[which]
        )

    def joined(self, later: "BufferedSamples") -> "BufferedSamples":
        """Return these samples followed by the later ones."""
        if not self.samples:
            return later
        return BufferedSamples(
            self.samples + later.samples,
            np.hstack((self.sizes, later.sizes)),
            np.hstack((self.numbers, later.numbers)),
            np.hstack((self.indices, later.indices)),
        )


NO_SAMPLES = BufferedSamples(
    [], np.empty((0, 0), np.int64), np.empty(0, np.int64), np.empty(0, np.int64)
)


@dataclasses.dataclass
class TurnMaker:
    """Turns one worker's plans into this rank's batches, each with its `Turns`.

    Attributes:
        ranks: how many share out the batches of a plan.
        rank: which of those this one is.
        names, witness, opening, news: as in `Turns`. The packer fills them in as it reads.
    """

    worker: int
    ranks: int
    rank: int
    names: tuple[str, ...] = ()
    witness: FirstSamples | None = None
    opening: int | None = None
    news: ShardUpdates = dataclasses.field(default_factory=ShardUpdates)

    def items(
        self, held: BufferedSamples, plan: BufferPlan, start: BufferStart
    ) -> Iterator[PackedBatch]:
        """Return this rank's batches of a buffer. A filler holds the smallest sample."""
        ranks, batches = self.ranks, plan.batches
        # The plan lists its batches turn by turn, and in each turn rank by rank.
        real = batches.counts > 0
        if not len(real):
            return iter(())
        if not real.all():  # put the smallest sample into each empty batch
            members = np.insert(batches.members, batches.offsets[:-1][~real], held.smallest)
            batches = Batches(members, np.append(0, np.maximum(batches.counts, 1).cumsum()))
        # Work out all ranks' units: each batch's count of samples, then its total of each size.
        totals = batches.reduce(np.add, held.sizes[:, batches.members])  # by size and batch
        units_by_batch = np.vstack([batches.counts, totals]).T
        units = units_by_batch.reshape(-1, ranks, 1 + len(totals))  # by turn, rank and unit
        # Pick out this rank's batch of each turn. `edges` says where each lies in `of_rank`.
        members, offsets = batches.take(np.arange(self.rank, len(real), ranks))
        of_rank = held.take(members)
        edges = offsets.tolist()
        cost = plan.cost.reshape(-1, ranks)  # by turn and rank
        turns = self._turns(of_rank, start, edges, units, real.reshape(-1, ranks), cost)
        self.news = ShardUpdates()  # `turns` carries them now
        # `map` and `zip` cut out the batches without running any Python code for each.
        lists = map(of_rank.samples.__getitem__, map(slice, edges, edges[1:]))
        return zip(lists, itertools.repeat(turns), itertools.count())

    def spare(self, held: BufferedSamples, start: BufferStart) -> PackedBatch:
        """Return the smallest sample as a batch, in a turn in which every rank has a filler."""
        one = held.take(held.smallest)
        ranks = self.ranks
        units_of_one = np.append(1, one.sizes)  # a count of 1, then the sample's sizes
        units = np.tile(units_of_one, (1, ranks, 1))  # by turn, rank and unit
        real = np.zeros((1, ranks), np.bool_)
        cost = np.zeros((1, ranks), np.int64)
        turns = self._turns(one, start, offsets=[0, 1], units=units, real=real, cost=cost)
        return one.samples, dataclasses.replace(turns, news=ShardUpdates()), 0

    def _turns(
        self,
        of_rank: BufferedSamples,
        start: BufferStart,
        offsets: list[int],
        units: Ints,
        real: Ints,
        cost: Ints,
    ) -> Turns:
        """Return the `Turns` of a whole buffer, with what is known of the worker."""
        return Turns(
            worker=self.worker,
            start=start,
            first=0,
            names=self.names,
            offsets=offsets,
            indices=of_rank.indices,
            sizes=of_rank.sizes,
            units=units,
            real=real,
            cost=cost,
            witness=self.witness,
            opening=self.opening,
            news=self.news,
        )


def _as_bits(numbers: Ints) -> bytes:
    """Return a set of small numbers as compressed bits, so few that they can go with a batch."""
    return zlib.compress(np.packbits(np.bincount(numbers) > 0).tobytes())


def _from_bits(bits: bytes) -> Ints:
    """Return the numbers that `_as_bits` stored, in ascending order."""
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8)))


class BufferPacker:
    """Reads, plans and packs one worker's samples in one pass. Without workers there is one."""

    def __init__(self, recipe: Recipe, worker: int, workers: int) -> None:
        self._recipe, self._worker, self._workers = recipe, worker, workers
        self._measurer = BufferMeasurer(recipe.measure, recipe.calibration, self._place_of)
        self._planner: BufferPlanner | None = None
        # Under a fixed count, the samples are shared out among the ranks only later.
        if recipe.step_samples:
            self._maker = TurnMaker(worker, ranks=1, rank=0)
        else:
            self._maker = TurnMaker(worker, recipe.ranks_per_part, recipe.rank_in_part)
        self._reading: SourcePass | ShardMixer
        self._spare: PackedBatch | None = None
        self._length = self._skipped = self._skipped_in_a_row = 0
        self._newly_skipped: list[int] = []  # indices that the next batch tells the ledger of
        # Of a source that gives all to every worker, each keeps every n-th sample.
        self._first = 0 if recipe.source.splits_workers else worker
        self._stride = 1 if recipe.source.splits_workers else workers

    def items(self, position: WorkerPosition) -> Iterator[PackedBatch | EndOfWorker]:
        """Yield this worker's batches for this rank from a position on, then an `EndOfWorker`.

        Each round reads a buffer, plans it with the samples that waited, and yields its batches.
        After a restart, the first round plans the saved buffer again, and passes over the turns
        that were served.
        """
        resumed, served = position or (None, 0)
        number = resumed.buffer if resumed else 0  # of the buffer
        with random_state_kept():
            state_before = self._open(resumed)
        # A restart reads the buffer before its own too, since samples of that one were waiting.
        held = self._read(number - 1) if number else NO_SAMPLES
        while True:
            # The next buffer's `BufferStart` keeps this state. None stands for the source's start.
            state_now = self._reading.state() if number else None
            # Read a buffer, and hold its samples together with those that waited.
            new = self._read(number)
            is_last = len(new.samples) < self._recipe.buffer
            if resumed:
                held, served = self._after_restart(held.joined(new), resumed, served, is_last)
            else:
                held = held.joined(self._without_oversize(new))
            del new  # so that samples are freed once they are served
            if held.samples:
                assert self._planner is not None
                # The ledger hears of skipped samples with the next batch.
                skipped = ShardUpdates(skipped=tuple(self._newly_skipped))
                self._newly_skipped = []
                self._maker.news = self._maker.news.joined(skipped)
                # Plan them, yield the batches not yet served, and keep the samples that must wait.
                plan = self._planned(self._planner, held, number, is_last)
                start = self._buffer_start(number, state_before, held, plan)
                self._spare = self._maker.spare(held, start)
                yield from itertools.islice(self._maker.items(held, plan, start), served, None)
                held = held.take(plan.waiting)
            if is_last:
                break
            number += 1
            state_before = state_now
            resumed, served = None, 0
        # The source has ended.
        self._recipe.source.note_end()
        if self._skipped and self._recipe.rank_in_part == 0:
            _log.warning(f"evenbatch: {self._skipped:,} samples exceeded a cap and were left out")
        yield EndOfWorker(self._worker, self._spare, self._length, self._skipped)

    def _buffer_start(
        self, number: int, source_state: Any, held: BufferedSamples, plan: BufferPlan
    ) -> BufferStart:
        """Return what a restart needs to make this plan of a buffer again."""
        assert self._planner is not None
        recipe = self._recipe
        # Only a stream that all ranks read under a cap can go on with a buffer under other options.
        options_may_change = not (recipe.sharded or recipe.step_samples)
        return BufferStart(
            buffer=number,
            source=source_state,
            # Counted from the start of the buffer before, the numbers stay small.
            held=_as_bits(held.numbers - max(number - 1, 0) * recipe.buffer),
            options=self._planner.options if options_may_change else None,
            digest=_digest(held, plan),
            contents=_contents_unless_sizes_tell(held.samples, held.sizes),
        )

    def _open(self, start: BufferStart | None) -> Any:
        """Bring the source to the buffer before that of `start`, and return its state there.

        It begins the pass, and sets `_reading`. Without a `start`, or in the first buffer, the
        source stays at its beginning. The result is None there, and for a source without a state.
        """
        recipe = self._recipe
        # Open the source, at its own saved state if it can use one.
        state = start.source if start and not recipe.source.why_no_state else None
        if isinstance(recipe.source, Shards):
            self._reading = ShardMixer(recipe, self._worker, self._workers, state, self._measurer)
        else:
            pass_seed = PassSeed(
                recipe.epoch,
                key=recipe.source_key("libraries", recipe.pass_seed),
                rank=recipe.rank if recipe.sharded else 0,
                worker=self._worker if recipe.source.splits_workers else 0,
            )
            self._reading = recipe.source.open(pass_seed, state, self._seeds("open"))
            recipe.check_split(self._reading.splits_ranks)  # a function shows its source only now
        if start is None or start.buffer == 0:
            return None
        if state is None:  # the source cannot seek, so read the earlier buffers and keep nothing
            earlier_buffers = start.buffer - 1
            count = recipe.buffer * self._stride
            for number in range(earlier_buffers):
                # It keeps those from the `count`-th on, which is none.
                self._reading.take(count, self._seeds(number), count)
            state = self._reading.state() if earlier_buffers else None
        return state

    def _read(self, number: int) -> BufferedSamples:
        """Read and measure the buffer of this number, which must be the source's next.

        The first buffer also serves to notice a source that is used up, to make the digest by which
        ranks are compared, and to make the planner, which needs the names of the sizes.
        """
        recipe = self._recipe
        samples = self._next_samples(number)
        # A worker's or a rank's own part may well be empty in one epoch and not in another.
        is_a_part = recipe.source.splits_workers or (recipe.sharded and recipe.ranks > 1)
        if number == 0 and not is_a_part:
            assert isinstance(recipe.source, IterableSource)
            recipe.source.check_not_used_up(len(samples))
        # Give each sample its number in this worker, and the index that users see.
        numbers = np.arange(len(samples), dtype=np.int64) + number * recipe.buffer
        if isinstance(self._reading, ShardMixer):
            indices = self._reading.indices
            self._maker.news = self._maker.news.joined(self._reading.news())
        else:  # the workers' numbers are interleaved, so that no two samples have one index
            indices = self._among_ranks(numbers * self._workers + self._worker)
        self._length = max(self._length, int(indices.max(initial=-1)) + 1)
        sizes = self._measurer.sizes_of(samples, indices)
        # `sizes` is by size and sample. Its digest tells ranks apart only if the first size varies.
        if number == 0 and len(np.unique(sizes[:1])) >= _TELLING_SIZES:
            self._maker.opening = _crc(sizes)
        if samples and self._planner is None:
            self._maker.names = self._measurer.all_names
            self._planner = recipe.planner(self._measurer.all_names)
        return BufferedSamples(samples, sizes, numbers, indices)

    def _next_samples(self, number: int) -> list[Any]:
        """Return this worker's samples of the next buffer, which has this number.

        Where all workers read the whole source, the first buffer also gives the `FirstSamples` by
        which they are compared.
        """
        first, stride = self._first, self._stride
        count = self._recipe.buffer * stride
        seeds = self._seeds(number)
        # Later buffers need no comparison, nor does a worker that keeps all that it reads.
        if number > 0 or stride == 1 or isinstance(self._reading, ShardMixer):
            with random_state_kept():
                return self._reading.take(count, seeds, first, stride)
        # The head is the source's first samples, of all workers' shares, so each has the same.
        head_length = stride * min(ceil_div(_WITNESSES, stride), self._recipe.buffer)
        with random_state_kept():
            samples, head = self._reading.take_with_head(count, seeds, first, stride, head_length)
        sizes = self._measurer.sizes_of(head, self._among_ranks(np.arange(head_length)))
        self._maker.witness = FirstSamples(_crc(sizes), _contents_unless_sizes_tell(head, sizes))
        return samples

    def _among_ranks(self, indices: Ints) -> Ints:
        """Return this rank's indices interleaved with the other parts', to keep them distinct."""
        recipe = self._recipe
        return indices * recipe.ranks + recipe.rank if recipe.sharded else indices

    def _place_of(self, index: int) -> str:
        """Say where the source has the sample of this index.

        This is for error messages. It undoes the interleaving of the parts' indices.
        """
        recipe = self._recipe
        if isinstance(recipe.source, Shards):
            return recipe.source.place_of(index)
        parts = recipe.ranks if recipe.sharded else 1
        if recipe.source.splits_workers:
            parts *= self._workers
        return f"position {index // parts:,} of the stream"

    def _without_oversize(self, held: BufferedSamples) -> BufferedSamples:
        """Return the samples to plan: those over a cap stay, go or raise, as `oversize` says.

        Skipped samples are counted, and with shards noted for the ledger. Too many in a row raise
        `PlanError` as well, since an endless source of them would never give a batch.
        """
        if not held.samples or self._planner is None or self._planner.options.oversize == "alone":
            return held
        over = self._planner.over(held.sizes)  # for each sample, whether it exceeds a cap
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

    def _after_restart(
        self, both: BufferedSamples, start: BufferStart, served: int, is_last: bool
    ) -> tuple[BufferedSamples, int]:
        """Return the samples to plan after a restart, and how many of their turns are served.

        It plans the buffer as before, and raises `PlanError` if that gives other batches. If the
        options have changed since, only the unserved samples are returned, with 0 turns served.

        Args:
            both: all samples of the buffer of `start`, and of the one before it.
            served: the turns of that buffer that were served before the restart.
        """
        recipe = self._recipe
        # Pick out the samples that were held. Their stored numbers count from the buffer before.
        wanted = _from_bits(start.held)
        if start.buffer:
            wanted = wanted + (start.buffer - 1) * recipe.buffer
        else:  # in a state of format 1, these too count from a buffer before their own
            wanted = wanted % recipe.buffer
        held = both.take(np.flatnonzero(np.isin(both.numbers, wanted)))
        # Plan them as before. There is no plan if some are missing, or no longer fit the old caps.
        found_all = len(held.samples) == len(wanted)
        planner = self._planner_of(start) if found_all else None
        plan = None
        if planner and (recipe.step_samples or _accepts_all(planner, held)):
            plan = self._planned(planner, held, start.buffer, is_last)
        # Check that the samples and their batches are those of the saved run.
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
        if planner is self._planner:  # the options are as before
            return self._without_oversize(held), served
        # The options have changed, so the samples that were not served are planned afresh.
        assert start.options is not None
        self._spare = self._maker.spare(held, start)
        members, offsets = plan.batches
        served_batches = served * start.options.num_replicas
        unseen = np.append(members[offsets[served_batches] :], plan.waiting)
        return self._without_oversize(held.take(np.sort(unseen))), 0

    def _planner_of(self, start: BufferStart) -> BufferPlanner | None:
        """Return the planner that a buffer had before a restart, or None if it cannot be made.

        It is this run's own planner if the options are the same, or were not stored. It cannot be
        made if it capped a size that is no longer measured.
        """
        options, names = start.options, self._measurer.all_names
        if self._planner is None or options in (None, self._planner.options):
            return self._planner
        if options is None or not set(options.max_total or ()) <= set(names):
            return None
        return BufferPlanner(options, names, self._recipe.cost, self._recipe.communicates)

    def _planned(
        self, planner: BufferPlanner, held: BufferedSamples, number: int, is_last: bool
    ) -> BufferPlan:
        """Return the plan of a buffer, and warn if the first is too small to give full batches."""
        # How many samples are left from before this buffer. They stand first.
        waited = int(np.searchsorted(held.numbers, number * self._recipe.buffer))
        part = self._recipe.rank if self._recipe.sharded else 0
        key = self._recipe.key("plan", part, self._worker, number)
        plan = planner.plan(held.sizes, waited, key, is_last)
        ranks = 1 if self._recipe.step_samples else planner.options.num_replicas
        is_first_of_several = number == 0 and not is_last
        has_few_batches = len(plan.cost) < _LEAST_TURNS * ranks  # each batch has one cost
        if is_first_of_several and ranks > 1 and has_few_batches:
            warnings.warn(
                f"buffer={self._recipe.buffer:,} holds fewer than {_LEAST_TURNS} batches for each "
                f"of {ranks} ranks, so batches will not be full or even. Raise it tenfold.",
                stacklevel=2,
            )
        return plan

    def _seeds(self, purpose: int | str) -> Seeds:
        """Return seeds for Python, NumPy and torch, under which this worker reads the source.

        Workers that each read the whole source get the same, since they must see the same samples.
        """
        # The salt has a number for each generator. It is 0 unless the user passed `sharded=True`.
        of_python, of_numpy, of_torch = self._recipe.salt
        if worker_info():  # there torch has seeded the other two from its own
            of_python = of_numpy = of_torch
        part = self._worker if self._recipe.source.splits_workers else 0
        salts = of_python, of_numpy, of_torch
        return tuple(self._recipe.source_key(part, purpose, salt) for salt in salts)


def _accepts_all(planner: BufferPlanner, held: BufferedSamples) -> bool:
    """Return whether the planner can put each of these samples into a batch."""
    return planner.options.oversize == "alone" or not planner.over(held.sizes).any()


def _contents_unless_sizes_tell(samples: list[Any], sizes: Ints) -> tuple[int, ...]:
    """Return checksums of the first samples' fields, if another order might have the same sizes."""
    changes_of_size = np.count_nonzero(np.diff(sizes[:1]))
    if changes_of_size >= _TELLING_SIZES:
        return ()
    return varying_fields(samples[:_COMPARED_BY_CONTENT])


def _digest(held: BufferedSamples, plan: BufferPlan) -> int:
    """Return a checksum of a buffer's sizes and batches."""
    return _crc(held.sizes, *plan.batches)


def _crc(*arrays: Ints) -> int:
    """Return the CRC-32 of some arrays of integers, which is the same on every machine."""
    return zlib.crc32(b"".join(array.astype("<i8").tobytes() for array in arrays))
