"""What happens when one of fairchem's units starts, and what its checkpoints keep for that.

fairchem builds its loaders before its model, and resumes by a count of steps. So when a unit
starts, a memory limit is measured, the loader is replaced by ours, and a stored position is loaded.
"""

import copy
import functools
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ...calibration import Calibration, with_limit
from ...loader import WeightedLoader
from ...planning import NEWEST_ALGORITHM, view_of
from ...serving import Source
from ...support import PlanError, is_a, own_rank
from .. import _limits
from .._fillers import without_filler_warnings
from .._patching import nothing, replaced
from .._potentials import BareLoader
from .._schedules import move_to
from .._watching import EpochWatch, usage_of_keys
from ._samplers import Restartable

_STATE_FILE, _CALIBRATION_FILE = "evenbatch.json", "evenbatch-calibration.json"
_TIES_FILE = "evenbatch-counts-ties"  # an empty file, which says how the run counts its edges
_SAMPLER = "_evenbatch_sampler"  # the attribute of a training unit


def start_training(stock: Any, unit: Any, state: Any) -> None:
    """Run `on_train_start`, and put the sampler where the checkpoint, if any, has left off."""
    phase = state.train_state
    sampler = getattr(phase.dataloader, "batch_sampler", None)
    if not isinstance(sampler, Restartable):
        stock(unit, state)
        return
    location = getattr(unit, "lazy_state_location", None)  # of the checkpoint to go on from
    folder = Path(location) if location else None
    if folder and (folder / _STATE_FILE).is_file() and not (folder / _TIES_FILE).exists():
        sampler._count_without_ties()
        sampler._without_ties = None
    sampler._take_algorithm(_algorithm_of_run(folder))
    loader = _our_loader(unit, phase.dataloader, folder, trains=True)
    vars(unit)[_SAMPLER] = sampler
    if unit.scheduler is None:  # it would be sized by the batches, which may be more than the steps
        unit.load_scheduler(len(loader))
    # Loading a checkpoint overwrites a schedule's lengths with those that it was saved with.
    functions = [*map(copy.copy, getattr(unit.scheduler, "lr_lambdas", ()))]
    # fairchem would go on at its count of steps, which under another plan is another place.
    with replaced(sampler, set_epoch_and_start_iteration=nothing):
        stock(unit, state)
    progress = unit.train_progress
    epoch, step = progress.num_epochs_completed, progress.num_steps_completed_in_epoch
    if step and folder and (folder / _STATE_FILE).is_file():
        _load_position(sampler, folder / _STATE_FILE)
    else:
        sampler.set_epoch_and_start_iteration(epoch, step)
    if folder:
        _move_schedule(unit.scheduler, functions, loader.source)
    if sampler.watch:
        watch = EpochWatch(".", usage_of_keys, loader.source.options)
        loader.around = functools.partial(watch.epoch, unit.model)
    replaced(phase, _dataloader=loader)


def _algorithm_of_run(checkpoint: Path | None) -> int:
    """Return the newest algorithm for a new run, and otherwise the one that it began with."""
    if checkpoint is None:
        return NEWEST_ALGORITHM
    if not (path := checkpoint / _STATE_FILE).is_file():
        return 1  # it holds only a count of steps, which is one of the first algorithm's
    return int(json.loads(path.read_text()).get("algorithm", 1))


def _move_schedule(scheduler: Any, functions: list[Any], source: Source) -> None:
    """Move a loaded schedule to the run's share, if an epoch's steps have changed.

    Args:
        functions: the schedule as it was made for this run's epochs.
    """
    if not functions or not is_a(functions[0], "fairchem.core.modules.scheduler", "CosineLRLambda"):
        return
    place = source.place()
    steps_done = (place.epoch + 1) * (source.steps or 0) - ((place.last_step or 0) - place.step)
    # A schedule that is given in steps has the same length under any plan.
    has_other_length = functions[0].max_epochs != scheduler.lr_lambdas[0].max_epochs
    if has_other_length and steps_done != scheduler.last_epoch:
        scheduler.lr_lambdas = functions
        move_to(scheduler, steps_done)


