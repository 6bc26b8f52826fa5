"""Work out how much each batch of a step counts, so that the step has the gradient of one batch.

The trainer computes each batch's loss as if that batch were a whole step on a single rank. The loss
is then multiplied by the batch's share of the step's units, and by the number of model replicas,
whose gradients DDP averages.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...serving import shares_of_step
from .._patching import replaced
from ._units import OF_LABELS, SUM, WHOLE, Count, Loss


class CountedBatch(NamedTuple):
    """What one batch holds. A filler holds nothing.

    Attributes:
        counts: how many of each term's unit.
        items: its `num_items_in_batch` by the Trainer's own count, where that is needed.
    """

    samples: int
    counts: dict[str, Count]
    items: Count | None = None


class BatchWeights(NamedTuple):
    """How one batch counts in its step. The tensors are on the device.

    Attributes:
        overall: the factor for each backward pass. With several terms, it is that of the samples.
        of_terms: the factor for each term, `overall` included.
        items: what the loss is handed as `num_items_in_batch`.
    """

    batch: CountedBatch
    overall: torch.Tensor
    of_terms: dict[str, torch.Tensor]
    items: torch.Tensor | None

    @property
    def is_filler(self) -> bool:
        return not self.batch.samples


def weights_of_step(
    loss: Loss,
    batches: Sequence[CountedBatch],
    items: Count | None,
    device: torch.device,
    replicas: int = 1,
    sum_over_ranks: Callable[[torch.Tensor], torch.Tensor] = lambda counts: counts,
) -> tuple[list[BatchWeights], torch.Tensor]:
    """Return the weights of this rank's batches, and the step's samples on all ranks.

    Args:
        items: the Trainer's count in this rank's real batches, or None if it counts nothing.
    """
    names = list(loss.units)
    # The columns are the terms, the samples, and the Trainer's count. The first batch carries that.
    rows = [[*(batch.counts[name] for name in names), batch.samples, 0] for batch in batches]
    rows[0][-1] = 0 if items is None else items
    shares, totals = shares_of_step(rows, device, sum_over_ranks)
    *_, step_samples, step_items = totals.unbind()

    weights, leading = [], leading_term(loss)
    for batch, row in zip(batches, shares * replicas, strict=True):
        *by_term, by_samples, _ = row.unbind()
        of_terms = dict(zip(names, by_term, strict=True))
        for name in names:
            if loss.units[name] == SUM:  # the batches' sums simply add up
                of_terms[name] = torch.full_like(by_samples, replicas if batch.samples else 0)
        handed = None
        if items is not None and leading is None:
            handed = _as_divisor(torch.as_tensor(batch.items, device=device))
        elif items is not None and leading is not None:
            # A loss that divides by this, and is then weighted, has divided by the step's count, as
            # in the stock Trainer. So it is right whether or not the loss uses the count.
            handed = _as_divisor(step_items * of_terms[leading] / replicas)
        weights.append(BatchWeights(batch, of_terms.get(WHOLE, by_samples), of_terms, handed))
    return weights, step_samples


def leading_term(loss: Loss) -> str | None:
    """Return the term that `num_items_in_batch` is fitted to, or None if the units do not tell.

    Among several terms, that is the one over labels, since labels are what the Trainer counts.
    """
    if not loss.has_terms:
        return WHOLE
    by_unit = {unit: name for name, unit in loss.units.items() if unit in OF_LABELS}
    return next(iter(by_unit.values())) if len(by_unit) == 1 else None


def _as_divisor(count: torch.Tensor) -> torch.Tensor:
    """Return a count as the stock Trainer hands one over, but with 1 in place of 0."""
    return torch.where(count != 0, count, 1).float()


def weighted(loss: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return `loss × weight`. For a weight of 0 that is 0, though a mean of nothing is NaN."""
    return torch.where(weight != 0, loss.to(weight.device) * weight, 0)


def counting_alone(trainer: Any) -> contextlib.ExitStack:
    """Make the Trainer count labels, and scale its loss, as a single process does, until closed.

    It would add the count up over all processes, and divide it by those that share a replica under
    tensor parallelism. With one GPU for each process, it does not use `nn.DataParallel` either.
    """
    args = trainer.args
    undo = replaced(args, average_tokens_across_devices=False, _n_gpu=min(args.n_gpu, 1))
    undo.enter_context(replaced(trainer, get_tp_size=lambda: 1))
    return undo


def as_whole_step(trainer: Any) -> contextlib.ExitStack:
    """Make the batch in hand look like a whole step on a single rank, until closed.

    The Trainer, TRL and many users' losses divide by the batches of a step. The weights do that.
    """
    undo = counting_alone(trainer)
    undo.enter_context(replaced(trainer.args, gradient_accumulation_steps=1))
    undo.enter_context(replaced(trainer, current_gradient_accumulation_steps=1))
    return undo
