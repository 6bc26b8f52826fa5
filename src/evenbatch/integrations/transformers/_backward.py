"""Put one batch's weight on every backward pass that the trainer makes for that batch.

`_steps` calls `WeightedBackward.train_on` for each batch, with the weights from `_weights`.

The weight goes on at the backward pass, and not into `compute_loss`. So the user's code sees its
own loss, and an override of `training_step` may run as many passes as it likes.

- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- `WHOLE`: the name of the only term of a loss that is not split into terms.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
- stock: the Trainer's own, as it is without evenbatch.
- `TracedCount`: a count that passes its type on to all that is computed from it. Given as
  `num_items_in_batch`, it shows whether a loss uses that count.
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
from ._units import BATCH, LABEL_UNITS, SUM, UNIT_CHOICES, WHOLE, Loss, TracedCount, untraced
from ._weights import BatchWeights, as_whole_step, weighted


class WeightedBackward:
    """Runs `training_step` on one batch after another, and weights each batch's gradient.

    Args:
        known_parents: the trainer's parents that only pass a batch on to the stock Trainer.

    Attributes:
        current_weights: those of the batch that is being trained on. None between batches.
        shared_counts: in the first step, for each term, the counts that span several batches.
        term_totals: each term's weighted values on this rank, added up since they were last logged.
    """

    def __init__(self, trainer: Trainer, loss: Loss, known_parents: Collection[type]) -> None:
        self._trainer = trainer
        self._loss = loss
        self._users_training_step = users_override(trainer, "training_step", known_parents)
        # The name of an override that gets a batch after its labels have been counted.
        self._label_editing_method = self._users_training_step or users_override(
            trainer, "_prepare_inputs", known_parents
        )
        self.current_weights: BatchWeights | None = None
        term_names = loss.units if loss.has_terms else ()
        self.term_totals = {
            name: torch.zeros((), device=trainer.args.device) for name in term_names
        }
        self.shared_counts: dict[str, set[float]] = {}
        self._is_first_batch = True
        self._has_logged_terms = False  # of the current batch
        self._is_in_backward = False
        self._has_seen_backward = False

    def installed(self) -> contextlib.ExitStack:
        """Wrap the trainer's `compute_loss` and `accelerator.backward`, so that they apply weights.

        Without a `loss_unit`, we rely on knowing the loss of a library's model. A forward hook of
        the user's could change that loss, so a model with such hooks also gets a `_LossGuard`.

        Closing the result undoes all of this.
        """
        undo = wrapped(self._trainer, "compute_loss", self._compute_loss)
        undo.enter_context(wrapped(self._trainer.accelerator, "backward", self._backward))
        if not self._loss.is_from_loss_unit:
            for model in filter(has_users_hooks, wrappers_and_model(self._trainer)):
                guard = _LossGuard()
                undo.enter_context(
                    model.register_forward_hook(guard.before_users_hooks, prepend=True)
                )
                undo.enter_context(model.register_forward_hook(guard.after_users_hooks))
        return undo

    def train_on(
        self, training_step: Callable[..., Any], model: Any, batch: Any, weights: BatchWeights
    ) -> torch.Tensor:
        """Run `training_step` on a batch, and return its weighted loss for the log.

        The weights are applied by the wrappers from `installed`, which read `current_weights`. This
        raises `PlanError` if gradients appear that no weighted backward pass has made.
        """
        self.current_weights = weights
        self._has_logged_terms = False
        runs_users_code = self._users_training_step or self._loss.is_from_loss_unit
        try:
            with as_whole_step(self._trainer) as undo:
                if runs_users_code:  # it may start backward passes, or gather, by itself
                    undo.enter_context(self._direct_passes_weighted())
                    undo.enter_context(gathers_checked(self._trainer))
                    if self._trainer.is_deepspeed_enabled:
                        undo.enter_context(wrapped(model, "backward", self._engine_backward))
                loss = training_step(model, batch, weights.num_items)
        finally:
            self.current_weights = None
        # Once any backward pass of this run has come through us, the check is not made again.
        if not self._has_seen_backward:
            self._refuse_unseen_gradients(weights)
        self._is_first_batch = False
        return weighted(loss, weights.overall)

    def _compute_loss(
        self, compute_loss: Callable[..., Any], model: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `compute_loss`, and return one loss: if it gives terms, their weighted sum.

        The weight that all terms share, `overall`, is left for the backward pass.
        """
        weights = self.current_weights
        if weights is None:  # no batch is being trained on, as in an evaluation
            return compute_loss(model, batch, *args, **kwargs)
        edited_terms = self._terms_with_edited_labels(batch, weights)
        num_items = kwargs.get("num_items_in_batch")
        if edited_terms and num_items is not None:
            # Edited labels do no harm if the loss divides by this count. Tracing shows if it does.
            kwargs["num_items_in_batch"] = TracedCount.of(num_items)
        terms, outputs = self._loss.computed(compute_loss, model, batch, *args, **kwargs)
        if edited_terms:
            self._refuse_label_edits(edited_terms, terms)
            terms = untraced(terms)
        loss = self._weighted_sum(terms, weights) if self._loss.has_terms else terms[WHOLE]
        return (loss, *outputs) if outputs else loss

    def _weighted_sum(self, terms: dict[str, torch.Tensor], weights: BatchWeights) -> torch.Tensor:
        """Return the sum of the terms, each times its weight, and add them to `term_totals`.

        The sum is divided by `weights.overall`, since the backward pass multiplies by that.
        """
        if weights.is_filler:  # `_backward` multiplies all of it by 0
            return _sum(terms.values())
        for name, term in terms.items():
            self._guard_term(name, term, weights)
        parts = [weighted(term, weights.of_terms[name]) for name, term in terms.items()]
        if not self._has_logged_terms:  # a second pass over the same batch would count it twice
            self._has_logged_terms = True
            for name, part in zip(terms, parts, strict=True):
                self.term_totals[name] = self.term_totals[name] + part.detach().sum()
        return _sum(parts) / weights.overall

    def _guard_term(self, name: str, term: torch.Tensor, weights: BatchWeights) -> None:
        """Refuse a term that divides by something other than its unit, and make a weight of 0 safe.

        The wrong divisors are a sum of class weights, and a count of several batches. These checks
        read from the device, so they run only at the start of a run.
        """
        unit = self._loss.units[name]
        weight = weights.of_terms[name]
        is_users_function = self._loss.is_from_loss_unit and callable(unit)
        # A user's function may count the class weights, and "batch" weights all batches alike.
        if self._is_first_batch and unit != BATCH and not is_users_function:
            _refuse_class_weights(name, term)
        # `shared_counts` is empty after the first step. "sum" and "batch" name no divisor.
        if name in self.shared_counts and unit not in (SUM, BATCH):
            counts_of_batch = [float(weights.batch.counts[name]), float(weights.num_items or 0)]
            refuse_shared_divisor(term, counts_of_batch, self.shared_counts[name])
        # The libraries' own losses cope with a batch that has no labels.
        may_lack_units = self._loss.is_from_loss_unit and (is_users_function or unit in LABEL_UNITS)
        if may_lack_units and isinstance(weight, torch.Tensor):
            keep_gradient_finite(term, weight)

    def _backward(self, backward: Callable[..., Any], loss: torch.Tensor, **options: Any) -> Any:
        """Run `accelerator.backward` on the weighted loss.

        Outside a batch, or inside a pass that is weighted already, the loss is left as it is. A
        pass that the user's `training_step` starts needs a `loss_unit`, or this raises `PlanError`.
        """
        weights = self.current_weights
        if weights is None or self._is_in_backward:
            return backward(loss, **options)
        # An override that only calls `super().training_step` still has the loss that we know.
        is_called_by_stock_step = sys._getframe(1).f_code is Trainer.training_step.__code__
        if self._users_training_step and not is_called_by_stock_step:
            self._require_loss_unit()
        if weights.is_filler:
            loss = weighted_loss(loss, 0)
        else:
            if not self._loss.has_terms:
                self._guard_term(WHOLE, loss, weights)
            # A plain 1 is skipped. A tensor is not compared, since that would wait for the device.
            if isinstance(weights.overall, torch.Tensor) or weights.overall != 1:
                loss = loss * weights.overall  # it may be NaN: only the gradient counts here
        if self._trainer.is_deepspeed_enabled:  # it would divide by the batches of a step too
            options["scale_wrt_gas"] = False
        self._has_seen_backward = True
        self._is_in_backward = True
        try:
            return backward(loss, **options)
        finally:
            self._is_in_backward = False

    def _engine_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run DeepSpeed's `engine.backward`, or raise `PlanError` if the user calls it directly.

        A direct call would miss the weight, and divide by the accumulation again.
        """
        if not self._is_in_backward:
            raise PlanError(
                "Under DeepSpeed, model.backward(loss) cannot be given its batch's weight. Call "
                "self.accelerator.backward(loss) in its place, which also takes the engine's step."
            )
        return backward(*args, **kwargs)

    def _direct_passes_weighted(self) -> contextlib.ExitStack:
        """Return a context in which a plain `loss.backward()` gets the batch's weight too."""
        backward = torch.autograd.backward  # `Tensor.backward` calls this

        def weighted_backward(*args: Any, **kwargs: Any) -> Any:
            return self._direct_backward(backward, *args, **kwargs)

        return replaced(torch.autograd, backward=weighted_backward)

    def _direct_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a backward pass that the user has started, and weight what reaches the parameters.

        Weighting its start would be wrong where one pass goes on from the result of another, as in
        a loss that is computed in chunks.
        """
        weights = self.current_weights
        trainer = self._trainer
        if weights is None or self._is_in_backward:
            return backward(*args, **kwargs)
        self._require_loss_unit()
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
            return backward(*args, **kwargs)

    def _trained_parameters(self) -> set[Any]:
        """Return the parameters that are trained: the model's, and any others in the optimiser."""
        model, optimizer = self._trainer.model, self._trainer.optimizer
        assert model is not None and optimizer is not None  # the run has begun
        parameters = list(model.parameters())
        for group in optimizer.param_groups:
            parameters.extend(group["params"])
        return {parameter for parameter in parameters if parameter.requires_grad}

    def _require_loss_unit(self) -> None:
        """Raise `PlanError` if the user runs a backward pass, and has given no `loss_unit`."""
        if not self._loss.is_from_loss_unit:
            raise PlanError(
                f"{self._users_training_step} makes a backward pass of its own, and evenbatch must "
                "know what its loss is a mean over. Pass the trainer one of these as "
                f"loss_unit:\n{UNIT_CHOICES}"
            )

    def _refuse_unseen_gradients(self, weights: BatchWeights) -> None:
        """Raise `PlanError` if the parameters have got gradients without a backward pass."""
        has_gradients = any(each.grad is not None for each in self._trained_parameters())
        if has_gradients and float(weights.overall) != 1:  # a weight of 1 need not be applied
            raise PlanError(
                f"{self._users_training_step} sets gradients without a backward pass, so they "
                "cannot be given their batch's weight. Call self.accelerator.backward(loss) there. "
                "Or let every batch have the weight 1: pass loss_unit='batch', give batching "
                "batch_size and drop_last, and leave gradient_accumulation_steps at 1."
            )

    def _terms_with_edited_labels(self, batch: Any, weights: BatchWeights) -> list[str]:
        """Return the names of the terms whose count of labels has changed since it was weighted."""
        if not self._label_editing_method or weights.is_filler:
            return []
        counts = self._loss.label_counts_in(batch)
        # A count may be a sum of floats, which may round differently on the device.
        return [
            name
            for name, count in counts.items()
            if not math.isclose(float(count), float(weights.batch.counts[name]), rel_tol=1e-5)
        ]

    def _refuse_label_edits(self, edited_terms: list[str], terms: dict[str, torch.Tensor]) -> None:
        """Raise `PlanError` unless each term with edited labels divides by `num_items_in_batch`.

        That count is from before the edit, as the weights are, so such a term is still right.
        """
        if not all(isinstance(terms[name], TracedCount) for name in edited_terms):
            raise PlanError(
                f"{self._label_editing_method} changes how many labels a batch has. The loss is a "
                "mean over those, and they were counted before, for the whole step. Make that "
                "change in the collator, or in get_batch_samples."
            )


