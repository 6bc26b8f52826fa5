"""Start each run of the Trainer's loop at the right place, and keep that place in checkpoints.

This is the fourth layer of `EvenBatchTrainer`. A run is one call of the Trainer's
`_inner_training_loop`. It begins anew, goes on from a checkpoint, or is a retry with smaller
batches after running out of memory. `_checkpoints` reads and writes the files.

- step: an optimiser step. It has one or more batches on each rank.
- feed: the object that the Trainer's loop gets as its training DataLoader.
- source: gives this rank's batches, from a plan or a stream, and keeps the position in them.
- position: a source's stored state. A place is the epoch and the step that it stands for.
- cap: the limit on a batch's total size, such as `max_total` tokens.
- `PLAIN`: the name of a size, or of a cap, that the user has given without a name.
- stock: the Trainer's own, as it is without evenbatch.
"""

import contextlib
import dataclasses
import logging
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from accelerate.utils.memory import clear_device_cache
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ...inference import lowered_caps
from ...planning import PLAIN, view_of
from ...sampler import DistributedBatchSampler
from ...serving import Place, Source
from ...support import PlanError, is_a, is_out_of_memory
from .. import _schedules
from .._deepspeed import check_deepspeed
from .._fillers import without_filler_warnings
from .._patching import replaced, wrapped
from ..accelerate._prepare import deepspeed_config
from ._authors import users_override
from ._checkpoints import Checkpoint, RunRecord
from ._evaluating import EvaluatingTrainer
from ._feed import Feed

_RETRY_FOLDER = "evenbatch-retry"
# Whether a run can go on with other steps than it began with. That needs `Trainer._run_epoch`,
# through which we correct the steps of an epoch, and older versions of transformers lack it.
_CAN_CHANGE_STEPS = hasattr(Trainer, "_run_epoch")


class _Restart(NamedTuple):
    """Where a checkpoint goes on, in a run whose epochs have a length.

    Attributes:
        place: its epoch, the steps done in it, and as `last_step` the steps it will have in all.
        global_step: the optimiser steps that were taken before, in all epochs.
        epoch_steps: the steps of an ordinary epoch from now on.
        repeated: the steps of its epoch that count as done, though the epoch begins anew.
    """

    place: Place
    global_step: int
    epoch_steps: int
    repeated: int = 0

    @property
    def steps_left(self) -> int:
        """The steps that remain of the checkpoint's epoch."""
        return (self.place.last_step or 0) - self.place.step

    @property
    def steps_if_equal_epochs(self) -> int:
        """What `global_step` would be at this place, had every epoch had `epoch_steps` steps."""
        # Count up to the end of the checkpoint's epoch, and from there back to the checkpoint.
        at_end_of_epoch = (self.place.epoch + 1) * self.epoch_steps
        return at_end_of_epoch - self.steps_left + self.repeated

    @property
    def next_place(self) -> tuple[int, int]:
        """The epoch and the step that come next."""
        if self.steps_left:
            return self.place.epoch, self.place.step
        return self.place.epoch + 1, 0

    @property
    def matches_trainers_count(self) -> bool:
        """Whether the Trainer finds this place by itself, as `global_step` ÷ an epoch's steps."""
        # The Trainer also expects an epoch that is under way to end after `epoch_steps`.
        has_usual_end = not self.steps_left or self.place.last_step == self.epoch_steps
        return has_usual_end and self.global_step == self.steps_if_equal_epochs


