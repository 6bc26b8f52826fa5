"""Put one batch's weight on every backward pass that the trainer makes for that batch.

The weight goes on at the backward pass, and not into `compute_loss`. So the user's code sees its
own loss, and an override of `training_step` may run as many passes as it likes.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from transformers import Trainer

from ...support import PlanError
from .._fillers import weighted_loss
from .._patching import replaced, wrapped
from ._authors import has_users_hooks, users_override, wrappers_and_model
from ._loss_graph import CLASS_WEIGHTS_UNIT, has_class_weights, keep_gradient_finite
from ._parallelism import gathers_checked, was_loaded_sharded
from ._shared_counts import refuse_shared_divisor
from ._units import BATCH, CHOICES, OF_LABELS, SUM, WHOLE, Loss, TracedCount, untraced
from ._weights import BatchWeights, as_whole_step, weighted


class WeightedBackward:
    """Runs `training_step` on one batch after another, each with its weights.

    Attributes:
        in_hand: the weights of the batch that is being trained on.
        shared_counts: in the first step, for each term, the counts that span several batches.
        term_totals: each term's weighted values on this rank, added up since they were last logged.
    """

    def __init__(self, trainer: Any, loss: Loss, known: Collection[type]) -> None:
        """`known` are the trainer's parents that only pass a batch on to the stock Trainer."""
        self._trainer, self._loss = trainer, loss
        self._users_training_step = users_override(trainer, "training_step", known)
        # The name of an override that gets a batch after its labels have been counted.
        self._label_editing_method = self._users_training_step or users_override(
            trainer, "_prepare_inputs", known
        )
        self.in_hand: BatchWeights | None = None
        names = loss.units if loss.has_terms else ()
        self.term_totals = {name: torch.zeros((), device=trainer.args.device) for name in names}
        self.shared_counts: dict[str, set[float]] = {}
        self._is_first_batch = True
        self._has_logged_terms = False  # of the batch in hand
        self._is_in_backward = False
        self._has_seen_backward = False

    def installed(self) -> contextlib.ExitStack:
        """Step into the trainer's loss and its backward pass, until the result is closed."""
        undo = wrapped(self._trainer, "compute_loss", self._compute_loss)
        undo.enter_context(wrapped(self._trainer.accelerator, "backward", self._backward))
        if not self._loss.is_stated:
            for model in filter(has_users_hooks, wrappers_and_model(self._trainer)):
                guard = _LossGuard()
                undo.enter_context(model.register_forward_hook(guard.note, prepend=True))
                undo.enter_context(model.register_forward_hook(guard.compare))
        return undo

    def train_on(
        self, training_step: Callable[..., Any], model: Any, batch: Any, weights: BatchWeights
    ) -> torch.Tensor:
        """Run `training_step` on a batch, and return its weighted loss for the log."""
        self.in_hand, self._has_logged_terms = weights, False
        try:
            with as_whole_step(self._trainer) as undo:
                if self._users_training_step or self._loss.is_stated:  # the user's code runs
                    undo.enter_context(self._direct_passes_weighted())
                    undo.enter_context(gathers_checked(self._trainer))
                    if self._trainer.is_deepspeed_enabled:
                        undo.enter_context(wrapped(model, "backward", self._engine_backward))
                loss = training_step(model, batch, weights.items)
        finally:
            self.in_hand = None
        if not self._has_seen_backward:
            self._refuse_unseen_gradients(weights)
        self._is_first_batch = False
        return weighted(loss, weights.overall)

    def _compute_loss(self, stock: Any, model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `compute_loss`. If it gives terms, return their sum, which still needs `overall`."""
        weights = self.in_hand
        if weights is None:
            return stock(model, batch, *args, **kwargs)
        edited = self._terms_with_edited_labels(batch, weights)
        if edited and (items := kwargs.get("num_items_in_batch")) is not None:
            kwargs["num_items_in_batch"] = TracedCount.of(items)
        terms, outputs = self._loss.computed(stock, model, batch, *args, **kwargs)
        if edited:
            self._refuse_edits(edited, terms)
            terms = untraced(terms)
        loss = self._sum_of(terms, weights) if self._loss.has_terms else terms[WHOLE]
        return (loss, *outputs) if outputs else loss

    def _sum_of(self, terms: dict[str, torch.Tensor], weights: BatchWeights) -> torch.Tensor:
        """Add the terms up, each with the part of its weight that `overall` will not give it."""
        if weights.is_filler:
            return _sum(terms.values())
        for name, term in terms.items():
            self._prepare_term(name, term, weights)
        parts = [weighted(term, weights.of_terms[name]) for name, term in terms.items()]
        if not self._has_logged_terms:  # a second pass over the same batch would count it twice
            self._has_logged_terms = True
            for name, part in zip(terms, parts, strict=True):
                self.term_totals[name] = self.term_totals[name] + part.detach().sum()
        return _sum(parts) / weights.overall

    def _prepare_term(self, name: str, term: torch.Tensor, weights: BatchWeights) -> None:
        """Check a term in the first batch, and make it safe to weight by 0."""
        unit, weight = self._loss.units[name], weights.of_terms[name]
        is_users_function = self._loss.is_stated and callable(unit)
        if self._is_first_batch and unit != BATCH and not is_users_function:
            _refuse_class_weights(name, term)
        if name in self.shared_counts and unit not in (SUM, BATCH):
            own = [float(weights.batch.counts[name]), float(weights.items or 0)]
            refuse_shared_divisor(term, own, self.shared_counts[name])
        # The libraries' own losses cope with a batch that has no labels.
        may_lack_units = self._loss.is_stated and (is_users_function or unit in OF_LABELS)
        if may_lack_units and isinstance(weight, torch.Tensor):
            keep_gradient_finite(term, weight)

    def _backward(self, stock: Any, loss: torch.Tensor, **options: Any) -> Any:
        """Run `accelerator.backward` on the weighted loss."""
        weights = self.in_hand
        if weights is None or self._is_in_backward:
            return stock(loss, **options)
        if (
            self._users_training_step
            and sys._getframe(1).f_code is not Trainer.training_step.__code__
        ):
            self._require_stated_unit()
        if weights.is_filler:
            loss = weighted_loss(loss, 0)
        else:
            if not self._loss.has_terms:
                self._prepare_term(WHOLE, loss, weights)
            if isinstance(weights.overall, torch.Tensor) or weights.overall != 1:
                loss = loss * weights.overall  # it may be NaN: only the gradient counts here
        if self._trainer.is_deepspeed_enabled:  # it would divide by the batches of a step too
            options["scale_wrt_gas"] = False
        self._has_seen_backward = True
        self._is_in_backward = True
        try:
            return stock(loss, **options)
        finally:
            self._is_in_backward = False

    def _engine_backward(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """Refuse the user's call of DeepSpeed's engine, which divides by the accumulation again."""
        if not self._is_in_backward:
            raise PlanError(
                "Under DeepSpeed, model.backward(loss) cannot be given its batch's weight. Call "
                "self.accelerator.backward(loss) in its place, which also takes the engine's step."
            )
        return stock(*args, **kwargs)

    def _direct_passes_weighted(self) -> contextlib.ExitStack:
        """Weight `loss.backward()` too, until the result is closed."""
        stock = torch.autograd.backward
        return replaced(
            torch.autograd, backward=lambda *args, **kwargs: self._direct(stock, *args, **kwargs)
        )

    def _direct(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a backward pass that the user has started, and weight what reaches the parameters.

        Weighting its start would be wrong where one pass goes on from the result of another, as in
        a loss that is computed in chunks.
        """
        weights, trainer = self.in_hand, self._trainer
        if weights is None or self._is_in_backward:
            return stock(*args, **kwargs)
        self._require_stated_unit()
        if trainer.is_fsdp_enabled or was_loaded_sharded(trainer):
            raise PlanError(
                "On a sharded model, loss.backward() cannot be given its batch's weight. Call "
                "self.accelerator.backward(loss) in its place."
            )

        def weighted_gradient(gradient: torch.Tensor) -> torch.Tensor:
            weight = torch.as_tensor(weights.overall).to(gradient.device, gradient.dtype)
            return gradient * weight if gradient.is_sparse else weighted(gradient, weight)

        self._has_seen_backward = True
        with replaced(self, _is_in_backward=True) as undo:
            for parameter in self._trained_parameters():
                undo.callback(parameter.register_hook(weighted_gradient).remove)
            return stock(*args, **kwargs)

    def _trained_parameters(self) -> set[Any]:
        """Return those of the model, and any others that the optimiser moves."""
        groups = self._trainer.optimizer.param_groups
        parameters = [*self._trainer.model.parameters(), *(p for g in groups for p in g["params"])]
        return {parameter for parameter in parameters if parameter.requires_grad}

    def _require_stated_unit(self) -> None:
        """Raise `PlanError` if the user's own backward pass has a loss whose unit is not stated."""
        if not self._loss.is_stated:
            raise PlanError(
                f"{self._users_training_step} makes a backward pass of its own, and evenbatch must "
                "know what its loss is a mean over. Pass the trainer one of these as "
                f"loss_unit:\n{CHOICES}"
            )

    def _refuse_unseen_gradients(self, weights: BatchWeights) -> None:
        """Raise `PlanError` if the parameters have got gradients without a backward pass."""
        has_gradients = any(each.grad is not None for each in self._trained_parameters())
        if has_gradients and float(weights.overall) != 1:
            raise PlanError(
                f"{self._users_training_step} sets gradients without a backward pass, so they "
                "cannot be given their batch's weight. Call self.accelerator.backward(loss) there. "
                "Or let every batch have the weight 1: pass loss_unit='batch', give batching "
                "batch_size and drop_last, and leave gradient_accumulation_steps at 1."
            )

    def _terms_with_edited_labels(self, batch: Any, weights: BatchWeights) -> list[str]:
        """Return the terms that have other labels now than when the step's weights were made."""
        if not self._label_editing_method or weights.is_filler:
            return []
        counts = self._loss.label_counts_in(batch)
        # A sum of weights may round otherwise on the device than it did in the loader.
        return [
            name
            for name, count in counts.items()
            if not math.isclose(float(count), float(weights.batch.counts[name]), rel_tol=1e-5)
        ]

    def _refuse_edits(self, edited: list[str], terms: dict[str, torch.Tensor]) -> None:
        """Raise `PlanError` unless these terms divide by the count from before the edit."""
        if not all(isinstance(terms[name], TracedCount) for name in edited):
            raise PlanError(
                f"{self._label_editing_method} changes how many labels a batch has. The loss is a "
                "mean over those, and they were counted before, for the whole step. Make that "
                "change in the collator, or in get_batch_samples."
            )


class _LossGuard:
    """Two forward hooks, round the user's, which refuse a change to a library model's loss."""

    _noted: tuple[torch.Tensor, int] | None = None  # the loss, and torch's count of writes to it

    def note(self, model: Any, _: Any, output: Any) -> None:
        loss = _loss_in(output)
        self._noted = None if loss is None else (loss, _writes_to(loss))

    def compare(self, model: Any, _: Any, output: Any) -> None:
        noted, loss, self._noted = self._noted, _loss_in(output), None
        if loss is not None and not (noted and loss is noted[0] and _writes_to(loss) == noted[1]):
            raise PlanError(
                f"A forward hook changes the loss of {type(model).__name__}, and evenbatch must "
                "know what the new loss is a mean over. Pass the trainer one of these as "
                f"loss_unit:\n{CHOICES}"
            )


def _writes_to(tensor: torch.Tensor) -> int:
    return tensor._version  # noqa: SLF001


def _loss_in(output: Any) -> torch.Tensor | None:
    """Return the loss in a model's output, where the Trainer looks for it, if it is trained on."""
    loss = output.get("loss") if isinstance(output, Mapping) else output[0]
    if isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad:
        return loss
    return None


def _sum(terms: Iterable[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(torch.add, terms)


def _refuse_class_weights(name: str, term: torch.Tensor) -> None:
    """Raise `PlanError` if a term divides by class weights, which only a function can count."""
    if has_class_weights(term):
        raise PlanError(
            f"{f'The term {name!r}' if name else 'The loss'} has a cross-entropy with class "
            "weights. torch divides that by the sum of its labels' weights, so that sum is its "
            "unit. With those weights as `weight`, give this in loss_unit:\n"
            f"  {CLASS_WEIGHTS_UNIT}"
        )
