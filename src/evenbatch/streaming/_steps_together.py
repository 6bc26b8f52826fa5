"""Steps where each rank reads its own part of the stream.

1. Each rank collects a window of its next batches, and tells the others what those hold.
2. The window has as many turns as the rank with the most batches has. A rank with fewer adds
   fillers, and once no rank can fill a window, the epoch ends.
3. Every turn gets a random priority that all ranks compute alike. Each rank puts its costliest
   batches at the highest priorities, so heavy batches meet in one step.

While one window is served the next is collected, a batch at a time, so the workers never pause.

Words used here:

- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- A *window* is several steps that are arranged at once.
- An *item* is `(batch, turns, number)`: the batch is described by row `number` of its `Turns`.
- A *filler* is a batch of loss weight 0, for a rank that has no *real* one. It repeats the *spare*,
  a small sample that is kept for this.
- A batch's *units* are what a loss may be divided by: its count of samples, and each size's total.
- The *ledger* records which samples of the shards are used. A *use* is one batch's entry in it.
- A rank has *run dry* when its part has no more samples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..planning import Ints, ceil_div, shuffled
from ._exchange import Exchange, refuse_equal_parts
from ._packing import PackedBatch
from ._position import StreamPosition, WorkerPositions
from ._recipe import Recipe
from ._shard_ledger import UsedSamples
from ._steps import StepTables, StreamStep, WorkerMerger, filler_from

_FILLER = -1  # in place of a batch's number in its window


class _Report(NamedTuple):
    """What a rank tells the others of its window.

    Attributes:
        positions: of its workers, before the window.
        units, cost: for each batch. So the length of either is the number of batches.
        spare: the units of its filler, if it has run dry and has a sample to make one of.
        opening: a digest of the sizes in its first buffer, to notice ranks that read the same.
        uses: with shards, each batch's entry for the ledger.
    """

    positions: WorkerPositions
    units: list[list[int]]
    cost: list[float]
    spare: list[int] | None
    opening: int | None
    uses: list[UsedSamples]


class _BatchWindow:
    """This rank's next batches, up to `size` of them, while they are collected.

    Attributes:
        error: a failure in reading. It is kept until the ranks next meet, to stop them all.
    """

    def __init__(self, merger: WorkerMerger, size: int) -> None:
        self._merger = merger
        self._size = size
        self.positions = merger.positions
        self.items: list[PackedBatch] = []
        self.error: Exception | None = None

    def collect(self, count: int) -> None:
        """Take up to `count` more batches, until the window is full or the source ends."""
        try:
            while count and not self.error and len(self.items) < self._size:
                item = self._merger.take()
                if item is None:
                    return
                self.items.append(item)
                count -= 1
        except Exception as error:
            self.error = error

    def report(self, has_shards: bool) -> _Report:
        """Return what the other ranks need to know of this window."""
        # A window that is not full means that this rank has run dry, and may need fillers.
        spare = self._merger.spare if len(self.items) < self._size else None
        opening = None
        if self.items:
            _, first_turns, _ = self.items[0]
            opening = first_turns.opening
        return _Report(
            positions=self.positions,
            units=[_units_of(item) for item in self.items],
            # Each rank plans alone, so its `Turns` have only column 0.
            cost=[float(turns.cost[number, 0]) for _, turns, number in self.items],
            spare=_units_of(spare) if spare else None,
            opening=opening,
            uses=[turns.use_of(number) for _, turns, number in self.items if has_shards],
        )


def _units_of(item: PackedBatch) -> list[int]:
    """Return a batch's count of samples, followed by its total of each size."""
    _, turns, number = item
    units: list[int] = turns.units[number, 0].tolist()  # each rank plans alone: one column
    return units


