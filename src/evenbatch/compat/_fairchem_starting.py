"""What happens when one of fairchem's units starts, and what its checkpoints keep for that.

fairchem builds its samplers before its model, so a sampler with a memory limit is planned only
here. A checkpoint holds only a count of steps, which means the same only under the same plan.
"""

import json
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from .. import _atomistic
from ..calibration import Calibration
from ..sampler import DistributedBatchSampler, cursor_of
from ..support import PlanError, own_rank

_STATE_FILE, _CALIBRATION_FILE = "evenbatch.json", "evenbatch-calibration.json"
_SAMPLER = "_evenbatch_sampler"  # the attribute of a training unit


def start_training(stock: Any, unit: Any, state: Any) -> None:
    loader = state.train_state.dataloader
    sampler: Any = getattr(loader, "batch_sampler", None)
    if not isinstance(sampler, DistributedBatchSampler):
        stock(unit, state)
        return
    location = getattr(unit, "lazy_state_location", None)  # of the checkpoint to go on from
    folder = Path(location) if location else None
    if limit := _limit_to_measure(loader):
        if folder and (folder / _CALIBRATION_FILE).is_file():  # a new one would differ a little
            found = _atomistic.with_limit(Calibration.load(folder / _CALIBRATION_FILE), limit)
        else:
            found = _calibrated(unit, loader, limit, trains=True)
        _plan(loader, found)
    vars(unit)[_SAMPLER] = sampler
    stock(unit, state)
    if folder and (step := unit.train_progress.num_steps_completed_in_epoch):
        _warn_of_other_batches(folder / _STATE_FILE, sampler, step)


def start_evaluation(stock: Any, unit: Any, state: Any) -> None:
    loader = state.eval_state.dataloader
    if limit := _limit_to_measure(loader):
        _plan(loader, _calibrated(unit, loader, limit, trains=False))
    stock(unit, state)


def save(stock: Any, unit: Any, checkpoint_location: str) -> None:
    """Our files come first, so that every complete checkpoint has them."""
    sampler, folder = vars(unit).get(_SAMPLER), Path(checkpoint_location)
    if sampler is not None and own_rank(None) == 0:
        folder.mkdir(parents=True, exist_ok=True)
        steps = min(unit.train_progress.num_steps_completed_in_epoch, sampler.plan.num_steps)
        (folder / _STATE_FILE).write_text(json.dumps(sampler.state_dict(steps)))
        if found := getattr(sampler, "_measured", None):
            found.save(folder / _CALIBRATION_FILE)
    stock(unit, checkpoint_location)


def _warn_of_other_batches(path: Path, sampler: DistributedBatchSampler, step: int) -> None:
    stored = json.loads(path.read_text())["fingerprint"] if path.is_file() else None
    if stored not in (None, cursor_of(sampler).plan.fingerprint):
        warnings.warn(
            f"The checkpoint is from other data, ranks or limits, and fairchem goes on at step "
            f"{step:,} of the new batches. Until this epoch ends, some structures come twice and "
            "some never. To avoid that, make the change at the end of an epoch.",
            stacklevel=2,
        )


def _limit_to_measure(loader: Any) -> int | None:
    sampler: Any = getattr(loader, "batch_sampler", None)
    return sampler._memory_limit if getattr(sampler, "_unplanned", None) else None


def _plan(loader: Any, found: Calibration) -> None:
    loader.batch_sampler._plan_with(found)
    logging.getLogger("evenbatch").info(f"evenbatch: the loader now has {len(loader):,} steps")


def _calibrated(unit: Any, loader: Any, limit: int, trains: bool) -> Calibration:
    model = unit.model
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

    sizes = loader.batch_sampler._unplanned["sizes"]
    return _atomistic.calibrated(
        model, forward, loader.dataset, loader.collate_fn, sizes, limit, trains
    )


def _tensors_in(outputs: Any) -> Iterator[torch.Tensor]:
    if isinstance(outputs, Mapping):
        for value in outputs.values():
            yield from _tensors_in(value)
    elif isinstance(outputs, torch.Tensor):
        yield outputs
