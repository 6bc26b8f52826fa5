"""`watch`: measure any Trainer's batches, ours or its own.

A callback hands each epoch's batches to an `EpochWatch`, which times them and writes the report.

- cost: an estimate of a batch's time from its sizes, fitted to the measured times.
- feed: the object that the Trainer's loop gets as its training DataLoader.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...support import PlanError
from ...watching import Batch, batches_in
from .._patching import wrapped
from .._watching import EpochWatch
from ._feed import Feed


def watch(trainer: Trainer) -> None:
    """Let a trainer log where the time went after each epoch, and save the cost in `output_dir`.

    It changes no batch, so it also measures a trainer that is not ours. There, sizes come from each
    batch's `attention_mask`.
    """
    if not isinstance(trainer, Trainer):
        raise PlanError(f"watch takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if not any(isinstance(each, _Watching) for each in trainer.callback_handler.callbacks):
        callback = _Watching(trainer)
        trainer.add_callback(callback)  # type: ignore[no-untyped-call,unused-ignore]
        wrapped(trainer, "get_batch_samples", callback.get_batch_samples)


def _usage(path: str, options: dict[str, Any] | None) -> str:
    """Say how to use the cost that was saved at `path`.

    `options` are the best that were found for it, or None if the batches are ours already.
    """
    if options is None:
        return f"To use the cost, add 'cost': {path!r} to batching."
    # The accumulation stays among the training arguments.
    batching = {name: value for name, value in options.items() if name != "accumulation_steps"}
    batching["cost"] = path
    return f"To use it, take EvenBatchTrainer with batching={batching}"


class _Watching(TrainerCallback):
    """The callback that starts a watch with each run, and logs its report after each epoch."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._watch: EpochWatch | None = None
        self._watched: Iterator[Any] | None = None  # the batches of the epoch under way

    def get_batch_samples(
        self, get_batch_samples: Any, batches: Any, *others: Any, **options: Any
    ) -> Any:
        """Fetch a step's batches through the watch."""
        # Our own trainer's batches are watched in its feed, where each still has its `BatchInfo`.
        if self._watch is None or self._feed is not None:
            return get_batch_samples(batches, *others, **options)
        if self._watched is None:
            model = self._trainer.model_wrapped
            self._watched = self._watch.watched(model, batches, self._describe)
        return get_batch_samples(self._watched, *others, **options)

    @property
    def _feed(self) -> Feed | None:
        """The feed of the run under way, or None if the trainer is not ours."""
        return getattr(self._trainer, "_feed", None)

    def _describe(self, batch: Any) -> list[Batch]:
        """Return the sizes in a stock batch: by its `attention_mask`, if it has one."""
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            return batches_in(mask, lambda mask: (mask != 0).sum(dim=1))
        return batches_in(batch)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Start a new watch. In our own trainer, put it around the feed's batches."""
        self._watch = EpochWatch(args.output_dir or "", _usage)
        self._watched = None
        if (feed := self._feed) is not None:
            self._watch.options = feed.source.options
            model = self._trainer.model_wrapped
            feed.around = functools.partial(self._watch.watched, model, describe=batches_in)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Log the report on the epoch, and save its cost."""
        self._watched = None
        if self._watch:
            self._watch.end_epoch()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._watch = None
