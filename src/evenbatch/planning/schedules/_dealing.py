"""An epoch from a layout: put batches of like cost into steps, and deal samples into the slots."""

import numpy as np

from ..base import (
    BLOCK,
    Batches,
    Ints,
    arange,
    derive,
    hashed,
    offsets_of,
    owners_of,
    permuted,
    pinned,
    ranges,
    run_ends,
    stable_order,
)
from ..inputs import BatchTotals, Problem
from . import _dealing_kernels as kernels
from ._schedule import places_of


class DealtEpoch:
    """Random access to the batches that `patterns`, each used `repeats` times, stand for.

    The batches stand in a line, costliest first, shuffled inside bands of like cost. They are cut
    into steps, and the steps are shuffled. A batch costs only its own samples.
    """

    def __init__(self, problem: Problem, patterns: Batches, repeats: Ints, key: int) -> None:
        self._problem, self._patterns, self._key = problem, patterns, key
        self._totals = problem.totals_of(patterns)
        self._used = np.zeros(len(problem.counts), np.int64)
        self._first = np.empty(len(patterns.members), np.int64)
        kernels.number_slots(*patterns, repeats, self._used, self._first)

        cost = self._totals.cost
        self._line = stable_order(cost.max() - cost)
        self._starts = offsets_of(repeats[self._line])
        # Costs within 0.2% share a band, so that a step is not all copies of one pattern.
        fraction, exponent = np.frexp(cost[self._line])
        band = exponent * pinned.COST_BANDS + (fraction * pinned.COST_BANDS).astype(np.int64)
        self._bands = self._starts[np.concatenate([[0], run_ends(band)])]
        self._batches = int(self._starts[-1])

    def run_end(self, start: int, rank: int | None) -> int:
        samples = len(places_of(self._problem.options, rank)) * len(self._problem.samples)
        # The first blocks are short: in a saved plan, each sample may cost a read from the disk.
        return start + max(min(BLOCK * self._batches // samples, 8 * start), 1)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        pattern, copy, real = self._locate(start, stop, rank)
        counts = self._totals.counts[pattern] * real
        offsets, (slots, firsts) = offsets_of(counts), self._patterns
        classes, ordinals = np.empty((2, offsets[-1]), np.int64)
        kernels.list_slots(counts, firsts[pattern], copy, slots, self._first, classes, ordinals)
        return Batches(self._deal(classes, ordinals), offsets)

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        pattern, _, real = self._locate(start, stop, rank)
        return BatchTotals(*(field * real for field in self._totals.take(pattern)))

    def left_out(self) -> Ints:
        unused = self._problem.samples.counts - self._used
        if not unused.any():
            return np.empty(0, np.int64)
        return self._deal(owners_of(unused), ranges(self._used, unused))

    def scheduled(self) -> Ints:
        return self._used

    def _deal(self, classes: Ints, ordinals: Ints) -> Ints:
        """Return the index of member `ordinals[i]` of each class, in this epoch's shuffle."""
        return self._problem.samples.deal(classes, ordinals, derive(self._key, "deal"))

    def _locate(self, start: int, stop: int, rank: int | None) -> tuple[Ints, Ints, Ints]:
        """Return each batch's pattern, which copy of that it is, and whether it exists at all."""
        options = self._problem.options
        width, whole = options.step_batches, self._batches // options.step_batches
        steps = arange(start, stop)
        shuffled = steps[: max(whole - start, 0)]
        turn = np.zeros(len(steps), np.int64)
        turn[: len(shuffled)] = hashed(derive(self._key, pinned.RANKS_KEY), shuffled) % width
        shuffled[:] = permuted(shuffled, whole, derive(self._key, "steps"))
        place = (
            steps[:, None] * width + (places_of(options, rank) + turn[:, None]) % width
        ).ravel()
        real = place < self._batches
        place *= real

        band = self._bands.searchsorted(place, side="right") - 1
        first = self._bands[band]
        keys = hashed(derive(self._key, "bands"), band)
        place = first + permuted(place - first, self._bands[band + 1] - first, keys)
        entry = self._starts.searchsorted(place, side="right") - 1
        return self._line[entry], place - self._starts[entry], real
