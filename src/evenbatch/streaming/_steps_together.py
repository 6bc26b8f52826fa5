"""Steps where each rank reads its own part of the stream.

1. Each rank collects a window of its next batches, and tells the others what those hold.
2. The window has as many turns as the rank with the most batches has. A rank with fewer adds
   fillers, and once no rank can fill a window, the epoch ends.
3. Every turn gets a random priority that all ranks compute alike. Each rank puts its costliest
   batches at the highest priorities, so heavy batches meet in one step.

While one window is served the next is collected, a batch at a time, so the workers never pause.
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
from ._steps import StreamStep, WorkerMerger, filler_from


class _Report(NamedTuple):
    """One rank's window. `units` has a row for each batch, and `spare` is a filler's row."""

    marks: WorkerPositions
    units: list[list[int]]
    cost: list[float]
    spare: list[int] | None
    opening: int | None
    uses: list[UsedSamples]


class _Window:
    """A failure is kept until the ranks next meet, so that all stop together."""

    def __init__(self, merger: WorkerMerger, size: int) -> None:
        self._merger, self._size, self.marks = merger, size, merger.marks
        self.items: list[PackedBatch] = []
        self.error: Exception | None = None

    def collect(self, count: int) -> None:
        try:
            while count and not self.error and len(self.items) < self._size:
                if not (item := self._merger.take()):
                    return
                self.items.append(item)
                count -= 1
        except Exception as error:
            self.error = error

    def report(self, has_shards: bool) -> _Report:
        spare = self._merger.spare if len(self.items) < self._size else None
        return _Report(
            self.marks,
            [turns.units[number, 0].tolist() for _, turns, number in self.items],
            [float(turns.cost[number, 0]) for _, turns, number in self.items],
            spare[1].units[0, 0].tolist() if spare else None,
            self.items[0][1].opening if self.items else None,
            [turns.use_of(number) for _, turns, number in self.items if has_shards],
        )


def steps_together(
    recipe: Recipe, merger: WorkerMerger, position: StreamPosition, each: int, exchange: Exchange
) -> Iterator[StreamStep]:
    """`each` is the number of batches for a rank in a step."""
    size = ceil_div(recipe.lookahead, each) * each
    coming = _Window(merger, size)
    while True:
        coming.collect(size)
        window, coming = coming, _Window(merger, size)
        own_report = window.report(recipe.has_shards)
        reports = exchange.open_window(own_report, own_report.units, window.error)
        if not position.step and not recipe.has_shards:
            refuse_equal_parts([report.opening for report in reports])
        counts = [len(report.cost) for report in reports]
        drops = recipe.packing["remainder"] == "drop"
        turns = min(counts) // each * each if drops else ceil_div(max(counts), each) * each
        if not turns:
            return
        spare = merger.spare
        if any(len(report.cost) < turns and not report.spare for report in reports):
            spare, reports = _with_borrowed_spare(window, spare, reports, exchange)
        order, units, cost = _arranged(reports, turns, recipe.key("window", position.step))
        real, own = order >= 0, dict(enumerate(window.items))
        window.items.clear()
        start = position._replace(parts=tuple(report.marks for report in reports))
        if not start.served:  # or they were counted before the restart
            fillers = start.fillers + int((~real).sum())
            start = start._replace(batches=start.batches + real.size, fillers=fillers)
        for first in range(position.served // each * each, turns, each):
            step = slice(first, first + each)
            items = [own.pop(n) if n >= 0 else _filler(spare) for n in order[step, recipe.rank]]
            before, after = (start._replace(served=n) for n in (first, first + each))
            skipped = max(position.served - first, 0)
            number, tables = start.step + first // each, (units[step], real[step], cost[step])
            uses = [_uses_in(turn, reports) for turn in order[step] if recipe.has_shards]
            yield StreamStep(items, number, skipped, before, after, tables, recipe.rank, uses)
            coming.collect(each)
        position = start._replace(served=0, step=start.step + turns // each)
        if (min if drops else max)(counts) < size:
            return


def _filler(spare: PackedBatch | None) -> PackedBatch:
    assert spare is not None
    return filler_from(spare)


def _uses_in(turn: Ints, reports: list[_Report]) -> list[UsedSamples]:
    return [report.uses[n] for report, n in zip(reports, turn.tolist(), strict=True) if n >= 0]


def _with_borrowed_spare(
    window: _Window, spare: PackedBatch | None, reports: list[_Report], exchange: Exchange
) -> tuple[PackedBatch | None, list[_Report]]:
    """A rank whose part is empty makes its fillers of another rank's batch."""
    offers = exchange.gather(window.items[0] if window.items else None)
    lent = next(offer for offer in offers if offer)
    units = lent[1].units[lent[2], 0].tolist()
    return spare or lent, [report._replace(spare=report.spare or units) for report in reports]


def _arranged(reports: list[_Report], turns: int, key: int) -> tuple[Ints, Ints, Ints]:
    """For each turn and rank: its batch of the window, or -1 for a filler; its units; its cost."""
    priorities, order = shuffled(turns, key), np.full((turns, len(reports)), -1, np.int64)
    units, cost = [], np.zeros(order.shape)
    for rank, report in enumerate(reports):
        own = np.array(report.cost[:turns])
        costliest = np.argsort(-own, kind="stable")
        places = priorities[: len(costliest)]
        order[places, rank], cost[places, rank] = costliest, own[costliest]
        units.append([report.units[n] if n >= 0 else report.spare for n in order[:, rank]])
    return order, np.array(units).swapaxes(0, 1), cost
