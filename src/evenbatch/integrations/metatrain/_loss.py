"""Weight the terms of metatrain's loss, and keep fillers out of its figures.

The trainer's loop calls its loss once for each batch, and adds the results up over batches and
ranks. `_training` groups the batches into a `TrainingStep` or a `ValidationPass`, and marks which
one the loop is working on. The hooks at the end of this file then hand the loss to that group.

Words used here:
- A step is the batches of one update of the model. A rank may run several, one after another.
- A batch's turn is its index in its group.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- A planned weight is the plan's loss weight for a mean over all of a batch's samples or atoms.
- `stock` is the library's own function, which a stand-in gets as its first argument.
"""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from ...serving import BatchInfo, Step, shares_of_step
from ...support import is_a
from .._fillers import weighted_loss
from .._patching import Hook, Stock, replaced
from .._potentials import planned_weight, step_weights, summed_over_ranks

_LOSSES = "metatrain.utils.loss"


class _Term(Protocol):
    """One of the terms that metatrain's `LossAggregator` adds up, which is a `LossInterface`."""

    target: str  # the name of the output that it compares
    gradient: str | None  # or the gradient of that output, such as "positions" for forces
    weight: float
    reduction: str

    def compute(self, predictions: Any, targets: Any, extra_data: Any, /) -> torch.Tensor:
        """Return the term's value on a batch, without its weight."""


class BatchGroup:
    """Batches whose losses add up to one logged value, all of which the last one's loss carries.

    The loop waits for all ranks after each batch, to add their losses up. Those of the earlier
    batches are 0, so that is skipped, and a rank with a short batch goes straight on to its next.
    """

    current: "BatchGroup | None" = None
    """The group of the batch that the trainer's loop is working on."""

    def __init__(self, num_batches: int) -> None:
        self.info: BatchInfo | None = None  # of the batch that the loop is working on
        self.is_weighted = False  # whether that batch's loss has had its weights
        self._num_batches = num_batches
        self._turn = -1  # that batch's index in the group
        self._zero_loss: torch.Tensor | None = None  # its loss, if that is 0 on all ranks

    @contextlib.contextmanager
    def working_on(self, info: BatchInfo) -> Iterator[None]:
        """Mark the group's next batch as the one that the loop works on, until the block ends.

        Meanwhile `all_reduce` skips a loss that is known to be 0 on all ranks, so no rank waits.
        """
        self.info = info
        self.is_weighted = False
        self._turn += 1
        stock = torch.distributed.all_reduce

        def all_reduce(tensor: Any, *others: Any, **options: Any) -> Any:
            if tensor is self._zero_loss:
                return None
            return stock(tensor, *others, **options)

        with replaced(BatchGroup, current=self), replaced(torch.distributed, all_reduce=all_reduce):
            yield

    def loss(self, terms: list[_Term], predictions: Any, targets: Any, extra: Any) -> torch.Tensor:
        """Return the loss of the batch that the loop is working on."""
        raise NotImplementedError

    @property
    def _is_last(self) -> bool:
        """Whether the loop is working on the group's last batch."""
        return self._turn == self._num_batches - 1


class TrainingStep(BatchGroup):
    """One rank's batches of one step. Their gradients add up to that of the step as one batch."""

    def __init__(self, step: Step) -> None:
        super().__init__(len(step))
        self._step = step
        self._earlier_losses: torch.Tensor | float = 0.0  # their sum
        self._weights: torch.Tensor | None = None

    def loss(self, terms: list[_Term], predictions: Any, targets: Any, extra: Any) -> torch.Tensor:
        """Return a loss with this batch's weighted gradient. Its value is 0 until the last one."""
        assert self.info is not None
        total = _zero_like(predictions)
        # The step's first batch works out the weights of all.
        if self._weights is None:
            self._weights = self._weights_of(terms, targets, extra, total.device).to(total.dtype)
        for term, weight in zip(terms, self._weights[self._turn], strict=True):
            if term.target in predictions:
                value = term.weight * term.compute(predictions, targets, extra)
                if not _is_sum(term):  # a sum counts every value equally, with no weight
                    value = value * weight
                total = total + value
        if not total.requires_grad:
            # No value of this batch is labelled, but the loop still runs a backward pass.
            total = total + 0 * _sum_of(predictions)
        if self.info.filler:  # its sums have had no weight, so they are not 0 yet
            total = weighted_loss(total, 0)
        if self._is_last:
            return total + self._earlier_losses
        self._earlier_losses += total.detach()
        self._zero_loss = total - total.detach()  # its value is 0, and its gradient is kept
        return self._zero_loss

    def _weights_of(
        self, terms: list[_Term], targets: Any, extra: Any, device: torch.device
    ) -> torch.Tensor:
        """Return each term's weight in each batch of the step. All ranks must call this.

        Args:
            targets, extra: those of the first batch, which the loop has unpacked already.
        """
        unpack = importlib.import_module("metatrain.utils.data").unpack_batch
        counts, planned = [], []
        for turn, (batch, info) in enumerate(self._step):
            if turn > 0:
                _, targets, extra = unpack(batch)
            counts.append(_counts_of(terms, targets, extra, info))
            planned.append([planned_weight(info, _unit_of(term, targets)) for term in terms])
        return step_weights(counts, planned, device)


