"""One evaluation or prediction of the Trainer, on our batches.

The Trainer's own loop prepares the model and calls the callbacks. Its gathering needs batches of
one shape on all ranks, so each batch's results are taken from it, and put together at the end.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ...padding import IGNORED
from ...serving import BatchInfo
from ...support import gathered
from .._patching import replaced
from .._trying import trying
from . import _reduction
from ._loaders import TrainerLoader
from ._reduction import SAMPLES, SUM, Unit

_OUTPUTS = ("logits", "labels", "inputs")


class _Result(NamedTuple):
    """What one batch gave. `loss` is a mean over `units`."""

    indices: list[int]
    loss: float | None
    units: float
    logits: Any = None
    labels: Any = None
    inputs: Any = None


class Evaluation:
    """One pass over a loader. To the Trainer's loop it is that loader, of bare batches.

    Attributes:
        unit: what the loss is a mean over, once that is known.
        in_hand: the batch that the model is working on.
    """

    def __init__(
        self, trainer: Any, loader: TrainerLoader, unit: Unit | None, keeps_outputs: bool
    ) -> None:
        self._trainer, self._loader, self._keeps_outputs = trainer, loader, keeps_outputs
        self.dataset, self.unit = loader.dataset, unit
        self.in_hand: BatchInfo | None = None
        self._results: list[_Result] = []
        # `run` hides these from the Trainer's loop.
        self._step, self._wanted = trainer.prediction_step, trainer.args.include_for_metrics
        self._scores_batches = trainer.args.batch_eval_metrics and trainer.compute_metrics
        self._unscored: EvalPrediction | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch, self.in_hand in self._loader:  # noqa: B020
            yield batch

    def run(self, loop: Any, prefix: str) -> EvalLoopOutput:
        """Run the Trainer's `loop`, which takes a loader, and return the whole set's results."""
        trainer = self._trainer
        with (
            replaced(trainer, prediction_step=self._kept_step),
            replaced(trainer.args, include_for_metrics=[], batch_eval_metrics=False),
        ):
            metrics = loop(self).metrics
        results = _once_each(gathered(self._results, None))
        logits, labels, inputs = (self._joined(results, name) for name in _OUTPUTS)
        scores = {}
        if self._unscored is not None:
            scores = trainer.compute_metrics(self._unscored, compute_result=True)
        elif trainer.compute_metrics and logits is not None and labels is not None:
            losses = self._joined(results, "losses") if "loss" in self._wanted else None
            scores = trainer.compute_metrics(EvalPrediction(logits, labels, inputs, losses))
        for name, value in denumpify_detensorize(scores).items():  # type: ignore[no-untyped-call,unused-ignore]
            metrics[name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"] = value
        if counted := [(r.loss, r.units) for r in results if r.loss is not None and r.units]:
            means, units = np.transpose(counted)
            metrics[f"{prefix}_loss"] = float(np.average(means, weights=units))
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
        batch = dict(inputs)  # some losses take the labels out
        loss, logits, labels = self._step(model, inputs, *others, **options)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        result = (
            _Result(info.indices, None, 0) if loss is None else self._mean(model, loss, batch, info)
        )
        if self._scores_batches and logits is not None and labels is not None:
            losses = loss.repeat(len(info.indices)) if "loss" in self._wanted else None
            whole_batch = batch if "inputs" in self._wanted else None
            self._score(info, (logits, labels, whole_batch, losses))
        if self._keeps_outputs:
            main_input = getattr(trainer.model, "main_input_name", "input_ids")
            given = batch[main_input] if "inputs" in self._wanted else None
            result = _Result(*result[:3], *map(_in_numpy, (logits, labels, given)))
        if not info.filler:
            self._results.append(result)
        return None, None, None

    def _mean(self, model: Any, loss: Any, batch: Any, info: BatchInfo) -> _Result:
        """Return a batch's loss as a mean, with the count that it is over."""
        self.unit = self.unit or self._tried_unit(model)
        if self.unit.name == SUM:
            return _Result(info.indices, float(loss) / len(info.indices), len(info.indices))
        return _Result(info.indices, float(loss), float(self.unit.count_in(batch, info.sizes)))

    def _score(self, info: BatchInfo, outputs: tuple[Any, ...]) -> None:
        """Hand `compute_metrics` all ranks' batches of this step, as `batch_eval_metrics` asks.

        The latest batch always waits, since the last must be passed with `compute_result=True`.
        """
        real = (
            [] if info.filler else [_Result(info.indices, None, 0, send_to_device(outputs, "cpu"))]
        )
        for result in _once_each(gathered(real, None)):
            if self._unscored is not None:
                self._trainer.compute_metrics(self._unscored, compute_result=False)
            self._unscored = EvalPrediction(
                *send_to_device(result.logits, self._trainer.args.device)
            )

    def _tried_unit(self, model: Any) -> Unit:
        """Find what the loss is a mean over. If that fails, samples count equally, as in stock."""

        def loss(batch: Any) -> Any:
            return self._step(model, dict(batch), True)[0]

        trials, sizes = self._loader.tried(self._loader.collate_fn)
        with replaced(self, in_hand=None), trying(model):
            return _reduction.unit_of(trials, loss, sizes) or Unit(SAMPLES)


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
    owners = []  # the sample that each row belongs to
    for part, indices in zip(parts, batches, strict=True):
        if len(indices) not in (1, len(part)):
            warnings.warn(
                "An output has no row for each sample, so it is not in the dataset's order. If "
                "that is needed, pass eval_batching={'max_samples': 1}.",
                stacklevel=2,
            )
            indices = indices[:1]
        owners.append(np.resize(indices, len(part)))
    places = np.argsort(np.argsort(np.concatenate(owners), kind="stable"))
    shape = np.max([part.shape for part in parts], axis=0)[1:]
    whole = np.full((len(places), *shape), np.array(IGNORED).astype(first.dtype))
    for part, rows in zip(parts, np.split(places, np.cumsum([*map(len, parts)])), strict=False):
        corner: Any = rows, *map(slice, part.shape[1:])
        whole[corner] = part
    return whole
