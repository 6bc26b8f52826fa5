"""Start each run of the Trainer's loop at the right place, and keep that place in checkpoints."""

import json
import logging
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.utils.memory import clear_device_cache
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ...calibration import Calibration
from ...planning import PLAIN
from ...sampler import cursor_of
from ...serving import Place
from ...support import PlanError, is_out_of_memory
from .._deepspeed import check_deepspeed
from .._fillers import without_filler_warnings
from .._patching import replaced
from ..accelerate._prepare import deepspeed_config
from ._evaluating import EvaluatingTrainer
from ._feed import Feed

_STATE_FILE, _CALIBRATION_FILE = "evenbatch.json", "evenbatch-calibration.json"
_STREAM_FILE = "evenbatch-stream.pt"  # a source's state need not be JSON
_RETRY_FOLDER = "evenbatch-retry"
_LOWERED = 0.8  # the share of a cap that is kept after running out of memory
# Before this method came, the Trainer's count of steps in an epoch could not be corrected.
_IS_ELASTIC = hasattr(Trainer, "_run_epoch")


class _Restart(NamedTuple):
    """Where a checkpoint goes on, in a run whose epochs have a length.

    Attributes:
        global_step: the optimiser steps that were taken before, in all epochs.
        epoch_steps: those of an ordinary epoch from now on.
    """

    place: Place
    global_step: int
    epoch_steps: int

    @property
    def steps_left(self) -> int:
        """The steps that remain of the checkpoint's epoch."""
        return (self.place.last_step or 0) - self.place.step

    @property
    def next_place(self) -> tuple[int, int]:
        """The epoch and the step that come next."""
        return (self.place.epoch, self.place.step) if self.steps_left else (self.place.epoch + 1, 0)

    @property
    def is_in_step(self) -> bool:
        """Whether the Trainer finds the place by itself, by dividing its count of steps."""
        has_usual_end = not self.steps_left or self.place.last_step == self.epoch_steps
        return has_usual_end and divmod(self.global_step, self.epoch_steps) == self.next_place


