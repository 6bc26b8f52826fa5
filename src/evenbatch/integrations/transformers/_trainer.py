"""`EvenBatchTrainer`: give each batch's loss its share of the step."""

import collections
import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers import Trainer

from ...padding import pad_sequences
from ...planning import PLAIN
from ...serving import Step
from ...support import PlanError, gathered
from .._packed_rows import PackedCollator, unpadded
from .._packing_check import check_packing
from .._patching import replaced
from .._trying import trying
from ..accelerate._prepare import data_parallel_ranks
from . import _parents, _reduction, _watching
from ._batching import columns_of
from ._feed import foreign_batches
from ._reduction import COUNTED, LABELS, SHIFTED_LABELS, SUM, UNITS, Unit
from ._resuming import ResumingTrainer
from ._shares import Share, shares_by_count

_BOTH_SIDES = ("input_ids", "labels")

Counter = Callable[[list[Any]], Any]
"""Counts the labels in some batches as the Trainer does: a tensor, or None if it counts none."""


class _WholeStep(dict[str, Any]):
    """A step's batches as one. Its entries are those that the Trainer counts tokens in."""

    def __init__(self, batches: list[Mapping[str, Any]], main_input: str) -> None:
        super().__init__(
            (name, torch.cat([batch[name].flatten() for batch in batches]))
            for name in (main_input, "attention_mask")
            if all(isinstance(batch.get(name), torch.Tensor) for batch in batches)
        )
        self.step = Step(batches)


