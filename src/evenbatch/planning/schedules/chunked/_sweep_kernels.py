"""Packing chunks in one sweep, whose cost does not depend on how small the pools are.

`items` holds positions in the order of the chunks. It is rearranged in place into four stretches:
closed batches, the open batch, the free items of the pool in memory, and chunks not yet read.
`load` holds each position's sizes, row by row. `limits` has five rows: caps, floors, the scale
of a unit of each size, and room for the open batch's lowered caps and its totals.
"""

from ...base import (
    SWEEP_EXTRA_POOLS,
    SWEEP_LOOKAHEAD,
    SWEEP_SWAPPED,
    Ints,
    below,
    draw,
    helper,
    kernel,
)

CAPS, FLOORS, SCALES, LOWERED, TOTALS = range(5)
ROWS = 5
SPARE_BATCHES = 2.0
MAX_LEEWAY = 0.25  # the share of a cap by which the last batches may fall short


@helper
def total_with(load: Ints, limits: Ints, padded: int, count: int, item: int, d: int) -> int:
    """Return the open batch's total in dimension `d`, were `item` to join its `count` members."""
    dims = len(limits) // ROWS
    held, length = limits[TOTALS * dims + d], load[item * dims + d]
    total: int = max(held // max(count, 1), length) * (count + 1) if padded else held + length
    return total


@helper
def is_under_floor(limits: Ints) -> bool:
    """Return whether the open batch is below a floor in any dimension."""
    dims = len(limits) // ROWS
    under = False
    for d in range(dims):
        under |= limits[TOTALS * dims + d] < limits[FLOORS * dims + d]
    return under


@helper
def fits(load: Ints, limits: Ints, padded: int, count: int, item: int) -> bool:
    """Return whether `item` may join. Only the true caps limit the first member."""
    dims = len(limits) // ROWS
    row = LOWERED if count else CAPS
    within = True
    for d in range(dims):
        within &= total_with(load, limits, padded, count, item, d) <= limits[row * dims + d]
    return within


@helper
def sink(items: Ints, ranks: Ints, first: int, root: int, count: int) -> None:
    """Restore the heap of `count` items from `first` on, below its node `root`."""
    while 2 * root + 1 < count:
        child = 2 * root + 1
        if child + 1 < count and ranks[items[first + child + 1]] > ranks[items[first + child]]:
            child += 1
        if ranks[items[first + root]] >= ranks[items[first + child]]:
            break
        items[first + root], items[first + child] = items[first + child], items[first + root]
        root = child


@helper
def arrange(items: Ints, ranks: Ints, first: int, stop: int, padded: int, key: int) -> None:
    """Shuffle the free items, and if `padded` sort them from short to long, by heapsort."""
    for i in range(first + 1, stop):
        j = first + below(draw(key, i), i - first + 1)
        items[i], items[j] = items[j], items[i]
    if padded:
        for root in range((stop - first) // 2, -1, -1):
            sink(items, ranks, first, root, stop - first)
        for end in range(stop - first - 1, 0, -1):
            items[first], items[first + end] = items[first + end], items[first]
            sink(items, ranks, first, 0, end)


@helper
def reverse(items: Ints, first: int, stop: int) -> None:
    """Reverse `items[first:stop]` in place."""
    for i in range((stop - first) // 2):
        items[first + i], items[stop - 1 - i] = items[stop - 1 - i], items[first + i]


@helper
def open_with_largest(items: Ints, ranks: Ints, first: int, stop: int) -> None:
    """Bring a large free item to the front, so that small ones are left for the pool's end."""
    for i in range(first + 1, min(stop, first + SWEEP_LOOKAHEAD)):
        if ranks[items[i]] > ranks[items[first]]:
            items[first], items[i] = items[i], items[first]


@helper
def swap(items: Ints, load: Ints, limits: Ints, first: int, cursor: int, stop: int) -> bool:
    """Make the swap of a member from `first` on for a free item that fills the batch most."""
    dims = len(limits) // ROWS
    best = given = taken = 0
    for member in range(max(first, cursor - SWEEP_SWAPPED), cursor):
        for free in range(cursor, min(stop, cursor + SWEEP_LOOKAHEAD)):
            gain, within = 0, True
            for d in range(dims):
                change = load[items[free] * dims + d] - load[items[member] * dims + d]
                held = limits[TOTALS * dims + d]
                within &= min(limits[FLOORS * dims + d], held) <= held + change
                within &= held + change <= limits[LOWERED * dims + d]
                gain += change * limits[SCALES * dims + d]
            if within and gain > best:
                best, given, taken = gain, member, free
    if best:
        for d in range(dims):
            change = load[items[taken] * dims + d] - load[items[given] * dims + d]
            limits[TOTALS * dims + d] += change
        items[given], items[taken] = items[taken], items[given]
    return best > 0


@helper
def pool_end(volumes: Ints, chunk_ends: Ints, chunk: int, in_memory: int, room: int) -> int:
    """Return the chunk behind the pool that starts with `chunk`.

    A pool of several chunks must fit well into the volume `room` that its reader has left, or the
    next reader would have to read them all again.
    """
    end, position = chunk, chunk_ends[chunk - 1] if chunk else 0
    while end < min(chunk + in_memory, len(chunk_ends)):
        while position < chunk_ends[end]:
            room -= volumes[position]
            position += 1
        if room < 0:
            break
        end += 1
    return max(end, chunk + 1)


@helper
def pace_for(
    limits: Ints, marks: Ints, mark: int, volume_left: int, left: int, padded: int
) -> float:
    """Return the share of the caps at which the volume left makes `left` batches.

    Two spare batches are kept for bad luck, and spent evenly over the last few.
    """
    dims, last = len(limits) // ROWS, len(marks) - 1
    needed = float(volume_left - marks[mark + 1]) / float(marks[mark] - marks[mark + 1])
    needed += float(last - mark - 1) + float(marks[last]) / float(marks[last - 1] - marks[last])
    leeway = 1.0
    for d in range(dims):
        leeway = min(leeway, 1.0 - float(limits[FLOORS * dims + d]) / float(limits[d]))
    spare = float(left) - needed
    if spare < float(left) * min(leeway, MAX_LEEWAY) / 4 or (padded and leeway == 1):
        spare -= SPARE_BATCHES
    return min(1.0 - spare / float(left), 1.0)


@kernel
def sweep(
    items: Ints,
    load: Ints,
    ranks: Ints,
    volumes: Ints,
    chunk_ends: Ints,
    reader_ends: Ints,
    limits: Ints,
    marks: Ints,
    offsets: Ints,
    groups: Ints,
    padded: int,
    in_memory: int,
    batch_volume: int,
    key: int,
) -> int:
    """Make batches until the items or the batches run out or a floor is missed; return how many.

    Without `marks`, batches are as full as can be. Otherwise `marks` holds the volume that was
    left before each batch of such a tight sweep, and the caps are lowered just enough to make
    `reader_ends[-1]` batches. `ranks` orders the items from small to large, and `volumes` has
    their shares of a cap, of which a batch holds about `batch_volume`. Batches that get the same
    entry in `groups` may change places.
    """
    count, dims, wanted = len(items), len(limits) // ROWS, reader_ends[-1]
    volume_left = 0
    for item in range(count):
        volume_left += volumes[item]
    cursor = stop = chunk = reader = batch = mark = group = 0
    while cursor < count and batch < wanted:
        if batch == reader_ends[reader]:
            reader += 1
            group += 1
        start, left = cursor, wanted - batch
        last = count - (left - 1 if len(marks) else 0)  # leave an item for each later batch

        pace = 1.0
        if len(marks) and left > 1:
            while mark + 2 < len(marks) and marks[mark + 1] >= volume_left:
                mark += 1
            pace = pace_for(limits, marks, mark, volume_left, left, padded)
        for d in range(dims):
            lowered = int(float(limits[d]) * pace + 0.5)
            limits[LOWERED * dims + d] = max(lowered, limits[FLOORS * dims + d])
            limits[TOTALS * dims + d] = 0

        carried, early, spans, even = start + 1, 0, False, count
        while True:
            if not padded and cursor == start and cursor < stop:
                open_with_largest(items, ranks, cursor, stop)
            if padded and len(marks) and chunk == len(chunk_ends):
                even = (count - start + left - 1) // left  # the last pool spends the spare batches
            misses = 0
            while cursor + misses < stop and cursor < last and misses < SWEEP_LOOKAHEAD:
                item = items[cursor + misses]
                held = cursor - start
                if (held < even or is_under_floor(limits)) and fits(
                    load, limits, padded, held, item
                ):
                    for d in range(dims):
                        total = total_with(load, limits, padded, held, item, d)
                        limits[TOTALS * dims + d] = total
                    items[cursor + misses], items[cursor] = items[cursor], item
                    cursor += 1
                elif padded:
                    break
                else:
                    misses += 1
            while not padded and cursor < stop and swap(items, load, limits, carried, cursor, stop):
                if not is_under_floor(limits):
                    break

            if cursor < min(stop, last) and is_under_floor(limits) and pace < 1:
                pace = 1.0  # the floor comes before the pace
                for d in range(dims):
                    limits[LOWERED * dims + d] = limits[d]
                continue
            if cursor >= last or chunk == len(chunk_ends):
                break
            if cursor < stop:
                # Opening a pool while this one has items left costs a second read of a file.
                if not is_under_floor(limits) or early == SWEEP_EXTRA_POOLS:
                    break
                early += 1
            room = batch_volume * (reader_ends[reader] - batch - 2) // 2
            if reader == len(reader_ends) - 1:
                room = volume_left
            chunk = pool_end(volumes, chunk_ends, chunk, in_memory, room)
            stop = chunk_ends[chunk - 1]
            arrange(items, ranks, cursor, stop, padded, key)
            group += 1
            spans = cursor > start
            carried = max(cursor, start + 1)
            if padded and not spans:
                reverse(items, cursor, stop)
        if is_under_floor(limits):
            break
        if padded and spans:  # the shortest topped up this batch, and the longest come next
            reverse(items, cursor, stop)

        for position in range(start, cursor):
            volume_left -= volumes[items[position]]
        groups[batch] = group
        group += spans
        batch += 1
        offsets[batch] = cursor
    return batch
