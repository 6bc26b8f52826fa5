"""Work out how much each batch of a step counts, so that the step has the gradient of one batch.

The trainer computes each batch's loss as if that batch were a whole step on a single rank. The loss
is then multiplied by the batch's share of the step's units, and by the number of model replicas,
whose gradients DDP averages. `_steps` asks for these weights, and `_backward` applies them.

- step: an optimiser step. It has one or more batches on each rank.
- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- `WHOLE`: the name of the only term of a loss that is not split into terms.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
- replica: one copy of the model. Under tensor parallelism, several processes share one.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from ...serving import shares_of_step
from .._patching import replaced
from ._units import LABEL_UNITS, SUM, WHOLE, Count, Loss

Weight = torch.Tensor | float
"""A tensor is on the device. It is a plain number where that is known without counting."""


class CountedBatch(NamedTuple):
    """The counts of one batch, from which its weights are worked out.

    Attributes:
        counts: for each term, how many of its unit the batch holds. A filler holds none.
        weight: its weight for a mean over samples, which its source knows. That of a filler is 0.
        num_items: its `num_items_in_batch` by the Trainer's own count, where that is needed.
    """

    counts: dict[str, Count]
    weight: float
    num_items: Count | None = None


class BatchWeights(NamedTuple):
    """The factors with which one batch counts in its step.

    Attributes:
        of_terms: the factor for each term.
        num_items: what the loss is handed as `num_items_in_batch`.
    """

    batch: CountedBatch
    of_terms: dict[str, Weight]
    num_items: Count | None

    @property
    def overall(self) -> Weight:
        """The factor for each backward pass. With several terms, it is that of the samples."""
        return self.of_terms.get(WHOLE, self.batch.weight)

    @property
    def is_filler(self) -> bool:
        """Whether the batch only keeps this rank in step with the others."""
        return not self.batch.weight


def weights_of_step(
    loss: Loss,
    batches: Sequence[CountedBatch],
    num_items: Count | None,
    device: torch.device,
    replicas: int = 1,
    sum_over_ranks: Callable[[torch.Tensor], torch.Tensor] = lambda counts: counts,
) -> list[BatchWeights]:
    """Return the weights of each batch that this rank has in a step.

    Args:
        num_items: the Trainer's `num_items_in_batch` for this rank's batches, without fillers.
            None if it counts nothing.
        sum_over_ranks: adds a vector of counts up over the model's replicas.
    """
    names = list(loss.units)
    is_whole_step = len(batches) == replicas == 1 and batches[0].weight  # a filler's weight is 0
    if is_whole_step:  # nothing to share out, so each term counts in full
        return [BatchWeights(batches[0], dict.fromkeys(names, 1.0), num_items)]

    # This table has a row for each batch, and a column for each term. The Trainer's count goes into
    # an extra column, so that one exchange between the ranks adds everything up.
    rows = [[*(batch.counts[name] for name in names), 0] for batch in batches]
    if num_items is not None:
        rows[0][-1] = num_items  # only that column's total is used, so any row will do
    shares, totals = shares_of_step(rows, device, sum_over_ranks)
    num_items_by_batch: Sequence[torch.Tensor | None] = [None] * len(batches)
    if num_items is not None:
        num_items_by_batch = _num_items_of_batches(loss, batches, shares, totals[-1])

    factors = shares * replicas  # DDP will divide by the replicas
    weights = []
    for row, batch in enumerate(batches):
        of_terms: dict[str, Weight] = {}
        for column, name in enumerate(names):
            if loss.units[name] == SUM:  # the batches' sums simply add up
                # Only undo DDP's averaging, and leave a filler out.
                of_terms[name] = replicas if batch.weight else 0
            else:
                of_terms[name] = factors[row, column]
        weights.append(BatchWeights(batch, of_terms, num_items_by_batch[row]))
    return weights


def _num_items_of_batches(
    loss: Loss, batches: Sequence[CountedBatch], shares: torch.Tensor, items_in_step: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Return each batch's `num_items_in_batch`, from the Trainer's count in the whole step.

    It is the batch's share of that count. A loss that divides by it, and is then weighted by the
    same share, has divided by the step's count, as in the stock Trainer. So the result is right
    whether or not the loss uses the count.
    """
    term = term_for_num_items(loss)
    if term is None:  # the Trainer has counted each batch by itself
        counts = torch.stack([torch.as_tensor(batch.num_items).to(shares) for batch in batches])
    elif loss.units[term] == SUM:  # a sum is not weighted by a share
        counts = items_in_step.expand(len(batches))
    else:
        counts = shares[:, list(loss.units).index(term)] * items_in_step
    # A batch without labels has the weight 0, and must not divide by 0.
    return counts.masked_fill(counts == 0, 1).float().unbind()


def term_for_num_items(loss: Loss) -> str | None:
    """Return the term that `num_items_in_batch` is fitted to, or None if the units do not tell.

    Among several terms, that is the one over labels, since labels are what the Trainer counts.
    """
    if not loss.has_terms:
        return WHOLE
    by_unit = {unit: name for name, unit in loss.units.items() if unit in LABEL_UNITS}
    if len(by_unit) != 1:
        return None
    return next(iter(by_unit.values()))


def weighted(loss: torch.Tensor, weight: Weight) -> torch.Tensor:
    """Return `loss × weight`. For a weight of 0 that is 0, though a mean of nothing is NaN."""
    if isinstance(weight, torch.Tensor):
        return (loss * weight.to(loss.device)).masked_fill(weight == 0, 0)
    if weight == 1:
        return loss
    if weight == 0:
        return torch.zeros_like(loss)
    return loss * weight


def counting_on_this_rank(trainer: Trainer) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the Trainer counts labels as a single process does.

    It would add the count up over all processes, and divide it by those that share a replica under
    tensor parallelism.
    """
    if trainer.accelerator.num_processes == 1:
        return contextlib.nullcontext()
    undo = replaced(trainer.args, average_tokens_across_devices=False)
    undo.push(replaced(trainer, get_tp_size=lambda: 1))
    return undo


class _OneOfSeveral(int):
    """The number 1, for code that divides a loss by the batches of a step.

    Code that counts its calls, to act once a step, asks `calls % gradient_accumulation_steps`.
    That still gets the remainder by the real number.
    """

    batches: int

    def __new__(cls, batches: int = 1) -> "_OneOfSeveral":
        one = super().__new__(cls, 1)
        one.batches = getattr(batches, "batches", batches)  # it may be such a 1 already
        return one

    def __rmod__(self, calls: int) -> int:
        return calls % self.batches


def as_whole_step(trainer: Trainer) -> contextlib.ExitStack:
    """Return a context in which the trainer takes one batch for a whole step on a single rank.

    The Trainer, TRL and many users' losses divide by the batches of a step, and multiply by the
    processes. The weights do both already, so here both numbers are 1.
    """
    one = _OneOfSeveral(trainer.args.gradient_accumulation_steps)
    undo = replaced(
        trainer.args, gradient_accumulation_steps=one, average_tokens_across_devices=False
    )
    undo.push(replaced(trainer, current_gradient_accumulation_steps=1, get_tp_size=lambda: 1))
    return undo
