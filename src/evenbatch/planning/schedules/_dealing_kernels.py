"""Which member of a class goes into which slot of a pattern."""

from ..base import Ints, kernel


@kernel
def number_slots(slots: Ints, offsets: Ints, repeats: Ints, used: Ints, first: Ints) -> None:
    """Reserve for each slot as many consecutive members of its class as its pattern repeats."""
    for pattern in range(len(repeats)):
        for slot in range(offsets[pattern], offsets[pattern + 1]):
            first[slot] = used[slots[slot]]
            used[slots[slot]] += repeats[pattern]
