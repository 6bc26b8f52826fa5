"""Flat integer arrays, keyed randomness, the constants, and the compiler with its cache."""

from . import _pinned as pinned
from ._arrays import (
    Batches,
    Ints,
    arange,
    ceil_div,
    descending_within,
    even_parts,
    group,
    in_blocks,
    join,
    narrow,
    offsets_of,
    owners_of,
    ranges,
    spans,
    stable_order,
    union,
)
from ._compiler import helper, large_helper
from ._jit import expect_work, kernel, kernel_or
from ._pinned import STEP_MOVES, STEP_SCANNED, SWEEP_EXTRA_POOLS, SWEEP_LOOKAHEAD, SWEEP_SWAPPED
from ._random import derive, hashed, permuted, shuffle_runs, shuffled, shuffled_runs
from ._random_kernels import below, draw, mix
from ._tuning import BLOCK, KEPT_SAMPLES, MAPPED, MAX_THREADS, RUN_SAMPLES, THREADED_SAMPLES

__all__ = [
    "BLOCK",
    "KEPT_SAMPLES",
    "MAPPED",
    "MAX_THREADS",
    "RUN_SAMPLES",
    "STEP_MOVES",
    "STEP_SCANNED",
    "SWEEP_EXTRA_POOLS",
    "SWEEP_LOOKAHEAD",
    "SWEEP_SWAPPED",
    "THREADED_SAMPLES",
    "Batches",
    "Ints",
    "arange",
    "below",
    "ceil_div",
    "derive",
    "descending_within",
    "draw",
    "even_parts",
    "expect_work",
    "group",
    "hashed",
    "helper",
    "in_blocks",
    "join",
    "kernel",
    "kernel_or",
    "large_helper",
    "mix",
    "narrow",
    "offsets_of",
    "owners_of",
    "permuted",
    "pinned",
    "ranges",
    "shuffle_runs",
    "shuffled",
    "shuffled_runs",
    "spans",
    "stable_order",
    "union",
]
