"""Filling one reader's batches after another's, in a single run through the samples."""

from ...base import RUN_LOOKAHEAD, RUN_SWAPPED, Ints, kernel


@kernel
def run(
    samples: Ints,
    classes: Ints,
    tables: Ints,
    pool_ends: Ints,
    reader_ends: Ints,
    lengths: Ints,
    cap: int,
    offsets: Ints,
    cost: Ints,
    groups: Ints,
) -> bool:
    """Rearrange `samples` and their `classes` into batches, and say whether all have a place.

    `tables` holds each class's size, and then each one's cost. Batches that get the same entry in
    `groups` may change places.
    """
    cursor = batch = pool = group = 0
    for reader in range(len(lengths)):
        end, volume = reader_ends[reader], 0
        for item in range(cursor, end):
            volume += tables[classes[item]]
        for left in range(lengths[reader], 0, -1):
            # Keep a little ahead of the pace, so that the last batch has room to spare.
            aim = min((volume + min(cap // 2, (left * cap - volume) // 2)) // left + 1, cap)
            start, own, total, last = cursor, cursor, 0, end - left + 1
            while True:
                stop, free = pool_ends[pool], cursor
                while cursor < last and free < min(stop, cursor + RUN_LOOKAHEAD):
                    if total >= aim and left > 1:
                        break
                    if total + tables[classes[free]] <= cap:
                        total += tables[classes[free]]
                        samples[cursor], samples[free] = samples[free], samples[cursor]
                        classes[cursor], classes[free] = classes[free], classes[cursor]
                        cursor += 1
                    free += 1
                if cursor < stop or pool == len(pool_ends) - 1:
                    break
                pool, group, own = pool + 1, group + 1, cursor
                if (total >= aim and left > 1) or cursor >= last:
                    break
            best = given = taken = 0
            for member in range(max(own + 1, cursor - RUN_SWAPPED), cursor):
                if total + best >= aim:
                    break
                for free in range(cursor, min(stop, cursor + RUN_LOOKAHEAD)):
                    gain = tables[classes[free]] - tables[classes[member]]
                    if best < gain <= cap - total:
                        best, given, taken = gain, member, free
            if best:
                samples[given], samples[taken] = samples[taken], samples[given]
                classes[given], classes[taken] = classes[taken], classes[given]
            if cursor == start:
                return False
            for item in range(start, cursor):
                cost[batch] += tables[len(tables) // 2 + classes[item]]
            volume -= total + best
            groups[batch] = group
            group += own > start  # a batch that reaches the end of a pool keeps its place
            batch += 1
            offsets[batch] = cursor
        if cursor < end:
            return False
    return True
