"""Let an epoch go on that Lightning's checkpoint counts wrongly, as of versions 2.2 to 2.6.

When `max_steps` or a stop request interrupts an epoch, Lightning ends it as if it had run out. A
checkpoint from then on would resume in the next epoch, and lose the rest of this one.

Lightning counts epochs and batches at four stages each: `ready`, `started`, `processed` and
`completed`. It keeps those counts both in `total` and for the `current` run or epoch.

A *state* is a loader's position as a checkpoint holds it. A *plain* loader is no `WeightedLoader`.
An argument of type `Stock` is the original function that one of ours has wrapped.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...support import PlanError
from .._patching import Stock, wrapped
from . import _counters

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Our attributes on Lightning's fit loop:
_CORRECTS = "_evenbatch_corrects_counts"  # undoes the wrapper around its `load_state_dict`
_KEPT = "_evenbatch_kept_states"  # the loaders' states at the end of `fit`, by its count of batches


def correct_loaded_counts(trainer: "Trainer", is_plain: bool) -> None:
    """Correct a checkpoint's counts, if Lightning is now setting up the training loader.

    Asking for the length is all that it does with a loader before it decides what is left to run.
    `is_plain` says that the loader is no `WeightedLoader`.
    """
    loop = trainer.fit_loop
    # `_FitLoop.setup_data` makes the private `_data_fetcher`, so set-up is over once that exists.
    if not trainer.ckpt_path or loop._data_fetcher is not None:
        return
    _correct(trainer, is_plain)
    # With `estimated_stepping_batches`, the counts are loaded only after this.
    if _CORRECTS not in vars(loop):
        correct = functools.partial(_load_and_correct, trainer, is_plain)
        vars(loop)[_CORRECTS] = wrapped(loop, "load_state_dict", correct)


def _load_and_correct(trainer: "Trainer", is_plain: bool, load: Stock, *arguments: Any) -> None:
    """Run the fit loop's `load_state_dict`, and correct the counts that it loaded. Do so once."""
    vars(trainer.fit_loop).pop(_CORRECTS).close()
    load(*arguments)
    _correct(trainer, is_plain)


def _correct(trainer: "Trainer", is_plain: bool) -> None:
    """Make the loaded counts say truly whether the checkpoint's epoch was finished.

    An epoch that was counted as ended before its last batch is opened again, provided that the
    loader is plain or the checkpoint has a state. After a finished one, the count of batches is
    reset.
    """
    loop = trainer.fit_loop
    states = _counters.held_states(trainer)
    # Lightning's own types of these counts lack `processed`.
    epochs: Any = loop.epoch_progress.current
    batches: Any = loop.epoch_loop.batch_progress
    # From a checkpoint at a batch's end, Lightning 2.2 would count one batch too few, and so
    # accumulate other batches than the weights are for.
    was_saved_at_batch_end = batches.total.completed < batches.total.processed
    if not _counters.tells_restarts(trainer) and was_saved_at_batch_end:
        batches.increment_completed()

    is_epoch_open = epochs.ready > epochs.processed  # begun, and not counted as ended
    # From another loader's last batch, Lightning 2.2 would run that epoch again if ours is longer.
    is_from_other_loader = not (is_plain or any(states))
    is_at_epoch_end = is_epoch_open and batches.is_last_batch
    if is_at_epoch_end and is_from_other_loader and not _counters.tells_restarts(trainer):
        _count_epochs(loop, begun=epochs.ready, ended=epochs.ready)
        batches.reset_on_run()
        return
    if is_epoch_open or not batches.current.completed:
        return  # Lightning goes on in it by itself, or none of its batches is done
    if batches.is_last_batch:
        # Under `max_steps`, Lightning would take the finished epoch's batches for the next one's.
        if loop.restarting:
            _count_epochs(loop, begun=epochs.processed, ended=epochs.processed)
            batches.reset_on_run()
    elif is_plain or any(states):  # the epoch was ended before its last batch, so open it again
        stored_epochs = [state.get("epoch") for state in states if isinstance(state, Mapping)]
        # The interrupted epoch is usually the last that was counted, `processed - 1`. But in some
        # runs that were resumed before, Lightning has not counted it, as the states' epoch shows.
        is_uncounted = epochs.processed in stored_epochs
        epoch = epochs.processed if is_uncounted else epochs.processed - 1
        _count_epochs(loop, begun=epoch + 1, ended=epoch)
        loop.restarting = True


def _count_epochs(loop: Any, begun: int, ended: int) -> None:
    """Make the fit loop count so many epochs as begun, and so many as ended."""
    for counts in (loop.epoch_progress.total, loop.epoch_progress.current):
        counts.ready = counts.started = begun
        counts.processed = counts.completed = ended


def keep_states_after_fit(trainer: "Trainer") -> None:
    """Let a checkpoint that is saved after an interrupted `fit` hold the position at its end.

    By then Lightning has forgotten the batch that it fetched ahead, and after `test` it has
    forgotten the loader too. So the states are taken as `fit` ends, and saved in place of new ones.
    """
    loop = trainer.fit_loop
    if _KEPT not in vars(loop):
        vars(loop)[_KEPT] = {}
        wrapped(loop, "on_run_end", functools.partial(_keep_states, loop))
        wrapped(loop, "on_save_checkpoint", functools.partial(_states_to_save, loop))


def _keep_states(loop: Any, on_run_end: Stock) -> None:
    """Run the fit loop's `on_run_end`, but first keep the loaders' states if in mid-epoch."""
    vars(loop)[_KEPT] = {}
    if not loop.epoch_loop.batch_progress.is_last_batch:
        with contextlib.suppress(PlanError):  # saving a checkpoint would raise it again
            vars(loop)[_KEPT] = {loop.total_batch_idx: loop.on_save_checkpoint()}
    on_run_end()


def _states_to_save(loop: Any, on_save_checkpoint: Stock) -> Any:
    """Return the kept states for a checkpoint, or fresh ones if training has gone on since."""
    return vars(loop)[_KEPT].get(loop.total_batch_idx) or on_save_checkpoint()
