"""From steps of samples to as few capped batches as hold each, the same number on every rank."""

from typing import NamedTuple

import numpy as np

from ..base import (
    Batches,
    Ints,
    arange,
    descending_in_runs,
    hashed,
    offsets_of,
    owners_of,
    pinned,
    ranges,
    stable_order,
)
from ..inputs import Bounds
from . import _cutting_kernels as kernels
from ._splitting import split_sums
from ._summed import scales_of

_COUNT_CAP, _COUNT_SCALE = 1 << 40, 1 << 36  # a missing sample counts as a sixteenth of a cap


class Cut(NamedTuple):
    """The batches of some steps in step order, and how many each rank has in each step."""

    batches: Batches
    turns: Ints


class Cutter:
    """Cuts steps within `bounds`, whose steps have one batch for each rank."""

    def __init__(self, bounds: Bounds, least: int) -> None:
        self._bounds, self._ranks, self._least = bounds, bounds.step_batches, least
        self._load = np.column_stack([bounds.load, np.ones_like(bounds.cost), bounds.cost])
        self._limits = np.concatenate(
            [
                [*bounds.caps, _COUNT_CAP, 0],
                [*0 * bounds.caps, least, 0],
                [*scales_of(bounds.caps), _COUNT_SCALE, 0],
            ]
        ).astype(np.int64)

    def cut(self, classes: Ints, counts: Ints, keys: Ints) -> Cut | None:
        """Positions in `classes`, of which step `i` has `counts[i]`. None if a floor is missed."""
        cut = self._padded if self._bounds.total.pads else self._summed
        return cut(classes, counts, keys)

    def _summed(self, classes: Ints, counts: Ints, keys: Ints) -> Cut | None:
        ranks, dims = self._ranks, self._load.shape[1]
        cost, given = self._bounds.cost[classes], np.full(len(classes), -1, np.int64)
        order = descending_in_runs(counts, cost)
        if ranks > pinned.SCANNED_RANKS:
            shares = split_sums(cost[order], counts, ranks, False, self._least)
            given[shares.members] = owners_of(shares.counts) % ranks
        members, turns = np.empty(len(classes), np.int64), np.empty(len(counts), np.int64)
        offsets, room = (
            np.zeros(len(classes) + ranks * len(counts) + 1, np.int64),
            counts.max() + ranks,
        )
        owner, totals, by_rank, queue = (
            np.empty(n, np.int64) for n in (room, room * dims, ranks, room)
        )
        load, steps = self._load.take(classes[order], axis=0).ravel(), offsets_of(counts)
        if not kernels.cut_sums(
            members,
            offsets,
            load,
            self._limits,
            steps,
            given,
            owner,
            totals,
            by_rank,
            queue,
            turns,
            keys,
        ):
            return None
        return Cut(Batches(order[members], offsets[: int(turns.sum()) * ranks + 1]), turns)

    def _padded(self, classes: Ints, counts: Ints, keys: Ints) -> Cut | None:
        ranks = self._ranks
        order = descending_in_runs(counts, self._bounds.length_rank[classes])
        load = self._load.take(classes[order], axis=0)
        held, turns = np.empty(len(classes) + ranks * len(counts), np.int64), np.empty_like(counts)
        tops = np.empty(load.shape[1], np.int64)
        if not kernels.cut_padded(
            held, load.ravel(), self._limits, offsets_of(counts), tops, ranks, turns
        ):
            return None  # not pinned: no recorded epoch misses the floor
        runs = Batches(order, offsets_of(held[: int(turns.sum()) * ranks]))
        # Give the runs to the ranks by cost, and turn the ranks. Empty places stay last.
        cost = self._bounds.total.of(runs, load[:, -1])
        by_rank = split_sums(cost, turns * ranks, ranks, equal=True).members
        step, nth = owners_of(turns * ranks), ranges(0 * turns, turns * ranks)
        rank, turn = np.divmod(nth, turns[step])
        place = turn * ranks + (rank + hashed(0, keys)[step] % ranks) % ranks
        source = arange(len(step))
        whole = np.repeat(runs.counts[np.cumsum(turns * ranks) - 1] > 0, turns * ranks)
        source[whole] = by_rank[stable_order(arange(len(step)) - nth + place)][whole]
        return Cut(runs.take(source), turns)
