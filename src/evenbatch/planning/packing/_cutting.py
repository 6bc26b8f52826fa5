"""From steps of samples to as few capped batches as hold each, the same number on every rank."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..base import (
    Batches,
    Ints,
    arange,
    descending_in_runs,
    group,
    hashed,
    join,
    offsets_of,
    owners_of,
    pinned,
    ranges,
    stable_order,
)
from ..inputs import Bounds
from . import _cutting_kernels as kernels
from ._entry_kernels import level
from ._padded import flat
from ._splitting import split_sums
from ._summed import scales_of

_NEVER = 1 << 62  # the time of a cut that cannot be used
_COUNT_CAP, _COUNT_SCALE = 1 << 40, 1 << 36  # a missing sample counts as a sixteenth of a cap


class Cut(NamedTuple):
    """The batches of some steps in step order, and how many each rank has in each step."""

    batches: Batches
    turns: Ints


class _Attempt(NamedTuple):
    """One way to cut some steps, and each step's time: `_NEVER` where a bound is broken."""

    cut: Cut
    times: Ints


class Cutter:
    """Cuts steps within `bounds`, whose steps have one batch for each rank.

    Args:
        least: the samples that a batch must have.
        overhead: under `padded_per`, what a batch costs beyond its samples. A step then takes more
            batches than it needs, where that makes it quicker.
    """

    def __init__(self, bounds: Bounds, least: int, overhead: int | None = None) -> None:
        self._bounds, self._ranks, self._least = bounds, bounds.step_batches, least
        self._overhead, ones = overhead, np.ones_like(bounds.cost)
        self._load = np.column_stack([bounds.lengths, ones, bounds.cost])
        self._entries = None
        if bounds.entries is not None and bounds.cost_entries is not None:
            self._entries = np.column_stack([bounds.entries, ones, bounds.cost_entries])
        self._limits = np.concatenate(
            [
                [*bounds.caps, _COUNT_CAP, 0],
                [*bounds.floors * (self._entries is not None), least, 0],
                [*scales_of(bounds.caps), _COUNT_SCALE, 0],
            ]
        ).astype(np.int64)

    def cut(self, classes: Ints, counts: Ints, keys: Ints, given: Ints | None = None) -> Cut | None:
        """Return batches of positions in `classes`, or None if a floor is missed.

        Args:
            counts, keys: each step's samples, and its random key.
            given: the offsets of one batch for each rank and step, if the steps came as such.
        """
        if not self._bounds.total.pads:
            return self._summed(classes, counts, keys)
        order = descending_in_runs(counts, self._bounds.length_rank[classes])
        if self._entries is not None:
            return self._quickest(classes, order, counts, keys, given)
        cut = self._runs(classes, order, counts, keys)
        return cut if len(cut.batches.members) == len(classes) else None

    def _summed(self, classes: Ints, counts: Ints, keys: Ints) -> Cut | None:
        """Do `cut` where a batch's total is the sum of its sizes."""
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

    def _quickest(
        self, classes: Ints, order: Ints, counts: Ints, keys: Ints, given: Ints | None
    ) -> Cut | None:
        """Try more and more batches for each rank, and keep each step's quickest cut."""
        attempts = []
        if given is not None:
            as_given = Cut(Batches(arange(len(classes)), given), np.ones_like(counts))
            attempts.append(self._levelled(as_given, classes, order, counts))
        if self._ranks > 1 and self._overhead is None:
            # Samples of one length can be in any order, and each order has another best cut.
            for other in self._with_ties_sorted(classes, counts):
                attempts.append(
                    self._levelled(self._runs(classes, other, counts, keys), classes, other, counts)
                )
        # Each step decides for itself when to stop, so that it does not depend on the others.
        is_open, least = np.ones(len(counts), np.bool_), np.full(len(counts), _NEVER)
        for extra in range(pinned.MOST_EXTRA_TURNS + 1):
            runs = self._runs(classes, order, counts, keys, extra)
            cut, times = self._levelled(runs, classes, order, counts)
            attempts.append(_Attempt(cut, np.where(is_open, times, _NEVER)))
            has_paid = (times < least) & (self._overhead is not None)
            least = np.minimum(least, times)
            is_open &= has_paid | (least == _NEVER)
            if not is_open.any():
                break
        return self._best_of(attempts)

    def _with_ties_sorted(self, classes: Ints, counts: Ints) -> Iterator[Ints]:
        """Yield each step's order by length, with ties from many entries to few, and reversed."""
        assert self._entries is not None
        entries = self._entries[classes, -1]
        for key in (entries, entries.max() - entries):
            by_entries = descending_in_runs(counts, key)
            yield by_entries[
                descending_in_runs(counts, self._bounds.length_rank[classes[by_entries]])
            ]

    def _best_of(self, attempts: list[_Attempt]) -> Cut | None:
        """Return each step's quickest cut, or None if a step has none."""
        times = np.array([attempt.times for attempt in attempts])
        if (times == _NEVER).all(axis=0).any():
            return None
        turns = np.array([attempt.cut.turns for attempt in attempts])
        joined = join([attempt.cut.batches for attempt in attempts])
        firsts = offsets_of(turns.ravel() * self._ranks)[:-1].reshape(turns.shape)
        fillers = np.add.reduceat(joined.counts == 0, firsts.ravel(), dtype=np.int64).reshape(
            turns.shape
        )
        # Speed is no reason for a filler. Without an overhead, it is none for more batches either.
        for wanted_few in [fillers, turns] if self._overhead is None else [fillers]:
            times[wanted_few > np.where(times == _NEVER, _NEVER, wanted_few).min(axis=0)] = _NEVER
        best = times.argmin(axis=0), arange(times.shape[1])
        return Cut(joined.take(ranges(firsts[best], turns[best] * self._ranks)), turns[best])

    def _levelled(self, cut: Cut, classes: Ints, order: Ints, counts: Ints) -> _Attempt:
        """Move samples between a cut's batches, to even out the ranks of each step."""
        assert self._entries is not None
        places, step = cut.turns * self._ranks, owners_of(counts)
        firsts = offsets_of(places)
        # The samples of a step that could not be cut go into its first batch, and stay there.
        owner, is_cut = firsts[step], np.diff(cut.batches.offsets[firsts]) > 0
        owner[cut.batches.members] = owners_of(cut.batches.counts)
        owner = owner[order] - firsts[step]
        load, entries = (t.take(classes[order], axis=0) for t in (self._load, self._entries))
        peaks, by_rank = np.empty_like(counts), np.empty(self._ranks, np.int64)
        states = np.empty(3 * load.shape[1] * int(places.max()), np.int64)
        tables = load.ravel(), entries.ravel(), self._limits, offsets_of(counts), cut.turns
        level(owner, *tables, states, by_rank, peaks)
        times = np.where(is_cut & (peaks >= 0), peaks + cut.turns * (self._overhead or 0), _NEVER)
        return _Attempt(Cut(group(order, owner + firsts[step], int(firsts[-1])), cut.turns), times)

    def _runs(self, classes: Ints, order: Ints, counts: Ints, keys: Ints, extra: int = 0) -> Cut:
        """Cut each step, in this `order`, into runs. One that cannot be cut gets no samples."""
        ranks, sorted_classes = self._ranks, classes[order]
        load = self._load.take(sorted_classes, axis=0)
        entries = None if self._entries is None else self._entries.take(sorted_classes, axis=0)
        held, turns = np.empty(len(classes) + ranks * len(counts), np.int64), np.empty_like(counts)
        tops, steps = np.empty(2 * load.shape[1], np.int64), offsets_of(counts)
        kernels.cut_padded(
            held, load.ravel(), flat(entries), self._limits, steps, tops, ranks, extra, turns
        )
        offsets = offsets_of(held[: int(turns.sum()) * ranks])
        is_cut = np.diff(offsets[offsets_of(turns * ranks)]) > 0
        runs = Batches(order[np.repeat(is_cut, counts)], offsets)
        # Give the runs to the ranks by cost, and turn the ranks. Empty places stay last.
        cost = self._bounds.costs(Batches(classes[runs.members], offsets))
        by_rank = split_sums(cost, turns * ranks, ranks, equal=True).members
        step, nth = owners_of(turns * ranks), ranges(0 * turns, turns * ranks)
        rank, turn = np.divmod(nth, turns[step])
        place = turn * ranks + (rank + hashed(0, keys)[step] % ranks) % ranks
        source = arange(len(step))
        whole = np.repeat(runs.counts[np.cumsum(turns * ranks) - 1] > 0, turns * ranks)
        source[whole] = by_rank[stable_order(arange(len(step)) - nth + place)][whole]
        return Cut(runs.take(source), turns)
