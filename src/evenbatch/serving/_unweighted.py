"""Refuse to train on fillers in a loop that has no loss weights.

A filler repeats real samples to keep the ranks in step, and only its weight of 0 cancels them.
`Cursor.serve` wraps a pass in this check if it has fillers and nobody has asked for the weights.
"""

import sys
from collections.abc import Callable, Iterator

from ..planning import PlanView
from ..support import PlanError, count_of


def refused_in_training(
    batches: Iterator[list[int]], plan: PlanView, has_weights: Callable[[], bool]
) -> Iterator[list[int]]:
    """Yield a pass, and raise `PlanError` once an optimiser steps in it, unless `has_weights()`.

    Only an optimiser's step shows that a pass trains. A pass that does not, such as one that
    gathers statistics, may repeat a sample. `has_weights` is a function because the loop may ask
    for its loss weights after the pass has begun.
    """
    optimisers = sys.modules.get("torch.optim.optimizer")
    if optimisers is None:  # torch is not in use, so there is no step to notice
        yield from batches
        return
    has_stepped = False

    def note_step(*_: object) -> None:
        nonlocal has_stepped
        has_stepped = True

    with optimisers.register_optimizer_step_post_hook(note_step):
        for batch in batches:
            # A batch for validation may be drawn between two steps, but not with gradients on.
            may_train = sys.modules["torch"].is_grad_enabled()
            has_stepped = False
            yield batch
            if may_train and has_stepped and not has_weights():
                raise PlanError(
                    f"The samples cannot be shared equally for {plan.options.rank_words()}, so an "
                    f"epoch has {count_of(plan.fillers, 'filler')}. A filler repeats real data, "
                    "and this loop has no weights to cancel it. Loop over evenbatch.WeightedLoader("
                    "loader) and multiply the loss by info.weight, or by sampler.loss_weights(). "
                    "If repeats do no harm, give the sampler remainder='fill' by name."
                )
