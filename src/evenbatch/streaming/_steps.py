"""Make steps of the workers' batches.

This is a batch's third stage. `WorkerMerger` takes the workers round robin, and `steps_alone`
groups their batches, where no rank needs to hear from another. `_steps_together` and
`_counted_steps` do that where ranks must agree first, and under a fixed count.

Words used here:

- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- An *item* is `(batch, turns, number)`: the batch is described by row `number` of its `Turns`.
- A *filler* is a batch of loss weight 0, for a rank that has no *real* one. It repeats the *spare*,
  a small sample that is kept for this.
- A batch's *units* are what a loss may be divided by: its count of samples, and each size's total.
- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- Ranks *communicate* if there are several, each reads its own part, and they must take equally many
  steps (`remainder` is not "uneven"). They then *exchange* messages to agree on the steps.
- The *ledger* records which samples of the shards are used. A *use* is one batch's entry in it.
"""

import collections
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..planning import Ints
from ._packing import EndOfWorker, FirstSamples, PackedBatch
from ._position import StreamPosition, WorkerPositions
from ._recipe import Recipe
from ._shard_ledger import UsedSamples


class WorkerMerger:
    """Takes the batches of a rank's workers round robin, in whatever order they arrive.

    Args:
        items: what all the workers yield in one pass.
        positions: where they began.
    """

    def __init__(
        self, items: Iterator[PackedBatch | EndOfWorker], positions: WorkerPositions
    ) -> None:
        self._items = items
        self._positions = list(positions.workers)
        self._next_worker = positions.turn
        self._salt = positions.salt
        self._queues: list[collections.deque[PackedBatch]] = [
            collections.deque() for _ in positions.workers
        ]
        self._ends: dict[int, EndOfWorker] = {}
        self._witness: FirstSamples | None = None

    @property
    def positions(self) -> WorkerPositions:
        """The workers' positions after the batches that were taken."""
        return WorkerPositions(tuple(self._positions), self._next_worker, self._salt)

    @property
    def spare(self) -> PackedBatch | None:
        """A batch of one sample, to make fillers of. It is final once `take` has run out."""
        return next((end.spare for _, end in sorted(self._ends.items()) if end.spare), None)

    def take(self) -> PackedBatch | None:
        """Return the next batch, or None if every worker has run out.

        It comes from the next worker that has one, and moves that worker's position past it. Items
        of other workers that arrive meanwhile are queued.
        """
        workers = len(self._queues)
        for worker in range(self._next_worker, self._next_worker + workers):
            worker %= workers
            queue = self._queues[worker]
            while not queue and worker not in self._ends:
                self._receive(next(self._items))
            if queue:
                item = queue.popleft()
                _, turns, number = item
                # The worker's buffer, and how many of that buffer's turns have now been taken.
                self._positions[worker] = turns.start, turns.first + number + 1
                self._next_worker = (worker + 1) % workers
                return item
        return None

    def _receive(self, item: PackedBatch | EndOfWorker) -> None:
        """Queue an item under its worker, and check that the workers read the same samples."""
        # A process that is itself a loader worker has one queue, whatever its number: hence `%`.
        if isinstance(item, EndOfWorker):
            self._ends[item.worker % len(self._queues)] = item
            return
        _, turns, _ = item
        self._queues[turns.worker % len(self._queues)].append(item)
        # Compare the checksums of the source's first samples, as this worker read them, with those
        # that came before. The very first are compared with themselves.
        first_samples, seen_before = turns.witness, self._witness
        if first_samples is not None and first_samples is not seen_before:
            first_samples.check_same(seen_before or first_samples)
            self._witness = first_samples


def filler_from(spare: PackedBatch) -> PackedBatch:
    """Return a filler: a copy of the spare batch, since a training loop may change a batch."""
    batch, turns, number = spare
    return copy.deepcopy(batch), turns, number


class StepTables(NamedTuple):
    """All ranks' batches of a step, as in `Turns`: a row for each turn, a column for each rank."""

    units: Ints
    real: Ints
    cost: Ints


