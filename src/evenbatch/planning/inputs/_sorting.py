"""Counting sort of small codes: the one pass over all samples that a plan cannot do without."""

from collections.abc import Callable

import numpy as np

from ..base import BLOCK, Ints, arange, narrow, offsets_of, on_threads, stable_order, threads_for
from . import _sorting_kernels as kernels
from ._columns import is_mapped


def encoded(column: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Give each distinct value of a column a small code. Codes ascend with the values.

    Small values serve as their own codes.

    Returns:
        Each entry's code, the codes that occur, the table of `counted`, and those codes' values.
    """
    top = int(column.max())
    if top < max(1 << 16, len(column)):
        codes = column if is_mapped(column) else column.astype(narrow(top), copy=False)
        tally = counted(codes, top + 1)
        present = np.flatnonzero(tally.any(axis=0))
        return codes, present, tally, present
    order = stable_order(column)
    ascending = column[order]
    firsts = np.flatnonzero(np.concatenate([[True], ascending[1:] != ascending[:-1]]))
    counts = np.diff(firsts, append=len(column))
    present = arange(len(firsts))
    codes = np.empty(len(column), narrow(len(firsts)))
    codes[order] = np.repeat(present.astype(codes.dtype), counts)
    return codes, present, counts[None], ascending[firsts].astype(np.int64)


def ranks_of(present: Ints) -> Ints:
    """Return a table that gives each code its place among those that are `present`."""
    ranks = np.zeros(present[-1] + 1, np.int64)
    ranks[present] = arange(len(present))
    return ranks


def sorted_sparse(column: Ints) -> tuple[Ints, Ints, Ints] | None:
    """Return a stable argsort, the distinct values and their counts; or None for `encoded` to do.

    This is for values that are too large to count. It needs far less memory than `encoded`.
    """
    if column.dtype == np.uint16:
        return None
    top, shift = int(column.max()), len(column).bit_length()
    if top < max(1 << 16, len(column)) or top.bit_length() + shift > 63 or shift > 32:
        return None
    tagged = np.empty(len(column), np.int64)
    for start in range(0, len(column), BLOCK):
        block = column[start : start + BLOCK].astype(np.int64)
        tagged[start : start + BLOCK] = block << shift | arange(start, start + len(block))
    _sort_in_place(tagged)
    order, counts = np.empty(len(column), np.uint32), np.zeros(len(column), np.int64)
    distinct = kernels.untag(tagged, shift, order, counts)
    if 2 * distinct < len(column):  # copies, so that the long arrays are freed
        return order, tagged[:distinct].copy(), counts[:distinct].copy()
    return order, tagged[:distinct], counts[:distinct]


def _sort_in_place(values: Ints) -> None:
    """Sort an array, on two threads if it is long."""
    if threads_for(len(values)) == 1:
        values.sort()
        return
    middle = len(values) // 2
    values.partition(middle)
    on_threads(np.ndarray.sort, np.split(values, [middle]), 2)


def counted(codes: Ints, width: int) -> Ints:
    """Return how often each code below `width` occurs, with a row for each thread's stretch."""
    parts = threads_for(len(codes)) if len(codes) >= 64 * width else 1
    table = np.zeros((parts, width), np.int64)
    _each_stretch(codes, parts, lambda part, some, _: kernels.count_codes(some, table[part]))
    return table


def sorted_indices(codes: Ints, table: Ints) -> Ints:
    """Return a stable argsort of `codes`, from the `table` that `counted` made of them."""
    # Code by code, each stretch's members follow those of the stretch before.
    cursors = np.ascontiguousarray(offsets_of(table.T.ravel())[:-1].reshape(-1, len(table)).T)
    order = np.empty(len(codes), np.int64 if len(codes) >> 32 else np.uint32)

    def scatter(part: int, some: Ints, first: int) -> None:
        kernels.scatter_codes(some, first, cursors[part], order)

    _each_stretch(codes, len(table), scatter)
    return order


def split_by(labels: Ints) -> list[Ints]:
    """Return the positions of each label that occurs, from the lowest label up."""
    if not len(labels):
        return [arange(0)]
    codes, present, tally, _ = encoded(labels)
    ends = np.cumsum(tally.sum(axis=0)[present])
    return np.split(sorted_indices(codes, tally).astype(np.int64, copy=False), ends[:-1])


def _each_stretch(codes: Ints, parts: int, work: Callable[[int, Ints, int], None]) -> None:
    """Call `work(number, stretch, first index)` for each of `parts` stretches, on threads."""

    def run(part: int) -> None:
        first = len(codes) * part // parts
        work(part, codes[first : len(codes) * (part + 1) // parts], first)

    on_threads(run, range(parts), parts)
