"""Describe a loss by its terms, and each term by its unit: what it is a mean over.

A batch's loss must weigh as much as that batch's share of the step's units. This module says what
a unit can be, and counts one in a batch. `_loss` chooses a trainer's `Loss`, and `_weights` turns
the counts into weights.

- term: one summand of a loss.
- size: a number that a sample was planned by, such as its tokens. A sample may have several.
- `PLAIN`: the name of a size, or of a cap, that the user has given without a name.
"""

import contextlib
import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...padding import IGNORED
from ...planning import PLAIN
from ...support import PlanError

SAMPLES, LABELS, SHIFTED_LABELS = "samples", "labels", "shifted_labels"
SUM, BATCH = "sum", "batch"
LABEL_UNITS = (LABELS, SHIFTED_LABELS)
WHOLE = ""
"""The name of the only term of a loss that is not returned in terms."""

Batch = Mapping[str, Any]
Sizes = Mapping[str, Sequence[int]]
"""The sizes of a batch's samples, by name."""
Count = torch.Tensor | float
Unit = str | Callable[[Batch], Any]
"""One of the five names above, the name of a size, or a function that counts in a batch."""

UNIT_CHOICES = """\
  "samples"         a mean over the batch's samples
  "labels"          a mean over the labels that are not -100
  "shifted_labels"  the same without each row's first, as in predicting the next token
  "size"            a mean over the sizes that the batches are planned on, or give one's name
  "sum"             a sum, which divides by nothing
  "batch"           it compares a batch's samples with each other; this needs batch_size
  lambda batch: batch["w"].sum()            a function that gives what the loss divides by
  {"intent": "samples", "slots": "labels"}  a unit for each term; return the terms as a dict"""


@dataclasses.dataclass(frozen=True)
class Loss:
    """What a trainer's loss consists of.

    Attributes:
        units: the unit of each term, by the term's name.
        is_from_loss_unit: the user has given the units, in the argument `loss_unit`. Otherwise the
            loss is a library's, and they come from our rule for it.
        split: for a model that returns only the sum of its terms. It gets that sum, the model's
            outputs and the batch, and returns the terms.
    """

    units: Mapping[str, Unit]
    is_from_loss_unit: bool = False
    split: Callable[[torch.Tensor, Any, Batch], dict[str, torch.Tensor]] | None = None

    @classmethod
    def of(cls, unit: Unit) -> "Loss":
        """Describe a known loss that has one term."""
        return cls({WHOLE: unit})

    @classmethod
    def from_loss_unit(cls, loss_unit: Any) -> "Loss":
        """Describe a loss by the user's `loss_unit`, or raise `PlanError` if that cannot be one."""
        has_terms = isinstance(loss_unit, Mapping)
        units = dict(loss_unit) if has_terms else {WHOLE: loss_unit}
        are_named = not has_terms or all(isinstance(name, str) and name for name in units)
        are_units = all(isinstance(unit, str) or callable(unit) for unit in units.values())
        if not (units and are_named and are_units):
            raise PlanError(f"loss_unit must be one of these, not {loss_unit!r}:\n{UNIT_CHOICES}")
        return cls(units, is_from_loss_unit=True)

    @property
    def has_terms(self) -> bool:
        """Whether the loss comes as a dict of terms."""
        return WHOLE not in self.units

    @property
    def needs_sizes(self) -> bool:
        """Whether a term is a mean over one of the samples' sizes."""
        other_units = (SAMPLES, *LABEL_UNITS, SUM, BATCH)
        return any(
            isinstance(unit, str) and unit not in other_units for unit in self.units.values()
        )

    def computed(
        self, compute_loss: Callable[..., Any], model: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[dict[str, torch.Tensor], tuple[Any, ...]]:
        """Call the trainer's `compute_loss` once, and return the loss's terms by name.

        The second result holds the model's outputs if the caller has asked for them by
        `return_outputs`, and is empty otherwise.
        """
        if self.split is None:
            result = compute_loss(model, batch, *args, **kwargs)
            loss, *outputs = result if isinstance(result, tuple) else (result,)
            return self._terms_in(loss), tuple(outputs)
        # To split the loss, we need the outputs even if the caller does not. The argument after the
        # batch is `return_outputs`, which may have come by position or by name.
        wants_outputs = args[0] if args else kwargs.pop("return_outputs", False)
        loss, model_outputs = compute_loss(model, batch, True, *args[1:], **kwargs)
        terms = self.split(loss, model_outputs, batch)
        if wants_outputs:
            return terms, (model_outputs,)
        return terms, ()

    def _terms_in(self, loss: Any) -> dict[str, torch.Tensor]:
        """Return the terms of what `compute_loss` gave, after checking that each has a unit."""
        terms = dict(loss) if isinstance(loss, Mapping) else {WHOLE: loss}
        if terms.keys() == self.units.keys():
            # A term that does not apply to a batch may be a plain 0.
            return {name: torch.as_tensor(terms[name]) for name in self.units}
        if not self.has_terms:
            example = dict.fromkeys(terms, SAMPLES)
            raise PlanError(
                f"compute_loss returns the terms {list(terms)}, so loss_unit must be a dict with a "
                f"unit for each, such as {example}."
            )
        returned = f"the terms {list(terms)}" if isinstance(loss, Mapping) else "a single loss"
        raise PlanError(
            f"loss_unit has the terms {list(self.units)}, but compute_loss returns {returned}. Let "
            "it return a dict of exactly those in place of the loss, for every batch. A term that "
            "does not apply to a batch can be 0."
        )

    def counts_in(self, batch: Batch, sizes: Sizes) -> dict[str, Count]:
        """Return how many of each term's unit a batch holds."""
        return {name: count_in(unit, batch, sizes) for name, unit in self.units.items()}

    def label_counts_in(self, batch: Batch) -> dict[str, Count]:
        """Return the counts of the terms whose unit is read from the batch: labels, or a function.

        Unlike a count of samples or sizes, these change if the user's code edits the batch. A term
        that can no longer be counted, since its entry was taken out, is left out.
        """
        counts = {}
        for name, unit in self.units.items():
            if callable(unit) or (unit in LABEL_UNITS and "labels" in batch):
                with contextlib.suppress(KeyError, PlanError):
                    counts[name] = count_in(unit, batch, {})
        return counts


def count_in(unit: Unit, batch: Batch, sizes: Sizes) -> Count:
    """Return how many of a unit a batch holds. What is counted on a device stays there."""
    if callable(unit):
        return _counted_by(unit, batch)
    if unit in LABEL_UNITS:
        return (labels_in(batch, unit) != IGNORED).sum()
    if unit == BATCH:  # all batches count equally
        return 1
    if unit in (SAMPLES, SUM):  # each list of sizes has one entry for each sample
        return len(next(iter(sizes.values())))
    if unit == PLAIN and len(sizes) == 1:
        return sum(next(iter(sizes.values())))
    if unit not in sizes:
        raise PlanError(
            f"loss_unit must be one of these, not {unit!r}. The sizes are {list(sizes)}.\n"
            f"{UNIT_CHOICES}"
        )
    return sum(sizes[unit])


def labels_in(batch: Batch, unit: str = LABELS) -> torch.Tensor:
    """Return the labels that a loss is over. A causal model predicts all but each row's first."""
    if unit == SHIFTED_LABELS and batch.get("shift_labels") is not None:
        return torch.as_tensor(batch["shift_labels"])
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor):
        raise PlanError(
            f"The loss is a mean over labels, but a batch has no tensor 'labels' among "
            f"{list(batch)}. Let the collator make one. If they have another name, pass "
            "loss_unit=lambda batch: (batch[NAME] != -100).sum()."
        )
    return labels[..., 1:] if unit == SHIFTED_LABELS else labels


