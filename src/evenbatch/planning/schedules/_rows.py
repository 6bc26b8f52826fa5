"""The schedule under `rows`: rows are planned as batches, and then joined."""

import numpy as np

from ...support import PlanError
from ..base import Batches, Ints, arange
from ..inputs import BatchTotals, Problem
from ._schedule import Epoch, Schedule, places_of


class RowsSchedule:
    """Joins the batches of `by_row` into batches of `rows` rows.

    A batch may lack some rows. Only one that lacks all is missing.
    """

    def __init__(self, problem: Problem, by_row: Schedule) -> None:
        options, self._problem, self._by_row = problem.options, problem, by_row
        self.steps, self.missing = by_row.steps, 0
        if by_row.missing > options.step_batches * ((options.rows or 1) - 1):
            empty = np.flatnonzero(self.epoch(0).batches(0, self.steps, None).counts == 0)
            self.missing = len(empty)
            early = (empty < (self.steps - 1) * options.step_batches).any() or problem.draws
            if self.missing and (
                options.remainder == "error" or (options.remainder == "uneven" and early)
            ):
                raise PlanError(
                    f"The samples do not give a batch to each of {options.rank_words()} in every "
                    "step. Pass remainder='fill' (filler batches of weight 0) or 'drop'."
                )

    def epoch(self, number: int) -> "_RowsEpoch":
        return _RowsEpoch(self._problem, self._by_row.epoch(number))

    def filler(self, epoch: int, step: int) -> Ints:
        return self._by_row.filler(epoch, step)


class _RowsEpoch:
    """An epoch whose batches are joined from the rows that `by_row` has as its batches."""

    def __init__(self, problem: Problem, by_row: Epoch) -> None:
        self._problem, self._by_row = problem, by_row

    def run_end(self, start: int, rank: int | None) -> int:
        return self._by_row.run_end(start, rank)

    def left_out(self) -> Ints:
        return self._by_row.left_out()

    def scheduled(self) -> Ints:
        return self._by_row.scheduled()

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        # A step's batches take a row each in turn, since its empty rows come last.
        rows, width = self._problem.options.rows or 1, len(places_of(self._problem.options, rank))
        table = arange((stop - start) * rows * width).reshape(-1, rows, width)
        members, offsets = self._by_row.batches(start, stop, rank).take(
            table.swapaxes(1, 2).ravel()
        )
        return Batches(members, offsets[::rows])

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._problem.totals_of_samples(self.batches(start, stop, rank))
