"""What happens when one of fairchem's units starts, and what its checkpoints keep for that.

fairchem builds its loaders before its model, and resumes by a count of steps. So when a unit
starts, a memory limit is measured, the loader is replaced by ours, and a stored position is loaded.
`_units` installs the three public functions here as hooks.

Words used here:
- A unit is fairchem's object that trains or evaluates a model, as a Lightning module does.
- A phase is torchtnt's state of training or of evaluation, which holds the loader.
- `stock` is the library's own function, which a stand-in gets as its first argument.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
- An algorithm is a numbered version of the planner. A stored run goes on with its own.
- Ties are neighbours beyond `max_neighbors` that a model keeps, being as near as the last one.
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
from .._patching import Stock, nothing, replaced
from .._potentials import BareLoader
from .._schedules import move_to
from .._watching import EpochWatch, usage_of_keys
from ._restartable import Restartable

# The files that we add to a checkpoint's folder.
_STATE_FILE = "evenbatch.json"
_CALIBRATION_FILE = "evenbatch-calibration.json"
_TIES_FILE = "evenbatch-counts-ties"  # empty. It says that the run's edges include tied neighbours.

_SAMPLER_ATTRIBUTE = "_evenbatch_sampler"  # under which a training unit holds its sampler


def start_training(stock: Stock, unit: Any, state: Any) -> None:
    """Stand in for `on_train_start`: give the unit our loader, at its checkpoint's position.

    The learning-rate schedule is sized, or moved, to suit our steps. A unit whose loader has
    another sampler starts as usual.
    """
    phase = state.train_state
    sampler = getattr(phase.dataloader, "batch_sampler", None)
    if not isinstance(sampler, Restartable):
        stock(unit, state)
        return
    location = getattr(unit, "lazy_state_location", None)  # of the checkpoint to go on from
    checkpoint = Path(location) if location else None
    _plan_as_the_run_began(sampler, checkpoint)
    loader = _our_loader(unit, phase.dataloader, checkpoint, trains=True)
    vars(unit)[_SAMPLER_ATTRIBUTE] = sampler
    if unit.scheduler is None:  # it would be sized by the batches, which may be more than the steps
        unit.load_scheduler(len(loader))
    # Loading a checkpoint overwrites a schedule's lengths with those that it was saved with.
    new_lambdas = [copy.copy(function) for function in getattr(unit.scheduler, "lr_lambdas", ())]
    # This loads the checkpoint. fairchem would then set the sampler to its count of steps, which
    # under another plan is another place.
    with replaced(sampler, set_epoch_and_start_iteration=nothing):
        stock(unit, state)
    epoch = unit.train_progress.num_epochs_completed
    step = unit.train_progress.num_steps_completed_in_epoch
    # Within an epoch, only our own file says which samples are done, whatever the plan is now.
    if step and checkpoint and (checkpoint / _STATE_FILE).is_file():
        _load_position(sampler, checkpoint / _STATE_FILE)
    else:
        sampler.set_epoch_and_start_iteration(epoch, step)
    if checkpoint:
        _move_schedule(unit.scheduler, new_lambdas, loader.source)
    if sampler.watch:
        watch = EpochWatch(".", usage_of_keys, loader.source.options)
        loader.around = functools.partial(watch.epoch, unit.model)
    replaced(phase, _dataloader=loader)  # for good: this is never undone


def _plan_as_the_run_began(sampler: Restartable, checkpoint: Path | None) -> None:
    """Give the sampler the way of counting edges, and the algorithm, that its run began with."""
    # Our state without the file on ties is from a run that did not count them, as under 0.3.
    has_our_state = checkpoint and (checkpoint / _STATE_FILE).is_file()
    if checkpoint and has_our_state and not (checkpoint / _TIES_FILE).exists():
        sampler._count_without_ties()
        sampler._without_ties = None  # so that later checkpoints lack the file too
    sampler._take_algorithm(_algorithm_of_run(checkpoint))


def _algorithm_of_run(checkpoint: Path | None) -> int:
    """Return the newest algorithm for a new run, and otherwise the one that it began with."""
    if checkpoint is None:
        return NEWEST_ALGORITHM
    path = checkpoint / _STATE_FILE
    if not path.is_file():
        return 1  # the checkpoint holds only a count of steps, made under the first algorithm
    return int(json.loads(path.read_text()).get("algorithm", 1))


def _move_schedule(scheduler: Any, new_lambdas: list[Any], source: Source) -> None:
    """Move a loaded schedule to the share of the run that is done, if an epoch's steps changed.

    Args:
        new_lambdas: the scheduler's functions as they were made for the steps that an epoch has
            now, before the checkpoint overwrote them.
        source: serves the training batches, and knows where in the epoch they go on.
    """
    # Only fairchem's cosine schedule is known to hold its length. Any other is left as it is.
    if not new_lambdas:
        return
    if not is_a(new_lambdas[0], "fairchem.core.modules.scheduler", "CosineLRLambda"):
        return
    # Count the steps that are done as if every epoch so far had had today's number of them.
    place = source.place()
    steps_at_end_of_epoch = (place.epoch + 1) * (source.steps or 0)
    steps_left_in_epoch = (place.last_step or 0) - place.step
    steps_done = steps_at_end_of_epoch - steps_left_in_epoch
    # `max_epochs` counts steps. A schedule that is given in steps has the same under any plan.
    has_other_length = new_lambdas[0].max_epochs != scheduler.lr_lambdas[0].max_epochs
    if has_other_length and steps_done != scheduler.last_epoch:
        scheduler.lr_lambdas = new_lambdas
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


def start_evaluation(stock: Stock, unit: Any, state: Any) -> None:
    """Stand in for `on_eval_epoch_start`: give the unit our loader, at its first batch."""
    phase = state.eval_state
    sampler = getattr(phase.dataloader, "batch_sampler", None)
    if isinstance(sampler, Restartable):
        if not isinstance(phase.dataloader, BareLoader):  # later evaluations have ours already
            loader = _our_loader(unit, phase.dataloader, checkpoint=None, trains=False)
            replaced(phase, _dataloader=loader)
        # The epoch stays, since each evaluation is meant to have the same batches.
        sampler.set_epoch(sampler.epoch, start_step=0)
    stock(unit, state)


def save(stock: Stock, unit: Any, checkpoint_location: str) -> None:
    """Stand in for `save_state`. Our files come first, so every complete checkpoint has them."""
    sampler = vars(unit).get(_SAMPLER_ATTRIBUTE)
    folder = Path(checkpoint_location)
    if sampler is not None and own_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        state = sampler.state_after(unit.train_progress.num_steps_completed_in_epoch)
        (folder / _STATE_FILE).write_text(json.dumps(state))
        if sampler._without_ties:  # that is set only where ties were counted
            (folder / _TIES_FILE).touch()
        if sampler._measured:  # the calibration, under a memory limit
            sampler._measured.save(folder / _CALIBRATION_FILE)
    stock(unit, checkpoint_location)


def _our_loader(unit: Any, stock_loader: Any, checkpoint: Path | None, trains: bool) -> BareLoader:
    """Return our loader around fairchem's. Under a memory limit, make the real plan first."""
    sampler = stock_loader.batch_sampler
    sampler._is_in_unit = True
    if sampler._unplanned:  # it has a memory limit, and has been waiting for the model
        # Measuring again at a restart would give slightly other batches.
        if checkpoint and (checkpoint / _CALIBRATION_FILE).is_file():
            stored = Calibration.load(checkpoint / _CALIBRATION_FILE)
            calibration = with_limit(stored, sampler._memory_limit)
        else:
            calibration = _calibrated(unit, stock_loader, trains)
        sampler._plan_with(calibration)
        steps = sampler.plan.num_steps
        logging.getLogger("evenbatch").info(f"evenbatch: the loader now has {steps:,} steps")
    options = view_of(sampler.plan).options
    # A step has a fixed count of samples if the cap (`max_total`) only cuts it into batches, or if
    # there is no cap. Such steps weigh the same. Otherwise a fuller step weighs more.
    has_batch_size = options.cuts_steps or not options.max_total
    over: Any = "step" if has_batch_size else "epoch"
    weighted = WeightedLoader(stock_loader, over, spot_check=False)
    # Only training must add a step's batches up into one update. Evaluation takes them singly.
    return BareLoader(weighted, whole_steps=trains and options.cuts_steps)


