"""The Hugging Face Trainer."""

import collections
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from .._course import Course
from .._errors import PlanError
from .._position import Position
from ..planning._options import Options
from ..sampler import DistributedBatchSampler
from .accelerate import _unshared

__all__ = ["EvenBatchTrainer"]

_STATE_FILE = "evenbatch.json"
_KEPT = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "worker_init_fn",
    "multiprocessing_context",
)


class EvenBatchTrainer(Trainer):
    """A `Trainer` whose training batches are planned, and whose losses are weighted to match.

    Args:
        batching: `DistributedBatchSampler`'s options, such as `{"max_total": 8192, "padded":
            True}`, and "sizes" if the training set does not know them. The seed and the
            accumulation come from the training arguments.
        loss_unit: what the model's loss is a mean over. It is not used where the Trainer itself
            divides by the step's number of labels.
    """

    def __init__(
        self, *args: Any, batching: Mapping[str, Any], loss_unit: str = "samples", **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._batching, self._loss_unit = dict(batching), loss_unit
        self._sampler: DistributedBatchSampler | None = None
        self._epoch_weights: tuple[int, Any] = (-1, None)
        self._step_weights: collections.deque[float] = collections.deque()
        self.add_callback(_SavePosition(self))  # type: ignore[no-untyped-call,unused-ignore]

    @property
    def batch_sampler(self) -> DistributedBatchSampler:
        if self._sampler is None:
            seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            options = {"seed": seed, **self._batching}
            if "accumulation_steps" in options:
                raise PlanError(
                    "Set gradient_accumulation_steps, not batching's accumulation_steps."
                )
            options["accumulation_steps"] = self.args.gradient_accumulation_steps
            sizes = options.pop("sizes", self.train_dataset)
            self._sampler = DistributedBatchSampler(sizes, **options)
        return self._sampler

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call,unused-ignore]
        if folder:
            self._check_resumable(Path(folder) / _STATE_FILE)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        # The Trainer's own loader has the dataset and collator with unused columns removed.
        usual = super().get_train_dataloader()
        kept = {name: getattr(usual, name) for name in _KEPT}
        loader = DataLoader(usual.dataset, batch_sampler=self.batch_sampler, **kept)
        return _unshared(self.accelerator, loader)

    def get_batch_samples(
        self, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any
    ) -> Any:
        sampler = self.batch_sampler
        epoch, step = divmod(self.state.global_step, sampler.plan.num_steps)
        if self._epoch_weights[0] != epoch:
            units = ("samples", self._loss_unit)
            found = [sampler.plan.loss_weights(epoch, sampler.rank, u, "step") for u in units]
            self._epoch_weights = epoch, list(zip(*found, strict=True))
        weights = self._epoch_weights[1][step * sampler._micro :][:num_batches]
        self._step_weights = collections.deque(weight for _, weight in weights)

        def without_filler_labels() -> Iterator[Any]:
            for (real, _), batch in zip(weights, epoch_iterator, strict=False):
                if not real and self._counts_labels and "labels" in batch:
                    batch["labels"] = torch.full_like(batch["labels"], -100)
                yield batch

        return super().get_batch_samples(without_filler_labels(), num_batches, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        result: Any = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs or not model.training or not self._step_weights:
            return result
        weight = self._step_weights.popleft()
        if self._counts_labels and num_items_in_batch is not None:
            return result
        # The Trainer divides by the accumulation count, unless the loss function is the user's.
        return result * weight * (1 if self.compute_loss_func else self.batch_sampler._micro)

    @property
    def _counts_labels(self) -> bool:
        return bool(self.model_accepts_loss_kwargs or self.compute_loss_func)

    def _check_resumable(self, path: Path) -> None:
        """The Trainer finds its place from its step count alone, so the steps must be the same."""
        fix = (
            "Resume with the same options and ranks × accumulation, or train anew from the weights."
        )
        if self.args.ignore_data_skip or not path.is_file():
            fact = "ignore_data_skip is set" if path.is_file() else f"{path} is missing"
            raise PlanError(f"The position in the epoch would be lost: {fact}. {fix}")
        sampler, state = self.batch_sampler, json.loads(path.read_text())
        plan, position = sampler._loaded(state)
        then, now = Options.from_data(state["legs"][0]["options"]), plan._problem.options
        if then.algorithm != now.algorithm and plan._depends_on_algorithm(state["epoch"]):
            raise PlanError(
                f"{path.parent} is from algorithm {then.algorithm}, which has other steps. Remove "
                "algorithm from batching: the checkpoint brings its own."
            )
        then = then.with_algorithm(now.algorithm)
        if not then.is_traded_for(now) or (now.in_memory and then != now):
            raise PlanError(f"{path.parent} has other steps than this run. {fix}")
        # The Trainer skips to its step by itself.
        sampler._go_to(plan, Position.at(Course.ordinary(plan, position.course.epoch)))


class _SavePosition(TrainerCallback):
    def __init__(self, trainer: EvenBatchTrainer) -> None:
        self._trainer = trainer

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir():
            sampler = self._trainer.batch_sampler
            steps = (state.global_step - 1) % sampler.plan.num_steps + 1
            (folder / _STATE_FILE).write_text(json.dumps(sampler.state_dict(steps)))
