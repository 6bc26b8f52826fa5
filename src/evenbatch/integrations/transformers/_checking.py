"""`check_loss`: see whether a batch's gradient is the same whole and cut in two.

This is the only place that runs a loss to learn about it, and it runs only when the user asks.
It weights the two parts as training would. Under the right unit, they then add up to the whole.
Otherwise it tries the usual units, to name one that fits. `EvenBatchTrainer.check_loss` calls it.

- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- `WHOLE`: the name of the only term of a loss that is not split into terms.
- group: a few samples that are tried together. A cut has them as one batch, and as two.
- cap: the limit on a batch's total size, such as `max_total` tokens.
- `PLAIN`: the name of a size, or of a cap, that the user has given without a name.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...padding import IGNORED
from ...planning import PLAIN, Options, ceil_div
from ...support import PlanError, modes_kept
from ..accelerate._prepare import on_device
from ._authors import wrappers_and_model
from ._collators import Collate, has_rows
from ._loaders import TrainerLoader
from ._loss_graph import CLASS_WEIGHTS_UNIT, has_class_weights
from ._units import (
    LABELS,
    SAMPLES,
    SHIFTED_LABELS,
    SUM,
    WHOLE,
    Batch,
    Count,
    Loss,
    Sizes,
    Unit,
    count_in,
)
from ._weights import CountedBatch, weights_of_step

# So much of an epoch is read, as far as it has it.
_MIN_BATCHES = 8
_MIN_SAMPLES = 128
# A group is a few samples that are tried as one batch and as two.
_MAX_GROUPS = 8
_MAX_GROUP_SAMPLES = 12
_ENTRIES = 1024  # of each parameter's gradient that are compared, to save memory
# How far the two gradients may differ, as a share of the whole one.
_TOLERANCE_IN_32_BITS = 2e-3
_TOLERANCE_IN_16_BITS = 5e-2

Gradients = dict[str, torch.Tensor]
"""Some entries of the gradient of each term."""
TermsOf = Callable[[Batch, Count | None], dict[str, torch.Tensor]]
"""Computes the loss's terms on a batch, with this `num_items_in_batch` or else the batch's own."""


class _Sample(NamedTuple):
    """A sample, and the sizes that its batch was planned with."""

    data: Any
    planned_sizes: dict[str, int]


class _Collated(NamedTuple):
    """A batch on the device, and its samples' sizes."""

    batch: Batch
    sizes: Sizes


class _Cut(NamedTuple):
    """Some samples as one batch, and the same as two."""

    whole: _Collated
    parts: list[_Collated]


