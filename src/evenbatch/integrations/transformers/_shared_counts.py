"""Notice user's code that divides by a count of the whole step, or of all ranks.

Such code does by hand what the weights do, so that the batch would be weighted twice. Both checks
look only at the first step, since they have to read counts back from the device. `_steps` and
`_evaluation` gather the counts, and `_backward` holds each term against them.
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
        num_items: its `num_items_in_batch`, if it has one.
    """

    of_terms: Mapping[str, Sequence[float]]
    num_items: float | None


def refuse_count_of_all_ranks(ranks: Sequence[RankCounts], method: str) -> None:
    """Raise `PlanError` if the user's `method` adds `num_items_in_batch` up over the ranks.

    That shows where ranks have different numbers of labels, and yet the same count.
    """
    totals = {tuple(map(sum, rank.of_terms.values())) for rank in ranks}
    have_different_labels = len(totals) > 1
    have_same_count = len({rank.num_items for rank in ranks}) == 1
    # A count of None or 0 is the same everywhere without having been added up.
    if ranks[0].num_items and have_same_count and have_different_labels:
        raise PlanError(
            f"{method} gives every rank the same num_items_in_batch, and evenbatch needs each "
            "rank's own count, which it adds up itself. Gather it only `if "
            "self.args.average_tokens_across_devices`, as the stock Trainer does."
        )


def shared_counts(ranks: Sequence[RankCounts], own_rank: int, term: str) -> set[float]:
    """Return every count over several batches that a user's loss might divide a term by.

    Those are the sums over a rank's batches, and the sums and means over the ranks. 0 and 1 are
    left out, since they prove nothing.
    """
    by_rank = [rank.of_terms[term] for rank in ranks]
    num_items = [rank.num_items or 0.0 for rank in ranks]
    # The first batches of all ranks together, then the second ones, and so on.
    side_by_side = [sum(counts) for counts in zip(*by_rank, strict=True)]
    whole_step = sum(map(sum, by_rank))
    over_ranks = [*side_by_side, whole_step, sum(num_items)]
    means = [total / len(ranks) for total in over_ranks]
    return {sum(by_rank[own_rank]), num_items[own_rank], *over_ranks, *means} - {0, 1}


def refuse_shared_divisor(
    term: torch.Tensor, of_batch: Sequence[float], shared: set[float]
) -> None:
    """Raise `PlanError` if a term divides by a count of several batches, and not by its batch's.

    Args:
        of_batch: the counts that it may divide by. The first is the batch's count of its unit.
        shared: the result of `shared_counts`.
    """

    def is_among(number: float, counts: Sequence[float] | set[float]) -> bool:
        return any(math.isclose(number, count, rel_tol=1e-5) for count in counts)

    divisors = divisors_of_sums(term)
    if any(is_among(divisor, of_batch) for divisor in divisors):
        return  # it divides by its own count, even if a shared one happens to be equal
    if shared_divisors := [divisor for divisor in divisors if is_among(divisor, shared)]:
        raise PlanError(
            f"The loss divides by {shared_divisors[0]:g}, which counts other batches of the step "
            f"too. This batch has {of_batch[0]:g} of its unit. Divide by the batch's own count, or "
            "by num_items_in_batch: evenbatch's weights make the step's mean of that. If the "
            "divisor is a constant, the loss is a sum: pass loss_unit='sum'."
        )
