"""Which samples an epoch draws, under `weights` and `num_samples`."""

from collections.abc import Callable

import numpy as np

from ...support import PlanError
from ..base import (
    BLOCK,
    Ints,
    arange,
    derive,
    hashed,
    in_blocks,
    narrow,
    offsets_of,
    on_threads,
    owners_of,
    permuted,
    pinned,
    ranges,
    stable_order,
    threads_for,
)
from ..inputs import Problem, encoded, sorted_indices

_ONE = 1 << pinned.SHARE_BITS
_ROUNDING_ERROR = 1e-6
_GOLDEN_RATIO = 0.6180339887498949
_NEAR_STRIDES = 40  # on either side of the golden one, among which the most even is chosen
LAP_BITS = 31


class Draws:
    """The samples that each epoch of a mixture gets.

    Each source has an endless queue of its samples, and an epoch takes the next ones from each
    queue. Unless sources are given, samples of equal weight form a source.

    1. Sort each source's samples by size. Equal samples then stand together, in a run.
    2. The queue goes round and round through them, in strides of 0.618 of their number. One
       round is a lap, and meets each sample once. Any stretch of a lap has about the source's own
       mix of sizes, which keeps the epochs' totals alike.
    3. Each lap shuffles the samples within each run anew.

    The drawback is that sizes come in the same order in every lap. `FreshDraws` mends that.
    """

    parts_are_fixed = True
    """Whether each part of `of` has as many samples in every epoch."""

    def __init__(self, problem: Problem) -> None:
        options, (_, sources, weights, _) = problem.options, problem.grouping
        groups = problem.labels
        self._problem, self._key = problem, derive(options.seed, "queues")
        per_sample = weights is not None and sources is None
        if per_sample and weights is not None:
            weights, source, counts = np.unique(weights, return_inverse=True, return_counts=True)
        else:
            counts = np.array([len(problem.samples)]) if sources is None else sources
            source = np.repeat(np.arange(len(counts), dtype=narrow(len(counts))), counts)
        # With groups, a source has a queue for each label, and shares its draws between them.
        queue, owner, part = source, arange(len(counts)), np.zeros(len(counts), np.int64)
        if groups is not None:
            labels = int(groups.max()) + 1
            cells, queue = np.unique(source.astype(np.int64) * labels + groups, return_inverse=True)
            owner, part = np.divmod(cells, labels)
        if options.one_source_per_batch:
            part = arange(len(owner))
        self._members, self._runs, self._classes, run_queue = _queued(problem, queue)
        sizes = np.diff(self._runs[np.searchsorted(run_queue, arange(len(owner) + 1))])
        held = sizes if groups is None else np.bincount(owner, sizes, len(counts))
        shares = held if weights is None else weights * held if per_sample else weights
        if len(empty := np.flatnonzero((shares > 0) & (held == 0))) or not shares.any():
            which = f"Source {empty[0]} has a weight" if len(empty) else "The weights leave"
            raise PlanError(
                f"{which} but no sample to draw. Correct the weights, or raise the cap."
            )
        if groups is not None:
            shares = shares[owner] * (sizes / np.maximum(held[owner], 1))

        # Order the sources by their typical size. A draw that rounding takes from one source goes
        # to its neighbour, and so hardly changes the epoch's total.
        drawn = np.flatnonzero(shares)
        starts = offsets_of(sizes)[drawn]
        typical = problem.size_rank[self._classes[self._run_at(starts + sizes[drawn] // 2)]]
        self.sources = drawn[stable_order(typical)]
        if not options.one_source_per_batch:
            self.sources = self.sources[stable_order(part[self.sources])]
        self._starts, self._sizes = offsets_of(sizes)[self.sources], sizes[self.sources]
        self._strides = _golden_strides(self._sizes)
        self._first_draws = hashed(self._key, self.sources) % self._sizes
        # Part i has the sources from _parts[i] to _parts[i + 1].
        self._parts = np.flatnonzero(np.diff(part[self.sources], prepend=-1, append=-1))

        self.count = options.num_samples or int(self._sizes.sum())
        # Source i gets the draws from edges[i] to edges[i + 1]. An edge may be a fraction.
        edges = np.cumsum(shares[self.sources].astype(np.float64))
        self.set_edges(self._rounded(np.concatenate([[0], edges / edges[-1] * self.count])))

    def _rounded(self, edges: Ints) -> Ints:
        """Round the edges between sources, if each has steps of its own.

        Each part's steps must be the same in every epoch, and so its draws must be.
        """
        return np.rint(edges) if self._problem.options.one_source_per_batch else edges

    def set_edges(self, edges: Ints) -> None:
        """Store where each source's share of the draws begins, as a whole part and a fraction."""
        edges = np.where(abs(edges - np.rint(edges)) < _ROUNDING_ERROR, np.rint(edges), edges)
        self._whole = edges.astype(np.int64)
        self._fraction = (edges % 1 * _ONE).astype(np.int64)
        self.varies = bool(self._fraction.any() or (np.diff(self._whole) % self._sizes).any())

    def of(self, epoch: int) -> list[Ints]:
        """Return an epoch's samples, ascending, in the parts that share no step and have any."""
        return [part for part in self.by_part(epoch) if len(part)]

    def by_part(self, epoch: int) -> list[Ints]:
        """Return an epoch's samples, ascending, for every part, even one that draws nothing."""
        counts, block = self._walk(epoch)
        samples = np.empty(self.count, self._members.dtype)

        def draw(start: int) -> None:
            samples[start : start + BLOCK] = self._members.take(self._shuffled(*block(start)))

        on_threads(draw, range(0, self.count, BLOCK), threads_for(self.count))
        parts = np.split(samples, offsets_of(counts)[self._parts[1:-1]])
        return [np.sort(part).astype(np.int64) for part in parts]

    def _shuffled(self, source: Ints, lap: Ints, place: Ints) -> Ints:
        """Return which of the sorted samples stands at `place` in this lap."""
        run = self._run_at(place)
        first, keys = self._runs[run], hashed(self._key, run << LAP_BITS ^ lap)
        first += permuted(place - first, self._runs[run + 1] - first, keys)
        return first

    def _classes_at(self, source: Ints, lap: Ints, place: Ints) -> Ints:
        """Return the class of the sample that stands at `place` in this lap."""
        result: Ints = self._classes[self._run_at(place)]
        return result

    def totals(self, epoch: int, values: Ints) -> Ints:
        """Return the sum of `values`, which has an entry a class, over each part of `of(epoch)`."""
        counts, block = self._walk(epoch)
        totals = np.zeros(len(counts), np.int64)
        for source, lap, place in map(block, range(0, self.count, BLOCK)):
            firsts = np.flatnonzero(np.diff(source, prepend=-1))
            drawn = values[self._classes_at(source, lap, place)]
            totals[source[firsts]] += np.add.reduceat(drawn, firsts)
        by_part = np.add.reduceat([totals, counts], self._parts[:-1], axis=1)
        result: Ints = by_part[0, by_part[1] > 0]
        return result

    def _counts(self, epoch: int) -> tuple[Ints, Ints]:
        """Return each source's number of draws before this epoch, and in it."""
        before = self._drawn_before(epoch)
        return before, (self._drawn_before(epoch + 1) - before).astype(np.int64)

    def _walk(self, epoch: int) -> tuple[Ints, Callable[[int], tuple[Ints, Ints, Ints]]]:
        """Return each source's number of draws in an epoch, and a function that lists them.

        From the start of a block of draws, that function gives each one's source, lap and place.
        """
        before, counts = self._counts(epoch)
        laps = (before // self._sizes % (1 << LAP_BITS)).astype(np.int64)
        offsets, places = offsets_of(counts), (before % self._sizes).astype(np.int64)

        def block(start: int) -> tuple[Ints, Ints, Ints]:
            low, high = np.searchsorted(offsets, [start, start + BLOCK], side="right") - 1
            edges = offsets[low : high + 2].clip(start, start + BLOCK)
            some = slice(low, low + len(edges) - 1)
            source = low + owners_of(np.diff(edges))
            nth = ranges(places[some] + edges[:-1] - offsets[some], np.diff(edges))
            lap, nth_of_lap = np.divmod(nth, self._sizes[source])
            return source, lap + laps[source], self._place(source, nth_of_lap)

        return counts, block

    def _place(self, source: Ints, nth: Ints) -> Ints:
        """Return where the `nth` draw of a lap through `source` stands among the sorted samples."""
        place: Ints = (nth * self._strides[source] + self._first_draws[source]) % self._sizes[
            source
        ]
        return place + self._starts[source]

    def _run_at(self, places: Ints) -> Ints:
        """Return the run of equal samples that holds each of these places."""
        return np.searchsorted(self._runs, places, side="right") - 1

    def _drawn_before(self, epoch: int) -> Ints:
        """Return each source's draws in the earlier epochs, without going through those.

        A share of 2.3 draws must be 2 in most epochs and 3 in some. Each epoch adds an offset from
        0 to 1 to every edge between shares, and rounds down. The offsets are the epoch's binary
        digits mirrored behind the point (van der Corput's sequence). Any 2**k of them in a row are
        evenly spaced, so their roundings can be added up in one go, for each digit of `epoch`.
        """
        wide = object if epoch * self.count >> 60 else np.int64
        total, mirrored = self._whole.astype(wide) * epoch, 0
        for bit in reversed(range(epoch.bit_length())):
            if epoch >> bit & 1:
                # The next 2**bit epochs' offsets are evenly spaced from `mirrored`.
                scaled = (self._fraction + mirrored).astype(wide)
                excess = bit - pinned.SHARE_BITS
                total += scaled * (1 << excess) if excess > 0 else scaled >> -excess
                mirrored += _ONE >> (bit + 1)
        drawn: Ints = np.diff(total)
        return drawn


def _queued(problem: Problem, source: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Sort the samples by source, then from short to long, into runs of one class and source.

    Return them, and the runs' offsets, classes and sources. Skipped samples follow the last run.
    """
    by_length = stable_order(problem.size_rank)
    width = len(by_length)
    skipped = (int(source.max()) + 1) * width
    rank = np.empty(width, np.int64)
    rank[by_length] = arange(width)
    rank[problem.counts == 0] = skipped

    def keys(at: slice) -> Ints:
        key = source[at].astype(np.int64) * width + rank.take(problem.samples.classes_of(at))
        result: Ints = np.minimum(key, skipped)
        return result

    codes, present, tally, values = encoded(in_blocks(len(source), skipped, keys))
    kept = values < skipped
    runs = offsets_of(tally.sum(axis=0)[present[kept]])
    sources, ranks = np.divmod(values[kept], width)
    return sorted_indices(codes, tally), runs, by_length[ranks], sources


def _golden_strides(sizes: Ints) -> Ints:
    """Return, for each size, a coprime stride whose multiples spread most evenly around it."""
    distinct, which = np.unique(sizes, return_inverse=True)
    strides = []
    for size in distinct.tolist():
        near = int(size * _GOLDEN_RATIO)
        candidates = range(max(near - _NEAR_STRIDES, 1), max(min(near + _NEAR_STRIDES, size), 2))
        strides.append(min(candidates, key=lambda stride, n=size: _unevenness(stride, n)))  # type: ignore[misc]
    result: Ints = np.array(strides, np.int64)[which]
    return result


def _unevenness(stride: int, size: int) -> float:
    """Return the sum of the continued fraction of `stride / size`; infinite if not coprime.

    That sum bounds how unevenly the stride's multiples spread.
    """
    total = 0
    while stride:
        total, stride, size = total + size // stride, size % stride, stride
    return total if size == 1 else float("inf")