@dataclasses.dataclass
class LossCheck:
    """One call of `check_loss`.

    Attributes:
        terms_of: computes the loss's terms on a batch.
        num_items_in: gives the Trainer's `num_items_in_batch` for a batch alone.
        keeps_batches: samples of different batches must not be collated together.
    """

    trainer: Any
    loader: TrainerLoader
    collate: Collate
    terms_of: TermsOf
    num_items_in: Callable[[Batch], Count | None]
    keeps_batches: bool

    def run(self, loss: Loss | None) -> None:
        """Raise `PlanError` unless `loss` has the right units. The error names those that fit.

        A group's two parts are collated anew, as smaller batches in training would be. If the
        collator is random, they are rows of the whole batch instead.

        `loss` is None if the user has given no unit yet. Then this always raises.
        """
        groups = _groups(self._some_batches(), self.loader.source.options, self.keeps_batches)
        wholes = [self._collated(group) for group in groups]
        # A collator that masks at random would give the parts other labels than the whole.
        is_random = not all(
            _are_equal(whole.batch, self._collated(group).batch)
            for whole, group in zip(wholes, groups, strict=True)
        )
        by_rows = [_cut_by_rows(whole) for whole in wholes]
        can_cut_by_rows = all(by_rows)
        cuts_by_rows = [cut for cut in by_rows if cut]
        if not is_random:
            cuts = [self._cut(group) for group in groups]
        elif can_cut_by_rows:
            cuts = cuts_by_rows
        else:
            raise PlanError(
                "The collator draws random numbers, and its batches have no row for each sample, "
                "so none can be cut. For this check, give the trainer a collator that draws none."
            )
        with self._repeatable(cuts[0].whole.batch):
            error = self._error_of(loss, cuts) if loss else None
            if error is not None and error <= self._tolerance:
                return  # the units are right
            advice = self._advice(cuts)
            # Parts that were collated anew have their own padding, which may be the real cause.
            if loss and can_cut_by_rows and not is_random:
                advice = self._advice_on_padding(loss, cuts_by_rows) or advice
        problem = "The loss needs a loss_unit."
        if error is not None:
            problem = f"The gradient of a batch changes by {error:.1%} when it is cut in two."
        raise PlanError(f"{problem} {advice}")

    def _some_batches(self) -> list[list[_Sample]]:
        """Return the samples of the first few batches."""
        batches: list[list[_Sample]] = []
        for samples, info in self.loader.source.look(collate_fn=list):  # moves no position
            if not info.filler:
                # From a list for each size's name to a dict for each sample.
                sizes = [
                    dict(zip(info.sizes, of_sample, strict=True))
                    for of_sample in zip(*info.sizes.values(), strict=True)
                ]
                batches.append([*map(_Sample, samples, sizes)])
            if len(batches) >= _MIN_BATCHES and sum(map(len, batches)) >= _MIN_SAMPLES:
                break
        return batches

    def _collated(self, samples: list[_Sample]) -> _Collated:
        """Collate the samples as one batch, and move that to the device."""
        # Some collators edit the samples that they are given.
        copies = [dict(each.data) if isinstance(each.data, dict) else each.data for each in samples]
        batch = on_device(self.trainer.accelerator, self.collate(copies))
        return _Collated(batch, self.loader.virtual.taken_from(_sizes_of(samples)))

    def _cut(self, samples: list[_Sample]) -> _Cut:
        """Collate the samples as one batch, and as two."""
        parts = [self._collated(samples[part]) for part in _two_parts(len(samples))]
        return _Cut(self._collated(samples), parts)

    @contextlib.contextmanager
    def _repeatable(self, batch: Batch) -> Iterator[None]:
        """Turn dropout off, and raise `PlanError` if `batch` still gives differing gradients."""
        model = self.trainer.model
        with modes_kept([model]), torch.enable_grad():
            model.eval()
            # A loss may add a term only if `model.training`, so the outermost modules keep that on.
            for outer in (model, *wrappers_and_model(self.trainer)):
                outer.training = True
            if not self._repeats_on(batch):  # those modules draw random numbers themselves
                model.eval()
                if not self._repeats_on(batch):
                    raise PlanError(
                        "The loss draws random numbers, even in evaluation mode, so two gradients "
                        "of it cannot be compared. For this check, turn that noise off."
                    )
            yield

    def _repeats_on(self, batch: Batch) -> bool:
        """Return whether two runs on the same batch give the same gradient."""
        first, second = self._gradients(batch), self._gradients(batch)
        # Noise may take up only half of the tolerance, or it could pass for a wrong unit.
        return all(_error(first[name], second[name]) <= self._tolerance / 2 for name in first)

    @functools.cached_property
    def _parameters(self) -> list[torch.Tensor]:
        """The model's parameters that are trained."""
        return [each for each in self.trainer.model.parameters() if each.requires_grad]

    @functools.cached_property
    def _tolerance(self) -> float:
        """How far two gradients may differ, at the precision that the model runs in."""
        # `element_size` is in bytes.
        has_16_bits = any(each.element_size() < 4 for each in self._parameters)
        # Accelerate leaves this attribute on a model that it has put under autocast.
        is_cast = any(
            "_original_forward" in vars(layer) for layer in wrappers_and_model(self.trainer)
        )
        return _TOLERANCE_IN_16_BITS if has_16_bits or is_cast else _TOLERANCE_IN_32_BITS

    def _gradients(self, batch: Batch, num_items: Count | None = None) -> Gradients:
        """Return evenly spaced entries of each term's gradient."""
        by_term = {}
        for name, term in self.terms_of(batch, num_items).items():
            gradients: Any = [None] * len(self._parameters)
            if getattr(term, "requires_grad", False):
                gradients = torch.autograd.grad(
                    term.sum(), self._parameters, retain_graph=True, allow_unused=True
                )
            pairs = zip(self._parameters, gradients, strict=True)
            by_term[name] = torch.cat([_some_entries(*pair) for pair in pairs])
        return by_term

    def _error_of(self, loss: Loss, cuts: list[_Cut]) -> float:
        """Return how far the parts, weighted as in training, are off the whole batch's gradient."""
        errors = [0.0]
        for whole, parts in cuts:
            counted = [
                CountedBatch(
                    loss.counts_in(*part),
                    _samples_in(part) / _samples_in(whole),
                    self.num_items_in(part.batch),
                )
                for part in parts
            ]
            num_items = self.num_items_in(whole.batch)
            weights = weights_of_step(loss, counted, num_items, self.trainer.args.device)
            of_parts = [
                self._gradients(part.batch, of_part.num_items)
                for part, of_part in zip(parts, weights, strict=True)
            ]
            for name, expected in self._gradients(whole.batch).items():
                shares = [float(each.of_terms[name]) for each in weights]
                errors.append(
                    _error(expected, _weighted_sum([each[name] for each in of_parts], shares))
                )
        return max(errors)

    def _advice_on_padding(self, loss: Loss, cuts_by_rows: list[_Cut]) -> str | None:
        """Return advice if the loss is right where the parts keep the padding of the whole."""
        if self._error_of(loss, cuts_by_rows) > self._tolerance:
            return None
        return (
            "It does not change if both parts keep the batch's padding, so the loss depends on "
            "padding, with or without evenbatch. Leave the padded places out of it."
        )

    def _advice(self, cuts: list[_Cut]) -> str:
        """Name the unit that fits each term, or say what to do if none does."""
        of_wholes = [self._gradients(cut.whole.batch) for cut in cuts]
        of_parts = [[self._gradients(part.batch) for part in cut.parts] for cut in cuts]

        def error_under(unit: Unit, name: str) -> float:
            """Return the largest error of the term `name`, were this its unit."""
            errors = []
            for cut, whole, parts in zip(cuts, of_wholes, of_parts, strict=True):
                combined = _weighted_sum([part[name] for part in parts], _shares(unit, cut))
                errors.append(_error(whole[name], combined))
            return max(errors)

        candidates = _candidates(cuts[0].whole)
        fitting = {}
        for name, term in self.terms_of(cuts[0].whole.batch, None).items():
            errors = {text: error_under(unit, name) for text, unit in candidates.items()}
            # Of units that fit about equally well, take the first: the simplest are listed first.
            # "About" is up to twice the best error, plus a little in case that is 0. A unit
            # beyond the tolerance never fits.
            near_best = min(2 * min(errors.values()) + 1e-6, self._tolerance)
            fitting[name] = next((text for text in errors if errors[text] <= near_best), None)
            # No candidate counts class weights, so those are looked for in the loss's graph.
            if fitting[name] is None and torch.is_tensor(term) and has_class_weights(term):
                fitting[name] = CLASS_WEIGHTS_UNIT
        return _advice_in_words(fitting)


