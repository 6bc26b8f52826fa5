"""Share out a buffer's costly samples first, so that its batches come out with like costs.

A sample's *excess* is what it costs beyond the cheap samples that would otherwise fill its room.
A full batch then costs a constant, plus the excess of its samples.

1. While one sample has more excess than a batch's fair share, it opens a turn. All ranks will wait
   for it, so that turn's other batches take as much excess as they can.
2. Each other costly sample goes to the batch that has the least excess so far.

A rank that packs alone cannot know the other ranks' largest samples. It fills a few batches with
its own costliest, which then meet theirs.
"""

import numpy as np

from ..base import Ints, arange, pinned, stable_order
from ..inputs import HIGHEST_BOUND, Bounds
from . import _levelling_kernels as kernels
from ._heap_kernels import ENTRY


def begun_batches(bounds: Bounds, waited: int, batches: int) -> Ints | None:
    """Return the batch of each costly sample, and of the first `waited`. The others get -1.

    Return None if there are too few cheap samples to fill the batches up with.
    """
    of_all = _excess(bounds)
    if (
        not of_all.any()
        or bounds.share[of_all == 0].sum() * pinned.CHEAP_PARTS < bounds.share.sum()
    ):
        return None
    items = np.flatnonzero((of_all > 0) | (arange(len(of_all)) < waited))
    items = items[stable_order(of_all.max() - of_all[items])]
    excess, owner = of_all[items], np.full(len(items), -1, np.int64)
    tables = excess, bounds.load[items].ravel(), np.tile(bounds.caps, batches), owner
    first, each = 0, bounds.step_batches
    if each == 1:
        first = batches // pinned.DENSE_PARTS
        kernels.fill_to(*tables, 0, first, HIGHEST_BOUND)
    while first + each < batches and len(left := excess[owner < 0]):
        if left[0] * (batches - first) <= left.sum():
            break
        kernels.fill_to(*tables, first, first + each, left[0])
        first += each
    kernels.level(*tables, first, batches, np.empty(ENTRY * batches, np.int64))
    begun = np.full(len(of_all), -1, np.int64)
    begun[items] = owner
    return begun


def _excess(bounds: Bounds) -> Ints:
    """Return each costly sample's excess, and 0 for the others."""
    cost, share = bounds.cost, bounds.share
    is_costly = cost * float(share.sum()) > pinned.COSTLY * share * float(cost.sum())
    rate = cost[~is_costly].sum() / max(share[~is_costly].sum(), 1)
    excess: Ints = ((cost - rate * share) * is_costly).astype(np.int64)
    return excess
