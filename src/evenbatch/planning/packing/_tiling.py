"""Patterns that are laid out once and used many times, so that millions of samples cost little.

A pattern is a batch of classes. What the patterns leave over is packed item by item.
"""

from typing import NamedTuple

import numpy as np

from ..base import (
    Batches,
    Ints,
    ceil_div,
    derive,
    join,
    offsets_of,
    on_threads,
    owners_of,
    pinned,
    shuffled,
    threads_for,
)
from ..inputs import ProblemBounds
from ._packer import Packer
from ._summed import SumPacker
from ._whole_steps import packer_for


class Tiling(NamedTuple):
    """`patterns[i]`, used `repeats[i]` times, and the classes of the samples that are left."""

    patterns: Batches
    repeats: Ints
    rest: Ints

    @property
    def batches(self) -> int:
        """The number of batches that the patterns stand for."""
        return int(self.repeats.sum())


def tiling_of(bounds: ProblemBounds, spare: int, key: int) -> Tiling:
    """Find patterns for most samples, leaving about `spare` batches' worth to take up slack."""
    counts = bounds.problem.counts
    nothing = np.empty(0, np.int64)
    no_patterns = Batches(nothing, np.zeros(1, np.int64)), nothing
    if counts.sum() < 4 * bounds.problem.tile_items:
        return Tiling(*no_patterns, owners_of(counts))
    # Samples of one class fill a padded batch well only if each is a single entry.
    is_pure = bounds.total.pads and bounds.entries is None
    found = _pure(bounds, spare) if is_pure else _tiled(bounds, spare, key)
    patterns, repeats = found or no_patterns
    left = counts.copy()
    np.subtract.at(left, patterns.members, np.repeat(repeats, patterns.counts))
    if bounds.total.pads or left.sum() < 4 * bounds.problem.tile_items:
        return Tiling(patterns, repeats, owners_of(left))
    pieces, rest = _piecemeal(bounds, left, spare, key)
    once = np.ones(sum(len(piece.counts) for piece in pieces), np.int64)
    return Tiling(join([patterns, *pieces]), np.concatenate([repeats, once]), rest)


def _piecemeal(
    bounds: ProblemBounds, counts: Ints, spare: int, key: int
) -> tuple[list[Batches], Ints]:
    """Where classes are too small to tile, pack random pieces that fit the processor's cache."""
    items = owners_of(counts)[shuffled(int(counts.sum()), derive(key, "blocks"))]
    per_batch = len(items) // bounds.fewest(bounds.load, counts) + 1
    size = max(bounds.problem.tile_items, pinned.TILE_BATCHES * per_batch)
    end = max(len(items) - max(size, spare * per_batch), 0) // size * size

    def packed(start: int, rung: int | None) -> tuple[Batches, Ints, int | None]:
        """Return a piece's sound batches, the items of its others, and the rung that served."""
        packer = SumPacker(bounds, items[start : start + size], derive(key, start), rung)
        batches, sound = _packed(packer)
        unsound = batches.take(np.flatnonzero(~sound))
        return batches.take(np.flatnonzero(sound)), unsound.members, packer.rung

    if not end:
        return [], items
    # The rung that served the first piece will serve the others, so those are independent.
    first = packed(0, None)
    starts, threads = range(size, end, size), threads_for(len(items))
    later = on_threads(lambda start: packed(start, first[2]), starts, threads)
    pieces, leftovers, _ = zip(first, *later, strict=True)
    return list(pieces), np.concatenate([items[end:], *leftovers])


def _packed(packer: Packer) -> tuple[Batches, Ints]:
    """Pack tightly. Also return a mask of the batches to keep: those in bounds, but the last."""
    spare = packer.fewest // packer.bounds.negligible if packer.bounds.is_quick else 0
    batches = packer.classes(packer.mend(packer.tight(packer.fewest + 1 + spare)))
    sound = packer.bounds.hold(batches)
    sound[-1] = False
    return batches, sound


def _tiled(bounds: ProblemBounds, spare: int, key: int) -> tuple[Batches, Ints] | None:
    """Pack one tile, which holds the same fraction of every class, and repeat its batches."""
    counts = bounds.problem.counts
    batches, volume = bounds.fewest(bounds.load, counts), int(counts @ bounds.share)
    tiles = min(int(counts.sum()) // bounds.problem.tile_items, batches // pinned.TILE_BATCHES)
    # Rare classes stay behind. They must not outweigh the small samples left to fill their gaps.
    while tiles > 3 and int(counts % tiles @ bounds.share) * tiles > volume:
        tiles = tiles * 3 // 4
    repeats = tiles - ceil_div(spare * tiles, batches)
    if repeats < 3 or counts.max() < tiles:
        return None
    batches_of_tile, sound = _packed(packer_for(bounds, owners_of(counts // tiles), key))
    patterns = batches_of_tile.take(np.flatnonzero(sound))
    return patterns, np.full(len(patterns.counts), repeats)


def _pure(bounds: ProblemBounds, spare: int) -> tuple[Batches, Ints]:
    """Return patterns, and their repeats, that are full of one class and so have no padding."""
    counts = bounds.problem.counts
    members = np.minimum((bounds.caps // np.maximum(bounds.load, 1)).min(axis=1), counts + 1)
    full = counts // members
    repeats = full - 1 - np.ceil(full * (spare / max(int(full.sum()), 1))).astype(np.int64)
    sound = (bounds.load * members[:, None] >= bounds.floors).all(axis=1) & bounds.load.any(axis=1)
    if bounds.problem.banded is not None:  # those are to mix with the others of their band
        sound &= ~bounds.problem.banded
    classes = np.flatnonzero((repeats > 0) & sound)
    patterns = Batches(np.repeat(classes, members[classes]), offsets_of(members[classes]))
    return patterns, repeats[classes]
