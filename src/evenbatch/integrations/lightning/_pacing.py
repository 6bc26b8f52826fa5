"""Keep the schedulers that count steps at the run's share, when a restart changes the steps."""

import math
import weakref
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ...serving import Source
from .. import _schedules

# The steps of the epochs that a scheduler was made for. torch saves all of a scheduler's
# attributes, so this one goes into checkpoints with them.
_EPOCH_STEPS = "evenbatch_epoch_steps"
_FACTORS = "evenbatch_factors"  # a `LambdaLR`'s function at a few steps, since torch saves none
_SAMPLED_STEPS = 16
_SIZED = "_evenbatch_sized_schedule"  # the attribute of a Trainer whose schedule took our length
# A scheduler that is further than this from its place, in epochs, has had uneven epochs before.
_UNEVEN = 0.1

_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def note_length(trainer: Any) -> None:
    """Note if a schedule is sized by a loader's length, as with estimated_stepping_batches."""
    if getattr(trainer.lightning_module, "_current_fx_name", None) == "configure_optimizers":
        vars(trainer)[_SIZED] = True


def keep_schedules_in_place(trainer: Any, source: Source) -> None:
    """At the first pass of `fit`, move or pace each scheduler whose epochs were of other steps."""
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    # Under manual optimisation nothing says how often a scheduler steps. And a loader beside ours
    # may have no length.
    if not (trainer.lightning_module.automatic_optimization and math.isfinite(batches)):
        return
    step_ends = [*range(accumulated, batches, accumulated), batches]
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
    if 0 <= trainer.max_steps < epochs * len(step_ends):  # then a restart keeps the run's steps
        return
    place = source.place()
    epochs_done = place.epoch + 1 - ((place.last_step or 0) - place.step) / (source.steps or 1)
    for config in trainer.lr_scheduler_configs:
        scheduler = config.scheduler
        # Lightning steps a scheduler after those optimiser steps whose batch `frequency` divides.
        steps = sum(end % config.frequency == 0 for end in step_ends)
        counts_steps = config.interval == "step" and _schedules.counts_steps(scheduler)
        if counts_steps and steps and scheduler not in _seen:
            _seen.add(scheduler)
            _go_on(scheduler, steps, epochs_done, _is_made_anew(scheduler, trainer))
            _note_factors(scheduler, epochs)


def _go_on(scheduler: Any, steps: int, epochs_done: float, is_made_anew: bool) -> None:
    """Let one scheduler go on after `epochs_done`, in epochs of `steps` from now on."""
    taken = scheduler.last_epoch
    if not taken or epochs_done <= 0:
        setattr(scheduler, _EPOCH_STEPS, steps)
        return
    own_steps = getattr(scheduler, _EPOCH_STEPS, None) or max(round(taken / epochs_done), 1)
    setattr(scheduler, _EPOCH_STEPS, own_steps)
    gap = abs(taken - own_steps * epochs_done)
    is_in_step = own_steps == steps and gap < 0.5
    if is_in_step or gap > 1 + own_steps * max(_UNEVEN, 2 / steps):
        return
    if is_made_anew:
        setattr(scheduler, _EPOCH_STEPS, steps)
        _schedules.move_to(scheduler, round(steps * epochs_done))
    else:
        _schedules.paced(scheduler, own_steps * epochs_done, own_steps / steps)


def _note_factors(scheduler: Any, epochs: float) -> None:
    """Keep a `LambdaLR`'s values over the run, so that a restart can tell if it has changed."""
    if isinstance(scheduler, LambdaLR) and math.isfinite(epochs):
        total = int(epochs * getattr(scheduler, _EPOCH_STEPS))
        steps = range(0, total, max(total // _SAMPLED_STEPS, 1))
        setattr(scheduler, _FACTORS, {step: _factors_at(scheduler, step) for step in steps})


def _factors_at(scheduler: LambdaLR, step: int) -> list[float] | None:
    """Return the function's value for each group of parameters, or None beyond its end."""
    try:
        return [float(function(step)) for function in scheduler.lr_lambdas]
    except (IndexError, ValueError, TypeError, ArithmeticError, AssertionError):
        return None


def _is_made_anew(scheduler: Any, trainer: Any) -> bool:
    """Return whether a loaded scheduler's function is made for this run's steps, not the old."""
    if not isinstance(scheduler, LambdaLR):
        return False
    if noted := getattr(scheduler, _FACTORS, None):
        return any(_factors_at(scheduler, step) != factors for step, factors in noted.items())
    # A checkpoint from without evenbatch has only the latest rate, which may lie on a flat stretch.
    return _schedules.was_made_anew(scheduler) or vars(trainer).get(_SIZED, False)