class _LossGuard:
    """Refuses a user's forward hook that changes the loss of a library's model.

    Its two methods are forward hooks too. One runs before the user's hooks, and one after them.
    """

    _loss: torch.Tensor | None = None  # as the model itself has returned it
    _writes = 0  # to that loss, by then

    def before_users_hooks(self, model: torch.nn.Module, _: Any, output: Any) -> None:
        """Remember the loss that the model has computed."""
        self._loss = _loss_in(output)
        if self._loss is not None:
            self._writes = _writes_to(self._loss)

    def after_users_hooks(self, model: torch.nn.Module, _: Any, output: Any) -> None:
        """Raise `PlanError` if the loss has been replaced, or changed in place."""
        original = self._loss
        self._loss = None  # so that its graph can be freed
        loss = _loss_in(output)
        if loss is None:
            return
        if loss is not original or _writes_to(loss) != self._writes:
            raise PlanError(
                f"A forward hook changes the loss of {type(model).__name__}, and evenbatch must "
                "know what the new loss is a mean over. Pass the trainer one of these as "
                f"loss_unit:\n{UNIT_CHOICES}"
            )


def _writes_to(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place, by torch's own count."""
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
        subject = "The loss" if name == WHOLE else f"The term {name!r}"
        raise PlanError(
            f"{subject} has a cross-entropy with class "
            "weights. torch divides that by the sum of its labels' weights, so that sum is its "
            "unit. With those weights as `weight`, give this in loss_unit:\n"
            f"  {CLASS_WEIGHTS_UNIT}"
        )
