"""Find out what a loss is a mean over, by trying it on a few samples.

For two samples A and B, a mean over some unit gives loss(A, B) = w loss(A, A) + (1 − w) loss(B, B),
where w is A's share of that unit. The three batches have one shape, so that each sample's own loss
is the same in all of them, even in low precision.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...padding import IGNORED
from ...sizes import random_state_kept
from ._precision import ExactTotals, at_least_float32

SUM, SAMPLES, LABELS, SHIFTED_LABELS = "sum", "samples", "labels", "shifted_labels"
UNITS = (SAMPLES, LABELS, SHIFTED_LABELS, SUM)  # that a user can name, beside the sizes
COUNTED = "counted"  # the loss divides by `num_items_in_batch`
_PAIRS = ((1, 3), (2, 4), (0, 2))  # among samples from small to large
_TOLERANCE = 0.02  # in w
_REAL_TOLERANCE = 0.01  # in the loss of a real batch
_MOST_CLASSES = 32  # that are tried
_NOISE = 300  # rounding errors, below which two losses do not differ enough to tell anything

Batch = Mapping[str, Any]
Loss = Callable[[Batch], torch.Tensor]


class Trial(NamedTuple):
    """Collated batches of the samples at `first` and `second`."""

    first: int
    second: int
    alone: Batch
    first_twice: Batch
    second_twice: Batch
    both: Batch


class Unit(NamedTuple):
    """What a loss is a mean over.

    Attributes:
        name: one of `UNITS`, `COUNTED`, or the name of a size.
        class_weights: what a label of each class counts for, if not 1.
    """

    name: str
    class_weights: torch.Tensor | None = None

    def count_in(self, batch: Batch, sizes: Mapping[str, Sequence[int]]) -> Any:
        """Return how much of this unit a batch holds. `sizes` are those of its samples.

        A count of labels is a tensor on their device, since reading it would wait for that device.
        """
        if self.name in (LABELS, SHIFTED_LABELS):
            labels = _labels_in(batch, self.name)
            counts = labels != IGNORED
            if self.class_weights is None:
                return counts.sum()
            return (self.class_weights.to(labels.device)[labels.long() * counts] * counts).sum()
        if self.name in sizes:
            return sum(sizes[self.name])
        return len(next(iter(sizes.values())))


class _Classes(TorchFunctionMode):
    """Watches a loss for a cross-entropy of a batch's labels.

    Attributes:
        count: the classes that it has. 0 if there was none.
        weights: its class weights, if it is a mean. torch divides such a loss by their sum.
    """

    def __init__(self, labels: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._labels = {IGNORED, *labels.flatten().tolist()}
        self.count = 0
        self.weights: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch passes these two their scores and targets by position, and all else by name.
        is_cross_entropy = func in (functional.cross_entropy, functional.nll_loss)
        if is_cross_entropy and _are_classes(args[1]) and args[0].ndim > 1:
            is_of_labels = self._labels.issuperset(args[1].flatten().tolist())
            self.count = args[0].shape[1] if is_of_labels else self.count
            if is_of_labels and kwargs["reduction"] == "mean" and kwargs["weight"] is not None:
                self.weights = at_least_float32(kwargs["weight"].detach())
        return func(*args, **kwargs)


def trials_of(samples: Sequence[Any], collate: Callable[[list[Any]], Batch]) -> list[Trial]:
    """Collate a few pairs of the samples, which are in order of size."""
    pairs = dict.fromkeys((a % len(samples), b % len(samples)) for a, b in _PAIRS)
    trials = []
    for first, second in pairs:
        a, b = samples[first], samples[second]
        both = _collated(collate, [a, b])
        if is_rows(both):  # cut from one batch, since a collator may mask at random
            trials.append(_cut_from(_with_fewer_labels(both), first, second))
        else:
            batches = [_collated(collate, some) for some in ([a], [a, a], [b, b])]
            trials.append(Trial(first, second, batches[0], batches[1], batches[2], both))
    return trials


def _cut_from(both: Batch, first: int, second: int) -> Trial:
    """Make a trial from a batch of two rows."""
    return Trial(first, second, _rows(both, [0]), _rows(both, [0, 0]), _rows(both, [1, 1]), both)


def _trials_of_classes(trial: Trial, classes: int) -> list[Trial]:
    """Return the trial again for each two neighbouring classes, with those as its labels.

    A few samples need not hold a rare class, and a loss may weight just that one.
    """
    labels = trial.both["labels"]
    is_vocabulary = labels.ndim > 1 and classes > _MOST_CLASSES
    if not classes or is_vocabulary or not is_rows(trial.both):
        return []
    tried = range(0, classes, -(-classes // _MOST_CLASSES))
    more = []
    for pair in itertools.pairwise(tried):
        new = labels.new_tensor(pair).reshape(2, *[1] * (labels.ndim - 1))
        both = {**trial.both, "labels": torch.where(labels == IGNORED, labels, new)}
        more.append(_cut_from(both, trial.first, trial.second))
    return more


def divides_by_count(trial: Trial, loss: Callable[[Batch, int], torch.Tensor]) -> bool:
    """Return whether the loss uses the number of labels that the Trainer hands it."""
    few, many = (float(loss(trial.alone, count)) for count in (1, 1000))
    return abs(few - many) > 0.1 * abs(few)


def unit_of(trials: list[Trial], loss: Loss, sizes: Mapping[str, Sequence[int]]) -> Unit | None:
    """Return what `loss` is a mean over, or None if no unit fits. `sizes` are the samples'."""
    class_weights = None
    if _are_classes(labels := trials[0].both.get("labels")):
        with _Classes(labels) as classes:
            loss(trials[0].both)
        class_weights = classes.weights
        trials = trials + _trials_of_classes(trials[0], classes.count)
    errors: dict[str, float] | None = None  # of the units that have fitted every trial so far
    guess, is_in_doubt = None, False
    for trial in trials:
        batches = trial.alone, trial.first_twice, trial.second_twice, trial.both
        with ExactTotals():
            results = [loss(batch) for batch in batches]
        alone, first, second, both = map(float, results)
        if not all(map(torch.isfinite, results)) or not first:
            continue
        shares = _shares(trial, sizes, class_weights)
        if abs(first - 2 * alone) < 0.1 * abs(first):
            shares = {SUM: 0.5}
        # Where both samples have the same loss, every unit fits.
        if abs(first - second) < _NOISE * torch.finfo(torch.float32).eps * abs(first):
            is_in_doubt |= len(set(shares.values())) > 1 and not _has_one_label_each(trial.both)
            guess = guess or next(iter(shares))
            continue
        # A loss may be rounded to 16 bits at its very end.
        slack = 2 * torch.finfo(results[0].dtype).eps * abs(first / (first - second))
        share = (both - second) / (first - second)
        so_far = dict.fromkeys(shares, 0.0) if errors is None else errors
        errors = {
            unit: so_far[unit] + abs(share - expected)
            for unit, expected in shares.items()
            if unit in so_far and abs(share - expected) < _TOLERANCE + slack
        }
        if not errors:
            return None
    if errors:
        return Unit(min(errors, key=errors.__getitem__), class_weights)
    return Unit(guess, class_weights) if guess and not is_in_doubt else None