def _load_position(sampler: Restartable, path: Path) -> None:
    """Move the sampler to a checkpoint's place, under whatever plan it has now."""
    try:
        with without_filler_warnings():
            sampler.load_state_dict(json.loads(path.read_text()))
    except PlanError as error:
        raise PlanError(
            f"The epoch of this checkpoint cannot be finished. {error} Or delete {path}, to go on "
            "by fairchem's count of steps, which repeats some of this epoch and loses some."
        ) from error


def start_evaluation(stock: Any, unit: Any, state: Any) -> None:
    """Run `on_eval_epoch_start` with our loader."""
    phase = state.eval_state
    sampler = getattr(phase.dataloader, "batch_sampler", None)
    if isinstance(sampler, Restartable):
        if not isinstance(phase.dataloader, BareLoader):
            replaced(phase, _dataloader=_our_loader(unit, phase.dataloader, None, trains=False))
        sampler.set_epoch(sampler.epoch, 0)  # each evaluation is meant to have the same batches
    stock(unit, state)


def save(stock: Any, unit: Any, checkpoint_location: str) -> None:
    """Save a checkpoint. Our files come first, so that every complete one has them."""
    sampler, folder = vars(unit).get(_SAMPLER), Path(checkpoint_location)
    if sampler is not None and own_rank(None) == 0:
        folder.mkdir(parents=True, exist_ok=True)
        state = sampler.state_after(unit.train_progress.num_steps_completed_in_epoch)
        (folder / _STATE_FILE).write_text(json.dumps(state))
        if sampler._without_ties:
            (folder / _TIES_FILE).touch()
        if sampler._measured:
            sampler._measured.save(folder / _CALIBRATION_FILE)
    stock(unit, checkpoint_location)


def _our_loader(unit: Any, stock_loader: Any, checkpoint: Path | None, trains: bool) -> BareLoader:
    """Plan the loader's sampler if it has waited for the model, and wrap the loader."""
    sampler = stock_loader.batch_sampler
    sampler._is_in_unit = True
    if sampler._unplanned:
        if checkpoint and (checkpoint / _CALIBRATION_FILE).is_file():
            found = with_limit(
                Calibration.load(checkpoint / _CALIBRATION_FILE), sampler._memory_limit
            )
        else:
            found = _calibrated(unit, stock_loader, trains)
        sampler._plan_with(found)
        steps = sampler.plan.num_steps
        logging.getLogger("evenbatch").info(f"evenbatch: the loader now has {steps:,} steps")
    options = view_of(sampler.plan).options
    over: Any = "epoch" if options.max_total and not options.cuts_steps else "step"
    weighted = WeightedLoader(stock_loader, over, spot_check=False)
    return BareLoader(weighted, whole_steps=trains and options.cuts_steps)


def _calibrated(unit: Any, loader: Any, trains: bool) -> Calibration:
    """Measure the unit's model on the loader's dataset."""
    model, sampler = unit.model, loader.batch_sampler
    while isinstance(model, (DistributedDataParallel, AveragedModel)):
        model = model.module
    parallel = sys.modules.get("fairchem.core.common.gp_utils")
    if isinstance(model, FullyShardedDataParallel) or (parallel and parallel.initialized()):
        raise PlanError(
            "A model under FSDP or graph parallelism cannot be measured on one rank. Give "
            "max_atoms or max_edges in place of memory_limit."
        )
    device = next(model.parameters()).device

    def forward(batch: Any) -> list[torch.Tensor]:
        model.train(trains)
        with torch.autocast(device.type, unit.autocast_dtype, unit.autocast_enabled):
            return list(_tensors_in(model(batch.to(device))))

    sizes, limit = sampler._unplanned["sizes"], sampler._memory_limit
    return _limits.calibrated(
        model, forward, loader.dataset, loader.collate_fn, sizes, limit, trains
    )


def _tensors_in(outputs: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in the model's nested dicts of outputs."""
    if isinstance(outputs, Mapping):
        for value in outputs.values():
            yield from _tensors_in(value)
    elif isinstance(outputs, torch.Tensor):
        yield outputs
