"""Keep learning-rate schedules in their place when a restart changes the steps of an epoch.

On other ranks or options, an epoch has more or fewer steps. A scheduler that counts steps would
then reach its end too early or too late. So it is moved, or made to advance at another pace, such
that the share of the schedule that is done stays the share of the run that is done.

To *move* a scheduler is to set it to another step. To *pace* it is to let each call of `step()`
advance it by more or less than one. A *source* is what a `WeightedLoader` draws its batches from: a
plan or a stream.
"""

import math
import weakref
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LambdaLR

from ...serving import Source
from .. import _schedules

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The steps of the epochs that a scheduler was made for. torch saves all of a scheduler's
# attributes, so this one goes into checkpoints with them.
_EPOCH_STEPS = "evenbatch_epoch_steps"
_FACTORS = "evenbatch_factors"  # a `LambdaLR`'s function at a few steps, since torch saves none
_SAMPLED_STEPS = 16  # how many steps those are
_SIZED = "_evenbatch_sized_schedule"  # the attribute of a Trainer whose schedule took our length
# A scheduler that is further than this from its place, in epochs, has had uneven epochs before.
_UNEVEN = 0.1

# The schedulers that this process has put in their place already.
_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def note_length(trainer: "Trainer") -> None:
    """Note if a schedule is sized by a loader's length, as with estimated_stepping_batches."""
    # Lightning keeps the name of the hook that is running in `_current_fx_name`.
    if getattr(trainer.lightning_module, "_current_fx_name", None) == "configure_optimizers":
        vars(trainer)[_SIZED] = True


def keep_schedules_in_place(trainer: "Trainer", source: Source) -> None:
    """At the first pass of `fit`, move or pace each scheduler whose epochs were of other steps.

    It does nothing under manual optimisation, for epochs of unknown length, or if `max_steps` ends
    the run, since a restart then leaves the run's number of steps as it was.
    """
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    # Under manual optimisation nothing says how often a scheduler steps. And a loader beside ours
    # may have no length.
    if not (trainer.lightning_module.automatic_optimization and math.isfinite(batches)):
        return
    # The number of batches after which each optimiser step of an epoch is taken. The last step
    # may be short: 10 batches with an accumulation of 4 give [4, 8, 10].
    step_ends = [*range(accumulated, int(batches), accumulated), batches]
    epochs = math.inf
    if trainer.max_epochs is not None and trainer.max_epochs > 0:  # -1 stands for no limit
        epochs = trainer.max_epochs
    ends_by_max_steps = 0 <= trainer.max_steps < epochs * len(step_ends)  # -1 stands for none
    if ends_by_max_steps:
        return
    place = source.place()
    steps_left = (place.last_step or 0) - place.step
    # Count back from the end of the epoch under way, since only its rest is in today's steps.
    epochs_done = place.epoch + 1 - steps_left / (source.steps or 1)
    for config in trainer.lr_scheduler_configs:
        scheduler = config.scheduler
        # Lightning steps a scheduler after those optimiser steps whose batch `frequency` divides.
        steps = sum(end % config.frequency == 0 for end in step_ends)
        counts_steps = config.interval == "step" and _schedules.counts_steps(scheduler)
        if counts_steps and steps and scheduler not in _seen:
            _seen.add(scheduler)
            _put_in_place(scheduler, steps, epochs_done, _is_made_anew(scheduler, trainer))
            _note_factors(scheduler, epochs)


def _put_in_place(scheduler: Any, steps: int, epochs_done: float, is_made_anew: bool) -> None:
    """Put one scheduler where it belongs after `epochs_done`, with epochs of `steps` from now on.

    One whose function `is_made_anew` for these epochs is moved to their step. One that is made for
    the old epochs keeps its step, and advances faster or slower.

    A scheduler is left alone if it is in its place already, or so far from it that its epochs
    cannot all have had the same steps.
    """
    taken = scheduler.last_epoch  # torch's name for the steps that it has taken
    if not taken or epochs_done <= 0:  # the run is only beginning
        setattr(scheduler, _EPOCH_STEPS, steps)
        return
    # A checkpoint that lacks our attribute gives the old epochs' steps only as an average.
    # It is at least 1, since the scheduler could not advance otherwise.
    steps_made_for = getattr(scheduler, _EPOCH_STEPS, None) or max(round(taken / epochs_done), 1)
    setattr(scheduler, _EPOCH_STEPS, steps_made_for)
    # How far it is from where equal epochs would have brought it, in its own (the old) steps.
    gap = abs(taken - steps_made_for * epochs_done)
    is_in_step = steps_made_for == steps and gap < 0.5  # it is at the nearest whole step
    # Rounding explains a gap of one old step, plus two new ones, which are `2 / steps` of an epoch.
    # At least `_UNEVEN` of an epoch is allowed for those. After more, its place is unknown.
    had_uneven_epochs = gap > 1 + steps_made_for * max(_UNEVEN, 2 / steps)
    if is_in_step or had_uneven_epochs:
        return
    if is_made_anew:
        setattr(scheduler, _EPOCH_STEPS, steps)
        _schedules.move_to(scheduler, round(steps * epochs_done))
    else:
        _schedules.paced(
            scheduler, position=steps_made_for * epochs_done, rate=steps_made_for / steps
        )


def _note_factors(scheduler: Any, epochs: float) -> None:
    """Keep a `LambdaLR`'s values over the run, so that a restart can tell if it has changed."""
    if isinstance(scheduler, LambdaLR) and math.isfinite(epochs):
        total = int(epochs * getattr(scheduler, _EPOCH_STEPS))
        steps = range(0, total, max(total // _SAMPLED_STEPS, 1))  # every step of a short run
        setattr(scheduler, _FACTORS, {step: _factors_at(scheduler, step) for step in steps})


def _factors_at(scheduler: LambdaLR, step: int) -> list[float] | None:
    """Return the function's value for each group of parameters, or None beyond its end."""
    try:
        return [float(function(step)) for function in scheduler.lr_lambdas]
    except (IndexError, ValueError, TypeError, ArithmeticError, AssertionError):
        return None


def _is_made_anew(scheduler: Any, trainer: "Trainer") -> bool:
    """Return whether a loaded scheduler's function is made for this run's steps, not the old.

    A checkpoint does not hold a `LambdaLR`'s function. `configure_optimizers` makes it again, and
    may have sized it by the new length of an epoch. Other schedulers load their old settings.
    """
    if not isinstance(scheduler, LambdaLR):
        return False
    stored_factors = getattr(scheduler, _FACTORS, None)
    if stored_factors:
        return any(
            _factors_at(scheduler, step) != factors for step, factors in stored_factors.items()
        )
    # A checkpoint from without evenbatch has only the latest rate, which may lie on a flat stretch.
    return _schedules.was_made_anew(scheduler) or vars(trainer).get(_SIZED, False)
