"""Small operations on flat integer arrays.

They use the arrays' own methods: on the few samples of a pool, `np.diff` and the like take several
times as long as the work.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._tuning import BLOCK

Ints = NDArray[Any]

_FEW_KEYS = 64  # are sorted in less time than it takes to choose a way of sorting


class Batches(NamedTuple):
    """Batch `i` is `members[offsets[i]:offsets[i + 1]]`."""

    members: Ints
    offsets: Ints

    @property
    def counts(self) -> Ints:
        """The number of members in each batch."""
        return self.offsets[1:] - self.offsets[:-1]

    def take(self, which: Ints) -> "Batches":
        """Return the batches with these numbers, in this order."""
        counts = self.offsets[which + 1] - self.offsets[which]
        return Batches(self.members[ranges(self.offsets[which], counts)], offsets_of(counts))

    def between(self, first: int, stop: int) -> "Batches":
        """Return batches `first` to `stop - 1`, without copying their members."""
        offsets = self.offsets[first : stop + 1]
        return Batches(self.members[offsets[0] : offsets[-1]], offsets - offsets[0])

    def reduce(self, operation: np.ufunc, values: Ints) -> Ints:
        """Fold `values`, one per member along the last axis, over each batch; 0 if empty."""
        held = self.counts.nonzero()[0]
        result = np.zeros((*values.shape[:-1], len(self.offsets) - 1), np.int64)
        if len(held):
            result[..., held] = operation.reduceat(values, self.offsets[held], axis=-1)
        return result


def arange(*bounds: Any) -> Ints:
    """Return `np.arange` in int64. On Windows, NumPy 1 would count in int32, which overflows."""
    return np.arange(*bounds, dtype=np.int64)


def join(parts: list[Batches]) -> Batches:
    """Return the batches of all parts, one after another."""
    members = np.concatenate([part.members for part in parts])
    return Batches(members, offsets_of(np.concatenate([part.counts for part in parts])))


def group(members: Ints, owner: Ints, batches: int) -> Batches:
    """Gather `members` by batch number, in their order. An owner of -1 is in no batch."""
    counts = np.bincount(owner + 1, minlength=batches + 1)
    return Batches(members[stable_order(owner + 1)[counts[0] :]], offsets_of(counts[1:]))


def offsets_of(counts: Ints) -> Ints:
    """Return where runs of these lengths begin, and the last one ends: [2, 1] gives [0, 2, 3]."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=offsets[1:])
    return offsets


def owners_of(counts: Ints) -> Ints:
    """Return the run of each element, for runs of these lengths: [2, 1] gives [0, 0, 1]."""
    return arange(len(counts)).repeat(counts)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Return the ranges of `counts[i]` integers from `starts[i]`, end to end."""
    offsets = offsets_of(counts)
    result: Ints = (starts - offsets[:-1]).repeat(counts)
    result += arange(offsets[-1])
    return result


def in_blocks(count: int, top: int, make: Callable[[slice], Ints]) -> Ints:
    """Compute `make(slice(0, count))` block by block, so that no temporary array is large.

    Its values must be `top` at most, which decides the type of the result.
    """
    result = np.empty(count, narrow(top))
    for start in range(0, count, BLOCK):
        block = slice(start, min(start + BLOCK, count))
        result[block] = make(block)
    return result


def narrow(top: int) -> type[Any]:
    """Return the first of uint16, uint32 and int64 that holds `top`."""
    return np.int64 if top >> 32 else np.uint32 if top >> 16 else np.uint16


def spans(offsets: Ints, size: int | None = None) -> Iterator[tuple[int, int]]:
    """Group the runs between `offsets`, about `size` elements each. Yield first run and stop."""
    firsts = np.searchsorted(offsets[:-1], arange(0, max(int(offsets[-1]), 1), size or BLOCK))
    return pairwise(union(firsts, np.array([len(offsets) - 1])).tolist())


def union(*parts: Ints) -> Ints:
    """Return the distinct values, ascending, as `np.union1d` does for non-negative integers.

    This is faster, and does not import `np.ma`.
    """
    ascending = np.sort(np.concatenate(parts))
    result: Ints = ascending[run_ends(ascending) - 1]
    return result


def run_ends(values: Ints) -> Ints:
    """Return where each run of equal values stops."""
    is_last = np.empty(len(values), np.bool_)
    is_last[:-1], is_last[-1:] = values[1:] != values[:-1], True
    return is_last.nonzero()[0] + 1


def even_parts(total: int, parts: int) -> Ints:
    """Cut `total` into `parts` whole numbers that differ by one at most, the larger first."""
    return total // parts + (arange(parts) < total % parts)


def stable_order(keys: Ints) -> Ints:
    """Return a stable argsort of non-negative integers."""
    if len(keys) <= _FEW_KEYS:
        return keys.argsort(kind="stable")
    shift, bits = len(keys).bit_length(), int(keys.max(initial=0)).bit_length()
    if bits <= 16:  # NumPy has a radix sort for this type
        return keys.astype(np.uint16).argsort(kind="stable")
    if bits + shift > 63:
        return np.argsort(keys, kind="stable")
    # Tagging each key with its position makes any sort stable, and NumPy's plain sort is
    # several times faster than its argsort.
    tagged = keys.astype(np.int64) << shift
    tagged |= arange(len(keys))
    tagged.sort()
    tagged &= (1 << shift) - 1
    return tagged


def descending_within(groups: Ints, keys: Ints) -> Ints:
    """Return the stable order that sorts by ascending `groups`, then by descending `keys`."""
    top = int(keys.max(initial=0))
    if int(groups.max(initial=0)).bit_length() + top.bit_length() < 62:
        return stable_order(groups * (top + 1) + (top - keys))
    return np.lexsort((top - keys, groups))  # not pinned: it takes billions of samples


def descending_in_runs(counts: Ints, keys: Ints) -> Ints:
    """Return the stable order that sorts each run of these lengths by descending `keys`."""
    width, top = int(counts.max(initial=0)), int(keys.max(initial=0))
    shift = width.bit_length()
    if not 0 < len(keys) == width * len(counts) or top.bit_length() + shift > 31:
        return descending_within(owners_of(counts), keys)
    # Short rows of narrow numbers are sorted several times as fast as one long array.
    tagged = (top - keys).astype(np.int32).reshape(-1, width) << shift
    tagged |= np.arange(width, dtype=np.int32)
    tagged.sort()
    order: Ints = (tagged & (1 << shift) - 1) + arange(0, len(keys), width)[:, None]
    return order.ravel()


def ceil_div(a: int, b: int) -> int:
    """Return `a / b`, rounded up."""
    return -(-a // b)
