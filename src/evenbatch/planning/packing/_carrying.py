"""Packing one buffer of a stream, whose emptiest batches will wait for the next buffer.

The first items have waited once already, and must not do so again. Each of them opens a batch, so
they all lie in the early batches, which are full, and none in what is left at the end.
"""

import numpy as np

from ..base import Ints, arange, derive, pinned, stable_order
from ..inputs import Bounds
from ._padded import PaddedPacker
from ._summed import SumPacker


def packed_buffer(bounds: Bounds, waited: int, key: int) -> Ints:
    """The batch of each row of `bounds.load`, of which the first `waited` have waited."""
    items = arange(len(bounds.load))
    if bounds.total.pads:
        padded = PaddedPacker(bounds, items, key)
        return _owners(padded.order, padded.tight(0).owner)
    if waited < 2 or waited * pinned.BATCHES_PER_OPENER <= bounds.fewest(bounds.load):
        return _best(bounds, waited, key)
    # They are too many to open a batch each. Packed among themselves, they count as a few items.
    early = _best(_with_load(bounds, bounds.load[:waited]), 0, derive(key, "waited"))
    joined = np.zeros((early.max() + 1, len(bounds.caps)), np.int64)
    np.add.at(joined, early, bounds.load[:waited])
    owner = _best(_with_load(bounds, np.vstack([joined, bounds.load[waited:]])), len(joined), key)
    return np.concatenate([owner[early], owner[len(joined) :]])


def fullness_of(bounds: Bounds, owner: Ints) -> Ints:
    """Each batch's largest share of a cap, in parts of `pinned.FULL`. Padding does not count."""
    totals = np.array([np.bincount(owner, column) for column in bounds.load.T])
    shares: Ints = (totals / bounds.caps[:, None]).max(axis=0) * pinned.FULL
    return shares.astype(np.int64)


def _best(bounds: Bounds, waited: int, key: int) -> Ints:
    """Climbs the ladder until the room that is wasted no longer shows."""
    packer = SumPacker(bounds, arange(len(bounds.load)), key)
    by_size = stable_order(bounds.share[packer.items])[::-1]
    is_early = packer.items[by_size] < waited
    best, least = packer.items, -1
    has_few = len(packer.items) < pinned.FEW_MEMBERS * packer.fewest
    for largest_first, effort in pinned.FEW_LADDER if has_few else pinned.BUFFER_LADDER:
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
    owner = np.empty_like(of_sorted)
    owner[order] = of_sorted
    return owner


def _with_load(bounds: Bounds, load: Ints) -> Bounds:
    return Bounds(load, bounds.caps, bounds.floors, bounds.total, load[:, 0], load[:, 0])
