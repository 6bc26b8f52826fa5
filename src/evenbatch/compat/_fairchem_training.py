"""Loss weights inside fairchem's training and evaluation units.

fairchem builds its own loader around a sampler, and counts the steps of each epoch. That count
says which batch of the plan a step has.
"""

import collections
import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..support import check_trainer, gathered, replaced
from . import _fairchem_starting

_UNITS = "fairchem.core.units.mlip_unit.mlip_unit"
_HOOKS = {
    f"{_UNITS}:compute_loss": ("tasks", "predictions", "batch"),
    f"{_UNITS}:MLIPTrainEvalUnit.train_step": ("state", "data"),
    f"{_UNITS}:MLIPTrainEvalUnit.on_train_start": ("state",),
    f"{_UNITS}:MLIPTrainEvalUnit.save_state": ("checkpoint_location",),
    f"{_UNITS}:MLIPEvalUnit.on_eval_epoch_start": ("state",),
    f"{_UNITS}:MLIPEvalUnit.eval_step": ("state", "data"),
    f"{_UNITS}:MLIPEvalUnit.on_eval_epoch_end": ("state",),
    "fairchem.core.modules.loss:DDPMTLoss._ddp_mean": ("num_samples", "loss"),
}
_TALLY = "_evenbatch_tally"  # the attribute of an evaluation unit


@functools.cache
def install() -> None:
    """A unit whose loader has another sampler behaves as before."""
    check_trainer("fairchem-core", _HOOKS)
    units = importlib.import_module(_UNITS)
    for unit, name, method in (
        (units.MLIPTrainEvalUnit, "train_step", _train_step),
        (units.MLIPTrainEvalUnit, "on_train_start", _fairchem_starting.start_training),
        (units.MLIPTrainEvalUnit, "save_state", _fairchem_starting.save),
        (units.MLIPEvalUnit, "on_eval_epoch_start", _fairchem_starting.start_evaluation),
        (units.MLIPEvalUnit, "eval_step", _eval_step),
        (units.MLIPEvalUnit, "on_eval_epoch_end", _end_evaluation),
    ):
        setattr(unit, name, _around(getattr(unit, name), method))


def _around(stock: Any, method: Any) -> Any:
    @functools.wraps(stock)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        return method(stock, self, *arguments, **options)

    return wrapper


def _weights(phase: Any, step: int) -> dict[str, float] | None:
    sampler: Any = getattr(phase.dataloader, "batch_sampler", None)
    return sampler._weights_at(step) if getattr(sampler, "weighted", False) else None


@contextlib.contextmanager
def _each_loss(compute: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """For a while, a task's loss is `compute` of the task and of a function that gives it."""
    units = importlib.import_module(_UNITS)
    stock = units.compute_loss

    def loss_of(task: Any, predictions: Any, batch: Any) -> Any:
        return compute(task, lambda: stock([task], predictions, batch)[task.name])

    def compute_loss(tasks: Any, predictions: Any, batch: Any) -> dict[str, Any]:
        return {task.name: loss_of(task, predictions, batch) for task in tasks}

    with replaced(units, compute_loss=compute_loss):
        yield


def _train_step(stock: Any, unit: Any, state: Any, data: Any) -> Any:
    weights = _weights(state.train_state, unit.train_progress.num_steps_completed_in_epoch)
    if weights is None:
        return stock(unit, state, data)

    def weighted(task: Any, loss: Callable[[], Any]) -> Any:
        reduction = getattr(task.loss_fn, "reduction", "mean")
        weight = weights["atoms" if task.level == "atom" and reduction == "mean" else "samples"]
        return loss() * (bool(weight) if reduction == "sum" else weight)

    with _each_loss(weighted):
        return stock(unit, state, data)


def _eval_step(stock: Any, unit: Any, state: Any, data: Any) -> Any:
    """Keeps each task's sum and count, which fairchem turns into a mean of batches' means."""
    tally = vars(unit).setdefault(_TALLY, _Tally())
    weights = _weights(state.eval_state, tally.steps)
    if weights is None:
        return stock(unit, state, data)
    tally.steps += 1

    def tallied(task: Any, loss: Callable[[], Any]) -> Any:
        counts = []

        def summed(num_samples: int, loss: torch.Tensor) -> torch.Tensor:
            counts.append(num_samples)
            return loss

        with replaced(task.loss_fn, _ddp_mean=summed):
            value = loss()
        if weights["samples"]:
            tally.sums[task.name] += float(value.detach())
            tally.counts[task.name] += sum(counts)
        return value.detach()

    figures = {"running_metrics": copy.deepcopy(unit.running_metrics), "total_atoms": 0}
    with _each_loss(tallied), replaced(unit, **{} if weights["samples"] else figures):
        return stock(unit, state, data)


class _Tally:
    def __init__(self) -> None:
        self.steps = 0
        self.sums: dict[str, float] = collections.defaultdict(float)
        self.counts: dict[str, int] = collections.defaultdict(int)


def _end_evaluation(stock: Any, unit: Any, state: Any) -> Any:
    tally = vars(unit).pop(_TALLY, None)
    if tally and tally.steps:
        ranks = gathered(tally, None)
        unit.total_loss_metrics.metric = sum(
            sum(rank.sums[task.name] for rank in ranks)
            / max(sum(rank.counts[task.name] for rank in ranks), 1)
            for task in unit.tasks
        )
    return stock(unit, state)
