"""One evaluation or prediction of the Trainer, on our batches.

The Trainer's own loop prepares the model and calls the callbacks. Its gathering needs batches of
one shape on all ranks, so each batch's results are taken from it, and put together at the end.
`_evaluating` makes the loader and the `Evaluation`.

- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- `WHOLE`: the name of the only term of a loss that is not split into terms.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
- replica: one copy of the model. Under tensor parallelism, several processes share one.
- `TracedCount`: a count that passes its type on to all that is computed from it. Given as
  `num_items_in_batch`, it shows whether a loss uses that count.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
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


class _Term(NamedTuple):
    """One term of the loss on some samples: it is `total` ÷ `units`."""

    total: float
    units: float


class _Result(NamedTuple):
    """What one batch gave: its loss, and the outputs that are kept, as NumPy arrays."""

    indices: list[int]
    loss: float | None = None
    terms: Mapping[str, _Term] = {}
    logits: Any = None
    labels: Any = None
    inputs: Any = None


class _Computed(NamedTuple):
    """What `compute_loss` gave for a batch.

    Attributes:
        counts: what the terms were seen to be means over, where `compute_loss` shows that.
    """

    terms: dict[str, torch.Tensor]
    counts: dict[str, Count]


class Evaluation:
    """One pass over a loader. The Trainer's loop takes this object for its DataLoader.

    Args:
        loss: that of `compute_loss`, or the error to raise if that is called.
        other_loss: likewise, for a `prediction_step` that gives a loss without calling it.
        keeps_outputs: the logits and labels of the whole set are needed at the end.

    Attributes:
        current_info: the `BatchInfo` of the batch that the model is working on.
    """

    def __init__(
        self,
        trainer: Any,
        loader: TrainerLoader,
        loss: Loss | PlanError,
        other_loss: Loss | PlanError,
        keeps_outputs: bool,
    ) -> None:
        self._trainer = trainer
        self._loader = loader
        self._loss = loss
        self._other_loss = other_loss
        self._keeps_outputs = keeps_outputs
        self.current_info: BatchInfo | None = None
        self._has_begun = False
        self._first_counts: RankCounts | None = None  # of the first batch that the Trainer counts
        self._results: list[_Result] = []
        self._computed: _Computed | None = None  # for the current batch
        # `run` replaces this method and these settings on the trainer, so the originals stay here.
        self._prediction_step = trainer.prediction_step
        self._included_for_metrics = trainer.args.include_for_metrics
        self._scores_each_batch = trainer.args.batch_eval_metrics and trainer.compute_metrics
        # Under `batch_eval_metrics`: the outputs that `compute_metrics` gets next, on the host.
        self._unscored: tuple[Any, ...] | None = None

    def __getattr__(self, name: str) -> Any:
        """Give the DataLoader's attributes, such as `collate_fn`."""
        if name == "_loader":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return self._loader.source.length()

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches. Only the first pass is that of the Trainer's loop."""
        if self._has_begun:  # a callback looks at the batches
            for batch, _ in self._loader.source.look():
                yield on_device(self._trainer.accelerator, batch)
            return
        self._has_begun = True
        for batch, info in self._loader:
            self.current_info = info
            yield on_device(self._trainer.accelerator, batch)

    def run(self, loop: Callable[[Any], EvalLoopOutput], prefix: str) -> EvalLoopOutput:
        """Run the Trainer's `loop`, which takes a loader, and return the whole set's results.

        The loop only drives the model: `_run_and_keep` keeps each batch's results from it.
        Afterwards all ranks' results are put into the dataset's order, and the metrics and the loss
        are computed from them, under names that start with `prefix`. All ranks must call this.
        """
        trainer = self._trainer
        with (
            replaced(trainer, prediction_step=self._run_and_keep),
            wrapped(trainer, "compute_loss", self._compute_loss),
            # The loop gets no outputs, so it must neither collect inputs nor score batches.
            replaced(trainer.args, include_for_metrics=[], batch_eval_metrics=False),
        ):
            metrics: Any = loop(self).metrics
        # A user's method that counts `num_items_in_batch` must not add it up over the ranks.
        if self._first_counts and (
            method_name := users_override(trainer, "_get_num_items_in_batch")
        ):
            refuse_count_of_all_ranks(gathered(self._first_counts), method_name)
        results = _once_each(gathered(self._results))
        self._results = []  # free the outputs, since the trainer's callbacks may keep this object
        logits = self._joined(results, "logits")
        labels = self._joined(results, "labels")
        inputs = self._joined(results, "inputs")
        scores = {}
        # Under `batch_eval_metrics`, `compute_metrics` has seen all batches but the last by now.
        last_batch_waits = self._unscored is not None
        if last_batch_waits:
            scores = self._score_waiting(is_last=True)
        elif trainer.compute_metrics and logits is not None and labels is not None:
            losses = (
                self._joined(results, "losses") if "loss" in self._included_for_metrics else None
            )
            scores = trainer.compute_metrics(EvalPrediction(logits, labels, inputs, losses))
        scores = denumpify_detensorize(scores)  # type: ignore[no-untyped-call,unused-ignore]
        scores = {**scores, **_losses_in(results)}
        for name, value in scores.items():
            full_name = name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"
            metrics[full_name] = value
        num_samples = sum(len(result.indices) for result in results)
        return EvalLoopOutput(logits, labels, metrics, num_samples)

    def _joined(self, results: list[_Result], name: str) -> Any:
        """Return the "logits", "labels", "inputs" or "losses" of the whole set, in its order."""
        if name == "losses":
            parts = [None if r.loss is None else np.full(len(r.indices), r.loss) for r in results]
        else:
            parts = [getattr(result, name) for result in results]
        if not parts or parts[0] is None:
            return None
        if not self._trainer.args.eval_do_concat_batches:  # each batch is one sample then
            return parts
        return _in_dataset_order(parts, [result.indices for result in results])

    def _run_and_keep(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """Run `prediction_step`, keep what it gives, and give the Trainer's loop nothing.

        It stands in for `prediction_step`. With no loss, logits or labels, the loop has nothing to
        gather. A filler is run like any batch, but its result is dropped.
        """
        trainer = self._trainer
        info = self.current_info
        assert info is not None
        batch = copy_of(inputs)  # some losses take the labels out
        self._computed = None
        with gathers_checked(trainer):
            loss, logits, labels = self._prediction_step(model, inputs, *others, **options)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        result = (
            _Result(info.indices) if loss is None else self._result_with_loss(loss, batch, info)
        )
        if self._scores_each_batch and logits is not None and labels is not None:
            losses = (
                loss.repeat(len(info.indices)) if "loss" in self._included_for_metrics else None
            )
            whole_batch = batch if "inputs" in self._included_for_metrics else None
            self._score_batches(info, (logits, labels, whole_batch, losses))
        if self._keeps_outputs:
            main_input = getattr(trainer.model, "main_input_name", "input_ids")
            kept_inputs = batch[main_input] if "inputs" in self._included_for_metrics else None
            _require_rows((logits, labels, kept_inputs), len(info.indices))
            result = result._replace(
                logits=_in_numpy(logits), labels=_in_numpy(labels), inputs=_in_numpy(kept_inputs)
            )
        if not info.filler:
            self._results.append(result)
        return None, None, None

    def _compute_loss(
        self, compute_loss: Any, model: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `compute_loss`, keep its terms and their counts, and return the terms' sum.

        A term that turns out to divide by `num_items_in_batch` is a mean over that count.
        """
        if isinstance(self._loss, PlanError):
            raise self._loss
        num_items: Any = kwargs.get("num_items_in_batch")
        counts = self._loss.label_counts_in(batch)
        if self._first_counts is None and num_items is not None:
            # At its end, `run` checks by these that `num_items` is this rank's own count.
            of_terms = {name: [float(count)] for name, count in counts.items()}
            self._first_counts = RankCounts(of_terms, float(num_items))
        # Tracing shows whether the loss divides by the Trainer's count. That matters only where our
        # own count of a term is another, or not known yet.
        needs_tracing = num_items is not None and any(
            name not in counts or counts[name] != num_items for name in self._loss.units
        )
        if needs_tracing:
            kwargs["num_items_in_batch"] = TracedCount.of(num_items)
        terms, outputs = self._loss.computed(compute_loss, model, batch, *args, **kwargs)
        for name, term in terms.items():
            if isinstance(term, TracedCount):  # it was computed from `num_items`
                counts[name] = num_items
        terms = untraced(terms)
        self._computed = _Computed(terms, counts)
        loss = sum(terms.values())
        return (loss, *outputs) if outputs else loss

    def _result_with_loss(self, value: Any, batch: Any, info: BatchInfo) -> _Result:
        """Return a batch's result, with each term of its loss and the count that it is over.

        `value` is the loss that `prediction_step` gave. This raises `PlanError` if it is not known
        what that is a mean over, or if that cannot be counted.
        """
        # `_computed` is None if `prediction_step` has not called `compute_loss`.
        loss = self._other_loss if self._computed is None else self._loss
        if isinstance(loss, PlanError):
            raise loss
        if loss.needs_sizes and not self._loader.has_sizes:
            raise PlanError(
                "The loss is a mean over the samples' sizes, and those of this set are not known. "
                "Give eval_batching a measure."
            )
        computed = self._computed or _Computed({}, {})
        # What `compute_loss` was seen to divide by overrides our own count.
        counts = {**loss.counts_in(batch, self._loader.sizes_in(info)), **computed.counts}
        terms = {}
        for name, unit in loss.units.items():
            mean = float(computed.terms[name] if loss.has_terms else value)
            units = float(counts[name])
            if unit == SUM:  # it is reported for each sample, so that the batches do not matter
                mean /= units
            terms[name] = _Term(mean * units if units else 0.0, units)  # a mean of nothing is NaN
        batch_loss = float(value)
        if loss.units.get(WHOLE) == SUM:  # for each sample, as above
            batch_loss /= len(info.indices)
        return _Result(info.indices, batch_loss, terms)

    def _score_batches(self, info: BatchInfo, outputs: tuple[Any, ...]) -> None:
        """Hand `compute_metrics` all ranks' batches of this step, as `batch_eval_metrics` asks.

        The latest batch always waits, since the last must be passed with `compute_result=True`.
        """
        of_rank = []
        if not info.filler:  # all of the outputs travel in the field `logits`
            of_rank.append(_Result(info.indices, logits=send_to_device(outputs, "cpu")))
        for result in _once_each(gathered(of_rank)):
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
        total = sum(term.total for term in terms)
        units = sum(term.units for term in terms)
        if units:
            means[name] = total / units
        elif name == WHOLE:  # a mean of nothing
            means[name] = float("nan")
        else:  # this term applies to no sample, and must not spoil the sum of the others
            means[name] = 0.0
    if not means:
        return {}
    of_terms = {f"{name}_loss": mean for name, mean in means.items() if name != WHOLE}
    return {"loss": sum(means.values()), **of_terms}


def _require_rows(outputs: Any, samples: int) -> None:
    """Raise `PlanError` if a batch's outputs cannot be told apart by sample."""
    arrays = [part for part in tree_leaves(outputs) if getattr(part, "ndim", 0)]
    odd_shapes = [tuple(part.shape) for part in arrays if len(part) != samples]
    if samples != 1 and odd_shapes:  # all of a single sample's output is its own
        raise PlanError(
            f"A batch of {samples} samples gives an output of shape {odd_shapes[0]}, which has no "
            "row for each, and so cannot be put into the dataset's order. Leave it out, by "
            "ignore_keys or preprocess_logits_for_metrics. Or pass "
            "eval_batching={'max_samples': 1}, or eval_batching=False for the Trainer's own "
            "batches."
        )


def _once_each(by_process: list[list[_Result]]) -> list[_Result]:
    """Return all processes' results, each batch once, in the order of their first samples.

    The processes that share a model replica have run the same batches.
    """
    by_first = {result.indices[0]: result for results in by_process for result in results}
    return [by_first[first] for first in sorted(by_first)]


def _in_numpy(tensors: Any) -> Any:
    """Return a tensor, or a nest of them, as NumPy arrays. None stays None."""
    return None if tensors is None else nested_numpify(tensors)  # type: ignore[no-untyped-call,unused-ignore]


def _in_dataset_order(parts: Sequence[Any], batches: list[list[int]]) -> Any:
    """Join the batches' arrays, or nests of arrays, with their rows in the dataset's order.

    Args:
        parts: each batch's output.
        batches: each batch's indices.
    """
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {name: _in_dataset_order([part[name] for part in parts], batches) for name in first}
    if isinstance(first, (list, tuple)):
        return type(first)(_in_dataset_order(each, batches) for each in zip(*parts, strict=True))
    if not np.ndim(first):  # one number for each batch, which has no rows to sort
        return np.array(parts)
    return _rows_in_dataset_order(parts, batches)


def _rows_in_dataset_order(arrays: Sequence[Any], batches: list[list[int]]) -> Any:
    """Join the batches' arrays, with their rows sorted by sample and padded with -100."""
    # The sample that each row belongs to. A batch of one sample may have any number of rows.
    owners = [np.resize(indices, len(rows)) for rows, indices in zip(arrays, batches, strict=True)]
    order = np.argsort(np.concatenate(owners), kind="stable")
    places = np.argsort(order)  # for each row, its index in the result
    # The largest extent in each dimension but the first, which counts the rows.
    row_shape = np.max([array.shape for array in arrays], axis=0)[1:]
    whole = np.full((len(places), *row_shape), np.array(IGNORED).astype(arrays[0].dtype))
    start = 0
    for array in arrays:
        # A narrower array fills the start of each further dimension, and the rest is padding.
        region: Any = places[start : start + len(array)], *map(slice, array.shape[1:])
        whole[region] = array
        start += len(array)
    return whole
