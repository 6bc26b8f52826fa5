"""What every way of planning delivers."""

from typing import Protocol

from ._arrays import Batches, Ints, arange
from ._options import Options
from ._problem import Measures


class Epoch(Protocol):
    """One epoch's steps, any of which can be had at once.

    Batches come step by step and lane by lane: for one rank, or for all if `rank` is None.
    Lanes that no real batch could be found for are empty, and are the last of their step.
    """

    def block_end(self, start: int, rank: int | None) -> int:
        """Where a run of steps from `start` should stop, to be made cheaply in one go."""

    def batches(self, start: int, stop: int, rank: int | None) -> Batches: ...

    def measure(self, start: int, stop: int, rank: int | None) -> Measures: ...

    def left_out(self) -> Ints: ...

    def scheduled(self) -> Ints:
        """How many samples of each class are in the batches."""


class Schedule(Protocol):
    """All epochs of a plan.

    Attributes:
        steps: optimiser steps in each epoch.
        holes: empty lanes in each epoch.
    """

    steps: int
    holes: int

    def epoch(self, number: int) -> Epoch: ...

    def filler(self, epoch: int, step: int) -> Ints:
        """The indices of a batch that can stand in an empty lane of this step."""


def lanes_of(options: Options, rank: int | None) -> Ints:
    if rank is None:
        return arange(options.lanes)
    return arange(rank, options.lanes, options.num_replicas)


def lanes_in(steps: Ints, options: Options, rank: int | None) -> Ints:
    """Where a rank's batches of these steps are among those of all ranks."""
    table: Ints = steps[:, None] * options.lanes + lanes_of(options, rank)
    return table.ravel()
