"""Give other partners to items of which only two or three fill a batch.

A tight packing leaves most batches with no room at all, so each size always meets the same few
others. Swaps of nearly equal items pass the little room that there is around, until every packing
into this many batches is about as likely.
"""

import numpy as np

from ..base import Batches, Ints, below, draw, group, kernel, owners_of, pinned, stable_order
from ..inputs import Bounds


def stirred_long(bounds: Bounds, batches: Batches, key: int) -> Batches:
    """Stir `batches` of classes at length if they hold only a few each, or else return them."""
    items, count = len(batches.members), len(batches.counts)
    few = count < items < pinned.FEW_PER_BATCH * count
    if bounds.total.pads or not few or not pinned.LOOSENED_ITEMS <= items <= pinned.MOST_STIRS:
        return batches
    order = stable_order(bounds.load[batches.members, 0])
    members, owner = batches.members[order], owners_of(batches.counts)[order]
    swap_neighbours(
        owner,
        bounds.load.take(members, axis=0).ravel(),
        np.ascontiguousarray(bounds.totals(batches)).ravel(),
        np.concatenate([bounds.caps, bounds.floors]),
        min(pinned.LONG_STIRS, pinned.MOST_STIRS // items),
        key,
    )
    return group(members, owner, count)


@kernel
def swap_neighbours(
    owner: Ints, load: Ints, totals: Ints, limits: Ints, rounds: int, key: int
) -> None:
    """Let each of the sorted items try, `rounds` times, to swap with a slightly larger one."""
    count, dims = len(owner), len(limits) // 2
    for turn in range(rounds):
        reach = 2 + (count >> (2 + turn % 6))
        for mine in range(count):
            theirs = mine + 1 + below(draw(key, turn * count + mine), reach)
            if theirs >= count:
                continue
            first, second = owner[mine] * dims, owner[theirs] * dims
            fits = first != second
            for d in range(dims):
                gain = load[theirs * dims + d] - load[mine * dims + d]
                fits &= limits[dims + d] <= totals[first + d] + gain <= limits[d]
                fits &= limits[dims + d] <= totals[second + d] - gain <= limits[d]
            if fits:
                for d in range(dims):
                    gain = load[theirs * dims + d] - load[mine * dims + d]
                    totals[first + d] += gain
                    totals[second + d] -= gain
                owner[mine], owner[theirs] = owner[theirs], owner[mine]
