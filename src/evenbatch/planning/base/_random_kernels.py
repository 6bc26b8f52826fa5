"""The keyed hash that all randomness comes from, and permutations built on it."""

from typing import Any

import numpy as np

from ._arrays import Ints
from ._compiler import helper, wrapping_product
from ._jit import kernel, kernel_or
from ._pinned import TRACKED

NOT_NEGATIVE = (1 << 63) - 1  # a mask that spares compiled code a check of an index's sign
TURNS = 4  # of two rounds each


@helper
def mix(x: Any) -> Any:
    """SplitMix64's finaliser (Steele, Lea and Flood 2014), on 63 bits so that signs never show."""
    x = wrapping_product(x ^ (x >> 30), 0x3F58476D1CE4E5B9)
    x = wrapping_product(x ^ (x >> 27), 0x14D049BB133111EB)
    return x ^ (x >> 31)


@helper
def draw(key: Any, counter: Any) -> Any:
    """Return random number `counter` of the stream `key`. Either may be an int64 array."""
    return mix(key ^ wrapping_product(counter, 0x1E3779B97F4A7C15))


@helper
def below(random: Any, bound: Any) -> Any:
    """Map the top bits of a random number into `range(bound)`, for bounds up to 2**32."""
    return ((random >> 32) * bound) >> 31


@helper
def grid_of(size: Any) -> Any:
    """Return the binary digits of a column, and the rows, of a grid that holds `size` values.

    The grid has just over `size` cells, and at least 256.
    """
    last = size + (256 - size) * (size < 256) - 1
    # About half of the binary digits of `last`, found by bisection.
    half = 4
    half += 16 * ((last >> (2 * half + 31)) > 0)
    half += 8 * ((last >> (2 * half + 15)) > 0)
    half += 4 * ((last >> (2 * half + 7)) > 0)
    half += 2 * ((last >> (2 * half + 3)) > 0)
    half += 1 * ((last >> (2 * half + 1)) > 0)
    return half, (last >> half) + 1


@helper
def row_shift(column: Any, rows: Any, key: Any, turn: int) -> Any:
    """Return how many rows a round moves the values of this column."""
    return below(mix(key ^ (turn << 41) ^ column), rows)


@helper
def column_mask(row: Any, half: Any, key: Any, turn: int) -> Any:
    """Return the bits that a round flips in the column of this row's values."""
    return mix(key ^ (turn << 41) ^ (1 << 40) ^ row) & ((1 << half) - 1)


@helper
def two_rounds(value: Any, half: Any, rows: Any, key: Any, turn: int) -> Any:
    """Move a value to another row of the grid, and then to another column. That is reversible."""
    row, column = value >> half, value & ((1 << half) - 1)
    row += row_shift(column, rows, key, turn)
    row -= rows * (row >= rows)
    return (row << half) | column ^ column_mask(row, half, key, turn)


@helper
def feistel(value: Any, size: Any, key: Any) -> Any:
    """Permute the grid of `size` in eight rounds. It has no branches, so it works on arrays too."""
    half, rows = grid_of(size)
    for turn in range(TURNS):
        value = two_rounds(value, half, rows, key, turn)
    return value


def _permute_in_numpy(values: Ints, sizes: Ints, keys: Ints, out: Ints, grids: Ints) -> None:
    small = np.flatnonzero(sizes <= TRACKED)
    value, size, key = values[small], sizes[small], keys[small]
    place = below(draw(key, value), value + 1)
    for later in range(1, int(size.max(initial=0))):
        moves = below(draw(key, later), later + 1) == place
        place[moves & (value < later) & (later < size)] = later
    out[:] = values
    out[small] = place
    walking = np.flatnonzero(sizes > TRACKED)
    while len(walking):
        out[walking] = feistel(out[walking], sizes[walking], keys[walking])
        walking = walking[out[walking] >= sizes[walking]]


@kernel_or(_permute_in_numpy)
def permute(values: Ints, sizes: Ints, keys: Ints, out: Ints, grids: Ints) -> None:
    """Send each value through the permutation of `range(sizes[i])` that `keys[i]` selects."""
    # Round by round over all values, the processor works on many at once.
    halves, rows = grids[: len(values)], grids[len(values) :]
    for i in range(len(values)):
        out[i] = values[i]
        halves[i], rows[i] = grid_of(sizes[i])
    for turn in range(TURNS):
        for i in range(len(values)):
            out[i] = two_rounds(out[i], halves[i], rows[i], keys[i], turn)
    for i in range(len(values)):
        size = sizes[i]
        if size <= TRACKED:
            # Follow one element through an inside-out Fisher-Yates shuffle.
            place = below(draw(keys[i], values[i]), values[i] + 1)
            for later in range(values[i] + 1, size):
                if below(draw(keys[i], later), later + 1) == place:
                    place = later
            out[i] = place
        else:
            while out[i] >= size:
                out[i] = feistel(out[i], size, keys[i])


def _look_up_in_numpy(values: Ints, tables: Ints, size: int, out: Ints) -> None:
    out[:] = values
    walking = np.arange(len(values))
    while len(walking):
        out[walking] = from_tables(out[walking], tables, size)
        walking = walking[out[walking] >= size]


@helper
def from_tables(value: Any, tables: Ints, size: int) -> Any:
    """Do `feistel` by `tables`, which has each turn's `row_shift`s, then its `column_mask`s."""
    half, rows = grid_of(size)
    row, column = value >> half, value & ((1 << half) - 1)
    for turn in range(TURNS):
        first = turn * ((1 << half) + rows)
        row = row + tables[first + column]
        row -= rows * (row >= rows)
        column = column ^ tables[first + (1 << half) + row]
    return (row << half) | column


@kernel_or(_look_up_in_numpy)
def look_up(values: Ints, tables: Ints, size: int, out: Ints) -> None:
    """Do `permute` for one size and one key, by the `tables` that `from_tables` takes."""
    half, rows = grid_of(size)
    for i in range(len(values)):
        out[i] = values[i]
    for turn in range(TURNS):
        shifts = tables[turn * ((1 << half) + rows) :]
        masks = shifts[1 << half :]
        for i in range(len(values)):
            column = out[i] & ((1 << half) - 1) & NOT_NEGATIVE
            row = (out[i] >> half) + shifts[column]
            row = (row - rows * (row >= rows)) & NOT_NEGATIVE
            out[i] = (row << half) | column ^ masks[row]
    for i in range(len(values)):
        while out[i] >= size:
            out[i] = from_tables(out[i], tables, size)


@kernel
def shuffle_runs(values: Ints, start: int, ends: Ints, key: int) -> None:
    """Shuffle each run of `values` from `start` on, in place; run `r` stops before `ends[r]`."""
    for run in range(len(ends)):
        for i in range(start + 1, ends[run]):
            j = start + below(draw(key, i), i - start + 1)
            values[i], values[j] = values[j], values[i]
        start = ends[run]
