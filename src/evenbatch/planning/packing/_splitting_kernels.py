"""Splitting each step's items, which come costliest first, into parts of like cost."""

from ..base import NOT_NEGATIVE, Ints, helper, kernel
from ._heap_kernels import COUNT, ENTRY, PART, add_to_root, fill_heap, remove_root


@helper
def settle(members: Ints, at: int, start: int, stop: int) -> None:
    """Restore the ascending order of `members[start:stop]` after `members[at]` has changed."""
    item = members[at]
    while at > start and members[at - 1] > item:
        members[at] = members[at - 1]
        at -= 1
    while at + 1 < stop and members[at + 1] < item:
        members[at] = members[at + 1]
        at += 1
    members[at] = item


@kernel
def split_sums(
    cost: Ints,
    steps: Ints,
    places: int,
    equal: bool,
    floor: int,
    members: Ints,
    offsets: Ints,
    scratch: Ints,
) -> None:
    """Give each item to the lightest part that may take it (Graham 1969), then refine by swaps.

    A step has `places` parts of `floor` items or more, and the last are empty if items run out.
    With `equal`, their counts differ by one at most.
    `scratch` has room for two numbers and an entry of the heap a part, and one for each item.
    """
    loads, counts = scratch[:places], scratch[places : 2 * places]
    heap, owner = scratch[2 * places :], scratch[(2 + ENTRY) * places :]
    for step in range(len(steps) - 1):
        start, stop, base = steps[step], steps[step + 1], step * places
        items = stop - start
        parts = max(min(places, items // floor), 1)
        least = items // parts if equal else floor
        most = (items + parts - 1) // parts if equal else items
        fill_heap(heap, 0, parts)
        for part in range(places):
            loads[part] = counts[part] = 0
        size, owed, total = parts, least * parts, 0
        for item in range(start, stop):
            part = item - start
            if items > parts:
                while heap[COUNT] >= most or (heap[COUNT] >= least and stop - item <= owed):
                    size = remove_root(heap, size)
                part = heap[PART] & NOT_NEGATIVE
                add_to_root(heap, size, cost[item])
            owed -= counts[part] < least
            owner[item] = part
            counts[part] += 1
            loads[part] += cost[item]
            total += cost[item]
        for part in range(places):
            offsets[base + part + 1] = offsets[base + part] + counts[part]
            counts[part] = offsets[base + part]
        for item in range(start, stop):
            members[counts[owner[item]]] = item
            counts[owner[item]] += 1

        goal = max((total + parts - 1) // parts + (total // parts >> 12), cost[start])
        for _ in range(min(4 * parts, 32 + 32 * items // parts)):
            heavy = light = 0
            for part in range(parts):
                heavy = part if loads[part] > loads[heavy] else heavy
                light = part if loads[part] < loads[light] else light
            if loads[heavy] <= goal or items <= parts:
                break
            first, last = offsets[base + heavy], offsets[base + heavy + 1]
            best = mine = theirs = other = 0
            for attempt in range(min(parts, 16)):
                other = (heavy + attempt) % parts if attempt else light
                gap = loads[heavy] - loads[other]
                # Both parts are sorted, so one walk finds the difference nearest to half the gap.
                i, j = first, offsets[base + other]
                while i < last and j < offsets[base + other + 1] and gap > 1:
                    difference = cost[members[i]] - cost[members[j]]
                    if min(difference, gap - difference) > best:
                        best, mine, theirs = min(difference, gap - difference), i, j
                    if 2 * difference > gap:
                        i += 1
                    else:
                        j += 1
                if best > 0:
                    break
            if best == 0:
                break
            difference = cost[members[mine]] - cost[members[theirs]]
            loads[heavy] -= difference
            loads[other] += difference
            members[mine], members[theirs] = members[theirs], members[mine]
            settle(members, mine, first, last)
            settle(members, theirs, offsets[base + other], offsets[base + other + 1])


@kernel
def split_padded(cost: Ints, steps: Ints, parts: int, least: int, offsets: Ints) -> None:
    """Cut each step into runs so that the largest `count × costliest` is least, by bisection.

    `offsets` comes in as an even cut, which stays unless another is better.
    """
    for step in range(len(steps) - 1):
        start, stop, base = steps[step], steps[step + 1], step * parts
        total = high = 0
        for part in range(base, base + parts):
            top = 0
            for item in range(offsets[part], offsets[part + 1]):
                top = max(top, cost[item])
                total += cost[item]
            high = max(high, top * (offsets[part + 1] - offsets[part]))
        low, even = (total - 1) // parts, high
        searching = stop - start > parts * least
        while searching:
            searching = high - low > 1 + (high >> 10)
            bound = (low + high) >> 1 if searching else high
            item, fits = start, True
            for part in range(parts):
                first, top = item, cost[item]
                while item < first + least:
                    top = max(top, cost[item])
                    item += 1
                fits &= top * least <= bound
                while item < stop - (parts - 1 - part) * least:  # leave enough for later parts
                    top = max(top, cost[item])
                    if top * (item - first + 1) > bound:
                        break
                    item += 1
                if not searching and high < even:
                    offsets[base + part + 1] = item
            if fits and item == stop:
                high = bound
            else:
                low = bound
