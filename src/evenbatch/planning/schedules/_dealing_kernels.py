"""Which member of a class goes into which slot of a pattern."""

import numpy as np

from ..base import Ints, kernel, kernel_or, ranges


@kernel
def number_slots(slots: Ints, offsets: Ints, repeats: Ints, used: Ints, first: Ints) -> None:
    """Reserve for each slot as many consecutive members of its class as its pattern repeats."""
    for pattern in range(len(repeats)):
        for slot in range(offsets[pattern], offsets[pattern + 1]):
            first[slot] = used[slots[slot]]
            used[slots[slot]] += repeats[pattern]


def _slots_in_numpy(
    counts: Ints, firsts: Ints, copy: Ints, slots: Ints, first: Ints, classes: Ints, ordinals: Ints
) -> None:
    listed = ranges(firsts, counts)
    classes[:], ordinals[:] = slots[listed], first[listed] + np.repeat(copy, counts)


@kernel_or(_slots_in_numpy)
def list_slots(
    counts: Ints, firsts: Ints, copy: Ints, slots: Ints, first: Ints, classes: Ints, ordinals: Ints
) -> None:
    """Write the class and member for each slot of batches that are this `copy` of a pattern."""
    done = 0
    for batch in range(len(counts)):
        for slot in range(firsts[batch], firsts[batch] + counts[batch]):
            classes[done], ordinals[done] = slots[slot], first[slot] + copy[batch]
            done += 1
