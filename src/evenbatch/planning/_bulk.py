"""Patterns that are laid out once and used many times, so that millions of samples cost little.

A pattern is a batch of classes. What the patterns leave over is packed item by item.
"""

from typing import NamedTuple

import numpy as np

from ._arrays import Batches, Ints, ceil_div, offsets_of, owners_of
from ._bounds import Bounds
from ._fitting import packer_for

_TILE_ITEMS = 1 << 16
_TILE_BATCHES = 256


class Bulk(NamedTuple):
    """`patterns[i]`, used `repeats[i]` times, and the classes of the samples that are left."""

    patterns: Batches
    repeats: Ints
    rest: Ints

    @property
    def batches(self) -> int:
        return int(self.repeats.sum())


def bulk_of(bounds: Bounds, spare: int, key: int) -> Bulk:
    """Patterns for most samples, leaving about `spare` batches' worth to take up the slack."""
    counts = bounds.problem.counts
    found = None
    if counts.sum() >= 4 * _TILE_ITEMS:
        found = _pure(bounds, spare) if bounds.padded else _tiled(bounds, spare, key)
    nothing = np.empty(0, np.int64)
    patterns, repeats = found or (Batches(nothing, offsets_of(nothing)), nothing)
    left = counts.copy()
    np.subtract.at(left, patterns.members, np.repeat(repeats, patterns.counts))
    return Bulk(patterns, repeats, owners_of(left))


def _tiled(bounds: Bounds, spare: int, key: int) -> tuple[Batches, Ints] | None:
    """Pack one tile, which holds the same fraction of every class, and repeat its batches."""
    counts = bounds.problem.counts
    batches, volume = bounds.fewest(bounds.load, counts), int(counts @ bounds.share)
    tiles = min(int(counts.sum()) // _TILE_ITEMS, batches // _TILE_BATCHES)
    # Rare classes stay behind. They must not outweigh the small samples left to fill their gaps.
    while tiles > 3 and int(counts % tiles @ bounds.share) * tiles > volume:
        tiles = tiles * 3 // 4
    repeats = tiles - ceil_div(spare * tiles, batches)
    if repeats < 3 or counts.max() < tiles:
        return None
    packer = packer_for(bounds, owners_of(counts // tiles), key)
    patterns = packer.classes(packer.mend(packer.tight(packer.fewest + 1)))
    # The last batch is partly empty, and would be so in every repeat.
    patterns = patterns.take(np.flatnonzero(bounds.hold(patterns)[:-1]))
    return patterns, np.full(len(patterns.counts), repeats)


def _pure(bounds: Bounds, spare: int) -> tuple[Batches, Ints]:
    """Full batches of a single class, which have no padding at all."""
    counts = bounds.problem.counts
    members = np.minimum((bounds.caps // np.maximum(bounds.load, 1)).min(axis=1), counts + 1)
    full = counts // members
    repeats = full - 1 - np.ceil(full * (spare / max(int(full.sum()), 1))).astype(np.int64)
    sound = (bounds.load * members[:, None] >= bounds.floors).all(axis=1) & bounds.load.any(axis=1)
    classes = np.flatnonzero((repeats > 0) & sound)
    patterns = Batches(np.repeat(classes, members[classes]), offsets_of(members[classes]))
    return patterns, repeats[classes]
