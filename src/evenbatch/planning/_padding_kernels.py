"""Cutting items, longest first, into batches whose total is `count × longest`.

`load` holds the items' lengths row by row, a column for each entry of `caps`.
"""

from ._arrays import Ints
from ._jit import helper, kernel
from ._random_kernels import below, draw


@helper
def grow(load: Ints, caps: Ints, longest: Ints, start: int, item: int) -> bool:
    """Extend the batch from `start` by `item`, and say whether it stays under the caps."""
    dims = len(caps)
    fits = True
    for d in range(dims):
        length = load[item * dims + d]
        longest[d] = length if item == start else max(longest[d], length)
        fits &= longest[d] * (item - start + 1) <= caps[d]
    return fits


@helper
def reaches(floors: Ints, longest: Ints, count: int) -> bool:
    enough = True
    for d in range(len(floors)):
        enough &= longest[d] * count >= floors[d]
    return enough


@kernel
def cut(owner: Ints, load: Ints, caps: Ints, longest: Ints) -> int:
    """Make each batch as long as the caps allow, and return how many there are."""
    batches = start = 0
    for item in range(len(owner)):
        if not grow(load, caps, longest, start, item) and item > start:
            start = item
            batches += 1
            grow(load, caps, longest, start, item)
        owner[item] = batches
    return batches + 1


@kernel
def cut_between(
    owner: Ints,
    load: Ints,
    caps: Ints,
    floors: Ints,
    longest: Ints,
    fewest: Ints,
    most: Ints,
    batches: int,
) -> bool:
    """Cut into exactly `batches` batches between floors and caps, and say whether that worked.

    `fewest[i]` and `most[i]` become the least and greatest number of batches that the items from
    `i` on can make. Numbers in between are nearly always possible too.
    """
    count = len(owner)
    for start in range(count - 1, -1, -1):
        fewest[start], most[start] = count + 1, -count - 1
        item = start
        while item < count and grow(load, caps, longest, start, item):
            item += 1
            if reaches(floors, longest, item - start):
                fewest[start] = min(fewest[start], fewest[item] + 1)
                most[start] = max(most[start], most[item] + 1)
    start = 0
    for batch in range(batches):
        stop = item = start
        while item < count and grow(load, caps, longest, start, item):
            owner[item] = batch
            item += 1
            left = batches - batch - 1
            if reaches(floors, longest, item - start) and fewest[item] <= left <= most[item]:
                stop = item
        if stop == start:
            return False
        start = stop
    return start == count


@kernel
def blend(
    members: Ints, owner: Ints, reach: Ints, load: Ints, widths: Ints, dims: int, key: int
) -> None:
    """Swap near members of different batches, where each fits the widths of the other's batch.

    A position whose `reach` is -1 keeps its member.
    """
    count = len(members)
    for tick in range(2 * count):
        here = tick if tick < count else 2 * count - 1 - tick
        there = here + below(draw(key, tick), reach[here] + 1)
        if there < count and reach[there] >= 0 and owner[there] != owner[here]:
            mine, theirs = members[here], members[there]
            fits = True
            for d in range(dims):
                fits &= load[mine * dims + d] <= widths[owner[there] * dims + d]
                fits &= load[theirs * dims + d] <= widths[owner[here] * dims + d]
            if fits:
                members[here], members[there] = theirs, mine