def steps_together(
    recipe: Recipe,
    merger: WorkerMerger,
    position: StreamPosition,
    batches_per_step: int,
    exchange: Exchange,
) -> Iterator[StreamStep]:
    """Yield a pass's steps from a position on, agreeing with the other ranks on each window.

    A position names the start of a window and how many of its batches are served. So a restart
    arranges that window again, and passes over those. At the epoch's start, it raises `PlanError`
    if two ranks seem to read the same samples.
    """
    # A window holds `lookahead` batches of each rank, rounded up to whole steps.
    size = ceil_div(recipe.lookahead, batches_per_step) * batches_per_step
    drops = recipe.packing["remainder"] == "drop"
    coming = _BatchWindow(merger, size)
    while True:
        # Complete the window, and hear what each rank has in its own.
        coming.collect(size)
        window, coming = coming, _BatchWindow(merger, size)
        own_report = window.report(recipe.has_shards)
        reports = exchange.open_window(own_report, fingerprint=own_report.units, error=window.error)
        # At the epoch's start, notice ranks that read the same. Shards are dealt out, so none do.
        if not position.step and not recipe.has_shards:
            refuse_equal_parts([report.opening for report in reports])
        # Decide how many steps the window has.
        counts = [len(report.cost) for report in reports]  # each rank's batches
        if drops:  # the rank with the fewest batches decides
            batches = min(counts)
            steps = batches // batches_per_step
        else:  # the rank with the most decides, and the others add fillers
            batches = max(counts)
            steps = ceil_div(batches, batches_per_step)
        if not steps:
            return
        turns = steps * batches_per_step
        spare = merger.spare
        # A rank whose part is empty needs fillers, and has no sample to make them of.
        if any(len(report.cost) < turns and not report.spare for report in reports):
            spare, reports = _with_borrowed_spare(window, spare, reports, exchange)
        # Arrange the batches. `order` has a batch's number in its window, by turn and rank.
        order, tables = _arranged(reports, turns, recipe.key("window", position.step))
        start = _start_of_window(position, reports, tables.real)
        # A batch is let go of once it is served.
        unserved = dict(enumerate(window.items))
        window.items.clear()
        # Yield the steps that were not finished before a restart. `rows` are one step's turns.
        first_step = position.served // batches_per_step
        for number in range(first_step, steps):
            rows = slice(number * batches_per_step, (number + 1) * batches_per_step)
            yield StreamStep(
                items=[_pop_batch(unserved, batch, spare) for batch in order[rows, recipe.rank]],
                number=start.step + number,
                first=max(position.served - rows.start, 0),
                before=start._replace(served=rows.start),
                after=start._replace(served=rows.stop),
                tables=StepTables(tables.units[rows], tables.real[rows], tables.cost[rows]),
                own_column=recipe.rank,
                uses=[_uses_in(turn, reports) for turn in order[rows] if recipe.has_shards],
            )
            coming.collect(batches_per_step)  # so that the workers never pause
        position = start._replace(served=0, step=start.step + steps)
        if batches < size:  # a window that is not full is the last
            return


def _start_of_window(
    position: StreamPosition, reports: list[_Report], real: Ints
) -> StreamPosition:
    """Return the position at a window's start, whose totals count all of the window's batches."""
    start = position._replace(parts=tuple(report.positions for report in reports))
    if start.served:  # they were counted before the restart
        return start
    fillers = start.fillers + int((~real).sum())
    return start._replace(batches=start.batches + real.size, fillers=fillers)


def _pop_batch(
    unserved: dict[int, PackedBatch], number: int, spare: PackedBatch | None
) -> PackedBatch:
    """Remove and return the window's batch of this number, or make a filler for `_FILLER`."""
    if number != _FILLER:
        return unserved.pop(number)
    assert spare is not None
    return filler_from(spare)


def _uses_in(turn: Ints, reports: list[_Report]) -> list[UsedSamples]:
    """Return the ledger's entries for a turn, which lists the number of each rank's batch."""
    numbers = zip(reports, turn.tolist(), strict=True)
    return [report.uses[number] for report, number in numbers if number != _FILLER]


def _with_borrowed_spare(
    window: _BatchWindow, spare: PackedBatch | None, reports: list[_Report], exchange: Exchange
) -> tuple[PackedBatch | None, list[_Report]]:
    """Return the spare and the reports, after lending a batch to ranks whose part is empty.

    All ranks must call this. The batch that is lent is the first of the lowest rank that has one.
    """
    offers = exchange.gather(window.items[0] if window.items else None)
    lent = next(offer for offer in offers if offer)
    units = _units_of(lent)
    return spare or lent, [report._replace(spare=report.spare or units) for report in reports]


def _arranged(reports: list[_Report], turns: int, key: int) -> tuple[Ints, StepTables]:
    """Put each rank's batches into the turns, so that batches of like cost meet.

    All ranks list the turns in the same random order, by `key`. Each puts its costliest batch into
    the first of those, its next into the second, and so on. Turns that are left get fillers.

    Returns:
        For each turn and rank, the batch's number in its window, or `_FILLER`; and their tables.
    """
    turns_by_priority = shuffled(turns, key)
    order = np.full((turns, len(reports)), _FILLER, np.int64)
    cost = np.zeros(order.shape)
    units = []  # by rank, turn and unit
    for rank, report in enumerate(reports):
        rank_cost = np.array(report.cost[:turns])  # any further batches are dropped
        costliest_first = np.argsort(-rank_cost, kind="stable")
        places = turns_by_priority[: len(costliest_first)]
        order[places, rank] = costliest_first
        cost[places, rank] = rank_cost[costliest_first]
        units.append([report.spare if n == _FILLER else report.units[n] for n in order[:, rank]])
    units_by_turn = np.array(units).swapaxes(0, 1)
    return order, StepTables(units_by_turn, real=order != _FILLER, cost=cost)
