"""Choose the batches of the Trainer's evaluations and predictions.

This is the third layer of `EvenBatchTrainer`. It decides whether planned batches take the place of
the Trainer's own, makes their loader, and leaves the pass itself to `_evaluation`.

- stock: the Trainer's own, as it is without evenbatch.
- cap: the limit on a batch's total size, such as `max_total` tokens.
- measuring: the options that say where sizes come from: "sizes", "measure" or "column".
- figure: a number that is logged beside the loss, such as an accuracy.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainer

from ...planning import plan_in_order
from ...sampler import DistributedBatchSampler
from ...serving import MEASURING, spot_check
from ...sizes import guessed_column, sizes_of
from ...support import PlanError, count_of
from .._fillers import without_filler_warnings
from .._packed_rows import PackedCollator, unpadded
from .._patching import replaced, wrapped
from ..accelerate._prepare import data_parallel_ranks
from . import _parents
from ._authors import has_users_hooks, users_override
from ._batching import RANK_OPTIONS, BatchingTrainer, PlannedDataset, has_cap
from ._collators import makes_rows
from ._evaluation import Evaluation
from ._loaders import TrainerLoader
from ._units import BATCH, LABELS, UNIT_CHOICES, Loss
from ._weights import as_whole_step

_log = logging.getLogger("evenbatch")

# The options of training that hold for any dataset, and do not depend on the order of batches.
_INHERITED_BY_STREAMS = RANK_OPTIONS | {
    "measure",
    "column",
    "max_total",
    "max_samples",
    "padded",
    "pad_to_multiple_of",
    "calibration",
}
_INHERITED_BY_PLANS = _INHERITED_BY_STREAMS | {"workers", "memory_limit"}


class EvaluatingTrainer(BatchingTrainer):
    """Evaluates on planned batches. A subclass's own loader or sampler is left as it is."""

    _eval_batching: Mapping[str, Any] | Literal[False] | None
    # The Trainer's latest loader of evaluation, and its dataset before any column was removed.
    _last_loader_and_dataset: tuple[Any, Any] = None, None
    _evaluation: Evaluation | None = None  # under way

    def _combine_figures(self, mode: str) -> None:
        """Combine all ranks' figures of "train" or "eval" for the next log. All ranks call this."""

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the Trainer's own loader, and note it for `evaluation_loop` to replace."""
        own_sets = cast(Any, self.eval_dataset)
        dataset = own_sets[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if dataset is None:
            dataset = own_sets
        # With persistent workers the Trainer keeps its first loader, and reuses it for any dataset.
        is_own_set = dataset is own_sets or isinstance(eval_dataset, str)
        asks_to_persist = self.args.dataloader_persistent_workers
        # So allow that only for the trainer's own sets, and only if that loader is really run.
        persists = asks_to_persist and is_own_set and self._keeps_stock_evaluation
        with replaced(self.args, dataloader_persistent_workers=persists):
            loader = super().get_eval_dataloader(eval_dataset)
        self._last_loader_and_dataset = loader, dataset
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the Trainer's own loader, and note it for `evaluation_loop` to replace."""
        with replaced(self.args, dataloader_persistent_workers=False):
            loader = super().get_test_dataloader(test_dataset)
        self._last_loader_and_dataset = loader, test_dataset
        return loader

    @property
    def _keeps_stock_evaluation(self) -> bool:
        """Whether evaluation keeps the Trainer's own batches."""
        if self._eval_batching is not None:
            return self._eval_batching is False
        if has_cap(self._batching):  # the Trainer's own batches might exceed it
            return False
        # These losses and parents need equally many samples in each batch, as the Trainer gives.
        loss = self._loss_from_argument
        return bool(
            (loss and BATCH in loss.units.values())
            or _parents.loss_that_compares_samples(self)
            or _parents.parent_that_gathers(self, self._known_parents)
        )

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Run the Trainer's loop on our batches, if `dataloader` is one that it has just made.

        Any other loader is a subclass's or the caller's own, and is run as it is. So is the
        Trainer's, where `_plans_evaluation` says no.
        """
        loop = functools.partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        stock_loader, dataset = self._last_loader_and_dataset
        self._last_loader_and_dataset = None, None
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        if stock_loader is dataloader and self._plans_evaluation(stock_loader, dataset):
            with without_filler_warnings():
                loader = self._evaluation_loader(stock_loader, dataset, prediction_loss_only)
            evaluation = Evaluation(
                self,
                loader,
                self._loss_or_refusal(),
                self._loss_without_compute_loss(prediction_loss_only),
                # `predict` returns the outputs. `evaluate` may score each batch and drop them.
                keeps_outputs=description == "Prediction" or not self.args.batch_eval_metrics,
            )
            # A process that sees several GPUs would cut each batch by `nn.DataParallel`.
            one_gpu = replaced(self.args, _n_gpu=min(self.args.n_gpu, 1))
            with one_gpu, as_whole_step(self), replaced(self, _evaluation=evaluation):
                output = evaluation.run(loop, metric_key_prefix)
            # A callback that goes through this loader expects the dataset's order.
            self.callback_handler.eval_dataloader = stock_loader
        else:
            with wrapped(self, "compute_loss", _with_terms_added_up):
                output = loop(dataloader)
        self._combine_figures("eval")
        return output

    def _loss_or_refusal(self) -> Loss | PlanError:
        """Return the trainer's loss, or the error to raise if the evaluation computes one.

        The error has to wait, since a prediction may compute no loss at all.
        """
        try:
            loss = self._described_loss()
        except PlanError as error:
            return error
        in_batch_loss = self._in_batch_loss_name(loss)
        if in_batch_loss and has_cap(self._evaluation_options(_INHERITED_BY_PLANS)):
            return PlanError(
                f"{in_batch_loss} compares a batch's samples with each other, so under a cap it is "
                "not the same loss. Give batching batch_size in place of a cap. If you only "
                "evaluate, eval_batching=False will do."
            )
        return loss

    def _loss_without_compute_loss(self, only_loss: bool) -> Loss | PlanError:
        """Return the loss of a `prediction_step` that computes one itself, or the error for it."""
        loss = self._loss_from_argument
        generates = getattr(self.args, "predict_with_generate", False) and not only_loss
        if generates and isinstance(self, Seq2SeqTrainer):
            # `Seq2SeqTrainer.prediction_step` then takes the model's own loss.
            if self.label_smoother is not None:
                loss = Loss.of(LABELS)
            elif self._users_loss_code_in_model() is None:
                loss = self._loss_of_model() or loss
        # `prediction_step` gives one number, which cannot be weighted term by term.
        if loss is not None and not loss.has_terms:
            return loss
        code_name = users_override(self, "prediction_step") or "prediction_step"
        return PlanError(
            f"{code_name} gets its loss without compute_loss, and evenbatch must know what that "
            "one loss is a mean over, to give the loss of the whole set. Call self.compute_loss "
            f"there, or pass eval_batching=False, or one of these as loss_unit:\n{UNIT_CHOICES}"
        )

    def _plans_evaluation(self, stock_loader: DataLoader[Any], dataset: Any) -> bool:
        """Return whether our batches take the place of the Trainer's own."""
        if self._keeps_stock_evaluation or dataset is None:
            return False
        if self._is_streamed(dataset):  # without a cap, a stream has no way to be batched
            return has_cap({**self._batching, **(self._eval_batching or {})})
        if isinstance(dataset, Mapping) or not len(dataset):  # several sets, or nothing to plan
            return False
        # A sampler that does more than visit each sample once is the user's choice, and stays.
        return not _parents.special_sampler(stock_loader, _parents.SEQUENTIAL_SAMPLER)

    def _evaluation_options(self, inherited: set[str]) -> dict[str, Any]:
        """Return the `inherited` options of `batching`, overridden by those of `eval_batching`."""
        training = {**self._batching, **self._lowered_limits}
        eval_batching = self._eval_batching or {}
        if eval_batching.keys() & MEASURING:  # its way to get sizes replaces that of training
            inherited = inherited - MEASURING
        options = {name: value for name, value in training.items() if name in inherited}
        cost = training.get("cost")
        if isinstance(cost, str) or callable(cost):  # an array is of the training samples
            options["cost"] = cost
        return {**options, **eval_batching, "shuffle": False}

    def _evaluation_loader(
        self, stock_loader: DataLoader[Any], dataset: Any, only_loss: bool
    ) -> TrainerLoader:
        """Return a loader that keeps the cap, and whose outputs can be told apart by sample.

        `only_loss` says that no outputs are kept, so they need not be told apart. If the set cannot
        be planned with training's options, and the user has given no `eval_batching`, the loader
        does without sizes.
        """
        collate = stock_loader.collate_fn
        if isinstance(self.data_collator, PackedCollator):
            collate = unpadded(self.data_collator)
        if self._is_streamed(dataset):
            return self._evaluation_stream(dataset, collate, only_loss)
        options = self._evaluation_options(_INHERITED_BY_PLANS)
        if options.get("memory_limit") and not self._calibration and self.train_dataset:
            self._training_plan()  # it measures the model, on samples that have labels
        # Outputs are put into the dataset's order by their rows. Where a sample has no row of its
        # own, as in a packed batch, each batch must be a single sample.
        has_rows = functools.partial(makes_rows, collate)
        # The collator is tried on two copies of sample 0.
        may_share_batches = only_loss or (
            self.args.eval_do_concat_batches and spot_check.loaded(stock_loader, [0, 0], has_rows)
        )
        if has_cap(options):
            options["oversize"] = "alone"  # no sample may be left out of an evaluation
            if not may_share_batches:
                options["max_samples"] = 1
        else:
            # Without a cap, batches have a fixed count: `max_samples`, or else the Trainer's own.
            default_count = options.pop("max_samples", self.args.eval_batch_size)
            options.setdefault("batch_size", default_count)
            if not may_share_batches:
                options["batch_size"] = 1
        try:
            self._refuse_training_only_options(options)
            planned = self._plan_for(dataset, options, "eval_batching")
        except PlanError as error:
            if self._eval_batching is not None:
                raise
            return self._loader_without_sizes(stock_loader, collate, options, error)
        planned = self._ordered_if_seen(planned)
        return self._plan_loader(stock_loader, planned, collate, self._cap_check(dataset))

    @property
    def _user_sees_batches(self) -> bool:
        """Whether the user's code gets each batch of an evaluation, and so may collect them."""
        return bool(
            users_override(self, "prediction_step", self._known_parents)
            or self._users_loss_code()
            or self.args.batch_eval_metrics
            or has_users_hooks(self.model)
        )

    def _ordered_if_seen(self, planned: PlannedDataset) -> PlannedDataset:
        """Return the plan, with its batches in the dataset's order if the user's code sees them."""
        if not self._user_sees_batches:
            return planned
        unordered = planned.sampler
        ranks: Any = {"num_replicas": unordered.num_replicas, "rank": unordered.rank}
        sampler = DistributedBatchSampler(plan_in_order(unordered.plan), **ranks)
        return dataclasses.replace(planned, sampler=sampler)

    def _evaluation_stream(self, dataset: Any, collate: Any, only_loss: bool) -> TrainerLoader:
        """Return the loader that evaluates a streamed dataset. Every rank reads all of that."""
        options = self._evaluation_options(_INHERITED_BY_STREAMS)
        first_sample = next(iter(dataset))
        collate = self._get_collator_with_removed_columns(collate, "evaluation")
        measuring = {name: options[name] for name in options.keys() & MEASURING}
        # Given "sizes" may be in any unit, so the default measure might not fit the cap.
        if not measuring and "sizes" not in self._batching:
            measuring = self._default_measuring(dataset, options)
        if measuring.get("column") == "input_ids" and "input_ids" not in first_sample:
            measuring = {}  # these samples cannot be measured that way
        has_sizes = bool(measuring) and has_cap(options)
        if not has_sizes:  # one sample is sure to keep any cap
            options = {name: options[name] for name in options.keys() & RANK_OPTIONS}
            options.update(measure=_size_of_one, max_total=1, padded=False, shuffle=False)
        joins_batches = self.args.eval_do_concat_batches
        may_share_batches = only_loss or (
            joins_batches and makes_rows(collate, [first_sample, first_sample])
        )
        if not may_share_batches:
            options["max_samples"] = 1  # the outputs cannot be told apart by sample
        # No sample may be left out, and the source is not split among the ranks beforehand.
        options.update(oversize="alone", sharded=False)
        if self._user_sees_batches:
            # Keep the dataset's order: with one sample a rank in its buffer, a stream cannot sort.
            options["buffer"] = data_parallel_ranks(self.accelerator)[0]  # the number of ranks
        # Without workers, a sample's index is its place in the stream.
        return self._stream_loader(dataset, options, collate, workers=0, has_sizes=has_sizes)

    def _refuse_training_only_options(self, options: Mapping[str, Any]) -> None:
        """Raise `PlanError` if the groups or sizes in `batching` are all that is known.

        Those are the training samples', and say nothing of the set that is evaluated.
        """
        batching = self._batching
        if self._is_grouped and self._eval_batching is None:
            raise PlanError("batching's groups are the training set's. Give eval_batching groups.")
        has_only_training_sizes = "sizes" in batching and not options.keys() & MEASURING
        if has_only_training_sizes and not self._has_usual_sizes():
            raise PlanError(
                "batching's sizes are the training set's. Give eval_batching a measure."
            )

    def _has_usual_sizes(self) -> bool:
        """Return whether the sizes in `batching` are those that the training set itself gives.

        If so, the set that is evaluated can be measured in the same default way.
        """
        try:
            measuring = self._default_measuring(self.train_dataset, {})
            if not measuring and guessed_column(self.train_dataset):
                return False
            usual: Any = measuring.pop("sizes", None)
            if usual is None:
                usual = sizes_of(self.train_dataset, **measuring)
        except PlanError:
            return False
        return np.array_equal(usual, self._batching["sizes"])

    def _loader_without_sizes(
        self,
        stock_loader: Any,
        collate: Any,
        options: Mapping[str, Any],
        reason: PlanError,
    ) -> TrainerLoader:
        """Return a loader for samples whose sizes or groups are not known.

        Only a batch of one sample is then sure to keep a cap, and to hold one group. `reason` is
        why the set could not be planned, for the log.
        """
        count = 1 if self._is_grouped else options.get("batch_size", 1)
        _log.info(f"evenbatch: evaluation takes {count_of(count, 'sample')} at a time. {reason}")
        by_count = {name: options[name] for name in options.keys() & RANK_OPTIONS}
        sizes = np.ones(len(stock_loader.dataset), np.uint8)
        by_count.update(sizes=sizes, padded=False, batch_size=count, shuffle=False)
        planned = self._ordered_if_seen(
            self._plan_for(stock_loader.dataset, by_count, "eval_batching")
        )
        loader = self._plan_loader(stock_loader, planned, collate, check=None)
        loader.has_sizes = False
        return loader


def _with_terms_added_up(compute_loss: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `compute_loss` and add its terms up, since the Trainer's own loop takes one loss."""
    result = compute_loss(*args, **kwargs)
    loss, *outputs = result if isinstance(result, tuple) else (result,)
    if not isinstance(loss, Mapping):
        return result
    total = sum(loss.values())
    return (total, *outputs) if outputs else total


def _size_of_one(sample: Any) -> int:
    """Measure any sample as 1, so that a cap of 1 gives batches of one sample."""
    return 1