class ResumingTrainer(EvaluatingTrainer):
    """Plans each run anew, and lets it go on from a checkpoint under any options.

    The Trainer takes all epochs to be equally long. After a change of options they were not, so
    this corrects its total of steps, its place, and the length of the epoch that is under way.
    """

    _feed: Feed | None = None  # of the run under way
    _restart: _Restart | None = None
    _fetched = (0, 0)  # `global_step` when the last step was fetched, and that step's batches

    def get_train_dataloader(self) -> Any:
        """Return the batches of the run under way, or outside a run those that one would have."""
        if self._feed is not None:
            return self._feed
        with without_filler_warnings():
            return Feed(self._training_loader(), self.accelerator)

    def _inner_training_loop(  # type: ignore[override,unused-ignore]
        self, batch_size: Any = None, *, resume_from_checkpoint: Any = None, **arguments: Any
    ) -> Any:
        """Run the Trainer's loop. Only here has a hyperparameter search set the arguments."""
        checkpoint, self._lowered = resume_from_checkpoint, {}
        if self.model_init is not None and self._calibration:  # it was measured on another model
            self._calibration = self._planned = None
        try:
            while True:
                self._begin_run(Path(checkpoint) if checkpoint else None)
                try:
                    # The source starts at its stored place, so no batch is to be skipped.
                    with replaced(transformers.trainer, skip_first_batches=_unskipped):
                        return super()._inner_training_loop(
                            batch_size, resume_from_checkpoint=checkpoint, **arguments
                        )
                except Exception as error:
                    if not (self.args.auto_find_batch_size and is_out_of_memory(error)):
                        raise
                    self._lowered = self._lower_limits()
                # Only outside the handler has the error let go of the failed batch's tensors.
                checkpoint = self._saved_for_retry() or checkpoint
        finally:
            self._feed = None
            if self._lowered and self.args.should_save:
                shutil.rmtree(Path(self.args.output_dir or "", _RETRY_FOLDER), ignore_errors=True)

    def _begin_run(self, checkpoint: Path | None) -> None:
        """Make the run's loader, and move it to the checkpoint's place."""
        self._feed, self._restart, self._fetched = None, None, (0, 0)
        if checkpoint and (checkpoint / _CALIBRATION_FILE).is_file():
            stored = Calibration.load(checkpoint / _CALIBRATION_FILE)
            if stored != self._calibration:
                self._calibration, self._planned = stored, None
        feed = self._feed = ResumingTrainer.get_train_dataloader(self)
        source = feed.source
        if (config := deepspeed_config(self.accelerator)) is not None:
            check_deepspeed(config, source.options)
        if checkpoint is None:
            if source.steps is not None:  # an earlier run may have left the sampler anywhere
                source.set_epoch(0, 0)
            return
        with without_filler_warnings():
            source.load_state_dict(self._state_in(checkpoint, is_stream=source.steps is None))
        if source.steps is None:
            return
        global_step = json.loads((checkpoint / TRAINER_STATE_NAME).read_text())["global_step"]
        self._restart = _Restart(source.place(), global_step, source.steps)
        if not (self._restart.is_in_step or _IS_ELASTIC):
            raise PlanError(
                f"{checkpoint} has other steps than this run, and transformers "
                f"{transformers.__version__} finds its place from the step count alone. Resume "
                "with the same options and ranks × accumulation, or upgrade transformers."
            )

    def _state_in(self, checkpoint: Path, is_stream: bool) -> Any:
        """Read our state from a checkpoint, or say why the run cannot go on from it."""
        path = checkpoint / (_STREAM_FILE if is_stream else _STATE_FILE)
        if self.args.ignore_data_skip or not path.is_file():
            fact = "ignore_data_skip is set" if path.is_file() else f"{path} is missing"
            raise PlanError(
                f"The position in the epoch would be lost: {fact}. Resume from a checkpoint of "
                "EvenBatchTrainer without ignore_data_skip, or train anew from the weights."
            )
        return torch.load(path, weights_only=True) if is_stream else json.loads(path.read_text())

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """Save the model, and into a checkpoint our position too.

        Every way of making a checkpoint calls this first. The callback `on_save` comes after the
        upload has begun, and not at all for a checkpoint on SIGTERM.
        """
        folder = Path(output_dir or "")
        is_checkpoint = _internal_call and folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-")
        if is_checkpoint and self._feed is not None and self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            # A checkpoint on SIGTERM may come in mid-step. That step is then still to be taken.
            global_step, batches = self._fetched
            state = self._feed.source.state_dict(
                batches if global_step == self.state.global_step else 0
            )
            if self._feed.source.steps is None:
                torch.save(state, folder / _STREAM_FILE)
            else:
                (folder / _STATE_FILE).write_text(json.dumps(state))
            if self._calibration:
                self._calibration.save(folder / _CALIBRATION_FILE)
        super().save_model(output_dir, _internal_call=_internal_call)

    def _lower_limits(self) -> dict[str, Any]:
        """Return the options for the next try after running out of memory, and log them."""
        assert self._feed is not None
        options, sampler = self._feed.source.options, self._feed.loader.batch_sampler
        lowered: dict[str, Any] = {}
        if (options.batch_size or 0) > 1:
            lowered = {"batch_size": int(_LOWERED * (options.batch_size or 0))}
        elif caps := options.max_total:
            least = _largest_sizes(sampler) if options.oversize == "error" else {}
            new = {n: max(int(_LOWERED * cap), least.get(n, 1)) for n, cap in caps.items()}
            lowered = (
                {"max_total": new.get(PLAIN, new) if len(new) == 1 else new} if new != caps else {}
            )
        if not lowered:
            raise PlanError(
                "The model runs out of memory, and its batches can be made no smaller. Give "
                "batching a max_total if it has none; else leave out the largest samples, with a "
                "lower max_total and oversize='skip'."
            )
        ((name, value),) = lowered.items()
        logging.getLogger("evenbatch").warning(
            f"evenbatch: the model ran out of memory, and training goes on with {name}={value}"
        )
        return lowered

    def _saved_for_retry(self) -> str | None:
        """Save a checkpoint from before the failed step, unless no step has been taken.

        The Trainer's own retry would begin the first epoch again, with the weights as they are.
        """
        model: Any = self.model
        model.zero_grad()
        clear_device_cache(garbage_collection=True)
        if not self.state.global_step or not _IS_ELASTIC:
            return None
        folder = Path(self.args.output_dir or "", _RETRY_FOLDER)
        with replaced(self.args, output_dir=str(folder), push_to_hub=False, save_only_model=False):
            self._save_checkpoint(self.model_wrapped, None)
        self.accelerator.wait_for_everyone()
        return str(folder / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")

    def set_initial_training_values(self, args: Any, *arguments: Any, **kwargs: Any) -> Any:
        """Correct the run's epochs and steps, for what is done and what is left after a restart."""
        values = super().set_initial_training_values(args, *arguments, **kwargs)
        if (restart := self._restart) is None or restart.is_in_step:
            return values
        epochs, *others, max_steps = values
        begun, each = restart.place.epoch + 1, restart.epoch_steps
        at_its_end = restart.global_step + restart.steps_left
        if args.max_steps > 0:
            epochs = begun + math.ceil((max_steps - at_its_end) / each)
        else:
            max_steps = at_its_end + math.ceil((args.num_train_epochs - begun) * each)
        return max(epochs, begun), *others, max_steps

    def _init_training_state(self, *arguments: Any, **kwargs: Any) -> Any:
        """Return the epoch to go on in, and the batches of it that are done."""
        place = super()._init_training_state(*arguments, **kwargs)
        if self._restart is None:
            return place
        epoch, step = self._restart.next_place
        return epoch, step * self.args.gradient_accumulation_steps

    def _run_epoch(self, **arguments: Any) -> Any:  # type: ignore[override]
        """Run an epoch. That of a restart has the steps that were done, and those that are left."""
        if self._restart and self._restart.place.epoch == arguments["epoch"]:
            steps = arguments["num_update_steps_per_epoch"] = self._restart.place.last_step or 0
            arguments["steps_in_epoch"] = steps * self.args.gradient_accumulation_steps
        return super()._run_epoch(**arguments)  # type: ignore[no-untyped-call,unused-ignore]


def _unskipped(loader: Any, batches: int) -> Any:
    return loader


def _largest_sizes(sampler: Any) -> dict[str, int]:
    """Return the largest of each size in a plan. A stream's are not known."""
    if sampler is None:
        return {}
    problem = cursor_of(sampler).plan.problem
    return dict(zip(problem.samples.names, problem.lengths.max(axis=1).tolist(), strict=True))
