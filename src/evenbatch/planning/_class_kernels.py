"""Counting sort, and the bookkeeping of which member of a class goes into which slot."""

from ._arrays import Ints
from ._jit import kernel


@kernel
def count_codes(codes: Ints, counts: Ints) -> None:
    for i in range(len(codes)):
        counts[codes[i]] += 1


@kernel
def scatter_codes(codes: Ints, first: int, cursors: Ints, order: Ints) -> None:
    for i in range(len(codes)):
        code = codes[i]
        order[cursors[code]] = first + i
        cursors[code] += 1


@kernel
def number_slots(slots: Ints, offsets: Ints, repeats: Ints, used: Ints, first: Ints) -> None:
    """Reserve for each slot as many consecutive members of its class as its pattern repeats."""
    for pattern in range(len(repeats)):
        for slot in range(offsets[pattern], offsets[pattern + 1]):
            first[slot] = used[slots[slot]]
            used[slots[slot]] += repeats[pattern]