class EvenBatchTrainer(ResumingTrainer):
    """A `Trainer` whose batches are planned, and whose losses are weighted to match.

    Each step has the gradient of one process on all of the step's samples.

    Args:
        batching: `DistributedBatchSampler`'s options, such as `{"max_total": 8192, "padded":
            True}`; "sizes" if the training set does not know them; and "memory_limit", such as
            "20GB", to measure the model and fill that much. The seed and the accumulation come
            from the training arguments. For a streamed training set, or with "sharded" among
            them, they are `Stream`'s, and `measure` is by default the length of "input_ids".
        eval_batching: options for evaluation and prediction, over the cap and the measure of
            `batching`; or False for the Trainer's own batches.
        loss_unit: what the loss is a mean over: "samples", "labels" (those that are not -100),
            "shifted_labels" (the same without each row's first), "size" or the name of a size; or
            "sum" if it is no mean. By default it is found by trying the loss on a few samples. It
            is not used where the loss divides by `num_items_in_batch`.
        spot_check: compare a few samples with their sizes, and the first batches with the cap. If
            the collator lays samples end to end, also run `check_packing`.
        replace_batches: use planned batches even if another parent class, or a setting, chooses
            the batches in its own way. By default that is refused.
        watch: log where the time went after each epoch, and save the cost in `output_dir`.
    """

    def __init__(
        self,
        *args: Any,
        batching: Mapping[str, Any],
        eval_batching: Mapping[str, Any] | Literal[False] | None = None,
        loss_unit: str | None = None,
        spot_check: bool = True,
        replace_batches: bool = False,
        watch: bool = False,
        **kwargs: Any,
    ) -> None:
        # These come first, since TRL's DPOTrainer may run its reference model while it is built.
        self._batching, self._eval_batching, self._lowered = dict(batching), eval_batching, {}
        self._loss_unit, self._spot_check = loss_unit, spot_check
        self._replace_batches = replace_batches
        self._unit: Unit | None = None  # that losses are weighted by, once it is known
        self._shares: collections.deque[Share] = collections.deque()  # of the step under way
        self._samples_done = 0  # by this rank, in this run
        self._compared_pass: Any = None
        super().__init__(*args, **kwargs)
        if watch:
            _watching.watch(self)

    def _begin_run(self, checkpoint: Path | None) -> None:
        """Also forget the last run's loss unit, and name the arguments that have no effect."""
        super()._begin_run(checkpoint)
        self._unit, self._samples_done, self._compared_pass = None, 0, None
        self._shares.clear()
        given = _parents.overridden_settings(self.args)
        if given and self.is_world_process_zero() and not self._lowered:
            logging.getLogger("evenbatch").warning(
                f"evenbatch: batching makes the training batches, so {' and '.join(given)} "
                "has no effect on them"
            )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # The Trainer would estimate this from per_device_train_batch_size.
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            # The processes of one replica have trained on the same samples.
            by_process = gathered(self._samples_done, None)
            samples = sum(by_process) * self._replicas / len(by_process)
            logs["train_samples_per_second"] = round(samples / logs["train_runtime"], 3)
        super().log(logs, *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Fetch the batches of one step, and work out each one's share of it."""

        def count_labels(batches: list[Any]) -> torch.Tensor | None:
            with self._counting_alone():
                _, count = Trainer.get_batch_samples(
                    self, iter(batches), len(batches), *args, **kwargs
                )
            return None if count is None else torch.as_tensor(count, device=self.args.device)

        if self._feed is None:
            raise foreign_batches()
        self._warn_of_unused_shares()
        if epoch_iterator is not self._compared_pass:
            self._compared_pass = epoch_iterator
            self._feed.source.compare_ranks()
        step = self._feed.next_step(epoch_iterator)
        if not step:
            return [], None
        self._fetched = self.state.global_step, len(step)
        self._unit = self._unit or self._found_unit(step[0], count_labels)
        batches = [self._in_shape(batch, info.shape) for batch, info in step]
        # Call the other base class too: a trainer may change the batches here.
        with self._counting_alone():
            batches, _ = super().get_batch_samples(iter(batches), len(batches), *args, **kwargs)
        infos = [info for _, info in step]
        self._samples_done += sum(len(info.indices) for info in infos if not info.filler)
        shares, total = self._shares_of(self._unit, batches, infos, count_labels)
        self._shares = collections.deque(shares)
        if self._feed.source.options.cuts_steps:  # the Trainer can only accumulate a fixed number
            batches = [_WholeStep(batches, getattr(self.model, "main_input_name", "input_ids"))]
        return batches, total

    def _shares_of(
        self, unit: Unit, batches: list[Any], infos: list[Any], count_labels: Counter
    ) -> tuple[list[Share], torch.Tensor | None]:
        """Return each batch's share, and the step's labels on all ranks if the loss asks for them.

        Each batch's loss is a mean over that batch alone, and weighs the batch's part of the step's
        units. So a term that ignores `num_items_in_batch`, such as a router's, is averaged too.
        Weights are also multiplied by the ranks, whose gradients DDP averages.
        """
        ranks = self._replicas
        # A `compute_loss_func` is handed a count even if it does not use one.
        handed = None if self.compute_loss_func is None else count_labels(batches)
        if unit.name == SUM:
            return [Share(0.0 if info.filler else ranks, handed) for info in infos], handed
        if unit.name not in (COUNTED, LABELS, SHIFTED_LABELS):  # the plan has counted these
            return [Share(info.weights[unit.name], handed) for info in infos], handed

        if unit.name == COUNTED:
            counts = [count_labels([batch]) for batch in batches]
        else:
            counts = [unit.count_in(batch, {}).to(self.args.device) for batch in batches]
        fillers = [info.filler for info in infos]
        shares, total = shares_by_count(counts, fillers, ranks, self.accelerator)
        if unit.name != COUNTED:
            return [share._replace(labels=handed) for share in shares], handed
        pairs = zip(shares, counts, strict=True)
        return [share._replace(labels=count.clamp(min=1)) for share, count in pairs], total

    def _warn_of_unused_shares(self) -> None:
        """Warn if a whole step has gone by without our `training_step`."""
        if self._shares and len(self._shares) == self._fetched[1]:
            warnings.warn(
                "This trainer's training_step does not call super().training_step, so the loss "
                "weights are not applied, and fillers are trained on. Call it, and put a loss of "
                "your own into compute_loss.",
                stacklevel=2,
            )

    def _in_shape(self, batch: Any, shape: Any) -> Any:
        """Pad the batch to the planned shape, if it has one."""
        if not isinstance(shape, tuple):
            return batch
        if tuple(getattr(batch.get("input_ids"), "shape", shape)) == shape:
            return batch
        # Empty rows are harmless only where the loss is known to skip the label -100.
        is_by_token = getattr(batch.get("labels"), "ndim", 0) == 2
        if not (
            is_by_token and self._unit and self._unit.name in (COUNTED, LABELS, SHIFTED_LABELS)
        ):
            raise PlanError(
                "With shapes, batches are padded with empty rows, and this loss is not known to "
                "skip those. Pad and mask in the collator, with evenbatch.padding.pad_sequences "
                "and trainer.batch_sampler.plan.shape_of, or remove shapes."
            )
        token = getattr(getattr(self.model, "config", None), "pad_token_id", None)
        return pad_sequences(batch, shape, token or 0)[0]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Run forward and backward on a batch, or on each batch of a whole step."""
        if not isinstance(inputs, _WholeStep):
            return self._weighted_step(model, inputs, num_items_in_batch)
        batches = inputs.step.in_turn(lambda: self._holding_back(model))
        return sum(self._weighted_step(model, batch, num_items_in_batch) for batch in batches)

    @contextlib.contextmanager
    def _holding_back(self, model: Any) -> Iterator[None]:
        """Let gradients only add up, as the Trainer does for all but a step's last batch."""
        self.accelerator.sync_gradients = False
        with self._without_synchronising(model):
            yield
        self.accelerator.sync_gradients = True

    def _without_synchronising(self, model: Any) -> Any:
        """Return the context that `Trainer._run_epoch` chooses for such a batch."""
        syncs = self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        if syncs or self.is_deepspeed_enabled:  # which goes by sync_gradients, and refuses no_sync
            return contextlib.nullcontext()
        if self._was_loaded_sharded and hasattr(self.model, "set_requires_gradient_sync"):
            return self._defer_fsdp_gradient_reduction()
        return self.accelerator.no_sync(model)

    def _weighted_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        """Run the stock `training_step` on one batch, with its loss weighted."""
        if not self._shares:  # someone calls it outside the loop
            return super().training_step(model, inputs, num_items_in_batch)
        share, compute_loss = self._shares.popleft(), self.compute_loss
        accepts_count = self.model_accepts_loss_kwargs

        def weighted(model: Any, inputs: Any, **_: Any) -> Any:
            with replaced(self, model_accepts_loss_kwargs=accepts_count, compute_loss=compute_loss):
                return share.of(self._loss(model, inputs, share.labels))

        # Wrapping here reaches a subclass's own compute_loss too. The flags tell the Trainer that
        # the loss is scaled for the whole step, or it would divide by the accumulation count.
        flags = {"model_accepts_loss_kwargs": True, "loss_is_scaled_for_ga": True}
        with replaced(self, compute_loss=weighted, _is_aside=not share.weight, **flags):
            return super().training_step(model, inputs, 1)

    @property
    def _replicas(self) -> int:
        """The number of model replicas. After a run, they are those that the job would have."""
        if self._feed is None:
            return data_parallel_ranks(self.accelerator)[0]
        return self._feed.source.ranks.likely_size

    def _check_packing(self, model: Any, collate: Any) -> None:
        """Raise `PlanError` unless the model keeps apart the samples that share a row."""
        with self.accelerator.autocast():
            check_packing(model, collate)

    def _found_unit(self, first: tuple[Any, Any], count_labels: Counter) -> Unit:
        """Try the loss on a few samples to see what it is a mean over, and check packed rows."""
        assert self._feed is not None
        collate = in_training = self._feed.collate_fn
        if isinstance(self.data_collator, PackedCollator):
            collate = unpadded(self.data_collator)
            rows = self.data_collator.rows or self._feed.source.options.rows or 1
            in_training = dataclasses.replace(self.data_collator, rows=rows)
        trials, sizes = self._feed.loader.tried(collate)
        stated = self._stated_unit(list(sizes))
        model: Any = self.model_wrapped
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = self.model

        def loss(batch: Any, count: int | None = None) -> Any:
            return self._loss_aside(model, batch, count)

        with trying(model):
            if self._spot_check and _reduction.is_packed(trials[0].both):
                self._check_packing(model, in_training)
            is_counted = count_labels([trials[0].both]) is not None
            if is_counted and any(_reduction.divides_by_count(trial, loss) for trial in trials):
                return Unit(COUNTED)
            if stated:
                return stated
            unit = _reduction.unit_of(trials, loss, sizes)
            if unit and _reduction.is_rows(trials[0].both):
                batch, batch_sizes = first[0], first[1].sizes
                if not _reduction.is_rows(batch, len(first[1].indices)):  # it cannot be halved
                    batch, batch_sizes = trials[0].alone, {PLAIN: [1]}
                holds = _reduction.holds_for(unit, batch, batch_sizes, loss)
                unit = unit if all(gathered(holds, None)) else None
        if unit is None:
            raise PlanError(
                "Trying the loss on a few samples did not show what it is a mean over, so batches "
                "cannot be weighted. Pass EvenBatchTrainer(loss_unit=...) with one of "
                f"{[*UNITS, *sizes]}. For a loss that compares a batch's samples with each other, "
                "pass 'samples'. For class weights, pass them to torch's cross_entropy."
            )
        return unit

    def _stated_unit(self, sizes: list[str]) -> Unit | None:
        """Return the unit that the user has named, if any."""
        if self._loss_unit == PLAIN and len(sizes) == 1:
            return Unit(sizes[0])
        if self._loss_unit not in (None, *UNITS, *sizes):
            raise PlanError(
                f"loss_unit must be one of {[*UNITS, *sizes]}, not {self._loss_unit!r}."
            )
        return Unit(self._loss_unit) if self._loss_unit else None


class EvenBatchSeq2SeqTrainer(EvenBatchTrainer, transformers.Seq2SeqTrainer):
    """`Seq2SeqTrainer`. `batching={"max_total": N}` caps the padded inputs, and the labels too."""

    def _padding(self) -> dict[str, Any]:
        multiple = getattr(self.data_collator, "pad_to_multiple_of", None)
        return {"padded": True, "pad_to_multiple_of": multiple}

    def _measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Measure the inputs and the labels, as far as the dataset has them."""
        cap, sides = options.get("max_total"), [n for n in _BOTH_SIDES if n in columns_of(dataset)]
        # A calibration of padded batches is for one size.
        is_calibrated = options.keys() & {"calibration", "memory_limit"}
        if is_calibrated or not (cap and options.get("padded")) or "input_ids" not in sides:
            return super()._measuring(dataset, options)
        if isinstance(cap, Mapping) and "labels" not in sides:  # a set to predict on
            cap = {name: limit for name, limit in cap.items() if name != "labels"}
        return {"column": sides, "max_total": cap}