class ValidationPass(BatchGroup):
    """One rank's batches of a validation set. Over all ranks, they have the whole set's loss."""

    def __init__(self, num_batches: int) -> None:
        super().__init__(num_batches)
        # Each has a row for each batch so far, with an entry for each term.
        self._counts: list[list[float]] = []
        self._values: list[list[float]] = []

    def loss(self, terms: list[_Term], predictions: Any, targets: Any, extra: Any) -> torch.Tensor:
        """Note this batch's terms. Return 0, or at the last batch this rank's part of the loss."""
        assert self.info is not None
        values = [0.0] * len(terms)
        for number, term in enumerate(terms):
            if term.target in predictions and not self.info.filler:
                with torch.no_grad():
                    values[number] = term.weight * float(term.compute(predictions, targets, extra))
        self._values.append(values)
        self._counts.append(_counts_of(terms, targets, extra, self.info))
        zero = _zero_like(predictions)
        if not self._is_last:
            self._zero_loss = zero
            return zero
        # A batch's mean counts by its share of the set's values, and a sum counts in full.
        shares = shares_of_step(self._counts, zero.device, summed_over_ranks).shares
        shares[:, [_is_sum(term) for term in terms]] = 1
        return (shares * shares.new_tensor(self._values)).sum().to(zero.dtype)


def _zero_like(predictions: Mapping[str, Any]) -> torch.Tensor:
    """Return a 0 of the predictions' type and device."""
    zero: torch.Tensor = next(iter(predictions.values())).block(0).values.new_zeros(())
    return zero


def _sum_of(predictions: Mapping[str, Any]) -> Any:
    """Return the sum of all predicted values, through which a backward pass reaches the model."""
    return sum(block.values.sum() for output in predictions.values() for block in output.blocks())


def _unit_of(term: _Term, targets: Mapping[str, Any]) -> str:
    """Return what a term is a mean over if every value is labelled: "atoms" or "samples"."""
    # A gradient by positions, such as the forces, is per atom even if its target is not.
    is_of_atoms = term.target in targets and "atom" in targets[term.target].sample_names
    return "atoms" if is_of_atoms or term.gradient == "positions" else "samples"


def _counts_of(terms: list[_Term], targets: Any, extra: Any, info: BatchInfo) -> list[float]:
    """Return how many of a batch's values each term is a mean over. A filler has none."""
    counts = []
    for term in terms:
        if info.filler or term.target not in targets:
            counts.append(0.0)
        elif _skips_unlabelled(term):
            # The term takes the masked and the missing values out, and gives the rest to its
            # `torch_loss`. With that replaced by a count, it says how many are left. The
            # predictions do not matter for that, so the targets stand in for them.
            with replaced(term, torch_loss=lambda _, labelled: len(labelled)):
                counts.append(float(term.compute(targets, targets, extra)))
        else:  # the term takes every value of its target
            counts.append(sum(block.values.numel() for block in targets[term.target].blocks()))
    return counts


def _is_sum(term: _Term) -> bool:
    """Return whether a term adds its values up. `ShiftAgnosticMSE` always takes their mean."""
    return term.reduction == "sum" and not is_a(term, _LOSSES, "ShiftAgnosticMSE")


def _skips_unlabelled(term: _Term) -> bool:
    """Return whether a term leaves out values that are masked or have no label."""
    is_pointwise = is_a(term, _LOSSES, "BaseTensorMapLoss")
    return is_pointwise and not is_a(term, _LOSSES, "TensorMapEnsembleLoss")


def _aggregated(
    stock: Stock, loss: Any, predictions: Any, targets: Any, extra_data: Any = None
) -> Any:
    """Stand in for `LossAggregator.compute`, and weight its terms if the batch is one of ours."""
    group = BatchGroup.current
    if group is None:
        return stock(loss, predictions, targets, extra_data)
    group.is_weighted = True
    return group.loss(list(loss.losses.values()), predictions, targets, extra_data)


def weighted_mean_over_samples(stock: Stock, *arguments: Any) -> Any:
    """Stand in for a loss that is a plain mean over a batch's samples, and weight it."""
    group = BatchGroup.current
    if group is None or group.info is None:
        return stock(*arguments)
    group.is_weighted = True
    return weighted_loss(stock(*arguments), planned_weight(group.info, "samples"))


def _unless_filler(stock: Stock, *arguments: Any, **options: Any) -> None:
    """Stand in for a metric's `update`, and skip it for a filler."""
    group = BatchGroup.current
    if group is not None and group.info is not None and group.info.filler:
        return
    stock(*arguments, **options)


HOOKS = [
    Hook(f"{_LOSSES}:LossAggregator.compute", ("predictions", "targets"), _aggregated),
    Hook("metatrain.utils.data:unpack_batch"),
    Hook("metatrain.utils.metrics:RMSEAccumulator.update", (), _unless_filler),
    Hook("metatrain.utils.metrics:MAEAccumulator.update", (), _unless_filler),
]
