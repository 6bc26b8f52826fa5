"""Take the workers' batches strictly in turn, whatever order they arrive in."""

import collections
import copy
from collections.abc import Iterator
from typing import NamedTuple

from ..support import PlanError
from ._source import Seeds
from ._turns import End, Item, Mark


class Marks(NamedTuple):
    """How far each of a rank's workers has got, and whose turn it is.

    Attributes:
        salt: the `Recipe`'s.
        taken: under a fixed count, the samples of the next lot that are used already.
    """

    workers: tuple[Mark, ...]
    turn: int
    salt: Seeds
    taken: int = 0


class Merger:
    """One pass over `items`, which come from all of a rank's workers."""

    def __init__(self, items: Iterator[Item | End], marks: Marks) -> None:
        self._items, self._marks, self._turn = items, list(marks.workers), marks.turn
        self._queues: list[collections.deque[Item]] = [collections.deque() for _ in self._marks]
        self._salt = marks.salt
        self._ends: dict[int, End] = {}
        self._witness: int | None = None

    @property
    def marks(self) -> Marks:
        """After the batches that were taken."""
        return Marks(tuple(self._marks), self._turn, self._salt)

    @property
    def spare(self) -> Item | None:
        """A batch of one sample, for fillers. It is settled once `take` has run out."""
        return next((end.spare for _, end in sorted(self._ends.items()) if end.spare), None)

    def take(self) -> Item | None:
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

    def _receive(self, item: Item | End) -> None:
        # A process that is itself a loader worker merges only its own batches.
        if isinstance(item, End):
            self._ends[item.worker % len(self._queues)] = item
            return
        turns = item[1]
        self._queues[turns.worker % len(self._queues)].append(item)
        if turns.witness != self._witness and turns.witness is not None:
            if self._witness is not None:
                raise PlanError(
                    "The loader's workers got different samples from the source, so sharing those "
                    "out would lose some. Seed any shuffle of its own; or, if it gives each worker "
                    "its own part, pass splits_workers=True."
                )
            self._witness = turns.witness


def filler_from(spare: Item) -> Item:
    """A copy, since a training loop may change a batch."""
    batch, turns, number = spare
    return copy.deepcopy(batch), turns, number
