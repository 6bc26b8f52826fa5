"""Know a trainer's loss, or ask the user: the first layer of `EvenBatchTrainer`."""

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
from ._units import BATCH, CHOICES, WHOLE, Count, Loss, copy_of
from ._weights import as_whole_step, counting_alone

# The attributes of a trainer that hold its data, which is large, and which no loss changes.
_DATASETS = ("train_dataset", "eval_dataset")


class LossTrainer(Trainer):
    """Says what its loss is a mean over.

    A subclass for a library's trainer lists that in `_known_parents`, and overrides `_known_loss`.
    """

    _batching: dict[str, Any]
    _stated_loss: Loss | None
    _loss_in_run: Loss | None = None  # a run wraps `compute_loss`, which then looks like a user's
    _known_parents: tuple[type, ...] = ()
    _LOSS_METHODS: tuple[str, ...] = ("compute_loss",)

    def _described_loss(self) -> Loss:
        """Return the loss's terms and units, or raise `PlanError` to ask the user for them."""
        if self._loss_in_run is not None:
            return self._loss_in_run
        stated, code_name = self._stated_loss, self._users_loss_code()
        is_by_batch = stated is not None and BATCH in stated.units.values()
        if (mixed_loss := self._mixed_loss_name()) and not (
            is_by_batch or (stated and stated.has_terms)
        ):
            raise _library_losses.mixed_terms_error(mixed_loss)
        known = None if code_name else self._known_loss()
        if stated and known and known.has_terms and not is_by_batch:
            raise PlanError(
                f"This loss has the terms {list(known.units)}, each with a unit of its own, which "
                "evenbatch knows. Remove loss_unit."
            )
        if (loss := stated or known) is None:
            raise PlanError(self._request_for_unit(code_name))
        return loss

    def _needs_loss_unit(self) -> bool:
        """Return whether a `loss_unit` is all that is missing to describe the loss."""
        if self._stated_loss or self._mixed_loss_name():
            return False
        return bool(self._users_loss_code()) or self._known_loss() is None

    def _request_for_unit(self, code_name: str | None) -> str:
        """Return the message that asks the user for `loss_unit`."""
        name = type(_authors.inner_model(self)).__name__
        fact = (
            f"{code_name} computes the loss" if code_name else f"There is no rule for {name}'s loss"
        )
        hint = "A loss that divides by num_items_in_batch is a mean over labels."
        if in_batch_loss := _parents.loss_that_compares_samples(self):
            hint = f"{in_batch_loss} compares a batch's samples, so its unit is 'batch'."
        if ready := _parents.ready_class_for(self, self._known_parents):
            hint = f"Or inherit from {ready}, which knows TRL's loss and weights its figures too."
        return (
            f"{fact}, and evenbatch must know what that is a mean over, to weight batches that "
            f"differ in size. Pass the trainer one of these as loss_unit:\n{CHOICES}\n{hint} If in "
            "doubt, call trainer.check_loss(): it tries a few batches, and names one that fits."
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
            return None  # the model gives only logits
        return self._users_loss_code_in_model()

    def _users_loss_code_in_model(self) -> str | None:
        """Return the name of the user's code that computes the loss which the model returns."""
        return next(
            filter(None, map(_authors.users_code_in, _authors.wrappers_and_model(self))), None
        )

    def _mixed_loss_name(self) -> str | None:
        """Return the name of a library's loss that adds up terms which cannot be parted."""
        if parent := _parents.parent_with_mixed_terms(self, self._known_parents):
            return parent
        if self._known_parents or self.label_smoother is not None or self._users_loss_code():
            return None
        model = _authors.inner_model(self)
        kind = _authors.library_class_of(model)
        return (
            kind.__name__ if kind and _library_losses.has_mixed_terms(kind, model.config) else None
        )

    def _known_loss(self) -> Loss | None:
        """Return the loss, given that no code of the user's computes it. None if it has no rule."""
        if self.label_smoother is not None:
            return _library_losses.smoothed_loss(_authors.inner_model(self))
        return self._loss_of_model()

    def _loss_of_model(self) -> Loss | None:
        """Return the loss that a library's model computes. None if it has no rule."""
        model, prompt = _authors.inner_model(self), _authors.prompt_config_of(self)
        kind = _authors.library_class_of(model)
        # PEFT's context-aware prompt tuning has a loss of its own.
        if kind is None or (prompt is not None and prompt.peft_type == "CPT"):
            return None
        return _library_losses.loss_of_model(kind, model.config, _authors.has_prompt_in_rows(self))

    def _in_batch_loss_name(self, loss: Loss) -> str | None:
        """Return the name of a loss that needs batches of one count, or None for any other."""
        if in_batch_loss := _parents.loss_that_compares_samples(self):
            return in_batch_loss
        if BATCH not in loss.units.values():
            return None
        model = type(_authors.inner_model(self)).__name__
        return "A loss whose unit is 'batch'" if loss.is_stated else f"The loss of {model}"

    def _items_in(self, batch: Any) -> Count | None:
        """Return the Trainer's `num_items_in_batch` for a step of this batch alone."""
        arguments: list[Any] = [iter([batch]), 1]
        if "device" in Trainer.get_batch_samples.__code__.co_varnames:  # from transformers 4.50
            arguments.append(self.args.device)
        with counting_alone(self):
            count: Count | None = Trainer.get_batch_samples(self, *arguments)[1]
        return count

    def _terms_without_training(
        self, batch: Any, items: Count | None = None, loss: Loss | None = None
    ) -> dict[str, Any]:
        """Return the terms of the loss on a batch that is not trained on.

        Args:
            items: its `num_items_in_batch`, by default the batch's own.
            loss: what the terms must be. By default they are taken as they come.
        """
        compute_loss: Any = self.compute_loss
        batch = self._prepare_inputs(copy_of(batch))
        items = self._items_in(batch) if items is None else items
        with as_whole_step(self), self.compute_loss_context_manager():  # type: ignore[no-untyped-call,unused-ignore]
            if loss is not None:
                terms, _ = loss.computed(compute_loss, self.model, batch, num_items_in_batch=items)
                return terms
            result = compute_loss(self.model, batch, num_items_in_batch=items)
        return dict(result) if isinstance(result, Mapping) else {WHOLE: result}

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Let the loss run without reaching the log, or any figures that the trainer keeps.

        It works on copies of the trainer's lists and dicts, and what it assigns is taken back.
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
