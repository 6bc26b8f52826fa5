"""`Schedule` and `Epoch`: what every way of planning delivers to `PlanView`.

A *place* is a batch's number among all ranks' batches of a step, or of an epoch. The classes that
follow these protocols do not repeat the docstrings here.
"""

from collections.abc import Callable
from typing import Protocol

from ..base import Batches, Ints, arange
from ..inputs import BatchTotals, Options, Problem


class NotFound(Exception):
    """This way of planning does not apply or has found nothing, but another may."""


class Epoch(Protocol):
    """One epoch's steps, any of which can be had at once.

    Batches come in step order: for one rank, or for all if `rank` is None.
    Places that no real batch could be found for are empty, and are the last of their step.
    """

    def run_end(self, start: int, rank: int | None) -> int:
        """Return where a run of steps from `start` should stop, to be made cheaply in one go."""

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        """Return the batches of these steps, as indices of samples."""

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        """Return the counts, totals and costs of the batches of these steps."""

    def left_out(self) -> Ints:
        """Return the indices of the samples that are in no batch, in any order."""

    def scheduled(self) -> Ints:
        """Return how many samples of each class are in the batches."""


class Schedule(Protocol):
    """All epochs of a plan.

    Attributes:
        steps: optimiser steps in each epoch.
        missing: places in each epoch that have no real batch.
    """

    steps: int
    missing: int

    def epoch(self, number: int) -> Epoch:
        """Lay out the epoch with this number."""

    def filler(self, epoch: int, step: int) -> Ints:
        """Return the indices of a batch that can stand in an empty place of this step."""


PartPlanner = Callable[[Problem, int | None], Schedule]
"""Plans each of a problem's samples once: in the fewest steps, or in this many."""


def places_of(options: Options, rank: int | None) -> Ints:
    """Return a rank's places within one step, or all places if `rank` is None."""
    if rank is None:
        return arange(options.step_batches)
    return arange(rank, options.step_batches, options.num_replicas)


def places_in(steps: Ints, options: Options, rank: int | None) -> Ints:
    """Return where a rank's batches of these steps are among those of all ranks."""
    table: Ints = steps[:, None] * options.step_batches + places_of(options, rank)
    return table.ravel()
