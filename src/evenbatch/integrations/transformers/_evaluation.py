"""One evaluation or prediction of the Trainer, on our batches.

The Trainer's own loop prepares the model and calls the callbacks. Its gathering needs batches of
one shape on all ranks, so each batch's results are taken from it, and put together at the end.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils._pytree import tree_leaves
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ...padding import IGNORED
from ...serving import BatchInfo
from ...support import PlanError, gathered
from .._patching import replaced, wrapped
from ..accelerate._prepare import on_device
from ._authors import users_override
from ._loaders import TrainerLoader
from ._parallelism import gathers_checked
from ._shared_counts import RankCounts, refuse_count_of_all_ranks
from ._units import SUM, WHOLE, Count, Loss, TracedCount, copy_of, untraced

_OUTPUTS = ("logits", "labels", "inputs")


class _Term(NamedTuple):
    """One term of the loss on some samples: it is `total` ÷ `units`."""

    total: float
    units: float


class _Result(NamedTuple):
    """What one batch gave."""

    indices: list[int]
    loss: float | None = None
    terms: Mapping[str, _Term] = {}
    logits: Any = None
    labels: Any = None
    inputs: Any = None


class Evaluation:
    """One pass over a loader. To the Trainer's loop it is that loader, of bare batches.

    Args:
        loss: that of `compute_loss`, or the error to raise if that is called.
        other_loss: likewise, for a `prediction_step` that gives a loss without calling it.

    Attributes:
        in_hand: the batch that the model is working on.
    """

    def __init__(
        self,
        trainer: Any,
        loader: TrainerLoader,
        loss: Loss | PlanError,
        other_loss: Loss | PlanError,
        keeps_outputs: bool,
    ) -> None:
        self._trainer, self._loader, self._keeps_outputs = trainer, loader, keeps_outputs
        self._loss, self._other_loss = loss, other_loss
        self.in_hand: BatchInfo | None = None
        self._has_begun = False
        self._first_counts: RankCounts | None = None
        self._results: list[_Result] = []
        # Of the batch in hand: the terms that `compute_loss` gave, and the counts that it showed.
        self._computed: tuple[dict[str, torch.Tensor], dict[str, Count]] | None = None
        # `run` hides these from the Trainer's loop.
        self._step, self._wanted = trainer.prediction_step, trainer.args.include_for_metrics
        self._scores_batches = trainer.args.batch_eval_metrics and trainer.compute_metrics
        self._unscored: tuple[Any, ...] | None = None  # on the host, while the next batch runs

    def __getattr__(self, name: str) -> Any:
        """Give the DataLoader's attributes, such as `collate_fn`."""
        if name == "_loader":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return self._loader.source.length()

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:  # a callback looks at the batches
            for batch, _ in self._loader.source.look():
                yield on_device(self._trainer.accelerator, batch)
            return
        self._has_begun = True
        for batch, info in self._loader:
            self.in_hand = info
            yield on_device(self._trainer.accelerator, batch)

    def run(self, loop: Any, prefix: str) -> EvalLoopOutput:
        """Run the Trainer's `loop`, which takes a loader, and return the whole set's results."""
        trainer = self._trainer
        with (
            replaced(trainer, prediction_step=self._kept_step),
            wrapped(trainer, "compute_loss", self._compute_loss),
            replaced(trainer.args, include_for_metrics=[], batch_eval_metrics=False),
        ):
            metrics = loop(self).metrics
        if self._first_counts and (counter := users_override(trainer, "_get_num_items_in_batch")):
            refuse_count_of_all_ranks(gathered(self._first_counts, None), counter)
        results = _once_each(gathered(self._results, None))
        self._results = []  # the trainer's callbacks keep this object
        logits, labels, inputs = (self._joined(results, name) for name in _OUTPUTS)
        scores = {}
        if self._unscored is not None:
            scores = self._score_waiting(is_last=True)
        elif trainer.compute_metrics and logits is not None and labels is not None:
            losses = self._joined(results, "losses") if "loss" in self._wanted else None
            scores = trainer.compute_metrics(EvalPrediction(logits, labels, inputs, losses))
        scores = denumpify_detensorize(scores) | _losses_in(results)  # type: ignore[no-untyped-call,unused-ignore]
        for name, value in scores.items():
            metrics[name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"] = value
        return EvalLoopOutput(logits, labels, metrics, sum(len(r.indices) for r in results))

    def _joined(self, results: list[_Result], name: str) -> Any:
        """Return one kind of output for the whole set, in the dataset's order."""
        if name == "losses":
            parts = [None if r.loss is None else np.full(len(r.indices), r.loss) for r in results]
        else:
            parts = [getattr(result, name) for result in results]
        if not parts or parts[0] is None:
            return None
        if not self._trainer.args.eval_do_concat_batches:  # each batch is one sample then
            return parts
        return _in_dataset_order(parts, [result.indices for result in results])

    def _kept_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """Run `prediction_step`, keep what it gives, and give the Trainer's loop nothing."""
        trainer, info = self._trainer, self.in_hand
        assert info is not None
        batch, self._computed = copy_of(inputs), None  # some losses take the labels out
        with gathers_checked(trainer):
            loss, logits, labels = self._step(model, inputs, *others, **options)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        result = _Result(info.indices) if loss is None else self._with_loss(loss, batch, info)
        if self._scores_batches and logits is not None and labels is not None:
            losses = loss.repeat(len(info.indices)) if "loss" in self._wanted else None
            whole_batch = batch if "inputs" in self._wanted else None
            self._score(info, (logits, labels, whole_batch, losses))
        if self._keeps_outputs:
            main_input = getattr(trainer.model, "main_input_name", "input_ids")
            given = batch[main_input] if "inputs" in self._wanted else None
            _require_rows((logits, labels, given), len(info.indices))
            result = _Result(*result[:3], *map(_in_numpy, (logits, labels, given)))
        if not info.filler:
            self._results.append(result)
        return None, None, None

    def _compute_loss(self, stock: Any, model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `compute_loss`, keep its terms, and return their sum."""
        if isinstance(self._loss, PlanError):
            raise self._loss
        items: Any = kwargs.get("num_items_in_batch")
        counts = self._loss.label_counts_in(batch)
        if self._first_counts is None and items is not None:
            own = {name: [float(count)] for name, count in counts.items()}
            self._first_counts = RankCounts(own, float(items))
        # Whether the loss divides by the Trainer's count matters only where ours may be another.
        if items is not None and any(counts.get(name, -1) != items for name in self._loss.units):
            kwargs["num_items_in_batch"] = TracedCount.of(items)
        terms, outputs = self._loss.computed(stock, model, batch, *args, **kwargs)
        counts |= {name: items for name, term in terms.items() if isinstance(term, TracedCount)}
        terms = untraced(terms)
        self._computed = terms, counts
        loss = sum(terms.values())
        return (loss, *outputs) if outputs else loss

    def _with_loss(self, value: Any, batch: Any, info: BatchInfo) -> _Result:
        """Return a batch's result, with each term of its loss and the count that it is over."""
        loss = self._other_loss if self._computed is None else self._loss
        if isinstance(loss, PlanError):
            raise loss
        if loss.needs_sizes and not self._loader.has_sizes:
            raise PlanError(
                "The loss is a mean over the samples' sizes, and those of this set are not known. "
                "Give eval_batching a measure."
            )
        values, shown_counts = self._computed or ({}, {})
        counts = loss.counts_in(batch, self._loader.sizes_in(info)) | shown_counts
        terms = {}
        for name, unit in loss.units.items():
            mean, units = float(values[name] if loss.has_terms else value), float(counts[name])
            if unit == SUM:  # it is reported for each sample, so that the batches do not matter
                mean /= units
            terms[name] = _Term(mean * units if units else 0.0, units)  # a mean of nothing is NaN
        is_one_sum = loss.units.get(WHOLE) == SUM
        return _Result(info.indices, float(value) / (len(info.indices) if is_one_sum else 1), terms)

    def _score(self, info: BatchInfo, outputs: tuple[Any, ...]) -> None:
        """Hand `compute_metrics` all ranks' batches of this step, as `batch_eval_metrics` asks.

        The latest batch always waits, since the last must be passed with `compute_result=True`.
        """
        real = [] if info.filler else [_Result(info.indices, logits=send_to_device(outputs, "cpu"))]
        for result in _once_each(gathered(real, None)):
            if self._unscored is not None:
                self._score_waiting(is_last=False)
            self._unscored = result.logits

    def _score_waiting(self, is_last: bool) -> Any:
        """Hand `compute_metrics` the batch that waits, on the device."""
        outputs = send_to_device(self._unscored, self._trainer.args.device)
        return self._trainer.compute_metrics(EvalPrediction(*outputs), compute_result=is_last)


def _losses_in(results: list[_Result]) -> dict[str, float]:
    """Return the loss that the whole set has as one batch, and each of its terms."""
    means = {}
    for name in dict.fromkeys(name for result in results for name in result.terms):
        terms = [result.terms[name] for result in results if name in result.terms]
        total, units = sum(term.total for term in terms), sum(term.units for term in terms)
        means[name] = total / units if units else (float("nan") if name == WHOLE else 0.0)
    if not means:
        return {}
    return {"loss": sum(means.values())} | {f"{n}_loss": means[n] for n in means if n != WHOLE}


def _require_rows(outputs: Any, samples: int) -> None:
    """Raise `PlanError` if a batch's outputs cannot be told apart by sample."""
    arrays = [part for part in tree_leaves(outputs) if getattr(part, "ndim", 0)]
    if odd := [tuple(part.shape) for part in arrays if samples not in (1, len(part))]:
        raise PlanError(
            f"A batch of {samples} samples gives an output of shape {odd[0]}, which has no row for "
            "each, and so cannot be put into the dataset's order. Leave it out, by ignore_keys or "
            "preprocess_logits_for_metrics. Or pass eval_batching={'max_samples': 1}, or "
            "eval_batching=False for the Trainer's own batches."
        )


def _once_each(by_process: list[list[_Result]]) -> list[_Result]:
    """Sort the results by their first sample. The processes of one model replica have the same."""
    by_first = {result.indices[0]: result for results in by_process for result in results}
    return [by_first[first] for first in sorted(by_first)]


def _in_numpy(tensors: Any) -> Any:
    return None if tensors is None else nested_numpify(tensors)  # type: ignore[no-untyped-call,unused-ignore]


def _in_dataset_order(parts: Sequence[Any], batches: list[list[int]]) -> Any:
    """Join each batch's array, or nest of arrays, and pad with -100 as the Trainer does."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {name: _in_dataset_order([part[name] for part in parts], batches) for name in first}
    if isinstance(first, (list, tuple)):
        return type(first)(_in_dataset_order(each, batches) for each in zip(*parts, strict=True))
    if not np.ndim(first):
        return np.array(parts)
    # The sample that each row belongs to. A batch of one sample may have any number of rows.
    owners = [np.resize(indices, len(part)) for part, indices in zip(parts, batches, strict=True)]
    places = np.argsort(np.argsort(np.concatenate(owners), kind="stable"))
    shape = np.max([part.shape for part in parts], axis=0)[1:]
    whole = np.full((len(places), *shape), np.array(IGNORED).astype(first.dtype))
    for part, rows in zip(parts, np.split(places, np.cumsum([*map(len, parts)])), strict=False):
        corner: Any = rows, *map(slice, part.shape[1:])
        whole[corner] = part
    return whole