def holds_for(unit: Unit, batch: Batch, sizes: Mapping[str, Sequence[int]], loss: Loss) -> bool:
    """Return whether a real batch's loss follows from those of its two halves, by `unit`.

    The model is run three times whatever the batch is, since ranks of a sharded model run together.
    """
    count = len(next(iter(sizes.values())))
    halves = [list(range(count // 2)), list(range(count // 2, count))] if count > 1 else [[0], [0]]
    parts = [_rows(batch, rows) for rows in halves]
    with ExactTotals() as totals:
        whole, *losses = (loss(each) for each in (batch, *parts))
    weights = [
        float(unit.count_in(part, {name: [own[i] for i in rows] for name, own in sizes.items()}))
        for part, rows in zip(parts, halves, strict=True)
    ]
    if count == 1 or not all(weights) or not torch.isfinite(whole):
        return True
    weights = [1, 1] if unit.name == SUM else [weight / sum(weights) for weight in weights]
    expected = sum(weight * float(part) for weight, part in zip(weights, losses, strict=True))
    tolerance = max(_REAL_TOLERANCE, 4 * totals.rounding)  # batches of other shapes round otherwise
    scale = max(abs(float(part)) for part in losses)
    return abs(float(whole) - expected) <= tolerance * scale


def _labels_in(batch: Batch, unit: str) -> torch.Tensor:
    """Return the labels that a loss is over. A causal model predicts all but each row's first."""
    labels: torch.Tensor = batch["labels"]
    if unit == SHIFTED_LABELS:
        labels = batch["shift_labels"] if "shift_labels" in batch else labels[..., 1:]
    return labels


def _are_classes(labels: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point()


def _shares(
    trial: Trial, sizes: Mapping[str, Sequence[int]], class_weights: torch.Tensor | None
) -> dict[str, float]:
    """Return the first sample's share of each unit. Of units that tie, the first is preferred."""
    counts: dict[str, list[float]] = {}
    if _are_classes(labels := trial.both.get("labels")):
        for name in (LABELS, SHIFTED_LABELS)[: labels.ndim]:
            unit = Unit(name, class_weights)
            pair = trial.first_twice, trial.second_twice
            counts[name] = [float(unit.count_in(batch, {})) for batch in pair]
    counts[SAMPLES] = [1, 1]
    counts |= {name: [column[trial.first], column[trial.second]] for name, column in sizes.items()}
    return {name: a / (a + b) for name, (a, b) in counts.items() if a + b}


def _has_one_label_each(batch: Batch) -> bool:
    return getattr(batch.get("labels"), "ndim", None) == 1


def _collated(collate: Callable[[list[Any]], Batch], samples: list[Any]) -> Batch:
    """Collate the samples, and leave them and all random states as they were."""
    with random_state_kept(collate):
        torch.default_generator.manual_seed(0)  # so that all ranks try the same
        # Some collators edit the samples that they are given.
        return dict(collate([dict(s) if isinstance(s, dict) else s for s in samples]))


def makes_rows(collate: Callable[[list[Any]], Batch], two_samples: list[Any]) -> bool:
    """Return whether a collated batch has one row for each sample."""
    return is_rows(_collated(collate, two_samples))


def is_packed(batch: Batch) -> bool:
    """Return whether a batch of two samples has several sequences in a row."""
    return "cu_seq_lens_q" in batch or tuple(getattr(batch.get("input_ids"), "shape", ()))[:-1] == (
        1,
    )


def is_rows(batch: Batch, samples: int = 2) -> bool:
    """Return whether every array in a batch has one row for each of its samples."""
    parts = [part for part in batch.values() if hasattr(part, "__len__")]
    parts = [part for part in parts if getattr(part, "ndim", 1) > 0 and not isinstance(part, str)]
    return bool(parts) and all(
        isinstance(p, (torch.Tensor, list)) and len(p) == samples for p in parts
    )


def _rows(batch: Batch, rows: list[int]) -> Batch:
    """Return these rows of a batch."""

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
    # Rows of equally many labels would not tell a mean over labels from one over samples.
    if counts[0] == counts[1] and counts[0] > 2 and (shaped_as_tokens or not valid.all()):
        labels[0, (labels[0] != IGNORED).cumsum(0) > max(int(counts[0]) // 2, 2)] = IGNORED
    # Only a label in the first place tells shifted labels from all labels.
    if shaped_as_tokens and labels[0, 0] == IGNORED:
        labels[0, 0] = labels[0].max()
    return {**batch, "labels": labels}
