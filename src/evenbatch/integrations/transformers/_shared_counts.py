"""Notice user's code that divides by a count of the whole step, or of all ranks.

Such code does by hand what the weights do, so that the batch would be weighted twice. Both checks
look only at the first step, since they have to read counts back from the device.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ...support import PlanError
from ._loss_graph import divisors_of_sums


class RankCounts(NamedTuple):
    """What one process has counted in a step.

    Attributes:
        of_terms: for each term, its unit's count in each batch.
        items: its `num_items_in_batch`, if it has one.
    """

    of_terms: Mapping[str, Sequence[float]]
    items: float | None


def refuse_count_of_all_ranks(ranks: Sequence[RankCounts], method: str) -> None:
    """Raise `PlanError` if ranks whose labels differ in number have the same count of them."""
    totals = {tuple(map(sum, rank.of_terms.values())) for rank in ranks}
    if ranks[0].items and len({rank.items for rank in ranks}) == 1 and len(totals) > 1:
        raise PlanError(
            f"{method} gives every rank the same num_items_in_batch, and evenbatch needs each "
            "rank's own count, which it adds up itself. Gather it only `if "
            "self.args.average_tokens_across_devices`, as the stock Trainer does."
        )


def shared_counts(ranks: Sequence[RankCounts], own_rank: int, term: str) -> set[float]:
    """Return the counts that span several batches, as a user's code could have got them."""
    by_rank = [rank.of_terms[term] for rank in ranks]
    items = [rank.items or 0.0 for rank in ranks]
    # Each turn's batches on all ranks, and then the whole step.
    over_ranks = [*map(sum, zip(*by_rank, strict=True)), sum(map(sum, by_rank)), sum(items)]
    means = [total / len(ranks) for total in over_ranks]
    return {sum(by_rank[own_rank]), items[own_rank], *over_ranks, *means} - {0, 1}


def refuse_shared_divisor(term: torch.Tensor, own: Sequence[float], shared: set[float]) -> None:
    """Raise `PlanError` if a term divides by one of the `shared` counts, and by none of its own."""

    def is_among(number: float, counts: Sequence[float] | set[float]) -> bool:
        return any(math.isclose(number, count, rel_tol=1e-5) for count in counts)

    divisors = divisors_of_sums(term)
    if any(is_among(divisor, own) for divisor in divisors):
        return
    if found := [divisor for divisor in divisors if is_among(divisor, shared)]:
        raise PlanError(
            f"The loss divides by {found[0]:g}, which counts other batches of the step too. This "
            f"batch has {own[0]:g} of its unit. Divide by the batch's own count, or by "
            "num_items_in_batch: evenbatch's weights make the step's mean of that. If the divisor "
            "is a constant, the loss is a sum: pass loss_unit='sum'."
        )
