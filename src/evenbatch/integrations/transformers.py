"""The Hugging Face Trainer."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from ..padding import pad_sequences
from ..planning import PLAIN, EpochPlan
from ..sampler import DistributedBatchSampler, cursor_of
from ..serving import BatchInfo, PaddingWatch, Position, infos_of_pass
from ..serving import spot_check as _spot_check
from ..sizes import is_stream
from ..streaming import progress_of
from ..support import PlanError, check_version, replaced
from . import _reduction, _trainer_batching, _trainer_stream
from ._packed_rows import PackedCollator, check_packing, unpadded
from ._reduction import COUNTED, LABELS, SAMPLES, SHIFTED_LABELS, SUM, Trial
from ._trainer_batching import LOADER_OPTIONS, MEASURING
from ._trainer_evaluation import EvaluatingTrainer
from ._trainer_steps import ElasticTrainer, Restart, TrainerBatches, WholeStep
from ._trainer_stream import StreamFeed
from .accelerate import unshared

check_version("transformers", transformers)

__all__ = ["EvenBatchSeq2SeqTrainer", "EvenBatchTrainer", "PackedCollator", "check_packing"]

_STATE_FILE = "evenbatch.json"
_OVERRIDDEN = (
    "per_device_train_batch_size",
    "group_by_length",
    "train_sampling_strategy",
    "dataloader_drop_last",
)


class EvenBatchTrainer(EvaluatingTrainer, ElasticTrainer):
    """A `Trainer` whose batches are planned, and whose losses are weighted to match.

    Each step has the gradient of one process on all of the step's samples.

    Args:
        batching: `DistributedBatchSampler`'s options, such as `{"max_total": 8192, "padded":
            True}`, and "sizes" if the training set does not know them. The seed and the
            accumulation come from the training arguments. For a streamed training set, or with
            "sharded" among them, they are `Stream`'s, and `measure` is by default the length of
            "input_ids".
        eval_batching: options for evaluation and prediction, over the cap and the measure of
            `batching`; or False for the Trainer's own batches.
        loss_unit: what the loss is a mean over: "samples", "labels" (those that are not -100),
            "shifted_labels" (the same without each row's first), "size" or the name of a size; or
            "sum" if it is no mean. By default it is found by trying the loss on a few samples. It
            is not used where the loss divides by `num_items_in_batch`.
        spot_check: compare a few samples with their sizes, and the first batches with the cap. With
            a `PackedCollator`, also run `check_packing`.
    """

    def __init__(
        self,
        *args: Any,
        batching: Mapping[str, Any],
        eval_batching: Mapping[str, Any] | Literal[False] | None = None,
        loss_unit: str | None = None,
        spot_check: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._batching, self._eval_batching = dict(batching), eval_batching
        self._loss_unit = loss_unit
        self._spot_check, self._padding_watch = spot_check, PaddingWatch()
        self._sampler: DistributedBatchSampler | None = None
        self._loader: Any = None
        self._feed: StreamFeed | None = None  # if the training set is a stream
        self._unit: str | None = None  # that losses are weighted by, once it is known
        self._pass: tuple[Any, Iterator[tuple[int, BatchInfo]]] | None = None
        self._steps_done = 0  # in the epoch under way
        self._samples_done = 0  # by this rank, in this call of train
        self._step_weights: collections.deque[float] = collections.deque()
        self.add_callback(_SavePosition(self._save_position))  # type: ignore[no-untyped-call,unused-ignore]

    @property
    def batch_sampler(self) -> DistributedBatchSampler:
        """The sampler of the training batches."""
        if self._sampler is None:
            options = _trainer_batching.for_training(self._own_batching(), self.args)
            self._sampler = self._sampler_for(self.train_dataset, options, "batching")
        return self._sampler

    @property
    def _streams(self) -> bool:
        """Some sources, such as a lazy `CutSet`, have an index too."""
        return is_stream(self.train_dataset) or "sharded" in self._batching

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call,unused-ignore]
        self._unit = self._pass = self._feed = self._restart = None
        self._samples_done = 0
        self._report_overridden()
        if not self._streams:
            self._restart = self._restart_from(Path(folder)) if folder else None
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if folder:
            self._check_resumable(Path(folder, _trainer_stream.STATE_FILE))
            self.get_train_dataloader().load(Path(folder))
        with replaced(self.args, ignore_data_skip=True):  # the stream finds its place itself
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # The Trainer would estimate this from per_device_train_batch_size.
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            samples = self._over_replicas(self._samples_done)
            logs["train_samples_per_second"] = round(samples / logs["train_runtime"], 3)
        super().log(logs, *args, **kwargs)

    def _report_overridden(self) -> None:
        fields = [field for field in dataclasses.fields(self.args) if field.name in _OVERRIDDEN]
        given = [f.name for f in fields if getattr(self.args, f.name) != f.default]
        if given and self.is_world_process_zero():
            logging.getLogger("evenbatch").warning(
                f"evenbatch: batching makes the training batches, so {' and '.join(given)} "
                "has no effect on them"
            )

    def get_train_dataloader(self) -> Any:
        if self._streams:
            if self._feed is None:
                collate = self._get_collator_with_removed_columns(self.data_collator, "training")
                collate = self._with_rows(collate, self._batching.get("rows"))
                self._feed = StreamFeed(self._stream_of(self.train_dataset), collate, self.args)
            return self._feed
        # The Trainer's own loader has the dataset and collator with unused columns removed.
        usual, sampler = super().get_train_dataloader(), self.batch_sampler
        _spot_check.check_length(cursor_of(sampler).plan.problem.samples, usual.dataset)
        kept = {name: getattr(usual, name) for name in LOADER_OPTIONS}
        kept["collate_fn"] = self._with_rows(usual.collate_fn, cursor_of(sampler).plan.options.rows)
        self._loader = DataLoader(
            usual.dataset, batch_sampler=TrainerBatches(sampler, self._restart), **kept
        )
        return unshared(self.accelerator, self._loader)

    def _with_rows(self, collate: Any, rows: int | None) -> Any:
        own: Any = self.data_collator
        lacks_rows = isinstance(own, PackedCollator) and rows and not own.rows
        return dataclasses.replace(own, rows=rows) if lacks_rows else collate

    @property
    def _replicas(self) -> int:
        if self._feed:
            return progress_of(self._feed.dataset).ranks.likely_size
        return self.batch_sampler.num_replicas

    def get_batch_samples(
        self, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any
    ) -> Any:
        def counted(batches: list[Any]) -> int | None:
            """This rank's labels, as the Trainer counts them, if it does."""
            with replaced(self.args, average_tokens_across_devices=False):
                count = Trainer.get_batch_samples(
                    self, iter(batches), len(batches), *args, **kwargs
                )[1]
            return None if count is None else int(torch.as_tensor(count).flatten()[0])

        unit = self._unit = self._unit or self._tried_unit(counted)
        batches, planned = self._next_step(epoch_iterator)
        if not batches:
            return [], None
        # Another parent may edit them.
        with replaced(self.args, average_tokens_across_devices=False):
            batches, _ = super().get_batch_samples(iter(batches), len(batches), *args, **kwargs)
        names = list(planned[0].sizes)
        name = names[0] if unit == PLAIN and PLAIN not in names else unit
        weights = [0.0 if mine.filler else float(self._replicas) for mine in planned]
        if unit not in (COUNTED, SUM, LABELS, SHIFTED_LABELS):
            weights = [mine.weights[name] for mine in planned]
        count: Any = None
        if unit == COUNTED:
            real = list(itertools.compress(batches, (not mine.filler for mine in planned)))
            count = torch.tensor(
                max(self._over_replicas(counted(real) or 0), 1), device=self.args.device
            )
        elif unit in (LABELS, SHIFTED_LABELS):
            labels = [
                _reduction.count_in(b, unit) * (not m.filler)
                for m, b in zip(planned, batches, strict=True)
            ]
            total = max(self._over_replicas(sum(labels)), 1)
            weights = [self._replicas * mine / total for mine in labels]
        elif self.compute_loss_func is not None:
            count = counted(batches)  # which it is handed, and does not use
        self._step_weights = collections.deque(weights)
        if not self._feed and cursor_of(self.batch_sampler).plan.options.cuts_steps:
            return [WholeStep(batches, getattr(self.model, "main_input_name", "input_ids"))], count
        return batches, count

    def _next_step(self, iterator: Iterator[Any]) -> tuple[list[Any], list[BatchInfo]]:
        """This rank's batches of the coming step, and what each is."""
        batches, infos = [], []
        for batch in iterator:
            info = (self._feed and self._feed.in_hand) or self._planned_info(iterator, batch)
            batches.append(
                self._in_shape(batch, info.shape) if isinstance(info.shape, tuple) else batch
            )
            infos.append(info)
            self._samples_done += 0 if info.filler else len(info.indices)
            if info.ends_step:
                self._steps_done = info.step + 1
                break
        return batches, infos

    def _planned_info(self, iterator: Iterator[Any], batch: Any) -> BatchInfo:
        cursor = cursor_of(self.batch_sampler)
        # Only with its first batch is it certain where a pass has begun.
        if self._pass is None or self._pass[0] is not iterator:
            self._pass = iterator, infos_of_pass(cursor, "step", False)
        info = next(self._pass[1])[1]
        if self._spot_check:
            self._padding_watch.check(cursor.plan.problem, info.indices, batch)
        return info

    def _in_shape(self, batch: Any, shape: tuple[int, int]) -> Any:
        """Padding is safe only where the loss is known to skip the label -100."""
        if tuple(getattr(batch.get("input_ids"), "shape", shape)) == shape:
            return batch
        by_token = getattr(batch.get("labels"), "ndim", 0) == 2
        if not by_token or self._unit not in (COUNTED, LABELS, SHIFTED_LABELS):
            raise PlanError(
                "With shapes, batches are padded with empty rows, and this loss is not known to "
                "skip those. Pad and mask in the collator, with evenbatch.padding.pad_sequences "
                "and trainer.batch_sampler.plan.shape_of, or remove shapes."
            )
        token = getattr(getattr(self.model, "config", None), "pad_token_id", None)
        return pad_sequences(batch, shape, token or 0)[0]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, WholeStep):
            return self._backward(model, inputs, num_items_in_batch)
        accelerator, losses = self.accelerator, []
        # DeepSpeed goes by sync_gradients alone, and refuses no_sync.
        deferred = not self.is_deepspeed_enabled and not self._syncs_each_batch()
        for left, batch in zip(range(len(inputs.batches))[::-1], inputs.batches, strict=True):
            accelerator.sync_gradients = not left
            with accelerator.no_sync(model) if left and deferred else contextlib.nullcontext():
                losses.append(self._backward(model, batch, num_items_in_batch))
        return sum(losses)

    def _syncs_each_batch(self) -> bool:
        return bool(self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"))

    def _backward(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        if not self._step_weights:
            return super().training_step(model, inputs, num_items_in_batch)
        weight, compute_loss = self._step_weights.popleft(), self.compute_loss
        accepts = self.model_accepts_loss_kwargs

        def weighted(model: Any, inputs: Any, **_: Any) -> Any:
            with replaced(self, model_accepts_loss_kwargs=accepts, compute_loss=compute_loss):
                loss = self._loss(model, inputs, num_items_in_batch)
            return loss * weight if weight else loss.nan_to_num() * 0  # a mean of no labels is NaN

        # Wrapping here reaches a subclass's own compute_loss too. The flags tell the Trainer that
        # the loss is scaled for the whole step, or it would divide by the accumulation count.
        flags = {"model_accepts_loss_kwargs": True, "loss_is_scaled_for_ga": True}
        with replaced(self, compute_loss=weighted, _is_aside=not weight, **flags):
            return super().training_step(model, inputs, 1)

    def _loss(self, model: Any, inputs: Any, count: Any) -> Any:
        """Without the Trainer's factor for the ranks, which the weights have."""
        with replaced(self.args, average_tokens_across_devices=False):
            return self.compute_loss(model, inputs, num_items_in_batch=count)

    def _over_replicas(self, count: int) -> int:
        """The processes of one replica hold the same batches, so they count once."""
        total = self.accelerator.gather(torch.tensor([count], device=self.args.device)).sum()
        return int(total) * self._replicas // int(self.accelerator.num_processes)

    def _trials(self, collate: Any) -> tuple[list[Trial], dict[str, list[int]]]:
        """Batches of a few samples, and those samples' sizes, which are checked on the way."""
        if self._feed:
            some, sizes = self._feed.some_samples()
            return _reduction.trials_of(some, collate), sizes
        cursor = cursor_of(self.batch_sampler)
        spots = _spot_check.spots_of(samples := cursor.plan.samples)
        use = functools.partial(_seen_and_collated, collate)
        seen, trials = _spot_check.loaded(self._loader, spots, use)
        if self._spot_check and not cursor.provenance.measured:
            _spot_check.compare(samples, spots, seen)
        return trials, _spot_check.sizes_at(samples, spots)

    def _tried_unit(self, counted: Any) -> str:
        """See how the loss is reduced."""
        collate = (self._feed or self._loader).collate_fn
        if isinstance(self.data_collator, PackedCollator):
            collate = unpadded(self.data_collator)
        trials, sizes = self._trials(collate)
        units = [SAMPLES, LABELS, SHIFTED_LABELS, SUM, *sizes, *[PLAIN] * (len(sizes) == 1)]
        if self._loss_unit not in (None, *units):
            raise PlanError(f"loss_unit must be one of {units}, not {self._loss_unit!r}.")
        model: Any = self.model_wrapped
        if isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
            model = self.model
        is_counted = counted([trials[0].both]) is not None

        def loss(batch: Any, count: int | None = None) -> Any:
            if count is None and is_counted and self.compute_loss_func is not None:
                count = 1
            given = None if count is None else torch.tensor(count, device=self.args.device)
            with self.compute_loss_context_manager():  # type: ignore[no-untyped-call,unused-ignore]
                return self._loss(model, self._prepare_inputs(dict(batch)), given).mean()

        metrics = {"_metrics": copy.deepcopy(self._metrics)} if hasattr(self, "_metrics") else {}
        with _reduction.trying(model), replaced(self, _is_aside=True, **metrics):
            if self._spot_check and isinstance(self.data_collator, PackedCollator):
                with self.accelerator.autocast():
                    check_packing(model, collate)
            if is_counted and any(_reduction.divides_by_count(trial, loss) for trial in trials):
                return COUNTED
            unit = self._loss_unit or _reduction.unit_of(trials, loss, sizes)
        if unit is None:
            raise PlanError(
                "Trying the loss on a few samples did not show what it is a mean over, so batches "
                f"cannot be weighted. Pass EvenBatchTrainer(loss_unit=...) with one of {units}. "
                "For a loss that compares a batch's samples with each other, pass 'samples'."
            )
        return unit

    def _check_resumable(self, path: Path) -> None:
        if self.args.ignore_data_skip or not path.is_file():
            fact = "ignore_data_skip is set" if path.is_file() else f"{path} is missing"
            raise PlanError(
                f"The position in the epoch would be lost: {fact}. Resume from a checkpoint of "
                "EvenBatchTrainer without ignore_data_skip, or train anew from the weights."
            )

    def _restart_from(self, folder: Path) -> Restart:
        self._check_resumable(path := folder / _STATE_FILE)
        cursor = cursor_of(self.batch_sampler)
        global_step = json.loads((folder / TRAINER_STATE_NAME).read_text())["global_step"]
        restart = Restart(*cursor.loaded(json.loads(path.read_text())), global_step)
        if not restart.is_in_step and not hasattr(Trainer, "_run_epoch"):
            raise PlanError(
                f"{folder} has other steps than this run, and transformers "
                f"{transformers.__version__} finds its place from the step count alone. Resume "
                "with the same options and ranks × accumulation, or upgrade transformers."
            )
        plan = restart.plan
        cursor.go_to(plan, Position.at(EpochPlan.ordinary(plan, restart.place[0])))
        return restart

    def _save_position(self, folder: Path) -> None:
        if self._feed:
            self._feed.save(folder)
        else:
            state = self.batch_sampler.state_dict(self._steps_done)
            (folder / _STATE_FILE).write_text(json.dumps(state))


def _seen_and_collated(collate: Any, samples: list[Any]) -> Any:
    return _spot_check.sizes_seen_in(samples), _reduction.trials_of(samples, collate)


class EvenBatchSeq2SeqTrainer(EvenBatchTrainer, transformers.Seq2SeqTrainer):
    """`Seq2SeqTrainer`. `batching={"max_total": N}` caps the padded inputs, and the labels too."""

    def _default_batching(self) -> dict[str, Any]:
        multiple = getattr(self.data_collator, "pad_to_multiple_of", None)
        defaults: dict[str, Any] = {"padded": True, "pad_to_multiple_of": multiple}
        cap, both = self._batching.get("max_total"), ["input_ids", "labels"]
        stored = getattr(self.train_dataset, "column_names", None) or ()
        if cap and set(both) <= set(stored) and not self._batching.keys() & MEASURING:
            defaults["column"] = both
        return defaults

    def _own_batching(self) -> dict[str, Any]:
        batching = super()._own_batching()
        cap, columns = batching.get("max_total"), batching.get("column")
        if isinstance(columns, list) and cap and not isinstance(cap, Mapping):
            batching["max_total"] = dict.fromkeys(columns, cap)
        return batching


class _SavePosition(TrainerCallback):
    def __init__(self, save: Callable[[Path], None]) -> None:
        self._save = save

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir():
            self._save(folder)
