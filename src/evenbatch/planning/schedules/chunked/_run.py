"""A quick way to pack large pools of small samples under one cap: in a single run.

Each reader gets a stretch of the shuffled chunks in proportion to its batches. It fills them one by
one with the next samples that fit, and closes each gap with a swap among the nearest few.
"""

import numpy as np

from ...base import (
    BLOCK,
    RUN_LOOKAHEAD,
    RUN_SWAPPED,
    Batches,
    Ints,
    derive,
    in_blocks,
    kernel,
    offsets_of,
    pinned,
    shuffle_runs,
)
from ...inputs import ProblemBounds
from ._readers import Readers, pool_ends


def suits_a_run(bounds: ProblemBounds, batches: int) -> bool:
    plain = len(bounds.caps) == 1 and not bounds.total.pads and not bounds.floors.any()
    many = bounds.problem.counts.sum() >= pinned.RUN_PER_BATCH * batches
    return bool(bounds.problem.is_large and plain and many)


def packed_in_a_run(
    bounds: ProblemBounds, order: Ints, chunk_ends: Ints, readers: Readers, key: int
) -> tuple[Batches, Ints, Ints] | None:
    """The samples of `order` reader by reader, and each batch's cost and group, if they fit."""
    problem, samples, load = bounds.problem, order.copy(), bounds.load.ravel()

    def classes_now() -> Ints:
        return in_blocks(
            len(samples), len(load), lambda at: problem.samples.classes_of(samples[at])
        )

    classes, lengths = classes_now(), readers.counts[readers.counts > 0]
    reader_ends = _shared_out(load, classes, lengths)
    ends = pool_ends(chunk_ends, reader_ends, problem.options.in_memory or 1)
    if len(ends) < len(chunk_ends) + len(lengths) - 1:  # some pools have several chunks
        shuffle_runs(samples, ends, derive(key, "pools"))
        classes = classes_now()
    offsets, cost, groups = np.zeros((3, len(readers.places) + 1), np.int64)
    tables = np.concatenate([load, bounds.cost])
    if not run(
        samples, classes, tables, ends, reader_ends, lengths, bounds.caps[0], offsets, cost, groups
    ):
        return None
    return Batches(samples, offsets), cost[:-1], groups[:-1]


def _shared_out(load: Ints, classes: Ints, lengths: Ints) -> Ints:
    """Where each reader's stretch ends."""
    starts = range(0, len(classes), BLOCK)
    volumes = offsets_of(np.array([load.take(classes[at : at + BLOCK]).sum() for at in starts]))
    wanted = (np.cumsum(lengths)[:-1] / lengths.sum() * volumes[-1]).astype(np.int64)
    blocks, ends = np.searchsorted(volumes[1:], wanted), []
    for block in sorted(set(blocks.tolist())):
        running = volumes[block] + load.take(classes[block * BLOCK :][:BLOCK]).cumsum()
        ends.append(block * BLOCK + np.searchsorted(running, wanted[blocks == block]))
    return np.concatenate([*ends, [len(classes)]]).astype(np.int64)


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