def _calibrated(unit: Any, loader: Any, trains: bool) -> Calibration:
    """Measure the memory of the unit's model on the loader's dataset. Refuse a sharded model."""
    sampler = loader.batch_sampler
    model = unit.model
    while isinstance(model, (DistributedDataParallel, AveragedModel)):
        model = model.module
    parallel = sys.modules.get("fairchem.core.common.gp_utils")
    shares_graphs = parallel and parallel.initialized()
    if isinstance(model, FullyShardedDataParallel) or shares_graphs:
        raise PlanError(
            "A model under FSDP or graph parallelism cannot be measured on one rank. Give "
            "max_atoms or max_edges in place of memory_limit."
        )
    device = next(model.parameters()).device

    def forward(batch: Any) -> list[torch.Tensor]:
        model.train(trains)
        with torch.autocast(device.type, unit.autocast_dtype, unit.autocast_enabled):
            return list(_tensors_in(model(batch.to(device))))

    sizes = sampler._unplanned["sizes"]
    return _limits.calibrated(
        model, forward, loader.dataset, loader.collate_fn, sizes, sampler._memory_limit, trains
    )


def _tensors_in(outputs: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in the model's nested dicts of outputs."""
    if isinstance(outputs, Mapping):
        for value in outputs.values():
            yield from _tensors_in(value)
    elif isinstance(outputs, torch.Tensor):
        yield outputs
