"""Wording that several messages share."""

from collections.abc import Sequence

_MOST_RANKS_NAMED = 4


def count_of(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 step" and "1,200 steps"."""
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def some_ranks(ranks: Sequence[int]) -> str:
    """Name a few ranks, such as "rank 5" and "ranks 0, 1, 2, 3, ..."."""
    shown = [str(rank) for rank in ranks[:_MOST_RANKS_NAMED]]
    if len(ranks) > _MOST_RANKS_NAMED:
        shown.append("...")
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(shown)}"
