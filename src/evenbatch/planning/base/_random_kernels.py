"""The keyed hash that all randomness comes from, and permutations built on it."""

from typing import Any

import numpy as np

from ._arrays import Ints
from ._compiler import helper, wrapping_product
from ._jit import kernel, kernel_or
from ._pinned import TRACKED


@helper
def mix(x: Any) -> Any:
    """SplitMix64's finaliser (Steele, Lea and Flood 2014), on 63 bits so that signs never show."""
    x = wrapping_product(x ^ (x >> 30), 0x3F58476D1CE4E5B9)
    x = wrapping_product(x ^ (x >> 27), 0x14D049BB133111EB)
    return x ^ (x >> 31)


@helper
def draw(key: Any, counter: Any) -> Any:
    """Random number `counter` of the stream `key`. Either may be an int64 array."""
    return mix(key ^ wrapping_product(counter, 0x1E3779B97F4A7C15))


@helper
def below(random: Any, bound: Any) -> Any:
    """Map the top bits of a random number into `range(bound)`, for bounds up to 2**32."""
    return ((random >> 32) * bound) >> 31


@helper
def feistel(value: Any, size: Any, key: Any) -> Any:
    """Eight rounds on a grid of `rows × 2**half` values: at least 256, and just over `size`.

    It has no branches, so it works on arrays too, and compiles to vector instructions.
    """
    last = size + (256 - size) * (size < 256) - 1
    # About half of the binary digits of `last`, found by bisection.
    half = 4
    half += 16 * ((last >> (2 * half + 31)) > 0)
    half += 8 * ((last >> (2 * half + 15)) > 0)
    half += 4 * ((last >> (2 * half + 7)) > 0)
    half += 2 * ((last >> (2 * half + 3)) > 0)
    half += 1 * ((last >> (2 * half + 1)) > 0)
    rows = (last >> half) + 1
    mask = (1 << half) - 1
    row = value >> half
    column = value & mask
    for turn in range(4):
        row += below(mix(key ^ (turn << 41) ^ column), rows)
        row -= rows * (row >= rows)
        column ^= mix(key ^ (turn << 41) ^ (1 << 40) ^ row) & mask
    return (row << half) | column


def _permute_in_numpy(values: Ints, sizes: Ints, keys: Ints, out: Ints) -> None:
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
def permute(values: Ints, sizes: Ints, keys: Ints, out: Ints) -> None:
    """Send each value through the permutation of `range(sizes[i])` that `keys[i]` selects."""
    for i in range(len(values)):
        out[i] = feistel(values[i], sizes[i], keys[i])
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


@kernel
def shuffle_runs(values: Ints, ends: Ints, key: int) -> None:
    """Shuffle each run of `values` in place; run `r` stops before `ends[r]`."""
    start = 0
    for run in range(len(ends)):
        for i in range(start + 1, ends[run]):
            j = start + below(draw(key, i), i - start + 1)
            values[i], values[j] = values[j], values[i]
        start = ends[run]
