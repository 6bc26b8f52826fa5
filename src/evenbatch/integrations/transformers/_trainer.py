"""`EvenBatchTrainer`: the arguments that users give, the start of each run, and its logs.

This is the last of the layers that `__init__` lists.

- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- figure: a number that is logged beside the loss, such as an accuracy.
- feed: the object that the Trainer's loop gets as its training DataLoader.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
- replica: one copy of the model. Under tensor parallelism, several processes share one.
- cap: the limit on a batch's total size, such as `max_total` tokens.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
import transformers

from ...sizes import random_state_kept
from ...support import PlanError, gathered
from .._fillers import without_filler_warnings
from .._packed_rows import PackedCollator, unpadded
from .._packing_check import check_packing
from .._patching import replaced
from .._trying import uncompiled
from . import _parallelism, _parents, _watching
from ._backward import WeightedBackward
from ._batching import has_cap
from ._checking import LossCheck
from ._checkpoints import Checkpoint
from ._feed import Feed
from ._resuming import ResumingTrainer
from ._steps import Steps
from ._units import BATCH, Loss

_log = logging.getLogger("evenbatch")

_Unit = str | Callable[[Any], Any]


class EvenBatchTrainer(ResumingTrainer):
    """A `Trainer` whose batches are planned, and whose losses are weighted to match.

    Each step has the gradient of one process on all of the step's samples.

    Args:
        batching: `DistributedBatchSampler`'s options, such as `{"max_total": 8192}`; "sizes" if
            the training set does not know them; and "memory_limit", such as "20GB", to measure
            the model and fill that much. Padding counts towards a cap, unless the collator is
            known to pack or "padded" is False. The seed and the accumulation come from the
            training arguments. For a streamed training set, or with "sharded" among them, they
            are `Stream`'s, and `measure` is by default the length of "input_ids".
        eval_batching: options for evaluation and prediction, over the cap and the measure of
            `batching`; or False for the Trainer's own batches.
        loss_unit: what the loss is a mean over, if your own code computes it: "samples", "labels"
            (those that are not -100), "shifted_labels" (the same without each row's first), "size"
            or the name of a size; "sum" if it is no mean; "batch" if it compares a batch's samples
            with each other; a function that gets a collated batch and returns what the loss
            divides by; or a dict with one of these for each term that `compute_loss` returns.
        spot_check: compare a few samples with their sizes, and each batch with the cap. If the
            collator lays samples end to end, also run `check_packing`.
        replace_batches: use planned batches even if another parent class, or a setting, chooses
            the batches in its own way. By default that is refused.
        watch: log where the time went after each epoch, and save the cost in `output_dir`.
    """

    _steps: Steps | None = None  # of the run under way
    _samples_in_run = 0.0  # on all ranks, once a run has ended

    def __init__(
        self,
        *args: Any,
        batching: Mapping[str, Any],
        eval_batching: Mapping[str, Any] | Literal[False] | None = None,
        loss_unit: _Unit | Mapping[str, _Unit] | None = None,
        spot_check: bool = True,
        replace_batches: bool = False,
        watch: bool = False,
        **kwargs: Any,
    ) -> None:
        # These come first, since TRL's DPOTrainer may run its reference model while it is built.
        self._batching = dict(batching)
        self._eval_batching = eval_batching
        self._lowered_limits = {}
        self._loss_from_argument = None if loss_unit is None else Loss.from_loss_unit(loss_unit)
        self._spot_check = spot_check
        self._replace_batches = replace_batches
        self._term_figures: dict[str, float] = {}  # for the next log of the training loss
        super().__init__(*args, **kwargs)
        if watch:
            _watching.watch(self)

    def check_loss(self) -> None:
        """Raise `PlanError` if the gradient of a few real batches changes when they are cut.

        The error names the `loss_unit` that would fit, also if none was given. This runs
        `compute_loss` and its backward pass a few dozen times, without dropout, and changes no
        weight, no random state and no log. For a sharded model, call it in a single process.
        """
        if _parallelism.is_sharded(self):
            raise PlanError(
                "check_loss needs the whole model on one rank. Call it in a single process, "
                "without FSDP, DeepSpeed or tensor parallelism; a smaller model will do."
            )
        if self._feed is not None:
            raise PlanError("check_loss cannot run during training. Call it before train().")
        loss = None if self._needs_loss_unit() else self._described_loss()
        if loss and self._in_batch_loss_name(loss):
            # Such a loss must change when a batch is cut. It only needs batches of one count.
            self._require_equal_counts(loss)
            return
        with without_filler_warnings():
            loader = self._training_loader()
        collator: Any = self.data_collator
        collate = unpadded(collator) if isinstance(collator, PackedCollator) else loader.collate_fn
        terms_of = functools.partial(self._terms_without_training, loss=loss)
        check = LossCheck(self, loader, collate, terms_of, self._num_items_in, self._is_grouped)
        with (
            self._leaving_no_trace(),
            random_state_kept([collate, self.train_dataset]),
            uncompiled(),
            # Each rank checks by itself, so a loss must not wait for the others.
            replaced(self.accelerator, gather=_alone, gather_for_metrics=_alone, reduce=_alone),
        ):
            check.run(loss)

    def _begin_run(self, checkpoint: Checkpoint | None) -> None:
        """Check the trainer, make the run's loader, and wrap the methods that weight its losses."""
        self._check_trainer()
        loss = self._described_loss()
        self._require_equal_counts(loss)
        self._run_hooks.enter_context(without_filler_warnings())  # any epoch may bring fillers
        super()._begin_run(checkpoint)
        assert self._feed is not None
        _parallelism.forget_preparation_for_evaluation(self)
        backward = WeightedBackward(self, loss, self._known_parents)
        packing_check = None
        if self._spot_check:
            packing_check = functools.partial(self._check_packed_batches, self._feed)
        steps = Steps(self, self._feed, loss, backward, packing_check)
        self._run_hooks.enter_context(replaced(self, _steps=steps, _loss_in_run=loss))
        self._samples_in_run = 0.0
        self._run_hooks.enter_context(steps.installed())
        self._warn_of_ignored_settings()

    def _warn_of_ignored_settings(self) -> None:
        """Warn of training arguments that planned batches do not heed, but not again in a retry."""
        ignored = _parents.overridden_settings(self.args)
        is_retry = bool(self._lowered_limits)  # after running out of memory
        if ignored and self.is_world_process_zero() and not is_retry:
            _log.warning(
                f"evenbatch: batching makes the training batches, so {' and '.join(ignored)} "
                "has no effect on them"
            )

    def _require_equal_counts(self, loss: Loss) -> None:
        """Raise `PlanError` if a loss compares a batch's samples, and batches differ in count."""
        in_batch_loss = self._in_batch_loss_name(loss)
        batching = self._batching
        has_one_batch_a_step = self.args.world_size * self.args.gradient_accumulation_steps == 1
        # `global_batch_size` fixes a step's count, which is a batch's only if the step has one.
        has_fixed_count = batching.get("batch_size") or (
            batching.get("global_batch_size") and has_one_batch_a_step
        )
        if in_batch_loss and (has_cap(batching) or not has_fixed_count):
            fix = "Give batching batch_size in place of a cap or of global_batch_size"
            if self._is_streamed(self.train_dataset):
                fix = "A stream has no batch_size. Load it as a dataset, and give batching that"
            raise PlanError(
                f"{in_batch_loss} compares a batch's samples with each other, so it changes with "
                f"their number, and these batches differ in that. {fix}, with loss_unit={BATCH!r}."
            )

    def _check_packed_batches(self, feed: Feed) -> None:
        """Check that packed samples do not see each other, with training's collator and rows."""
        collate: Any = feed.collate_fn
        if isinstance(self.data_collator, PackedCollator):
            rows = self.data_collator.rows or feed.source.options.rows or 1
            collate = dataclasses.replace(self.data_collator, rows=rows)
        # A sharded model runs only inside its wrapper. DDP's would wait for a backward pass.
        is_sharded = _parallelism.is_sharded(self)
        self._check_packing(self.model_wrapped if is_sharded else self.model, collate)

    def _check_packing(self, model: Any, collate: Any) -> None:
        """Raise `PlanError` unless the model keeps apart the samples that share a row."""
        with self.accelerator.autocast():
            check_packing(model, collate)

    def _batches_ahead(self) -> int:
        """Return how many batches have been fetched for a step that is not taken yet."""
        assert self._steps is not None
        return self._steps.batches_ahead

    @property
    def _is_on_filler(self) -> bool:
        """Whether the current batch only keeps the ranks in step, and so belongs in no figure."""
        if self._evaluation is not None and self._evaluation.current_info is not None:
            return self._evaluation.current_info.filler
        if self._steps is None:
            return False
        weights = self._steps.backward.current_weights
        return weights is not None and weights.is_filler

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Combine the ranks' figures before a log. Unlike `log`, this is called on all ranks.

        At the run's end it also adds up the samples that were trained on, for `log`.
        """
        steps_since_log = self.state.global_step - self._globalstep_last_logged
        # As in the Trainer's method, which this overrides, a log needs a step since the last one.
        is_logged = self.control.should_log and steps_since_log > 0
        if is_logged:
            self._combine_terms(steps_since_log)
        # The run's last log, of its totals, takes the figures that no earlier one has.
        if is_logged or self.control.should_training_stop:
            self._combine_figures("train")
        if self.control.should_training_stop and self._steps:
            # The processes of one replica have trained on the same samples.
            by_process = gathered(self._steps.samples_done)
            self._samples_in_run = sum(by_process) * self._steps.replicas / len(by_process)
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _combine_terms(self, steps_since_log: int) -> None:
        """Average each term of the loss over the ranks and the steps, for the next log."""
        if self._steps is None or not self._steps.backward.term_totals:
            return
        totals = self._steps.backward.term_totals
        by_process = self.accelerator.gather(torch.stack([*totals.values()]))
        means = by_process.view(-1, len(totals)).mean(dim=0) / steps_since_log
        self._term_figures = {
            f"{name}_loss": mean for name, mean in zip(totals, means.tolist(), strict=True)
        }
        totals.update({name: torch.zeros_like(total) for name, total in totals.items()})

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as the Trainer does, with each term of the loss and the true samples a second."""
        logs.update(self._term_figures)
        self._term_figures = {}
        # The Trainer would estimate this from per_device_train_batch_size.
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(
                self._samples_in_run / logs["train_runtime"], 3
            )
        super().log(logs, *args, **kwargs)


def _alone(value: Any, *_: Any, **__: Any) -> Any:
    """Return the value as it is, as `gather` or `reduce` does in a single process."""
    return value


class EvenBatchSeq2SeqTrainer(EvenBatchTrainer, transformers.Seq2SeqTrainer):
    """`Seq2SeqTrainer`. `batching={"max_total": N}` caps the padded inputs, and the labels too."""

    def _known_padding(self) -> dict[str, Any]:
        """Return the options for padded batches, which this trainer always has."""
        multiple = getattr(self.data_collator, "pad_to_multiple_of", None)
        return {"padded": True, "pad_to_multiple_of": multiple}

    def _caps_labels(self, dataset: Any) -> bool:
        """Return True, since this trainer's labels are always a text of their own."""
        return True
