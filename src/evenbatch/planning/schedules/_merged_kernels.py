"""Which neighbouring classes are nearly equal."""

from ..base import Ints, helper, kernel


@helper
def agree(first: int, second: int, bits: int) -> bool:
    """Return whether two numbers have the same `bits` leading binary digits, in the same places."""
    gap = (first ^ second) << bits  # which must have no more digits than `first`
    return gap <= first or gap ^ first < first


@kernel
def mark_merged(
    opens: Ints, sizes: Ints, cost: Ints, counts: Ints, limits: Ints, frequent: int, cap: int
) -> None:
    """Clear `opens` at the classes that can be merged with the one before."""
    size_bits, cost_bits, few, held = limits[0], limits[1], limits[2], -1
    for c in range(len(opens)):
        before, held = held, few if max(sizes[c], 1) * few <= cap else cap // max(sizes[c], 1)
        if before == held and max(counts[c - 1], counts[c]) < frequent:
            alike = agree(sizes[c - 1], sizes[c], size_bits)
            opens[c] = 0 if alike and agree(cost[c - 1], cost[c], cost_bits) else 1