class ResumingTrainer(EvaluatingTrainer):
    """Plans each run anew, and lets it go on from a checkpoint under any options.

    The Trainer takes all epochs to be equally long. After a change of options they were not, so
    this corrects its total of steps, its place, the length of the epoch that is under way, and the
    pace of the learning rate's schedule.
    """

    _feed: Feed | None = None  # of the run under way
    _restart: _Restart | None = None
    _run_hooks: contextlib.ExitStack  # undoes all that the run under way has wrapped or replaced

    @property
    def batch_sampler(self) -> DistributedBatchSampler:
        """The sampler of the training batches, for the present dataset and arguments.

        During a run it is a copy, so that going through it takes no batch from training.
        """
        if self._feed is not None and self._feed.source.steps is not None:
            sampler: DistributedBatchSampler = self._feed.batch_sampler
            return sampler
        return self._training_plan().sampler

    def get_train_dataloader(self) -> Any:
        """Return the batches of the run under way, or outside a run those that one would have."""
        if self._feed is not None:
            return self._feed
        with without_filler_warnings():
            return Feed(self._training_loader(), self.accelerator)

    def _inner_training_loop(  # type: ignore[override,unused-ignore]
        self, batch_size: Any = None, *, resume_from_checkpoint: Any = None, **arguments: Any
    ) -> Any:
        """Override the Trainer's loop, to retry with smaller batches under `auto_find_batch_size`.

        A run is planned here, and not in `train`, since only now has a hyperparameter search set
        the arguments.
        """
        checkpoint = resume_from_checkpoint
        self._lowered_limits = {}
        # `model_init` makes a new model for each run, so the memory was measured on another one.
        if self.model_init is not None and self._calibration:
            self._calibration = self._cached_plan = None
        try:
            while True:
                with contextlib.ExitStack() as self._run_hooks:
                    self._begin_run(Checkpoint(checkpoint) if checkpoint else None)
                    try:
                        return super()._inner_training_loop(
                            batch_size, resume_from_checkpoint=checkpoint, **arguments
                        )
                    except Exception as error:
                        may_retry = self.args.auto_find_batch_size
                        if not (may_retry and is_out_of_memory(error, or_may_be=True)):
                            raise
                        self._lowered_limits = self._limits_for_retry(error)
                    # Only outside the handler has the error let go of the failed batch's tensors.
                    checkpoint = self._saved_for_retry() or checkpoint
        finally:
            self._feed = None
            if self._lowered_limits and self.args.should_save:
                shutil.rmtree(Path(self.args.output_dir or "", _RETRY_FOLDER), ignore_errors=True)

    def _begin_run(self, checkpoint: Checkpoint | None) -> None:
        """Make the run's loader, and move it to the checkpoint's place.

        Without a checkpoint, a plan starts at its first batch. With one, the run also takes over
        the stored defaults and measurement of memory, so that it plans the same batches.
        """
        self._feed = None
        self._restart = None
        self._run_record = checkpoint.run_record() if checkpoint else RunRecord()
        if self._skips_position(checkpoint):  # the data may be new, and is planned as such
            self._run_record = dataclasses.replace(self._run_record, began_before_0_4=False)
        elif checkpoint:
            stored = checkpoint.calibration()
            # Take over the checkpoint's measurement, since a new one may give other batches.
            if stored not in (None, self._calibration):
                self._calibration = stored
                self._cached_plan = None
        # This skips a subclass's override, which may wrap the feed. The Trainer's loop calls that.
        feed = self._feed = ResumingTrainer.get_train_dataloader(self)
        if (config := deepspeed_config(self.accelerator)) is not None:
            check_deepspeed(config, feed.source.options)
        # The source starts at its stored place, so no batch is to be skipped.
        self._run_hooks.enter_context(
            replaced(transformers.trainer, skip_first_batches=_skip_no_batches)
        )
        if checkpoint is not None:
            self._restart = self._resumed(feed.source, checkpoint)
        elif feed.source.steps is not None:  # a plan, which an earlier run may have left anywhere
            feed.source.set_epoch(0, 0)
        # `next_place` is an epoch and a step. The source has the step already.
        feed.next_epoch = self._restart.next_place[0] if self._restart else 0
        if checkpoint is not None and self._restart is not None:
            self._record_schedule_epoch_steps(self._restart, checkpoint)

    def _skips_position(self, checkpoint: Checkpoint | None) -> bool:
        """Return whether the user has asked not to go on from a checkpoint's place in the data."""
        # A retry after running out of memory goes on from our own checkpoint, whatever was asked.
        is_retry = checkpoint is not None and checkpoint.folder.parent.name == _RETRY_FOLDER
        return self.args.ignore_data_skip and not is_retry

    def _resumed(self, source: Source, checkpoint: Checkpoint) -> _Restart | None:
        """Move the source to where a checkpoint goes on, and return that place.

        For a stream, whose epochs have no length to correct, the result is None. This raises
        `PlanError` if the checkpoint does not tell its place, or the Trainer cannot start there.
        """
        global_step, epochs_done = checkpoint.progress()
        steps = source.steps  # in an epoch; None for a stream
        begins_anew = self._skips_position(checkpoint)
        position = None if begins_anew else checkpoint.position(of_stream=steps is None)
        # The stock Trainer does not store its place. Only an epoch's end needs none.
        # `epochs_done` has a fraction: 2.25 is a quarter of the way through the third epoch.
        is_stock_at_epoch_end = (
            steps is not None and not checkpoint.is_ours and epochs_done % 1 == 0
        )
        if position is None and not (begins_anew or is_stock_at_epoch_end):
            raise PlanError(
                f"{checkpoint.folder} does not say which samples of its epoch were trained on. "
                "Resume from a checkpoint at the end of an epoch, as save_strategy='epoch' makes. "
                "Or set ignore_data_skip=True: the optimiser goes on, and the epoch begins anew."
            )
        if position is not None:
            self._load_position(source, position)
            steps = source.steps  # the position brings its algorithm, which may have other steps
        if steps is None:
            return None
        repeated = 0
        if position is None:  # go to the start of the epoch that was under way, or was next
            if begins_anew and not _CAN_CHANGE_STEPS:  # such a Trainer goes by its own count
                epochs_done = global_step / steps
            source.set_epoch(int(epochs_done), 0)
            # The part of that epoch that the checkpoint had done, in today's steps. It comes again.
            repeated = round(epochs_done % 1 * steps)
        restart = _Restart(source.place(), global_step, steps, repeated)
        if not (restart.matches_trainers_count or _CAN_CHANGE_STEPS):
            raise PlanError(
                f"{checkpoint.folder} has other steps than this run, and transformers "
                f"{transformers.__version__} finds its place from the step count alone. Resume "
                "with the same options and ranks × accumulation, or upgrade transformers."
            )
        return restart

    def _load_position(self, source: Source, position: Any) -> None:
        """Load a stored position, or raise `PlanError` to say how to go on without it."""
        try:
            with without_filler_warnings():
                source.load_state_dict(position)
        except PlanError as error:
            raise PlanError(
                f"{error}\nIn the Trainer, set ignore_data_skip=True to go on without the "
                "position: the optimiser is kept, and the epoch begins anew."
            ) from error

    def _record_schedule_epoch_steps(self, restart: _Restart, checkpoint: Checkpoint) -> None:
        """Record how many steps an epoch had so far, if this restart is the first to change that.

        The learning rate's schedule was made for such epochs, and `_pace_schedule` needs them.
        """
        if (
            self._run_record.schedule_epoch_steps  # an earlier restart has recorded them
            or restart.matches_trainers_count  # the epochs are as long as before
            or self.args.max_steps > 0  # the schedule is made for that total, and not for epochs
        ):
            return
        global_step, epochs_done = checkpoint.progress()
        if global_step and epochs_done:
            # The average over the epochs so far. A schedule needs at least one step in each.
            steps = max(round(global_step / epochs_done), 1)
            self._run_record = dataclasses.replace(self._run_record, schedule_epoch_steps=steps)

    def _batches_ahead(self) -> int:
        """Return how many batches have been fetched for a step that is not taken yet."""
        raise NotImplementedError

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """Save the model, and into a checkpoint our position too.

        Every way of making a checkpoint calls this first. The callback `on_save` comes after the
        upload has begun, and not at all for a checkpoint on SIGTERM.
        """
        folder = Path(output_dir or "")
        is_checkpoint = _internal_call and folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-")
        if is_checkpoint and self._feed is not None and self.args.should_save:
            source = self._feed.source
            # A checkpoint on SIGTERM may come in mid-step. That step is then still to be taken.
            position = source.state_dict(self._batches_ahead())
            Checkpoint(folder).save(
                self._run_record, position, source.steps is None, self._calibration
            )
        super().save_model(output_dir, _internal_call=_internal_call)

    def _limits_for_retry(self, error: Exception) -> dict[str, Any]:
        """Return the options for the next try after running out of memory, and log them.

        This raises if no retry can help: the batches can be made no smaller, or this version of
        transformers would repeat samples.
        """
        assert self._feed is not None
        lowered = _lower_limit(self._feed)
        if not lowered and not is_out_of_memory(error):
            raise error  # no smaller batch has helped, so it may have another cause
        if not lowered:
            raise PlanError(
                "The model runs out of memory, and its batches can be made no smaller. Give "
                "batching a max_total if it has none; else leave out the largest samples, with a "
                "lower max_total and oversize='skip'."
            )
        # Only one option is lowered at a time.
        ((name, value),) = lowered.items()
        has_taken_steps = self.state.global_step > 0
        if has_taken_steps and not _CAN_CHANGE_STEPS:
            raise PlanError(
                f"The model ran out of memory, and transformers {transformers.__version__} would "
                "begin the run again with the weights as they are, and so repeat samples. Start "
                f"anew with {name}={value} in batching, or upgrade transformers."
            ) from error
        logging.getLogger("evenbatch").warning(
            f"evenbatch: the model ran out of memory, and training goes on with {name}={value}"
        )
        return lowered

    def _saved_for_retry(self) -> str | None:
        """Save a checkpoint for the retry, and return its folder. Before any step, return None.

        The Trainer's own retry would begin the first epoch again, with the weights as they are.
        """
        model: Any = self.model
        model.zero_grad()
        clear_device_cache(garbage_collection=True)
        if not self.state.global_step:
            return None
        folder = Path(self.args.output_dir or "", _RETRY_FOLDER)
        with replaced(self.args, output_dir=str(folder), push_to_hub=False, save_only_model=False):
            self._save_checkpoint(self.model_wrapped, None)
        self.accelerator.wait_for_everyone()
        return str(folder / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")

    def set_initial_training_values(self, args: Any, *arguments: Any, **kwargs: Any) -> Any:
        """Return the Trainer's totals of epochs and steps, corrected for a restart.

        This overrides the Trainer's method, which takes all epochs to have today's steps. Those
        before the checkpoint may have had more or fewer. Of the tuple that it returns, only the
        first entry (the epochs) and the last (the steps) are changed.
        """
        values = super().set_initial_training_values(args, *arguments, **kwargs)
        restart = self._restart
        if restart is None or restart.matches_trainers_count:
            return values
        epochs, *others, max_steps = values
        if args.max_steps <= 0:
            # The user has fixed the epochs. Count the past with the steps that it really took.
            max_steps += restart.global_step - restart.steps_if_equal_epochs
        elif max_steps <= restart.global_step:
            # The run is over. The Trainer takes a step in any epoch that it enters, so offer none.
            epochs = restart.place.epoch
        else:
            # The user has fixed the steps. Add as many epochs as the remaining steps need.
            epochs_begun = restart.place.epoch + 1  # epochs count from 0
            steps_in_later_epochs = max(max_steps - restart.global_step - restart.steps_left, 0)
            epochs = epochs_begun + math.ceil(steps_in_later_epochs / restart.epoch_steps)
        return epochs, *others, max_steps

    def _init_training_state(self, *arguments: Any, **kwargs: Any) -> Any:
        """Return the epoch to go on in, and the batches of it that are done.

        This overrides the Trainer's method, which works both out from `global_step` alone.
        """
        place = super()._init_training_state(*arguments, **kwargs)
        if self._restart is None:
            return place
        if not self._restart.matches_trainers_count:
            # Intervals such as eval_steps=0.25 were worked out for the checkpoint's total of steps.
            for name in ("logging_steps", "eval_steps", "save_steps"):
                share = getattr(self.args, name) or 0
                if 0 < share < 1:  # from 1 on it is a number of steps, and stays as it is
                    setattr(self.state, name, math.ceil(share * self._steps_at_this_pace()))
        epoch, step = self._restart.next_place
        return epoch, step * self.args.gradient_accumulation_steps

    def _steps_at_this_pace(self) -> float:
        """Return the steps that the whole run would take under the present options."""
        assert self._restart is not None
        if self.args.max_steps > 0:
            return self.args.max_steps
        return self.args.num_train_epochs * self._restart.epoch_steps

    def _prepare_for_training(self, max_steps: int, *arguments: Any, **kwargs: Any) -> Any:
        """Override the Trainer's making of optimiser and schedule, to fit that to a restart.

        If the epochs have other steps now, the schedule is still made for those that the run began
        with. `_pace_schedule` then lets it follow the new epochs.
        """
        restart = self._restart
        schedule_steps = self._run_record.schedule_epoch_steps
        prepare: Any = super()._prepare_for_training
        if restart is None or schedule_steps is None:  # no restart has changed an epoch's steps
            return prepare(max_steps, *arguments, **kwargs)
        if self.args.max_steps > 0:  # the run is now counted in steps, and so is its schedule
            self._run_record = dataclasses.replace(self._run_record, schedule_epoch_steps=None)
            prepared = prepare(max_steps, *arguments, **kwargs)
            if isinstance(self.lr_scheduler, LambdaLR):
                _schedules.move_to(self.lr_scheduler, restart.global_step)
            return prepared
        schedule_total = math.ceil(self.args.num_train_epochs * schedule_steps)

        def with_schedule_total(call: Any, *call_arguments: Any, **options: Any) -> Any:
            # A user's schedule may read the run's steps there, as it is made or at each step.
            with replaced(self.state, max_steps=schedule_total):
                return call(*call_arguments, **options)

        prepared = with_schedule_total(prepare, schedule_total, *arguments, **kwargs)
        with_schedule_total(self._pace_schedule, restart, schedule_steps, with_schedule_total)
        return prepared

    def _pace_schedule(
        self, restart: _Restart, schedule_steps: int, around_step: Callable[..., Any]
    ) -> None:
        """Speed the schedule up or slow it down, so that it follows the epochs of this run.

        Args:
            schedule_steps: the steps of an epoch that the schedule was made for.
            around_step: wraps each call of the scheduler's `step`.
        """
        scheduler: Any = self.lr_scheduler
        if is_a(scheduler, "accelerate.utils.deepspeed", "DeepSpeedSchedulerWrapper"):
            scheduler = scheduler.scheduler  # DeepSpeed's engine steps this one
        elif not _schedules.counts_steps(scheduler):
            return  # it goes by a loss, or is not one of torch's, and so cannot be paced
        # The Trainer sets `_created_lr_scheduler` unless it was handed a ready scheduler.
        is_stock = self._created_lr_scheduler and not users_override(self, "create_scheduler")
        if not self._created_lr_scheduler and _schedules.was_made_anew(scheduler):
            # The user has made it for this run's steps. So move it once, and it needs no new pace.
            schedule_steps = restart.epoch_steps
            self._run_record = dataclasses.replace(
                self._run_record, schedule_epoch_steps=schedule_steps
            )
            _schedules.move_to(scheduler, restart.steps_if_equal_epochs)
        rate = schedule_steps / restart.epoch_steps  # the schedule's steps for each optimiser step
        # The Trainer's own `LambdaLR` is a formula, which also has a value between two steps.
        is_smooth = is_stock and type(scheduler) is LambdaLR
        position = restart.steps_if_equal_epochs * rate  # in the schedule's steps
        pace = _schedules.paced(scheduler, position, rate, is_smooth)
        self._run_hooks.enter_context(pace)
        self._run_hooks.enter_context(wrapped(scheduler, "step", around_step))

    def _run_epoch(self, **arguments: Any) -> Any:  # type: ignore[override]
        """Override the Trainer's run of one epoch, to correct the length of a restart's epoch.

        That epoch has the steps that were done under the old options, and those that are left.
        """
        if self._restart and self._restart.place.epoch == arguments["epoch"]:
            steps = arguments["num_update_steps_per_epoch"] = self._restart.place.last_step or 0
            arguments["steps_in_epoch"] = steps * self.args.gradient_accumulation_steps
        # A retry after running out of memory goes on in mid-epoch, whatever this setting says.
        begins_anew = self.args.ignore_data_skip and not arguments["steps_trained_in_current_epoch"]
        with replaced(self.args, ignore_data_skip=begins_anew):
            return super()._run_epoch(**arguments)  # type: ignore[no-untyped-call,unused-ignore]


def _lower_limit(feed: Feed) -> dict[str, Any]:
    """Return a lower `batch_size` or `max_total` than the feed has, or {} if there is none."""
    options = feed.source.options
    if options.batch_size and options.batch_size > 1:
        return lowered_caps({"batch_size": options.batch_size})
    caps = options.max_total
    if not caps:
        return {}
    # Where a sample above the cap is an error, no cap may go below the largest sample.
    floors = _largest_sizes(feed.batch_sampler) if options.oversize == "error" else {}
    new_caps = {name: max(cap, floors.get(name, 1)) for name, cap in lowered_caps(caps).items()}
    if new_caps == caps:  # each is at its floor already
        return {}
    if list(new_caps) == [PLAIN]:  # give a number, as the user did, and not a dict
        return {"max_total": new_caps[PLAIN]}
    return {"max_total": new_caps}


def _skip_no_batches(loader: Any, batches: int) -> Any:
    """Return the loader as it is, in place of Accelerate's `skip_first_batches`."""
    return loader


def _largest_sizes(sampler: DistributedBatchSampler | None) -> dict[str, int]:
    """Return the largest of each size in a plan. A stream's are not known."""
    if sampler is None:
        return {}
    problem = view_of(sampler.plan).problem
    return dict(zip(problem.samples.names, problem.lengths.max(axis=1).tolist(), strict=True))