def _counted_by(function: Callable[[Batch], Any], batch: Batch) -> Count:
    """Call a unit that is a function, and check that it gives one number."""
    try:
        count = function(copy_of(batch))
    except KeyError as error:
        raise PlanError(
            f"To count what the loss is a mean over, a batch needs {error}, and it has "
            f"{list(batch)}. If that is a column of the dataset, pass remove_unused_columns=False, "
            "and let the collator keep it."
        ) from error
    if isinstance(count, torch.Tensor) and count.numel() == 1:
        return count.detach().reshape(())
    if isinstance(count, numbers.Real):
        return float(count)
    raise PlanError(
        "A function in loss_unit must return one number for the whole batch, and this one returns "
        f"{count!r:.80}. Add .sum() to it."
    )


def copy_of(batch: Any) -> Any:
    """Return a shallow copy of a batch, for code that may take entries out of it."""
    return copy.copy(batch) if isinstance(batch, Mapping) else batch


class TracedCount(torch.Tensor):
    """A count that marks its results: all that is computed from it is a `TracedCount` too.

    Handed to a loss as `num_items_in_batch`, it tells whether that loss divides by it. No signature
    tells that, since most models accept the count and many ignore it.
    """

    @classmethod
    def of(cls, value: Any) -> Any:
        """Return a plain tensor as a `TracedCount`. A `DTensor` or a number stays as it is."""
        return value.as_subclass(cls) if type(value) is torch.Tensor else value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run any torch function that gets such a count, and mark its result."""
        with torch._C.DisableTorchFunctionSubclass():
            return cls.of(func(*args, **(kwargs or {})))


def untraced(terms: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the terms of a loss as plain tensors."""
    return {
        name: term.as_subclass(torch.Tensor) if isinstance(term, TracedCount) else term
        for name, term in terms.items()
    }
