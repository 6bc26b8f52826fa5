"""Check a resumed `fit` whose training loader is *plain*: it has our sampler, but no weights.

Unlike a `WeightedLoader`, such a loader stores no position. So a resume in mid-epoch is refused,
and a pass (an iteration) that its workers began for the wrong epoch is begun again.

A *cursor* holds a sampler's plan and position. `epoch_plan.earlier` is empty unless a restart under
other options has planned the rest of the epoch anew. An argument of type `Stock` is the original
function that one of ours has wrapped.
"""

import functools
from typing import TYPE_CHECKING, Any

from ...serving import Cursor, Phase, Position
from ...support import PlanError, held_by
from .._patching import Stock, wrapped
from . import _counters

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SAMPLER_DEPTH = 4  # how far down a loader may hold our sampler's cursor
# The epoch loop's attribute that lists the cursors whose passes began before the epoch was set.
_EARLY = "_evenbatch_early_cursors"


def number_of_loader(trainer: "Trainer", cursor: Cursor) -> int | None:
    """Return which of the training loaders draws from `cursor`, if a plain one does."""
    for number, loader in enumerate(_counters.training_loaders(trainer)):
        holds_it = any(part is cursor for part in held_by(loader, _SAMPLER_DEPTH))
        if holds_it and not _counters.loaders_in(loader):
            return number
    return None


def check_resumed_pass(trainer: "Trainer", cursor: Cursor) -> None:
    """Make sure that the pass which `cursor` begins fits the checkpoint's epoch and batch.

    A pass that begins before Lightning has set the epoch cannot be judged yet, and is left for
    `_start_epoch`. One that a user's hook makes to inspect data is not checked.
    """
    if number_of_loader(trainer, cursor) is None or _counters.is_a_look(trainer):
        return
    loop: Any = trainer.fit_loop.epoch_loop
    # The private `_data_fetcher` has an iterator once Lightning has finished setting the loader up.
    fetcher: Any = trainer.fit_loop._data_fetcher
    if fetcher.iterator is not None:
        if cursor.position.phase is not Phase.EXHAUSTED:  # or it cycles beside a longer loader
            _refuse_lost_place(trainer, cursor.next_pass())
        return
    # Workers draw batches while Lightning sets the loader up, which is before it sets the epoch.
    if _EARLY not in vars(loop):
        vars(loop)[_EARLY] = []
        wrapped(loop, "on_run_start", functools.partial(_start_epoch, trainer))
    vars(loop)[_EARLY].append(cursor)


def _start_epoch(trainer: "Trainer", on_run_start: Stock, fetcher: Any) -> None:
    """Start Lightning's epoch, and begin anew each pass that was drawn for another epoch."""
    on_run_start(fetcher)
    combined = fetcher.combined_loader
    epoch = _counters.epoch_to_run(trainer)
    early: list[Cursor] = vars(trainer.fit_loop.epoch_loop)[_EARLY]
    while early:
        cursor = early.pop()
        _refuse_lost_place(trainer, cursor.position)
        # A pass is kept only if it has drawn batches, and those are of Lightning's epoch.
        is_stale = cursor.position.phase is Phase.WAITING or cursor.epoch != epoch
        if not is_stale:
            continue
        number = number_of_loader(trainer, cursor)
        if number is not None:
            # A `CombinedLoader` has no public way to restart one loader and leave the others.
            iterators = combined._iterator.iterators  # noqa: SLF001
            iterators[number] = iter(combined.flattened[number])


def _refuse_lost_place(trainer: "Trainer", position: Position) -> None:
    """Raise `PlanError` if Lightning goes on in mid-epoch, and the pass starts from the top."""
    done = _counters.batches_before_restart(trainer)
    # The rest of an epoch that was planned anew also starts at 0, but skips what was trained on.
    starts_from_top = not position.start and not position.epoch_plan.earlier
    if done and starts_from_top:
        epoch = _counters.epoch_to_run(trainer)
        step = done // position.epoch_plan.plan.options.accumulation_steps
        raise PlanError(
            f"This checkpoint was saved after {done:,} batches of an epoch, and a plain DataLoader "
            "keeps no position: the epoch's head would come twice, and its tail never. Resume from "
            "the end of an epoch. Or, if the data, ranks and options are the same as they were, "
            f"call set_epoch({epoch}, start_step={step}) on the DistributedBatchSampler before "
            "fit. To resume from any later checkpoint, train on evenbatch.WeightedLoader(loader)."
        )
