"""How the Hugging Face Trainer's loop gets a plan's batches, and finds its place among them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from ..planning import PlanView
from ..sampler import DistributedBatchSampler, cursor_of
from ..serving import Position


class Restart(NamedTuple):
    """Where a checkpoint goes on, and the optimiser steps that were taken before in all."""

    plan: PlanView
    position: Position
    global_step: int

    @property
    def steps_left(self) -> int:
        """In its epoch."""
        return self.position.epoch_plan.last_step - self.position.start_step

    @property
    def place(self) -> tuple[int, int]:
        """The epoch and the step that come next."""
        epoch = self.position.epoch_plan.epoch
        return (epoch, self.position.start_step) if self.steps_left else (epoch + 1, 0)

    @property
    def is_in_step(self) -> bool:
        """Whether the Trainer finds the place by itself, by dividing its count of steps."""
        usual = not self.steps_left or self.position.epoch_plan.last_step == self.plan.num_steps
        return usual and divmod(self.global_step, self.plan.num_steps) == self.place


class ElasticTrainer(Trainer):
    """After a restart under other options, earlier epochs had other lengths than a Trainer assumes.

    This corrects its total of steps, its place, and the length of the epoch that is under way.
    """

    _restart: Restart | None = None

    def set_initial_training_values(self, args: Any, *arguments: Any, **kwargs: Any) -> Any:
        values = super().set_initial_training_values(args, *arguments, **kwargs)
        if (restart := self._restart) is None or restart.is_in_step:
            return values
        epochs, *others, max_steps = values
        begun, each = restart.position.epoch_plan.epoch + 1, restart.plan.num_steps
        at_its_end = restart.global_step + restart.steps_left
        if args.max_steps > 0:
            epochs = begun + math.ceil((max_steps - at_its_end) / each)
        else:
            max_steps = at_its_end + math.ceil((args.num_train_epochs - begun) * each)
        return max(epochs, begun), *others, max_steps

    def _init_training_state(self, *arguments: Any, **kwargs: Any) -> Any:
        place = super()._init_training_state(*arguments, **kwargs)
        if self._restart is None:
            return place
        epoch, step = self._restart.place
        return epoch, step * self.args.gradient_accumulation_steps

    def _run_epoch(self, **arguments: Any) -> Any:  # type: ignore[override]
        position = self._restart and self._restart.position
        if position and position.epoch_plan.epoch == arguments["epoch"]:
            steps = arguments["num_update_steps_per_epoch"] = position.epoch_plan.last_step
            arguments["steps_in_epoch"] = steps * self.args.gradient_accumulation_steps
        return super()._run_epoch(**arguments)  # type: ignore[no-untyped-call,unused-ignore]


class TrainerBatches:
    """The sampler as the Trainer sees it, with a length that is the same in every epoch.

    Attributes:
        restart: where the next pass begins, if not at the start of an epoch.
    """

    def __init__(self, sampler: DistributedBatchSampler, restart: Restart | None) -> None:
        self.sampler, self.restart = sampler, restart

    def __len__(self) -> int:
        """Where steps differ in their batches, the Trainer gets each as one `WholeStep`."""
        plan = cursor_of(self.sampler).plan
        return plan.num_steps if plan.options.cuts_steps else len(self.sampler)

    def __iter__(self) -> Iterator[list[int]]:
        restart, self.restart = self.restart, None
        if restart and restart.steps_left:
            cursor_of(self.sampler).go_to(restart.plan, restart.position)
            # The Trainer throws away what it has trained on, before any sample is loaded.
            skipped = restart.position.start_step * restart.plan.options.accumulation_steps
            yield from itertools.repeat([], skipped)
        yield from self.sampler

    def __getattr__(self, name: str) -> Any:
        if name == "sampler":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self.sampler, name)


class WholeStep(dict[str, Any]):
    """A step's batches as one. Its entries are those that the Trainer counts tokens in."""

    def __init__(self, batches: list[Mapping[str, Any]], main_input: str) -> None:
        super().__init__(
            (name, torch.cat([batch[name].flatten() for batch in batches]))
            for name in (main_input, "attention_mask")
            if all(isinstance(batch.get(name), torch.Tensor) for batch in batches)
        )
        self.batches = batches
