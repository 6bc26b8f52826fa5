"""Packing one buffer of a stream, whose emptiest batches will wait for the next buffer.

The first items have waited once already, and must not do so again. Each of them opens a batch, so
they all lie in the early batches, which are full, and none in what is left at the end.
"""

from typing import Any

import numpy as np

from ..base import Ints, arange, derive, pinned, stable_order, union
from ..inputs import Bounds
from ._levelling import begun_batches
from ._padded import PaddedPacker
from ._summed import SumPacker

Ladder = tuple[tuple[bool, int], ...]
"""Ways to pack, from quick to thorough, as in `pinned.LADDER`."""


def packed_buffer(bounds: Bounds, waited: int, key: int) -> Ints:
    """Return the batch of each row of `bounds.load`, of which the first `waited` have waited."""
    items = arange(len(bounds.load))
    if bounds.total.pads:
        padded = PaddedPacker(bounds, items, key)
        return _owners(padded.order, padded.tight(0).owner)
    if waited < 2 or waited * pinned.BATCHES_PER_OPENER <= bounds.fewest(bounds.load):
        return _best(bounds, waited, key)
    # They are too many to open a batch each. Packed among themselves, they count as a few items.
    early = _best(_with_load(bounds, bounds.load[:waited], bounds.caps), 0, derive(key, "waited"))
    return _around(bounds, np.append(early, np.full(len(items) - waited, -1)), key)


def levelled_buffer(bounds: Bounds, waited: int, key: int) -> Ints | None:
    """Pack whole turns of batches of like cost. Samples that are left over get the batch -1.

    Return None where the buffer is too small for that, or the batches would not be full.
    """
    count = bounds.fewest(bounds.load) - 1
    count -= count % bounds.step_batches
    begun = begun_batches(bounds, waited, count) if count > 1 else None
    if begun is None or (begun[:waited] < 0).any() or len(union(begun[begun >= 0])) < count:
        return None
    # With more than half of a raised cap each, no two of these can end up in one batch.
    owner = _around(bounds, begun, key, bounds.caps + 1, pinned.LEVELLED_LADDER)
    if fullness_of(bounds, owner)[:count].sum() < count * pinned.LEVELLED_FULLNESS:
        return None
    return np.where(owner < count, owner, -1)


def _around(bounds: Bounds, begun: Ints, key: int, ballast: Any = 0, ladder: Ladder = ()) -> Ints:
    """Complete the batches that some items have begun. `begun` is -1 for all other items.

    `ballast` is added to each of those batches, and to the caps.
    """
    is_free, count = begun < 0, int(begun.max()) + 1
    joined = np.zeros((count, len(bounds.caps)), np.int64) + ballast
    np.add.at(joined, begun[~is_free], bounds.load[~is_free])
    load = np.vstack([joined, bounds.load[is_free]])
    owner = _best(_with_load(bounds, load, bounds.caps + ballast), count, key, ladder)
    return owner[np.where(is_free, count + np.cumsum(is_free) - 1, begun)]


def fullness_of(bounds: Bounds, owner: Ints) -> Ints:
    """Return each batch's largest share of a cap, without padding, in parts of `pinned.FULL`."""
    totals = np.array([np.bincount(owner, column) for column in bounds.load.T])
    shares: Ints = (totals / bounds.caps[:, None]).max(axis=0) * pinned.FULL
    return shares.astype(np.int64)


def _best(bounds: Bounds, waited: int, key: int, ladder: Ladder = ()) -> Ints:
    """Return each item's batch, from ever more thorough packings until little room is wasted."""
    packer = SumPacker(bounds, arange(len(bounds.load)), key)
    by_size = stable_order(bounds.share[packer.items])[::-1]
    is_early = packer.items[by_size] < waited
    best, least = packer.items, -1
    has_few = len(packer.items) < pinned.FEW_MEMBERS * packer.fewest
    for largest_first, effort in ladder or (pinned.FEW_LADDER if has_few else pinned.BUFFER_LADDER):
        openers = np.concatenate([by_size[is_early], by_size[~is_early & largest_first]])
        owner = _owners(packer.order, packer.filled(openers, effort).owner)
        gaps = pinned.FULL - fullness_of(bounds, owner)
        wasted, unseen = int(gaps.sum() - gaps.max()), len(gaps) * pinned.UNSEEN_GAP
        if least < 0 or wasted < least - unseen:
            best, least = owner, wasted
        if least <= unseen:
            break
    return best


def _owners(order: Ints, of_sorted: Ints) -> Ints:
    """Return each item's batch in the items' own order, from that in a packer's `order`."""
    owner = np.empty_like(of_sorted)
    owner[order] = of_sorted
    return owner


def _with_load(bounds: Bounds, load: Ints, caps: Ints) -> Bounds:
    """Return bounds for other items and caps, with the same floors and way of counting."""
    return Bounds(load, caps, bounds.floors, bounds.total, load[:, 0], load[:, 0])
