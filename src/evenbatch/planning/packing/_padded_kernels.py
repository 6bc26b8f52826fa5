"""Cutting items, longest first, into batches whose total is `entries × longest`.

`load` holds the items' lengths row by row, a column for each of the `caps`. `entries` has the same
layout, or is empty where every item is one entry.
"""

from ..base import NOT_NEGATIVE, Ints, below, draw, helper, kernel


@helper
def joins(load: Ints, entries: Ints, caps: Ints, batch: Ints, item: int, opens: bool) -> bool:
    """Add `item` to the open batch if it fits or `opens` it, and say whether it was added.

    `batch` holds that batch's longest length in each dimension, and then its entries in each.
    """
    dims = len(caps)
    for d in range(dims):
        if opens:
            batch[d] = batch[dims + d] = 0
        held = batch[dims + d] + (entries[item * dims + d] if len(entries) else 1)
        if max(batch[d], load[item * dims + d]) * held > caps[d] and not opens:
            return False
    for d in range(dims):
        batch[d] = max(batch[d], load[item * dims + d])
        batch[dims + d] += entries[item * dims + d] if len(entries) else 1
    return True


@helper
def cut_greedily(
    owner: Ints, load: Ints, entries: Ints, caps: Ints, batch: Ints, lookahead: int
) -> int:
    """Do the work of `cut`, as a helper that `lowest_caps` can call too."""
    for item in range(len(owner)):
        owner[item] = -1
    batches = 0
    for first in range(len(owner)):
        if owner[first] >= 0:
            continue
        item, misses = first, 0
        while item < len(owner) and misses <= lookahead:
            if owner[item] < 0 and joins(load, entries, caps, batch, item, item == first):
                owner[item] = batches
            elif owner[item] < 0:
                misses += 1
            item += 1
        batches += 1
    return max(batches, 1)


@kernel
def cut(owner: Ints, load: Ints, entries: Ints, caps: Ints, batch: Ints, lookahead: int) -> int:
    """Make each batch as long as the caps allow, and return how many there are.

    A batch passes over up to `lookahead` items that do not fit, for later ones with fewer entries.
    """
    return cut_greedily(owner, load, entries, caps, batch, lookahead)


@kernel
def lowest_caps(
    owner: Ints, load: Ints, entries: Ints, lowered: Ints, batch: Ints, lookahead: int, batches: int
) -> int:
    """Bisect the rising rows of `lowered` caps, for the lowest that makes at most `batches`."""
    dims = len(batch) // 2
    low, high = 0, len(lowered) // dims - 1
    while high - low > 1:
        middle = (low + high) >> 1
        caps = lowered[middle * dims : (middle + 1) * dims]
        if cut_greedily(owner, load, entries, caps, batch, lookahead) <= batches:
            high = middle
        else:
            low = middle
    return high


@kernel
def longest_runs(lengths: Ints, before: Ints, bound: int, stops: Ints, queue: Ints) -> None:
    """Find, for each start, the last stop up to which `entries × longest` is within `bound`.

    `before[i]` counts the entries of the items before item `i`.

    The stops ascend, so one sweep finds them all. `queue[head:tail]` holds the run's items that
    no later one exceeds, so its head is the longest.
    """
    stop = head = tail = 0
    for start in range(len(lengths)):
        stop = max(stop, start)
        if head < tail and queue[head] < start:
            head += 1
        while stop < len(lengths):
            longest = max(lengths[stop], lengths[queue[head]] if head < tail else 0)
            if longest * (before[stop + 1] - before[start]) > bound:
                break
            while head < tail and lengths[queue[tail - 1]] <= lengths[stop]:
                tail -= 1
            queue[tail] = stop
            tail += 1
            stop += 1
        stops[start] = stop


@kernel
def count_cuts(first_stops: Ints, last_stops: Ints, sign: int, counts: Ints, queue: Ints) -> None:
    """Count the fewest batches that the items from each one on make; with `sign` -1, the most.

    A batch from `start` may stop from `first_stops[start]` to `last_stops[start]`. Where no cut
    exists, the count is out of range. `queue[head:tail]` holds the best stops, the best first.
    """
    items = len(first_stops)
    offered = items
    head = tail = 0
    for start in range(items - 1, -1, -1):
        while offered >= first_stops[start]:
            while head < tail and sign * counts[queue[tail - 1]] >= sign * counts[offered]:
                tail -= 1
            queue[tail] = offered
            tail += 1
            offered -= 1
        while head < tail and queue[head] > last_stops[start]:
            head += 1
        best = items + 1
        if head < tail:
            best = min(best, sign * (counts[queue[head]] + 1))
        counts[start] = sign * best


@kernel
def cut_between(
    owner: Ints, first_stops: Ints, last_stops: Ints, fewest: Ints, most: Ints, batches: int
) -> bool:
    """Cut into exactly `batches` batches, each as long as can be, and say whether that worked.

    `fewest` and `most` come from `count_cuts`. Numbers in between are nearly always possible too.
    """
    start = 0
    for batch in range(batches):
        left, stop = batches - batch - 1, last_stops[start]
        while stop >= first_stops[start] and not fewest[stop] <= left <= most[stop]:
            stop -= 1
        if stop < first_stops[start]:
            return False
        for item in range(start, stop):
            owner[item] = batch
        start = stop
    return start == len(owner)


@kernel
def blend(
    members: Ints,
    owner: Ints,
    reach: Ints,
    load: Ints,
    widths: Ints,
    entries: Ints,
    room: Ints,
    dims: int,
    key: int,
) -> None:
    """Swap near members of different batches, where each fits the widths of the other's batch.

    A position whose `reach` is -1 keeps its member. With `entries`, each batch also has only so
    much `room` for more of them.
    """
    count = len(members)
    for tick in range(2 * count):
        here = min(tick, 2 * count - 1 - tick) & NOT_NEGATIVE
        wanted = here + below(draw(key, tick), reach[here] + 1)
        there = min(wanted, count - 1) & NOT_NEGATIVE
        mine, theirs = members[here] & NOT_NEGATIVE, members[there] & NOT_NEGATIVE
        first, second = (owner[here] * dims) & NOT_NEGATIVE, (owner[there] * dims) & NOT_NEGATIVE
        # Whether a swap fits is a toss-up, so arithmetic is quicker than a branch.
        fits = (wanted < count) & (reach[there] >= 0) & (first != second)
        for d in range(dims):
            fits &= load[(mine * dims + d) & NOT_NEGATIVE] <= widths[second + d]
            fits &= load[(theirs * dims + d) & NOT_NEGATIVE] <= widths[first + d]
        if len(entries):
            for d in range(dims):
                gain = entries[theirs * dims + d] - entries[mine * dims + d]
                fits &= -room[second + d] <= gain <= room[first + d]
            for d in range(dims):
                gain = (entries[theirs * dims + d] - entries[mine * dims + d]) * fits
                room[first + d] -= gain
                room[second + d] += gain
        change = (theirs - mine) * fits
        members[here], members[there] = mine + change, theirs - change
