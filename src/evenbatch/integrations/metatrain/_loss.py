"""Weight the terms of metatrain's loss, and keep fillers out of its figures.

The trainer's loop calls its loss once for each batch, and adds the results up over batches and
ranks. `_training` says which batches belong together, by putting them in hand here.
"""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...serving import BatchInfo, Step, shares_of_step
from ...support import is_a
from .._fillers import weighted_loss
from .._patching import Hook, replaced
from .._potentials import planned_weight, step_weights, summed_over_ranks

_LOSSES = "metatrain.utils.loss"


class Batches:
    """Batches whose losses add up to one figure. The last one's loss has the value of them all.

    The loop waits for all ranks after each batch, to add their losses up. Those of the earlier
    batches are 0, so that is skipped, and a rank with a short batch goes straight on to its next.
    """

    in_hand: "Batches | None" = None

    def __init__(self, count: int) -> None:
        self.info: BatchInfo | None = None  # of the batch in hand
        self.is_weighted = False  # whether that batch's loss has had its weights
        self._count, self._turn = count, -1
        self._zero_loss: torch.Tensor | None = None

    @contextlib.contextmanager
    def next_in_hand(self, info: BatchInfo) -> Iterator[None]:
        """Note that the loop is working on the next batch."""
        self.info, self.is_weighted, self._turn = info, False, self._turn + 1
        stock = torch.distributed.all_reduce

        def all_reduce(tensor: Any, *others: Any, **options: Any) -> Any:
            return None if tensor is self._zero_loss else stock(tensor, *others, **options)

        with replaced(Batches, in_hand=self), replaced(torch.distributed, all_reduce=all_reduce):
            yield

    def loss(self, terms: list[Any], predictions: Any, targets: Any, extra: Any) -> torch.Tensor:
        """Return the loss of the batch in hand."""
        raise NotImplementedError

    @property
    def _is_last(self) -> bool:
        return self._turn == self._count - 1


class TrainingStep(Batches):
    """One rank's batches of one step. Their gradients add up to that of the step as one batch."""

    def __init__(self, step: Step) -> None:
        super().__init__(len(step))
        self._step = step
        self._so_far: torch.Tensor | float = 0.0
        self._weights: torch.Tensor | None = None

    def loss(self, terms: list[Any], predictions: Any, targets: Any, extra: Any) -> torch.Tensor:
        assert self.info is not None
        total = _zero_like(predictions)
        if self._weights is None:
            self._weights = self._weights_of(terms, targets, extra, total.device).to(total.dtype)
        for term, weight in zip(terms, self._weights[self._turn], strict=True):
            if term.target in predictions:
                value = term.weight * term.compute(predictions, targets, extra)
                total = total + (value if _is_sum(term) else value * weight)
        if (
            not total.requires_grad
        ):  # no value of this batch is labelled, but others of its step are
            total = total + 0 * _sum_of(predictions)
        if self.info.filler:
            total = weighted_loss(total, 0)
        if self._is_last:
            return total + self._so_far
        self._so_far += total.detach()
        self._zero_loss = total - total.detach()
        return self._zero_loss

    def _weights_of(self, terms: list[Any], targets: Any, extra: Any, device: Any) -> torch.Tensor:
        """Return each term's weight in each batch. The first batch's targets are at hand."""
        unpack = importlib.import_module("metatrain.utils.data").unpack_batch
        counts, planned = [], []
        for turn, (batch, info) in enumerate(self._step):
            if turn:
                _, targets, extra = unpack(batch)
            counts.append(_counts_of(terms, targets, extra, info))
            planned.append([planned_weight(info, _unit_of(term, targets)) for term in terms])
        return step_weights(counts, planned, device)


class ValidationPass(Batches):
    """One rank's batches of a validation set. Over all ranks, they have the whole set's loss."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._counts: list[list[float]] = []
        self._values: list[list[float]] = []

    def loss(self, terms: list[Any], predictions: Any, targets: Any, extra: Any) -> torch.Tensor:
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
        shares = shares_of_step(self._counts, zero.device, summed_over_ranks).shares
        shares[:, [_is_sum(term) for term in terms]] = 1
        return (shares * shares.new_tensor(self._values)).sum().to(zero.dtype)


def _zero_like(predictions: Mapping[str, Any]) -> torch.Tensor:
    """Return a 0 of the predictions' type and device."""
    zero: torch.Tensor = next(iter(predictions.values())).block(0).values.new_zeros(())
    return zero


def _sum_of(predictions: Mapping[str, Any]) -> Any:
    return sum(block.values.sum() for output in predictions.values() for block in output.blocks())


def _unit_of(term: Any, targets: Mapping[str, Any]) -> str:
    """Return what a term is a mean over, if every value is labelled."""
    is_of_atoms = term.target in targets and "atom" in targets[term.target].sample_names
    return "atoms" if is_of_atoms or term.gradient == "positions" else "samples"


def _counts_of(terms: list[Any], targets: Any, extra: Any, info: BatchInfo) -> list[float]:
    """Return how many of a batch's values each term is a mean over."""
    counts = []
    for term in terms:
        if info.filler or term.target not in targets:
            counts.append(0.0)
        elif _skips_unlabelled(term):
            # The term itself takes the masked and the missing values out, and hands on the rest.
            with replaced(term, torch_loss=lambda _, labelled: len(labelled)):
                counts.append(float(term.compute(targets, targets, extra)))
        else:
            counts.append(sum(block.values.numel() for block in targets[term.target].blocks()))
    return counts


def _is_sum(term: Any) -> bool:
    """Return whether a term adds its values up. One kind takes their mean whatever it is told."""
    return term.reduction == "sum" and not is_a(term, _LOSSES, "ShiftAgnosticMSE")


def _skips_unlabelled(term: Any) -> bool:
    is_pointwise = is_a(term, _LOSSES, "BaseTensorMapLoss")
    return is_pointwise and not is_a(term, _LOSSES, "TensorMapEnsembleLoss")


def _aggregated(
    stock: Any, loss: Any, predictions: Any, targets: Any, extra_data: Any = None
) -> Any:
    """Stand in for `LossAggregator.compute`, which is `stock`."""
    if Batches.in_hand is None:
        return stock(loss, predictions, targets, extra_data)
    Batches.in_hand.is_weighted = True
    return Batches.in_hand.loss([*loss.losses.values()], predictions, targets, extra_data)


def weighted_by_structure(stock: Any, *arguments: Any) -> Any:
    """Weight the classifier's loss, which is a plain mean over structures."""
    batches = Batches.in_hand
    if batches is None or batches.info is None:
        return stock(*arguments)
    batches.is_weighted = True
    return weighted_loss(stock(*arguments), planned_weight(batches.info, "samples"))


def _unless_filler(stock: Any, *arguments: Any, **options: Any) -> None:
    info = Batches.in_hand and Batches.in_hand.info
    if not (info and info.filler):
        stock(*arguments, **options)


HOOKS = [
    Hook(f"{_LOSSES}:LossAggregator.compute", ("predictions", "targets"), _aggregated),
    Hook("metatrain.utils.data:unpack_batch"),
    Hook("metatrain.utils.metrics:RMSEAccumulator.update", (), _unless_filler),
    Hook("metatrain.utils.metrics:MAEAccumulator.update", (), _unless_filler),
]
