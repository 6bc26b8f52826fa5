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
    # Under max_steps a restart does not change the run's steps. Under manual optimisation, nothing
    # says how often a scheduler steps.
    if trainer.max_steps != -1 or not trainer.lightning_module.automatic_optimization:
        return
    if not math.isfinite(trainer.num_training_batches):  # another loader beside ours has no length
        return
    steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    place = source.place()
    epochs_done = place.epoch + 1 - ((place.last_step or 0) - place.step) / (source.steps or 1)
    for config in trainer.lr_scheduler_configs:
        scheduler = config.scheduler
        counts_every_step = config.interval == "step" and config.frequency == 1
        if counts_every_step and _schedules.counts_steps(scheduler) and scheduler not in _seen:
            _seen.add(scheduler)
            _follow(scheduler, steps, epochs_done, vars(trainer).get(_SIZED, False))


def _follow(scheduler: Any, steps: int, epochs_done: float, is_sized_by_run: bool) -> None:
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
    if _schedules.was_made_anew(scheduler) or (is_sized_by_run and isinstance(scheduler, LambdaLR)):
        setattr(scheduler, _EPOCH_STEPS, steps)
        _schedules.move_to(scheduler, round(steps * epochs_done))
    else:
        _schedules.paced(scheduler, own_steps * epochs_done, own_steps / steps)