class StreamStep(NamedTuple):
    """This rank's batches of one step.

    Attributes:
        number: in its epoch.
        first: how many of its batches were served before a restart, and are to be passed over.
        before, after: the positions at its two ends.
        tables: None if the items' own `Turns` describe all ranks' batches.
        own_column: this rank's column in those tables.
        uses: with shards, each turn's entries for the ledger: of all ranks if they communicate, and
            otherwise of this rank alone.
    """

    items: Sequence[PackedBatch]
    number: int
    first: int
    before: StreamPosition
    after: StreamPosition
    tables: StepTables | None
    own_column: int
    uses: Sequence[Sequence[UsedSamples]] = ()

    def units_and_real(self) -> tuple[Ints, Ints]:
        """Return `Turns.units` and `Turns.real`, with a row for each of the step's turns."""
        if self.tables:
            return self.tables.units, self.tables.real
        if len(self.items) == 1:  # a slice is quicker than a new array
            _, turns, number = self.items[0]
            return turns.units[number : number + 1], turns.real[number : number + 1]
        units = np.array([turns.units[number] for _, turns, number in self.items])
        return units, np.array([turns.real[number] for _, turns, number in self.items])

    def costs(self) -> Any:
        """Return each rank's cost in each of the step's turns. A filler's is 0."""
        if self.tables:
            return self.tables.cost
        return [turns.cost[number] for _, turns, number in self.items]

    def is_filler(self, place: int) -> bool:
        """Return whether this rank's batch at this place in the step is a filler."""
        _, real = self.units_and_real()
        return not real[place, self.own_column]


def steps_alone(
    recipe: Recipe, merger: WorkerMerger, position: StreamPosition, batches_per_step: int
) -> Iterator[StreamStep]:
    """Yield a pass's steps from a position on, where this rank needs to hear from no other.

    That is so if there is one rank, if all read the same samples, or if their steps may differ. If
    the last step is short, `remainder` decides: "drop" leaves it out, "fill" completes it with
    fillers, and "uneven" yields it as it is.
    """
    remainder = recipe.packing["remainder"]
    ranks, rank = recipe.ranks_per_part, recipe.rank_in_part
    first = position.served  # only the first step can have batches that are served already
    position = position._replace(parts=(merger.positions,), served=0)
    has_shards = recipe.has_shards
    take = functools.partial(_whole_turn, merger) if remainder == "drop" else merger.take
    while item := take():
        # Collect a step's batches. A short step is dropped, filled or kept.
        items = [item]
        while len(items) < batches_per_step and (item := take()):
            items.append(item)
        if len(items) < batches_per_step and remainder == "drop":
            return
        if len(items) < batches_per_step and remainder == "fill":
            assert merger.spare is not None
            items += [filler_from(merger.spare) for _ in range(batches_per_step - len(items))]
        # Work out the position after the step, which counts all its ranks' batches and fillers.
        fillers = 0
        may_serve_fillers = ranks * batches_per_step > 1 and remainder != "uneven"
        if may_serve_fillers:
            # A row of `real` has a flag for each rank that shares out these batches.
            fillers = sum(ranks - int(turns.real[number].sum()) for _, turns, number in items)
        after = StreamPosition(
            parts=(merger.positions,),
            step=position.step + 1,
            batches=position.batches + len(items) * ranks,
            fillers=position.fillers + fillers,
        )
        uses = [*map(_uses_of, items)] if has_shards else []
        yield StreamStep(
            items, position.step, first, position, after, tables=None, own_column=rank, uses=uses
        )
        first, position = 0, after


def _uses_of(item: PackedBatch) -> list[UsedSamples]:
    """Return the ledger's entries for a batch of a stream of shards: one, or none for a filler."""
    _, turns, number = item
    # With shards each rank plans alone, so this row has a single entry, which is this rank's.
    is_real = all(turns.real[number].tolist())
    return [turns.use_of(number)] if is_real else []


def _whole_turn(merger: WorkerMerger) -> PackedBatch | None:
    """Return the batch of the next turn in which no rank needs a filler, or None at the end.

    The turns before it are discarded, as `remainder="drop"` asks.
    """
    while item := merger.take():
        _, turns, number = item
        if turns.real[number].all():
            return item
    return None
