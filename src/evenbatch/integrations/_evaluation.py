"""The Hugging Face Trainer's evaluation and prediction, on planned batches.

The Trainer's own loop prepares the model and calls the callbacks. Its gathering needs batches of
one shape on all ranks, so each step's results are taken from it, and put together at the end.
"""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ..loader import WeightedLoader
from ..padding import IGNORED
from ..sampler import cursor_of
from ..serving import BatchInfo, spot_check
from ..support import gathered, replaced
from . import _reduction
from ._reduction import LABELS, SAMPLES, SHIFTED_LABELS, SUM


class _Result(NamedTuple):
    """Of one batch. `loss` is a mean over `units`."""

    indices: list[int]
    loss: float | None
    units: float
    logits: Any
    labels: Any
    inputs: Any


class Evaluation:
    """One pass over a loader. To the Trainer's loop it is that loader, of bare batches.

    Attributes:
        unit: what the loss is a mean over, once that is known.
        in_hand: the batch that the model is working on.
    """

    def __init__(self, trainer: Any, loader: WeightedLoader, unit: str | None) -> None:
        self._trainer, self._loader, self._step = trainer, loader, trainer.prediction_step
        self.dataset, self.unit = loader.dataset, unit
        self.in_hand: BatchInfo | None = None
        self._results: list[_Result] = []

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        for batch, info in self._loader:
            self.in_hand = info
            yield batch

    def run(self, loop: Any, prefix: str) -> EvalLoopOutput:
        """`loop` is the Trainer's, and takes a loader."""
        trainer = self._trainer
        with (
            replaced(trainer, prediction_step=self._kept_step),
            replaced(trainer.args, average_tokens_across_devices=False),
        ):
            metrics = loop(self).metrics
        # The processes of one model replica have the same batches.
        by_first = {r.indices[0]: r for own in gathered(self._results, None) for r in own}
        results = [by_first[first] for first in sorted(by_first)]
        batches = [result.indices for result in results]
        logits, labels, inputs = (
            _in_dataset_order([getattr(result, name) for result in results], batches)
            for name in ("logits", "labels", "inputs")
        )
        losses = [np.full(len(r.indices), r.loss) for r in results if r.loss is not None]
        found = {}
        if trainer.compute_metrics and logits is not None and labels is not None:
            wanted = losses and "loss" in trainer.args.include_for_metrics
            each = _in_dataset_order(losses, batches) if wanted else None
            found = trainer.compute_metrics(EvalPrediction(logits, labels, inputs, each))
        for name, value in denumpify_detensorize(found).items():  # type: ignore[no-untyped-call,unused-ignore]
            metrics[name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"] = value
        if counted := [(r.loss, r.units) for r in results if r.loss is not None and r.units]:
            means, units = np.transpose(counted)
            metrics[f"{prefix}_loss"] = float(np.average(means, weights=units))
        return EvalLoopOutput(logits, labels, metrics, len(self.dataset))

    def _kept_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        trainer, info = self._trainer, self.in_hand
        assert info is not None
        batch = dict(inputs)  # some losses take the labels out
        loss, logits, labels = self._step(model, inputs, *others, **options)
        if loss is not None and self.unit is None:
            self.unit = self._tried_unit(model)
        if info.filler:
            return None, None, None
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        main = getattr(trainer.model, "main_input_name", "input_ids")
        given = batch[main] if "inputs" in trainer.args.include_for_metrics else None
        units = len(info.indices)
        if loss is not None:
            loss = float(loss) / (units if self.unit == SUM else 1)
            if self.unit in (LABELS, SHIFTED_LABELS):
                units = _reduction.count_in(batch, self.unit)
            elif self.unit and self.unit in info.sizes:
                units = sum(info.sizes[self.unit])
        arrays = map(_in_numpy, (logits, labels, given))
        self._results.append(_Result(info.indices, loss, units, *arrays))
        return None, None, None

    def _tried_unit(self, model: Any) -> str:
        """Where trying does not tell, every sample counts equally, as in the Trainer."""
        samples, inner = cursor_of(self._loader.batch_sampler).plan.samples, self._loader.loader
        spots, self.in_hand = spot_check.spots_of(samples), None
        use = functools.partial(_reduction.trials_of, collate=inner.collate_fn)

        def loss(batch: Any) -> Any:
            return self._step(model, dict(batch), True)[0]

        with _reduction.trying(model):
            trials = spot_check.loaded(inner, spots, use)
            return _reduction.unit_of(trials, loss, spot_check.sizes_at(samples, spots)) or SAMPLES


def _in_numpy(tensors: Any) -> Any:
    return None if tensors is None else nested_numpify(tensors)  # type: ignore[no-untyped-call,unused-ignore]


def _in_dataset_order(parts: Sequence[Any], batches: list[list[int]]) -> Any:
    """One array from each batch's, padded with -100 as the Trainer does; or a nest of such."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {name: _in_dataset_order([part[name] for part in parts], batches) for name in first}
    if isinstance(first, (list, tuple)):
        return type(first)(_in_dataset_order(own, batches) for own in zip(*parts, strict=True))
    if not np.ndim(first):
        return np.array(parts)
    owners = []
    for part, indices in zip(parts, batches, strict=True):
        is_by_sample = len(indices) in (1, len(part))
        if not is_by_sample:
            warnings.warn(
                "An output has no row for each sample, so it is not in the dataset's order. If "
                "that is needed, pass eval_batching={'max_samples': 1}.",
                stacklevel=2,
            )
        owners.append(np.resize(indices if is_by_sample else indices[:1], len(part)))
    places = np.argsort(np.argsort(np.concatenate(owners), kind="stable"))
    shape = np.max([part.shape for part in parts], axis=0)[1:]
    whole = np.full((len(places), *shape), np.array(IGNORED).astype(first.dtype))
    for part, rows in zip(parts, np.split(places, np.cumsum([*map(len, parts)])), strict=False):
        corner: Any = rows, *map(slice, part.shape[1:])
        whole[corner] = part
    return whole
