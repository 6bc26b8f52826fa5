"""Packing where a batch's total is `entries × longest`."""

import numpy as np

from ..base import Batches, Ints, arange, derive, group, offsets_of, owners_of, pinned, stable_order
from ..inputs import Bounds
from . import _padded_kernels as kernels
from ._packer import Packer, Packing


class PaddedPacker(Packer):
    """Cuts the items, longest first, into runs. With one length, nothing makes fewer batches.

    Where items differ in their entries, a run closes its gap with some that come a little later.
    """

    def __init__(self, bounds: Bounds, items: Ints, key: int) -> None:
        ranks = bounds.length_rank[items]
        super().__init__(bounds, items, ranks.max(initial=0) - ranks, key)
        self._lengths, self._entries = self.load, bounds.entries
        self._lookahead = 0
        if bounds.entries is not None:
            self._lengths, self._entries = bounds.tables_of(self.items)
            self._lookahead = pinned.ENTRY_LOOKAHEAD

    def tight(self, enough: int) -> Packing:
        packing = self._cut(self.bounds.caps)
        if self.bounds.one_length:
            self.fewest = packing.batches
        return packing

    def stir(self, packing: Packing) -> Packing:
        batches = group(arange(len(self.items)), *packing)
        key, bounds = derive(self.key, "blend"), self.bounds
        members = blended(batches, self._lengths, key, bounds.widening, bounds, None, self._entries)
        owner = np.empty_like(packing.owner)
        owner[members] = owners_of(batches.counts)
        return Packing(owner, packing.batches)

    def ties_matter(self) -> bool:
        # Batches are runs of the sorted items, and one rank may hold several lengths.
        changes = (self.load[1:] != self.load[:-1]).any(axis=1)
        changes[self.ends[:-1] - 1] = False
        return bool(changes.any())

    def _cut(self, caps: Ints) -> Packing:
        """Cut the sorted items into the longest runs under these caps."""
        owner = np.empty(len(self.items), np.int64)
        batch = np.zeros(2 * len(caps), np.int64)
        return Packing(owner, kernels.cut(owner, *self._flat, caps, batch, self._lookahead))

    @property
    def _flat(self) -> tuple[Ints, Ints]:
        """The items' lengths and entries, as the kernels take them."""
        return self._lengths.ravel(), flat(self._entries)

    def _adjust(self, tight: Packing, batches: int) -> Packing | None:
        if batches < tight.batches and self._entries is not None:
            # An epoch must reach the first one's count, though its ties fall otherwise.
            self._lookahead = pinned.LONG_ENTRY_LOOKAHEAD
            tight = self._cut(self.bounds.caps)
        if batches < tight.batches:
            return None
        packing = self._spread(tight, batches)
        if not (self.bounds.hold(self.classes(packing)).all() or self._cut_between(packing)):
            return None
        return packing if self.bounds.is_trial else self.stir(packing)

    def _cut_between(self, packing: Packing) -> bool:
        """Cut `packing` anew, in place, between the floors and the caps, if that can be done."""
        count = len(self.items)
        first_stops, last_stops = arange(1, count + 1), np.full(count, count, np.int64)
        stops, queue = np.empty(count, np.int64), np.empty(count + 1, np.int64)
        for d, (cap, floor) in enumerate(zip(self.bounds.caps, self.bounds.floors, strict=True)):
            lengths = np.ascontiguousarray(self._lengths[:, d])
            before = arange(count + 1) if self._entries is None else offsets_of(self._entries[:, d])
            kernels.longest_runs(lengths, before, cap, stops, queue)
            last_stops = np.minimum(last_stops, stops)
            kernels.longest_runs(lengths, before, floor - 1, stops, queue)
            first_stops = np.maximum(first_stops, stops + 1)
        fewest, most = np.zeros((2, count + 1), np.int64)
        kernels.count_cuts(first_stops, last_stops, 1, fewest, queue)
        kernels.count_cuts(first_stops, last_stops, -1, most, queue)
        return bool(
            kernels.cut_between(
                packing.owner, first_stops, last_stops, fewest, most, packing.batches
            )
        )

    def _spread(self, best: Packing, batches: int) -> Packing:
        """Lower the caps as far as `batches` batches allow, then halve the most numerous ones."""
        caps, owner = self.bounds.caps, np.empty(len(self.items), np.int64)
        lowered = self.bounds.lowered_caps
        batch = np.zeros(2 * len(caps), np.int64)
        row = kernels.lowest_caps(
            owner, *self._flat, lowered.ravel(), batch, self._lookahead, batches
        )
        if row < len(lowered) - 1:
            best = self._cut(lowered[row])
        counts = np.bincount(best.owner)
        while len(counts) < batches:
            halved = stable_order(counts)[::-1][: min(batches - len(counts), (counts > 1).sum())]
            halves = counts[halved] // 2
            counts[halved] -= halves
            counts = np.insert(counts, halved, halves)
        if self._entries is None:  # the batches are runs
            return Packing(owners_of(counts), batches)
        owner[stable_order(best.owner)] = owners_of(counts)
        return Packing(owner, batches)


def flat(entries: Ints | None) -> Ints:
    """Return a table of entries as the kernels take it: empty if every item is one."""
    return np.empty(0, np.int64) if entries is None else entries.ravel()


def blended(
    batches: Batches,
    load: Ints,
    key: int,
    widening: float,
    bounds: Bounds | None = None,
    stops: Ints | None = None,
    entries: Ints | None = None,
) -> Ints:
    """Return the members of length-sorted `batches`, rows of `load`, swapped between neighbours.

    Sorting alone would make the same batches in every epoch where lengths seldom tie. Each batch
    may widen by the share that is padding already, and by `widening` at most. No member moves
    from before its position's entry of `stops` to behind it. `entries` needs `bounds`.
    """
    counts, owner = batches.counts, owners_of(batches.counts)
    lengths = load.take(batches.members, axis=0)
    longest = batches.reduce(np.maximum, lengths.T).T
    padding = 1 - np.maximum(lengths.sum(axis=0), 1) / np.maximum(counts @ longest, 1)
    widths = longest + (longest * np.minimum(padding, widening)).astype(np.int64)
    held, room = counts[:, None], None
    if entries is not None:
        entries = entries.take(batches.members, axis=0)
        held = batches.reduce(np.add, entries.T).T
    if bounds is not None:
        widths = np.minimum(widths, bounds.caps // np.maximum(held, 1))
        if entries is not None:
            room = bounds.caps // np.maximum(widths, 1) - held
    reach = (2 * counts).repeat(counts)
    if stops is not None:
        reach = np.minimum(reach, stops - 1 - arange(len(owner)))
    for d in np.flatnonzero(bounds.floors) if bounds else ():
        # A batch keeps one of its longest members, so that its total cannot fall.
        tops = np.flatnonzero(lengths[:, d] == longest[owner, d])
        reach[tops[np.diff(owner[tops], prepend=-1) > 0]] = -1
    origins = arange(len(owner))
    tables = lengths.ravel(), widths.ravel(), flat(entries), flat(room)
    kernels.blend(origins, owner, reach, *tables, load.shape[1], key)
    return batches.members.take(origins)
