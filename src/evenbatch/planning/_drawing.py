"""Which samples an epoch draws, under `weights` and `num_samples`."""

import numpy as np

from .._errors import PlanError
from ._arrays import Ints, offsets_of, owners_of, ranges, stable_order
from ._problem import Problem
from ._random import derive, hashed, permuted

_BITS = 40  # of the fraction in a source's share of an epoch
_ONE = 1 << _BITS


class Draws:
    """Each source has an endless queue of its samples, and each epoch takes the next few of each.

    Samples of equal weight form a source, unless sources are given. A queue walks through its
    samples, sorted by size, in strides of the golden ratio. So any stretch of it has the source's
    own mix of sizes, which keeps the epochs' totals alike. Equal samples are reshuffled each lap.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        options, (_, sources, weights) = problem.options, problem.grouping
        classes = problem.samples.classes_of(slice(None))
        source = owners_of(np.array([len(classes)]) if sources is None else sources)
        per_sample = weights is not None and sources is None
        if per_sample and weights is not None:
            weights, source = np.unique(weights, return_inverse=True)
        kept = np.flatnonzero(problem.counts[classes])
        sizes = np.bincount(source[kept], minlength=1 if weights is None else len(weights))
        shares = sizes if weights is None else weights * sizes if per_sample else weights
        if len(empty := np.flatnonzero((shares > 0) & (sizes == 0))) or not shares.any():
            which = f"Source {empty[0]} has a weight" if len(empty) else "The weights leave"
            raise PlanError(
                f"{which} but no sample to draw. Correct the weights, or raise the cap."
            )

        rank = problem.length_rank[classes[kept]]
        queue = stable_order(classes[kept])
        queue = queue[stable_order(rank[queue])]
        self._members = kept[queue[stable_order(source[kept][queue])]]
        change = np.diff(classes[self._members]) | np.diff(source[self._members])
        self._runs = np.concatenate([[0], np.flatnonzero(change) + 1, [len(kept)]])
        # Sources of like size stand together, so that their roundings cancel in the total.
        drawn = np.flatnonzero(shares)
        starts = offsets_of(sizes)[drawn]
        typical = problem.length_rank[classes[self._members[starts + sizes[drawn] // 2]]]
        self.sources = drawn[stable_order(typical)]
        self._starts, self._sizes = offsets_of(sizes)[self.sources], sizes[self.sources]
        self._strides = _golden_strides(self._sizes)

        self.count = options.num_samples or int(self._sizes.sum())
        edges = np.cumsum(shares[self.sources].astype(np.float64))
        edges = np.concatenate([[0], edges / edges[-1] * self.count])
        if options.one_source_per_batch:  # each source's steps must be the same in every epoch
            edges = np.rint(edges)
        edges = np.where(abs(edges - np.rint(edges)) < 1e-6, np.rint(edges), edges)
        self._whole = edges.astype(np.int64)
        self._fraction = (edges % 1 * _ONE).astype(np.int64)
        self.varies = bool(self._fraction.any() or (np.diff(self._whole) % self._sizes).any())

    def of(self, epoch: int) -> list[Ints]:
        """The epoch's samples, ascending: in one part, or in one for each source that has any."""
        before = self._drawn_before(epoch)
        counts = (self._drawn_before(epoch + 1) - before).astype(np.int64)
        laps, places = (before // self._sizes % (1 << 31), before % self._sizes)
        sizes, key = np.repeat(self._sizes, counts), derive(self._problem.options.seed, "queues")
        lap, place = np.divmod(ranges(places.astype(np.int64), counts), sizes)
        lap += np.repeat(laps.astype(np.int64), counts)
        turn = np.repeat(hashed(key, self.sources) % self._sizes, counts)
        place = (place * np.repeat(self._strides, counts) + turn) % sizes
        place += np.repeat(self._starts, counts)
        run = np.searchsorted(self._runs, place, side="right") - 1
        first = self._runs[run]
        keys = hashed(key, run << 31 ^ lap)
        samples = self._members[first + permuted(place - first, self._runs[run + 1] - first, keys)]
        if not self._problem.options.one_source_per_batch:
            return [np.sort(samples)]
        return [np.sort(part) for part in np.split(samples, np.cumsum(counts)[:-1]) if len(part)]

    def _drawn_before(self, epoch: int) -> Ints:
        """Each source's draws in the earlier epochs, without going through those.

        Epoch `e` rounds the edges between the sources' shares up if their fraction, plus the
        binary digits of `e` mirrored behind the point, reaches 1 (van der Corput's sequence).
        """
        wide = object if epoch * self.count >> 60 else np.int64
        total, mirrored = self._whole.astype(wide) * epoch, 0
        for bit in reversed(range(epoch.bit_length())):
            if epoch >> bit & 1:
                # The next 2**bit epochs' offsets are evenly spaced from `mirrored`.
                total += (self._fraction + mirrored).astype(wide) * (
                    1 << max(bit - _BITS, 0)
                ) >> max(_BITS - bit, 0)
                mirrored += _ONE >> (bit + 1)
        drawn: Ints = np.diff(total)
        return drawn


def _golden_strides(sizes: Ints) -> Ints:
    """For each size, a coprime stride whose multiples spread most evenly around it."""
    distinct, which = np.unique(sizes, return_inverse=True)
    strides = []
    for size in distinct.tolist():
        near = int(size * 0.6180339887498949)
        candidates = range(max(near - 40, 1), max(min(near + 40, size), 2))
        strides.append(min(candidates, key=lambda stride, n=size: _unevenness(stride, n)))  # type: ignore[misc]
    result: Ints = np.array(strides, np.int64)[which]
    return result


def _unevenness(stride: int, size: int) -> float:
    """The sum of the continued fraction of `stride / size`, which bounds the discrepancy."""
    total = 0
    while stride:
        total, stride, size = total + size // stride, size % stride, stride
    return total if size == 1 else float("inf")