def _advice_in_words(fitting: Mapping[str, str | None]) -> str:
    """Say which `loss_unit` to pass, from the unit that fits each term as it would be typed."""
    if unfit := [name for name, text in fitting.items() if text is None]:
        subject = "it" if unfit == [WHOLE] else f"the terms {unfit}"
        return (
            f"No usual unit fits {subject}. If it adds up means over different things, return each "
            "as a term of a dict, and give loss_unit a unit for each. If it divides by something "
            "else, pass a function that counts that in a batch. If it compares a batch's samples "
            "with each other, its unit is 'batch'."
        )
    terms = ", ".join(f"{name!r}: {text}" for name, text in fitting.items())
    unit = fitting.get(WHOLE) or f"{{{terms}}}"
    note = ""
    if CLASS_WEIGHTS_UNIT in fitting.values():
        note = "\n`weight` stands for your class weights."
    return f"On the batches that were tried, this fits:\n  loss_unit={unit}{note}"


def _groups(
    batches: list[list[_Sample]], options: Options, keeps_batches: bool
) -> list[list[_Sample]]:
    """Return the samples of a few batches to try, each within the cap and from small to large.

    Planned batches may hold samples of one size, on which all units agree. So samples of different
    batches are mixed, unless `keeps_batches` forbids that. This raises `PlanError` if no group has
    two samples.
    """
    if keeps_batches:
        groups = [batch[:_MAX_GROUP_SAMPLES] for batch in batches]
    else:
        groups = []
        # Each batch's first sample, then each one's second, and so on.
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*batches))
        for sample in filter(None, interleaved):  # None is where a shorter batch has run out
            with_room = (group for group in groups if _fits([*group, sample], options))
            group = next(with_room, None)
            if group is None:
                groups.append([sample])
            else:
                group.append(sample)
    groups = [group for group in groups if len(group) > 1][:_MAX_GROUPS]
    if not groups:
        raise PlanError("No two samples fit into one batch, so none can be cut. Raise the cap.")
    return [sorted(group, key=lambda sample: [*sample.planned_sizes.values()]) for group in groups]


def _fits(samples: list[_Sample], options: Options) -> bool:
    """Return whether a batch of these samples needs no more memory than training's may."""
    planned_count = options.max_samples or options.batch_size or _MAX_GROUP_SAMPLES
    most_samples = min(max(planned_count, 2), _MAX_GROUP_SAMPLES)  # a cut needs two
    if len(samples) > most_samples:
        return False
    sizes = _sizes_of(samples)
    multiple = options.pad_to_multiple_of
    for name, cap in (options.max_total or {}).items():
        # A plain cap is for the only size, whatever that is called.
        lengths = sizes[name] if name in sizes else next(iter(sizes.values()))
        if options.padded:  # each row is as wide as the longest, rounded up to the multiple
            total = len(lengths) * ceil_div(max(lengths), multiple) * multiple
        else:
            total = sum(lengths)
        if total > cap:
            return False
    return True


