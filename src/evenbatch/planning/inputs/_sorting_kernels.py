"""Compiled loops for `_sorting`. Each has a twin in NumPy, for inputs not worth compiling for."""

import numpy as np

from ..base import Ints, kernel_or, ranges, stable_order


def _count_in_numpy(codes: Ints, counts: Ints) -> None:
    counts += np.bincount(codes, minlength=len(counts))


def _scatter_in_numpy(codes: Ints, first: int, cursors: Ints, order: Ints) -> None:
    counts = np.bincount(codes, minlength=len(cursors))
    order[ranges(cursors, counts)] = first + stable_order(codes)
    cursors += counts


@kernel_or(_count_in_numpy)
def count_codes(codes: Ints, counts: Ints) -> None:
    """Add to `counts` how often each code occurs."""
    for i in range(len(codes)):
        counts[codes[i]] += 1


@kernel_or(_scatter_in_numpy)
def scatter_codes(codes: Ints, first: int, cursors: Ints, order: Ints) -> None:
    """Write each sample's index, counted from `first`, into `order` at its code's cursor."""
    for i in range(len(codes)):
        code = codes[i]
        order[cursors[code]] = first + i
        cursors[code] += 1


def _untag_in_numpy(tagged: Ints, shift: int, order: Ints, counts: Ints) -> int:
    order[:], values = tagged & ((1 << shift) - 1), tagged >> shift
    firsts = np.flatnonzero(np.diff(values, prepend=-1))
    tagged[: len(firsts)], counts[: len(firsts)] = (
        values[firsts],
        np.diff(firsts, append=len(order)),
    )
    return len(firsts)


@kernel_or(_untag_in_numpy)
def untag(tagged: Ints, shift: int, order: Ints, counts: Ints) -> int:
    """Split sorted `value << shift | index` into `order` and `counts`. Count distinct values.

    The distinct values overwrite the front of `tagged`, and their number is returned.
    """
    distinct, last = 0, -1
    for i in range(len(tagged)):
        order[i], value = tagged[i] & ((1 << shift) - 1), tagged[i] >> shift
        distinct += value != last
        counts[distinct - 1] += 1
        tagged[distinct - 1] = last = value
    return distinct
