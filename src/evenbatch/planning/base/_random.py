"""Keys, hashes and permutations. Nothing here reads or changes a global random state."""

import functools
import hashlib
from typing import Any

import numpy as np

from . import _random_kernels as kernels
from ._arrays import Ints, arange, spans
from ._pinned import TRACKED
from ._threads import on_threads, threads_for


def derive(*parts: int | str) -> int:
    """Return a key that depends on every part, so `(seed, epoch)` never replays another pair."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def hashed(key: int, counters: Ints) -> Ints:
    """Return one random 63-bit number for each counter."""
    result: Ints = kernels.draw(key, counters.astype(np.int64, copy=False))
    return result


def permuted(values: Ints, sizes: Ints | int, keys: Ints | int) -> Ints:
    """Return where keyed permutations of `range(size)` send `values`, at O(1) a value.

    >>> sorted(permuted(np.arange(5), 5, derive("example")).tolist())
    [0, 1, 2, 3, 4]
    """

    def column(given: Any) -> Ints:
        if isinstance(given, np.ndarray):
            return np.ascontiguousarray(given, np.int64)
        return np.full(len(values), given, np.int64)

    out = np.empty(len(values), np.int64)
    alike = not isinstance(sizes, np.ndarray) and not isinstance(keys, np.ndarray)
    if alike and TRACKED < sizes < len(values) ** 2:
        kernels.look_up(column(values), _tables(int(sizes), int(keys)), int(sizes), out)
    else:
        grids = np.empty(2 * len(values), np.int64)
        kernels.permute(column(values), column(sizes), column(keys), out, grids)
    return out


@functools.lru_cache(4)
def _tables(size: int, key: int) -> Ints:
    """Return every value that the rounds of one permutation can add: about 8 × √size."""
    half, rows = kernels.grid_of(size)
    parts = []
    for turn in range(kernels.TURNS):
        parts.append(kernels.row_shift(arange(1 << half), rows, key, turn))
        parts.append(kernels.column_mask(arange(rows), half, key, turn))
    return np.concatenate(parts).astype(np.int32)


def shuffled(count: int, key: int) -> Ints:
    """Return a whole permutation of `range(count)`."""
    return shuffled_runs(np.array([count], np.int64), key)


def shuffled_runs(ends: Ints, key: int) -> Ints:
    """Return `range(ends[-1])`, shuffled inside each of the runs that stop at `ends`."""
    return shuffle_runs(arange(int(ends[-1])), ends, key)


def shuffle_runs(values: Ints, ends: Ints, key: int) -> Ints:
    """Apply the permutation of `shuffled_runs` to `values`, in place."""
    if (threads := threads_for(len(values))) == 1:
        kernels.shuffle_runs(values, 0, ends, key)
        return values
    offsets = np.append(0, ends)

    def shuffle(span: tuple[int, int]) -> None:
        first, stop = span
        kernels.shuffle_runs(values, offsets[first], ends[first:stop], key)

    on_threads(shuffle, spans(offsets, len(values) // threads + 1), threads)
    return values
