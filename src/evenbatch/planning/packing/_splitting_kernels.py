"""Splitting each step's items, which come costliest first, into parts of like cost."""

from ..base import Ints, helper, kernel


@helper
def sift(heap: Ints, size: int, loads: Ints, counts: Ints) -> None:
    """Sink the root of a heap of parts, ordered by load and then by count."""
    part, at = heap[0], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            left, right = heap[child], heap[child + 1]
            child += (loads[right], counts[right]) < (loads[left], counts[left])
        if (loads[part], counts[part]) <= (loads[heap[child]], counts[heap[child]]):
            break
        heap[at] = heap[child]
        at = child
    heap[at] = part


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
    `scratch` has room for three numbers a part and one for each item.
    """
    heap, loads = scratch[:places], scratch[places : 2 * places]
    counts, owner = scratch[2 * places : 3 * places], scratch[3 * places :]
    for step in range(len(steps) - 1):
        start, stop, base = steps[step], steps[step + 1], step * places
        items = stop - start
        parts = max(min(places, items // floor), 1)
        least = items // parts if equal else floor
        most = (items + parts - 1) // parts if equal else items
        for part in range(places):
            heap[part] = part
            loads[part] = counts[part] = 0
        size, owed, total = parts, least * parts, 0
        for item in range(start, stop):
            part = item - start
            if items > parts:
                part = heap[0]
                while counts[part] >= most or (counts[part] >= least and stop - item <= owed):
                    size -= 1
                    heap[0] = heap[size]
                    sift(heap, size, loads, counts)
                    part = heap[0]
            owed -= counts[part] < least
            owner[item] = part
            counts[part] += 1
            loads[part] += cost[item]
            total += cost[item]
            sift(heap, size, loads, counts)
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
