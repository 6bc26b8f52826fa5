"""Find out what a loss is a mean over, by trying it on a few samples.

For two samples A and B, a mean over some unit gives loss(A, B) = w loss(A, A) + (1 − w) loss(B, B),
where w is A's share of that unit. The three batches have one shape, so that each sample's own loss
is the same in all of them, even in low precision.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..padding import IGNORED
from ..sizes import random_state_kept

SUM, SAMPLES, LABELS, SHIFTED_LABELS = "sum", "samples", "labels", "shifted_labels"
COUNTED = "counted"  # the loss divides by `num_items_in_batch`
_PAIRS = ((1, 3), (2, 4), (0, 2))  # among samples from small to large
_TOLERANCE = 0.02  # in w
_NOISE = 300  # rounding errors, below which two losses do not differ enough to tell anything

Batch = Mapping[str, Any]


class Trial(NamedTuple):
    """Collated batches of the samples at `first` and `second`."""

    first: int
    second: int
    alone: Batch
    first_twice: Batch
    second_twice: Batch
    both: Batch


@contextlib.contextmanager
def trying(model: Any) -> Iterator[None]:
    """Run the model without dropout or gradients, and leave no trace in it."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), random_state_kept():
            yield
    finally:
        for module, training in modes:
            module.training = training


def trials_of(samples: Sequence[Any], collate: Callable[[list[Any]], Batch]) -> list[Trial]:
    pairs = dict.fromkeys((a % len(samples), b % len(samples)) for a, b in _PAIRS)
    trials = []
    for first, second in pairs:
        a, b = samples[first], samples[second]
        both = _collated(collate, [a, b])
        if _is_rows(both):  # cut from one batch, since a collator may mask at random
            both = _with_fewer_labels(both)
            batches = [_rows(both, rows) for rows in ([0], [0, 0], [1, 1])]
        else:
            batches = [_collated(collate, some) for some in ([a], [a, a], [b, b])]
        trials.append(Trial(first, second, batches[0], batches[1], batches[2], both))
    return trials


def divides_by_count(trial: Trial, loss: Callable[[Batch, int], torch.Tensor]) -> bool:
    """Whether the loss uses the number of labels that the Trainer hands it."""
    few, many = (float(loss(trial.both, count)) for count in (10, 1000))
    return abs(few - many) > 0.1 * abs(few)


def unit_of(
    trials: list[Trial], loss: Callable[[Batch], torch.Tensor], sizes: Mapping[str, Sequence[int]]
) -> str | None:
    """What `loss` is a mean over, SUM, or None if that cannot be told. `sizes` are the samples'."""
    errors: dict[str, float] = {}
    open_question = False
    for trial in trials:
        results = [
            loss(batch)
            for batch in (trial.alone, trial.first_twice, trial.second_twice, trial.both)
        ]
        alone, first, second, both = map(float, results)
        if not all(map(torch.isfinite, results)) or not first:
            continue
        shares = _shares(trial, sizes)
        if abs(first - 2 * alone) < 0.1 * abs(first):
            shares = {SUM: 0.5}
        if abs(first - second) < _NOISE * torch.finfo(torch.float32).eps * abs(first):
            open_question |= len(set(shares.values())) > 1 and not _has_one_label_each(trial.both)
            errors = errors or dict.fromkeys(list(shares)[:1], -1.0)
            continue
        # A loss in low precision is itself rounded.
        slack = 2 * torch.finfo(results[0].dtype).eps * abs(first / (first - second))
        share = (both - second) / (first - second)
        known = {unit: error for unit, error in errors.items() if error >= 0}
        errors = {
            unit: known.get(unit, 0.0) + abs(share - expected)
            for unit, expected in shares.items()
            if abs(share - expected) < _TOLERANCE + slack and (unit in known or not known)
        }
        if not errors:
            return None
    if not errors or (open_question and min(errors.values()) < 0):
        return None
    return min(errors, key=errors.__getitem__)


def count_in(batch: Batch, unit: str) -> int:
    """The labels that are not ignored. A causal model predicts all but each row's first."""
    labels = batch["labels"][..., 1:] if unit == SHIFTED_LABELS else batch["labels"]
    if unit == SHIFTED_LABELS and "shift_labels" in batch:
        labels = batch["shift_labels"]
    return int((labels != IGNORED).sum())


def _shares(trial: Trial, sizes: Mapping[str, Sequence[int]]) -> dict[str, float]:
    """The first sample's share of each unit. Of units that tie, the first is preferred."""
    counts: dict[str, tuple[int, int]] = {}
    labels = trial.both.get("labels")
    if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
        for unit in (LABELS, SHIFTED_LABELS)[: labels.ndim]:
            counts[unit] = count_in(trial.first_twice, unit), count_in(trial.second_twice, unit)
    counts[SAMPLES] = 1, 1
    counts |= {name: (own[trial.first], own[trial.second]) for name, own in sizes.items()}
    return {unit: a / (a + b) for unit, (a, b) in counts.items() if a + b}


def _has_one_label_each(batch: Batch) -> bool:
    return getattr(batch.get("labels"), "ndim", None) == 1


def _collated(collate: Callable[[list[Any]], Batch], samples: list[Any]) -> Batch:
    with random_state_kept(collate):
        torch.default_generator.manual_seed(0)  # so that all ranks try the same
        # Some collators edit the samples that they are given.
        return dict(collate([dict(s) if isinstance(s, dict) else s for s in samples]))


def makes_rows(collate: Callable[[list[Any]], Batch], two_samples: list[Any]) -> bool:
    """Whether a collated batch has one row for each sample."""
    return _is_rows(_collated(collate, two_samples))


def _is_rows(batch: Batch) -> bool:
    parts = [
        part for part in batch.values() if hasattr(part, "__len__") and getattr(part, "ndim", 1) > 0
    ]
    return bool(parts) and all(isinstance(p, (torch.Tensor, list)) and len(p) == 2 for p in parts)


def _rows(batch: Batch, rows: list[int]) -> Batch:
    def some(part: Any) -> Any:
        if isinstance(part, list):
            return [part[row] for row in rows]
        return part[rows] if getattr(part, "ndim", 0) else part

    return {name: some(part) for name, part in batch.items()}


def _with_fewer_labels(batch: Batch) -> Batch:
    """Make sure that samples, labels and shifted labels would give the rows different shares."""
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return batch
    labels, valid = labels.clone(), labels != IGNORED
    if not valid.any():  # a masked language model, where nothing was masked
        if getattr(batch.get("input_ids"), "shape", None) != labels.shape:
            return batch
        labels[:, :2] = batch["input_ids"][:, :2]
    for row in labels:
        if (row == IGNORED).all():
            row[:2] = labels.max()
    counts = (labels != IGNORED).sum(dim=1)
    shaped_as_tokens = any(
        getattr(batch.get(name), "shape", None) == labels.shape
        for name in ("input_ids", "attention_mask")
    )
    if counts[0] == counts[1] and counts[0] > 2 and (shaped_as_tokens or not valid.all()):
        labels[0, (labels[0] != IGNORED).cumsum(0) > max(int(counts[0]) // 2, 2)] = IGNORED
    if shaped_as_tokens and labels[0, 0] == IGNORED:
        labels[0, 0] = labels[0].max()
    return {**batch, "labels": labels}
