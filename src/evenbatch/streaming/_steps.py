"""Make steps of the workers' batches.

This is a batch's third stage. `WorkerMerger` takes the workers strictly in turn, and `steps_alone`
groups their batches, where no rank needs to hear from another. `_steps_together` and
`_counted_steps` do that where ranks must agree first, and under a fixed count.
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
    """One pass over `items`, which come from all of a rank's workers."""

    def __init__(self, items: Iterator[PackedBatch | EndOfWorker], marks: WorkerPositions) -> None:
        self._items, self._marks, self._turn = items, list(marks.workers), marks.turn
        self._queues: list[collections.deque[PackedBatch]] = [
            collections.deque() for _ in self._marks
        ]
        self._salt = marks.salt
        self._ends: dict[int, EndOfWorker] = {}
        self._witness: FirstSamples | None = None

    @property
    def marks(self) -> WorkerPositions:
        """After the batches that were taken."""
        return WorkerPositions(tuple(self._marks), self._turn, self._salt)

    @property
    def spare(self) -> PackedBatch | None:
        """A batch of one sample, for fillers. It is settled once `take` has run out."""
        return next((end.spare for _, end in sorted(self._ends.items()) if end.spare), None)

    def take(self) -> PackedBatch | None:
        """The next batch, or None if every worker has run out."""
        workers = len(self._queues)
        for worker in range(self._turn, self._turn + workers):
            worker %= workers
            queue = self._queues[worker]
            while not queue and worker not in self._ends:
                self._receive(next(self._items))
            if queue:
                _, turns, number = item = queue.popleft()
                self._marks[worker] = turns.start, turns.first + number + 1
                self._turn = (worker + 1) % workers
                return item
        return None

    def _receive(self, item: PackedBatch | EndOfWorker) -> None:
        # A process that is itself a loader worker merges only its own batches.
        if isinstance(item, EndOfWorker):
            self._ends[item.worker % len(self._queues)] = item
            return
        turns = item[1]
        self._queues[turns.worker % len(self._queues)].append(item)
        if turns.witness is not None and turns.witness is not self._witness:
            turns.witness.check_same(self._witness or turns.witness)
            self._witness = turns.witness


def filler_from(spare: PackedBatch) -> PackedBatch:
    """A copy, since a training loop may change a batch."""
    batch, turns, number = spare
    return copy.deepcopy(batch), turns, number


class StreamStep(NamedTuple):
    """This rank's batches of one step.

    Attributes:
        number: in its epoch.
        first: how many of its batches were served before a restart.
        before, after: the positions at its two ends.
        tables: `units`, `real` and `cost`, as in `Turns`. None if the items have all ranks'.
        seat: this rank's place in those.
        uses: with shards, for each turn: the real batches of all ranks that the position is for.
    """

    items: Sequence[PackedBatch]
    number: int
    first: int
    before: StreamPosition
    after: StreamPosition
    tables: tuple[Ints, Ints, Ints] | None
    seat: int
    uses: Sequence[Sequence[UsedSamples]] = ()

    def units_and_real(self) -> tuple[Ints, Ints]:
        """As in `Turns`, with a row for each of the step's turns."""
        if self.tables:
            return self.tables[:2]
        if len(self.items) == 1:  # a slice is quicker than a new array
            _, turns, number = self.items[0]
            return turns.units[number : number + 1], turns.real[number : number + 1]
        units = np.array([turns.units[number] for _, turns, number in self.items])
        return units, np.array([turns.real[number] for _, turns, number in self.items])

    def costs(self) -> Any:
        """Return each rank's cost in each of the step's turns. A filler's is 0."""
        return self.tables[2] if self.tables else [turns.cost[n] for _, turns, n in self.items]


def steps_alone(
    recipe: Recipe, merger: WorkerMerger, position: StreamPosition, each: int
) -> Iterator[StreamStep]:
    """`each` is the number of batches for a rank in a step."""
    remainder, ranks, seat = recipe.packing["remainder"], recipe.sharing, recipe.seat
    first, position = position.served, position._replace(parts=(merger.marks,), served=0)
    has_shards = recipe.has_shards
    take = functools.partial(_whole_turn, merger) if remainder == "drop" else merger.take
    while item := take():
        items = [item]
        while len(items) < each and (item := take()):
            items.append(item)
        if len(items) < each and remainder == "drop":
            return
        if len(items) < each and remainder == "fill":
            assert merger.spare is not None
            items += [filler_from(merger.spare) for _ in range(each - len(items))]
        fillers = 0
        if ranks * each > 1 and remainder != "uneven":
            fillers = sum(ranks - int(turns.real[number].sum()) for _, turns, number in items)
        after = StreamPosition(
            (merger.marks,),
            0,
            position.step + 1,
            position.batches + len(items) * ranks,
            position.fillers + fillers,
        )
        uses = [*map(_uses_of, items)] if has_shards else []
        yield StreamStep(items, position.step, first, position, after, None, seat, uses)
        first, position = 0, after


def _uses_of(item: PackedBatch) -> list[UsedSamples]:
    _, turns, number = item
    return [turns.use_of(number)] if all(turns.real[number].tolist()) else []


def _whole_turn(merger: WorkerMerger) -> PackedBatch | None:
    """The next in which no rank needs a filler."""
    items = iter(merger.take, None)
    return next((item for item in items if item[1].real[item[2]].all()), None)
