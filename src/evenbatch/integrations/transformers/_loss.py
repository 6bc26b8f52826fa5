"""Know what a trainer's loss is a mean over, or ask the user for `loss_unit`.

This is the first layer of `EvenBatchTrainer`. `_authors` tells it whose code computes the loss, and
`_library_losses` has the rules for transformers' models. The result is a `Loss`.

- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- mixed loss: one that adds up terms with different units, and returns only their sum.
- `BATCH`: the unit of a loss that compares a batch's samples with each other.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from ...support import PlanError
from .._patching import nothing
from . import _authors, _library_losses, _parents
from ._units import BATCH, UNIT_CHOICES, WHOLE, Count, Loss, copy_of
from ._weights import as_whole_step, counting_on_this_rank

# The attributes of a trainer that hold its data, which is large, and which no loss changes.
_DATASETS = ("train_dataset", "eval_dataset")


class LossTrainer(Trainer):
    """A Trainer that can say what its loss is a mean over.

    A subclass for a library's trainer lists that in `_known_parents`, and overrides `_known_loss`.
    """

    _batching: dict[str, Any]
    _loss_from_argument: Loss | None  # as `loss_unit` describes it
    _loss_in_run: Loss | None = None  # a run wraps `compute_loss`, which then looks like a user's
    _known_parents: tuple[type, ...] = ()
    _LOSS_METHODS: tuple[str, ...] = ("compute_loss",)

    def _described_loss(self) -> Loss:
        """Return the loss's terms and units, or raise `PlanError` to ask the user for them.

        The user's `loss_unit` comes first, and then our rule for a library's loss. Two kinds of
        `loss_unit` are refused, since they would weight a term wrongly: a single unit for a mixed
        loss, and any where our rule splits the loss into terms. The unit "batch" is allowed in both
        cases, since it weights all batches alike, as the stock Trainer does.
        """
        if self._loss_in_run is not None:
            return self._loss_in_run
        from_argument = self._loss_from_argument
        code_name = self._users_loss_code()
        is_by_batch = from_argument is not None and BATCH in from_argument.units.values()
        has_unit_for_each_term = from_argument is not None and from_argument.has_terms
        mixed_loss = self._mixed_loss_name()
        if mixed_loss and not (is_by_batch or has_unit_for_each_term):
            raise _library_losses.mixed_terms_error(mixed_loss)
        from_rule = None if code_name else self._known_loss()  # no rule holds for user's code
        if from_argument and from_rule and from_rule.has_terms and not is_by_batch:
            raise PlanError(
                f"This loss has the terms {list(from_rule.units)}, each with a unit of its own, "
                "which evenbatch knows. Remove loss_unit."
            )
        loss = from_argument or from_rule
        if loss is None:
            raise PlanError(self._request_for_unit(code_name))
        return loss

    def _needs_loss_unit(self) -> bool:
        """Return whether a `loss_unit` is all that is missing to describe the loss."""
        if self._loss_from_argument or self._mixed_loss_name():
            return False
        return bool(self._users_loss_code()) or self._known_loss() is None

    def _request_for_unit(self, code_name: str | None) -> str:
        """Return the message that asks the user for `loss_unit`."""
        if code_name:
            cause = f"{code_name} computes the loss"
        else:
            cause = f"There is no rule for {type(_authors.inner_model(self)).__name__}'s loss"
        hint = "A loss that divides by num_items_in_batch is a mean over labels."
        if in_batch_loss := _parents.loss_that_compares_samples(self):
            hint = f"{in_batch_loss} compares a batch's samples, so its unit is 'batch'."
        if ready := _parents.ready_class_for(self, self._known_parents):
            hint = f"Or inherit from {ready}, which knows TRL's loss and weights its figures too."
        return (
            f"{cause}, and evenbatch must know what that is a mean over, to weight batches that "
            f"differ in size. Pass the trainer one of these as loss_unit:\n{UNIT_CHOICES}\n"
            f"{hint} If in doubt, call trainer.check_loss(): it tries a few batches, and names "
            "one that fits."
        )

    def _users_loss_code(self) -> str | None:
        """Return the name of the user's code that computes the loss, or None if a library does."""
        for method in self._LOSS_METHODS:
            if override := _authors.users_override(self, method, self._known_parents):
                return override
        if callable(self.compute_loss_func):  # TRL may put a text there, as a flag
            return "compute_loss_func"
        if self.label_smoother is not None and type(self.label_smoother) is not LabelSmoother:
            return "The trainer's label_smoother"
        if self._known_parents or self.label_smoother is not None:
            return None  # the trainer computes the loss, so the model's own does not matter
        return self._users_loss_code_in_model()

    def _users_loss_code_in_model(self) -> str | None:
        """Return the name of the user's code that computes the loss which the model returns."""
        for model in _authors.wrappers_and_model(self):
            if code_name := _authors.users_code_in(model):
                return code_name
        return None

    def _mixed_loss_name(self) -> str | None:
        """Return the name of a library's loss that no single unit fits, or None for any other.

        Such a loss adds up means over different things, and returns only their sum.
        """
        if parent := _parents.parent_with_mixed_terms(self, self._known_parents):
            return parent
        if self._known_parents or self.label_smoother is not None or self._users_loss_code():
            return None  # the model's own loss is not the one that is used
        model = _authors.inner_model(self)
        model_class = _authors.library_class_of(model)
        if model_class and _library_losses.has_mixed_terms(model_class, model.config):
            return model_class.__name__
        return None

    def _known_loss(self) -> Loss | None:
        """Return the loss by our rule for the library that computes it, or None without a rule."""
        if self.label_smoother is not None:
            return _library_losses.smoothed_loss(_authors.inner_model(self))
        return self._loss_of_model()

    def _loss_of_model(self) -> Loss | None:
        """Return the loss that a library's model computes. None if it has no rule."""
        model = _authors.inner_model(self)
        prompt = _authors.prompt_config_of(self)
        model_class = _authors.library_class_of(model)
        # PEFT's context-aware prompt tuning has a loss of its own.
        if model_class is None or (prompt is not None and prompt.peft_type == "CPT"):
            return None
        return _library_losses.loss_of_model(
            model_class, model.config, _authors.has_prompt_in_rows(self)
        )

    def _in_batch_loss_name(self, loss: Loss) -> str | None:
        """Return the name of a loss that compares a batch's samples, or None for any other."""
        if in_batch_loss := _parents.loss_that_compares_samples(self):
            return in_batch_loss
        if BATCH not in loss.units.values():
            return None
        if loss.is_from_loss_unit:
            return "A loss whose unit is 'batch'"
        return f"The loss of {type(_authors.inner_model(self)).__name__}"

    def _num_items_in(self, batch: Any) -> Count | None:
        """Return the Trainer's `num_items_in_batch` for a step of this batch alone."""
        arguments: list[Any] = [iter([batch]), 1]  # the batches, and how many to take
        if "device" in Trainer.get_batch_samples.__code__.co_varnames:  # from transformers 4.50
            arguments.append(self.args.device)
        with counting_on_this_rank(self):
            _, num_items = Trainer.get_batch_samples(self, *arguments)
        return num_items

    def _terms_without_training(
        self, batch: Any, num_items: Count | None = None, loss: Loss | None = None
    ) -> dict[str, Any]:
        """Return the terms of the loss on a batch that is not trained on.

        Args:
            num_items: its `num_items_in_batch`, by default the batch's own.
            loss: what the terms must be. By default they are taken as they come.
        """
        compute_loss: Any = self.compute_loss
        batch = self._prepare_inputs(copy_of(batch))
        if num_items is None:
            num_items = self._num_items_in(batch)
        with as_whole_step(self), self.compute_loss_context_manager():  # type: ignore[no-untyped-call,unused-ignore]
            if loss is not None:
                terms, _ = loss.computed(
                    compute_loss, self.model, batch, num_items_in_batch=num_items
                )
                return terms
            result = compute_loss(self.model, batch, num_items_in_batch=num_items)
        return dict(result) if isinstance(result, Mapping) else {WHOLE: result}

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Return a context in which the loss reaches neither the log nor the trainer's figures.

        The loss works on copies of the trainer's lists and dicts, and what it assigns is undone.
        """
        before = dict(vars(self))
        copies = {name: _copy_of_containers(before[name]) for name in before.keys() - _DATASETS}
        vars(self).update(copies, log=nothing)
        try:
            yield
        finally:
            vars(self).clear()
            vars(self).update(before)


def _copy_of_containers(value: Any) -> Any:
    """Copy nested lists and dicts, and leave all else in them as it is."""
    if type(value) in (list, set, collections.deque):
        return copy.copy(value)
    if type(value) not in (dict, collections.defaultdict, collections.Counter):
        return value
    copied = copy.copy(value)
    for key in value:
        copied[key] = _copy_of_containers(value[key])
    return copied
