"""Choose the batches of the Trainer's evaluations and predictions."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np

from ...serving import MEASURING, spot_check
from ...sizes import sizes_of
from ...support import PlanError, count_of
from .._fillers import without_filler_warnings
from .._packed_rows import PackedCollator, unpadded
from .._patching import replaced
from . import _parents, _reduction
from ._batching import RANKS, BatchingTrainer, has_cap
from ._evaluation import Evaluation
from ._loaders import TrainerLoader

_log = logging.getLogger("evenbatch")

# The options of training that hold for any dataset, and do not depend on the order of batches.
_FOR_STREAMS = RANKS | {"measure", "column", "max_total", "max_samples", "padded"}
_FOR_STREAMS |= {"pad_to_multiple_of", "calibration"}
_FOR_PLANS = _FOR_STREAMS | {"workers", "memory_limit"}


class EvaluatingTrainer(BatchingTrainer):
    """Evaluates on planned batches. A subclass's own loader or sampler is left as it is."""

    _eval_batching: Mapping[str, Any] | Literal[False] | None
    _loss_unit: str | None
    _evaluated: tuple[Any, Any] = None, None  # the Trainer's last loader, and its whole dataset
    _evaluation: Evaluation | None = None  # under way
    _evaluation_unit: _reduction.Unit | None = None

    def _batch_counts(self) -> bool:
        """Return whether the loss is being asked for a real batch, and for no filler or trial."""
        if self._evaluation is not None:
            return bool(self._evaluation.in_hand and not self._evaluation.in_hand.filler)
        return not self._is_aside

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the Trainer's own loader, and note it for `evaluation_loop` to replace."""
        known = cast(Any, self.eval_dataset)
        dataset = known[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = known if dataset is None else dataset
        # With persistent workers the Trainer keeps its first loader, and reuses it for any dataset.
        is_known = dataset is known or isinstance(eval_dataset, str)
        persists = self.args.dataloader_persistent_workers and is_known
        with replaced(self.args, dataloader_persistent_workers=persists and self._is_stock):
            self._evaluated = super().get_eval_dataloader(eval_dataset), dataset
        return self._evaluated[0]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        with replaced(self.args, dataloader_persistent_workers=False):
            self._evaluated = super().get_test_dataloader(test_dataset), test_dataset
        return self._evaluated[0]

    @property
    def _is_stock(self) -> bool:
        """Whether the user has asked for the Trainer's own batches in evaluation."""
        return self._eval_batching is False

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Run the Trainer's loop on our batches, if `dataloader` is one that it has just made."""
        loop = functools.partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        (stock_loader, dataset), self._evaluated = self._evaluated, (None, None)
        if stock_loader is not dataloader or not self._plans_evaluation(stock_loader, dataset):
            return loop(dataloader)
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        with without_filler_warnings():
            loader = self._evaluation_loader(stock_loader, dataset, prediction_loss_only)
        # A size that the user has named may be one of the training set alone.
        stated = self._loss_unit if self._loss_unit in _reduction.UNITS else None
        unit = _reduction.Unit(stated) if stated else self._evaluation_unit
        keeps_outputs = description == "Prediction" or not self.args.batch_eval_metrics
        evaluation = Evaluation(self, loader, unit, keeps_outputs)
        with self._counting_alone(), replaced(self, _evaluation=evaluation):
            output = evaluation.run(loop, metric_key_prefix)
        self._evaluation_unit = evaluation.unit
        return output

    def _plans_evaluation(self, stock_loader: Any, dataset: Any) -> bool:
        """Return whether our batches take the place of the Trainer's own."""
        if self._is_stock or dataset is None:
            return False
        if self._is_streamed(dataset):  # without a cap, a stream has no way to be batched
            return has_cap({**self._batching, **(self._eval_batching or {})})
        if isinstance(dataset, Mapping) or not len(dataset):
            return False
        return not _parents.special_sampler(stock_loader, "SequentialSampler")

    def _evaluation_options(self, inherited: set[str]) -> dict[str, Any]:
        """Return the training options that are `inherited`, and over those `eval_batching`."""
        training, given = self._batching | self._lowered, self._eval_batching or {}
        if given.keys() & MEASURING:
            inherited = inherited - MEASURING
        options = {name: value for name, value in training.items() if name in inherited}
        if isinstance(cost := training.get("cost"), str) or callable(cost):
            options["cost"] = cost
        return {**options, **given, "shuffle": False}

    def _evaluation_loader(self, stock_loader: Any, dataset: Any, only_loss: bool) -> TrainerLoader:
        """Return a loader that keeps the cap, and whose outputs can be told apart by sample."""
        collate = stock_loader.collate_fn
        if isinstance(self.data_collator, PackedCollator):
            collate = unpadded(self.data_collator)
        if self._is_streamed(dataset):
            return self._evaluation_stream(dataset, collate, only_loss)
        options = self._evaluation_options(_FOR_PLANS)
        if options.get("memory_limit") and not self._calibration and self.train_dataset:
            self.batch_sampler  # noqa: B018  (it measures the model, on samples that have labels)
        is_joined = self.args.eval_do_concat_batches
        makes_rows = functools.partial(_reduction.makes_rows, collate)
        is_by_row = only_loss or (is_joined and spot_check.loaded(stock_loader, [0, 0], makes_rows))
        if has_cap(options):
            options |= {"oversize": "alone"} | ({} if is_by_row else {"max_samples": 1})
        else:
            count = options.pop("max_samples", None) or self.args.eval_batch_size
            options = {"batch_size": count} | options | ({} if is_by_row else {"batch_size": 1})
        try:
            self._check_known_for(options)
            sampler = self._sampler_for(dataset, options, "eval_batching")
        except PlanError as error:
            if self._eval_batching is not None:
                raise
            return self._blind_loader(stock_loader, collate, options, error)
        return self._plan_loader(stock_loader, sampler, collate, spot_check=False)

    def _evaluation_stream(self, dataset: Any, collate: Any, only_loss: bool) -> TrainerLoader:
        """Return such a loader for a streamed set, which all ranks read."""
        options, first = self._evaluation_options(_FOR_STREAMS), next(iter(dataset))
        collate = self._get_collator_with_removed_columns(collate, "evaluation")
        measuring = {name: options[name] for name in options.keys() & MEASURING}
        if not measuring and "sizes" not in self._batching:
            measuring = self._measuring(dataset, options)
        if measuring.get("column") == "input_ids" and "input_ids" not in first:
            measuring = {}
        if not (measuring and has_cap(options)):  # one sample is sure to keep any cap
            options = {name: options[name] for name in options.keys() & RANKS}
            options |= {"measure": _one, "max_total": 1, "padded": False, "shuffle": False}
        is_joined = self.args.eval_do_concat_batches
        if not (only_loss or (is_joined and _reduction.makes_rows(collate, [first, first]))):
            options["max_samples"] = 1
        options |= {"oversize": "alone", "sharded": False}
        # Without workers, a sample's index is its place in the stream.
        return self._stream_loader(dataset, options, collate, workers=0)

    def _check_known_for(self, options: Mapping[str, Any]) -> None:
        """Raise `PlanError` if `batching` says something of the training set's samples alone."""
        batching = self._batching
        is_grouped = batching.get("groups") is not None or batching.get("one_source_per_batch")
        if is_grouped and self._eval_batching is None:
            raise PlanError("batching's groups are the training set's. Give eval_batching groups.")
        if "sizes" in batching and not options.keys() & MEASURING and not self._has_usual_sizes():
            raise PlanError(
                "batching's sizes are the training set's. Give eval_batching a measure."
            )

    def _has_usual_sizes(self) -> bool:
        """Return whether the sizes in `batching` are those that the training set itself gives."""
        try:
            measuring = self._measuring(self.train_dataset, {})
            usual: Any = measuring.pop("sizes", None)
            usual = sizes_of(self.train_dataset, **measuring) if usual is None else usual
        except PlanError:
            return False
        return np.array_equal(usual, self._batching["sizes"])

    def _blind_loader(
        self, stock_loader: Any, collate: Any, options: Mapping[str, Any], reason: PlanError
    ) -> TrainerLoader:
        """Return a loader for samples whose sizes or groups are not known.

        Only a batch of one sample is then sure to keep a cap, and to hold one group.
        """
        is_grouped = bool(self._batching.keys() & {"groups", "one_source_per_batch"})
        count = 1 if is_grouped else options.get("batch_size", 1)
        _log.info(f"evenbatch: evaluation takes {count_of(count, 'sample')} at a time. {reason}")
        blind = {name: options[name] for name in options.keys() & RANKS}
        blind |= {"sizes": np.ones(len(stock_loader.dataset), np.uint8), "padded": False}
        blind |= {"batch_size": count, "shuffle": False}
        sampler = self._sampler_for(stock_loader.dataset, blind, "eval_batching")
        loader = self._plan_loader(stock_loader, sampler, collate, spot_check=False)
        loader.mixes = not is_grouped
        return loader


def _one(sample: Any) -> int:
    return 1