def _sizes_of(samples: list[_Sample]) -> Sizes:
    """Return the samples' planned sizes, as one list for each size's name."""
    return {
        name: [each.planned_sizes[name] for each in samples] for name in samples[0].planned_sizes
    }


def _samples_in(collated: _Collated) -> int:
    """Return the number of samples in a batch."""
    return len(next(iter(collated.sizes.values())))


def _two_parts(samples: int) -> tuple[slice, slice]:
    """Return the smaller third of the samples, and the rest. Unequal parts tell units apart."""
    first = max(samples // 3, 1)  # neither part may be empty
    return slice(first), slice(first, None)


def _cut_by_rows(whole: _Collated) -> _Cut | None:
    """Cut a collated batch in two, or return None if it has no row for each sample."""
    if not has_rows(whole.batch, _samples_in(whole)):
        return None

    def rows_of(entry: Any, rows: slice) -> Any:
        """Return these rows of a list or tensor. A single value goes to both parts as it is."""
        return entry[rows] if isinstance(entry, list) or getattr(entry, "ndim", 0) > 0 else entry

    parts = [
        _Collated(
            {name: rows_of(entry, rows) for name, entry in whole.batch.items()},
            {name: sizes[rows] for name, sizes in whole.sizes.items()},
        )
        for rows in _two_parts(_samples_in(whole))
    ]
    return _Cut(whole, parts)


def _are_equal(first: Batch, second: Batch) -> bool:
    """Return whether two batches have the same tensors."""
    tensors = [name for name, entry in first.items() if isinstance(entry, torch.Tensor)]
    return all(torch.equal(first[name].nan_to_num(), second[name].nan_to_num()) for name in tensors)


def _candidates(collated: _Collated) -> dict[str, Unit]:
    """Return the units that a loss on such a batch may have, each under the text that gives it."""
    batch = collated.batch
    names = [SAMPLES]
    if isinstance(labels := batch.get("labels"), torch.Tensor):
        names.append(LABELS)
        if labels.ndim > 1:  # only a row of labels can be shifted
            names.append(SHIFTED_LABELS)
    names.append(SUM)
    if len(collated.sizes) == 1:
        names.append(PLAIN)
    else:
        names.extend(collated.sizes)
    candidates: dict[str, Unit] = {repr(name): name for name in names}
    for name, entry in batch.items():
        if isinstance(entry, torch.Tensor) and entry.ndim:
            candidates[f"lambda batch: batch[{name!r}].sum()"] = functools.partial(_sum_of, name)
            counted = functools.partial(_not_ignored, name)
            candidates[f"lambda batch: (batch[{name!r}] != -100).sum()"] = counted
    return candidates


def _sum_of(name: str, batch: Batch) -> Any:
    """Add up a batch's entry `name`, as a unit such as the sum of a mask does."""
    return batch[name].sum() if name in batch else 0


def _not_ignored(name: str, batch: Batch) -> Any:
    """Count the values of a batch's entry `name` that are not -100."""
    return (batch[name] != IGNORED).sum() if name in batch else 0


def _shares(unit: Unit, cut: _Cut) -> list[float]:
    """Return the weight that each part would have under this unit."""
    if unit == SUM:
        return [1.0] * len(cut.parts)
    counts = [float(count_in(unit, *part)) for part in cut.parts]
    return [count / (sum(counts) or 1) for count in counts]  # all 0 if no part has the unit


def _some_entries(parameter: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """Return evenly spaced entries of a parameter's gradient, or zeros if it has none."""
    stride = ceil_div(parameter.numel(), _ENTRIES)
    if stride % 2 == 0:  # an even stride may hit only a few columns of a matrix
        stride += 1
    if gradient is None:
        return torch.zeros(ceil_div(parameter.numel(), stride), dtype=torch.float64)
    return gradient.to_dense().flatten()[::stride].cpu().double()


def _weighted_sum(gradients: list[torch.Tensor], shares: list[float]) -> torch.Tensor:
    """Return the gradients' weighted sum. One of weight 0 is left out, since it may be NaN."""
    parts = (share * gradient for gradient, share in zip(gradients, shares, strict=True) if share)
    return sum(parts, torch.zeros_like(gradients[0]))


def _error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return how far two gradients differ, as a share of the first. NaN is infinitely far."""
    if not expected.isfinite().all():  # the whole batch has nothing to compare with
        return 0.0
    gap = float((actual - expected).norm().nan_to_num(torch.inf))
    if gap == 0:
        return 0.0
    return gap / (float(expected.norm()) or gap)  # against a gradient of 0, any gap is 100%
