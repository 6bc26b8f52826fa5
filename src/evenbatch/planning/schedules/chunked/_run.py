"""A quick way to pack large pools of small samples under one cap: in a single run.

Each reader gets a stretch of the shuffled chunks in proportion to its batches. It fills them one by
one with the next samples that fit, and closes each gap with a swap among the nearest few.
"""

import numpy as np

from ...base import (
    BLOCK,
    Batches,
    Ints,
    derive,
    in_blocks,
    offsets_of,
    pinned,
    shuffle_runs,
)
from ...inputs import ProblemBounds
from . import _run_kernels as kernels
from ._readers import Readers, pool_ends


def suits_a_run(bounds: ProblemBounds, batches: int) -> bool:
    """Return whether this is a large plan under one summed cap, with many samples a batch."""
    plain = len(bounds.caps) == 1 and not bounds.total.pads and not bounds.has_floor
    many = bounds.problem.counts.sum() >= pinned.RUN_PER_BATCH * batches
    return bool(bounds.problem.is_large and plain and many)


def packed_in_a_run(
    bounds: ProblemBounds, order: Ints, chunk_ends: Ints, readers: Readers, key: int
) -> tuple[Batches, Ints, Ints] | None:
    """Return the batches reader by reader, with their costs and groups; None if they do not fit."""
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
    if not kernels.run(
        samples, classes, tables, ends, reader_ends, lengths, bounds.caps[0], offsets, cost, groups
    ):
        # not pinned: the slower packing takes over, which is pinned
        return None
    return Batches(samples, offsets), cost[:-1], groups[:-1]


def _shared_out(load: Ints, classes: Ints, lengths: Ints) -> Ints:
    """Return where each reader's stretch ends, if its volume is in proportion to its batches."""
    starts = range(0, len(classes), BLOCK)
    volumes = offsets_of(np.array([load.take(classes[at : at + BLOCK]).sum() for at in starts]))
    wanted = (np.cumsum(lengths)[:-1] / lengths.sum() * volumes[-1]).astype(np.int64)
    blocks, ends = np.searchsorted(volumes[1:], wanted), []
    for block in sorted(set(blocks.tolist())):
        running = volumes[block] + load.take(classes[block * BLOCK :][:BLOCK]).cumsum()
        ends.append(block * BLOCK + np.searchsorted(running, wanted[blocks == block]))
    return np.concatenate([*ends, [len(classes)]]).astype(np.int64)
