"""Loss weights and whole steps inside fairchem's training and evaluation units.

A unit's loss is a sum over its tasks, such as energy and forces. Each task's `DDPMTLoss` adds its
values up, and then divides by their count in `_ddp_mean`. We replace that method for the length of
a call, either to learn the count or to divide on this rank alone and apply our weight.

Words used here:
- A unit is fairchem's object that trains or evaluates a model, as a Lightning module does.
- `stock` is the library's own function, which a stand-in gets as its first argument.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- A planned weight is the plan's loss weight for a mean over all of a batch's samples or atoms.
- A pass is one loop over a loader. A `BareLoader` is ours, and knows each batch's weights.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...serving import BatchInfo, Step
from ...support import PlanError, gathered, is_a
from .. import _patching
from .._fillers import weighted_loss
from .._patching import Hook, Stock, nothing, replaced
from .._potentials import BareLoader, Paused, as_one_update, planned_weight, step_weights
from . import _starting
from ._restartable import Restartable

_UNITS = "fairchem.core.units.mlip_unit.mlip_unit"
_LOSSES = "fairchem.core.modules.loss"
# Attributes that we give a unit or a loader.
_TALLIES = "_evenbatch_tally"  # of an evaluation unit: each task's `_Tally`
_WEIGHTED = "_evenbatch_weighted"  # of a training unit: whether any batch has been weighted
_COMPARED = "compared"  # of a loader: the iterator of the pass for which the ranks were compared
_FAR_FROM_ANY_TARGET = 12345.0  # a made-up prediction. A value whose loss is 0 is not counted.

TaskLoss = Callable[[], Any]
"""Computes one task's loss on one batch, by fairchem's own code."""


@dataclasses.dataclass
class _Tally:
    """One task's loss over this rank's batches of an evaluation, before it is divided."""

    total: float = 0.0
    count: int = 0


@functools.cache
def install() -> None:
    """Wrap the units' methods. A unit whose loader has another sampler behaves as before."""
    training, evaluation = f"{_UNITS}:MLIPTrainEvalUnit", f"{_UNITS}:MLIPEvalUnit"
    hooks = [
        Hook(f"{_UNITS}:compute_loss", ("tasks", "predictions", "batch")),
        Hook(f"{_LOSSES}:DDPMTLoss._ddp_mean", ("num_samples", "loss")),
        Hook(
            "torchtnt.framework.unit:TrainUnit.get_next_train_batch",
            ("state",),
            _next_batch_of_any_unit,
        ),
        Hook(f"{training}.on_train_start", ("state",), _starting.start_training),
        Hook(f"{training}.get_next_train_batch", ("state", "data_iter"), _next_batch),
        Hook(f"{training}.train_step", ("state", "data"), _train_step),
        Hook(f"{training}.save_state", ("checkpoint_location",), _starting.save),
        Hook(f"{evaluation}.on_eval_epoch_start", ("state",), _starting.start_evaluation),
        Hook(f"{evaluation}.eval_step", ("state", "data"), _eval_step),
        Hook(f"{evaluation}.on_eval_epoch_end", ("state",), _end_evaluation),
    ]
    _patching.install_hooks("fairchem-core", hooks)


def _task_losses_from(compute: Callable[[Any, TaskLoss], Any]) -> contextlib.ExitStack:
    """Let `compute` give each task's loss in `compute_loss`, until the result is closed.

    Args:
        compute: gets the task, and a function that computes the task's loss as fairchem does.
    """
    units: Any = importlib.import_module(_UNITS)
    stock = units.compute_loss

    def loss_of(task: Any, predictions: Any, batch: Any) -> Any:
        return compute(task, lambda: stock([task], predictions, batch)[task.name])

    def compute_loss(tasks: Any, predictions: Any, batch: Any) -> dict[str, Any]:
        return {task.name: loss_of(task, predictions, batch) for task in tasks}

    return replaced(units, compute_loss=compute_loss)


def _sum_and_count(task: Any, task_loss: TaskLoss) -> tuple[Any, int]:
    """Return a task's loss before it is divided, and what this rank adds to the divisor.

    The latter is 0 for a loss that never calls `_ddp_mean`. If it should have, raise `PlanError`.
    """
    counts = []

    def undivided(num_samples: int, loss: torch.Tensor) -> torch.Tensor:
        counts.append(num_samples)
        return loss

    with replaced(task.loss_fn, _ddp_mean=undivided):
        total = task_loss()
    if not counts and _is_fairchems_mean(task):
        raise _unweighted(f"the loss of the task {task.name!r} does not call DDPMTLoss._ddp_mean")
    return total, sum(counts)


def _is_fairchems_mean(task: Any) -> bool:
    """Return whether a task's loss is a mean by fairchem's class, which calls `_ddp_mean`."""
    is_fairchems = is_a(task.loss_fn, _LOSSES, "DDPMTLoss")
    return is_fairchems and task.loss_fn.reduction != "sum"


def _unweighted(cause: str) -> PlanError:
    """Return the error for a unit whose loss does not get our weights."""
    way_past = "To do without them, give the sampler weighted: false, and a cap or a count alone."
    return _patching.unweighted("fairchem-core", cause, way_past)


def _next_batch_of_any_unit(stock: Stock, unit: Any, state: Any, data_iter: Any) -> Any:
    """Stand in for torchtnt's `get_next_train_batch`, which all training units inherit.

    A unit of another class than fairchem's has none of our hooks, so it is refused batches that
    need weights.
    """
    loader = state.train_state.dataloader
    sampler = getattr(loader, "batch_sampler", None)
    if isinstance(sampler, Restartable) and sampler.weighted and not sampler._is_in_unit:
        raise _unweighted(f"{type(unit).__name__} has not run MLIPTrainEvalUnit.on_train_start")
    return stock(unit, state, data_iter)


def _next_batch(stock: Stock, unit: Any, state: Any, data_iter: Any) -> Any:
    """Stand in for `get_next_train_batch` of fairchem's unit, and make two checks on the way.

    Before each pass, all ranks must have the same plan and position. And a subclass whose
    `train_step` never calls ours, and so has no weights, is refused at its second batch.
    """
    loader = state.train_state.dataloader
    if not isinstance(loader, BareLoader):
        return stock(unit, state, data_iter)
    begins_pass = vars(loader).get(_COMPARED) is not data_iter
    if begins_pass:
        vars(loader)[_COMPARED] = data_iter
        loader.source.compare_ranks()
    # A subclass that takes whole steps gets their weights with them.
    if loader.whole_steps or not loader.batch_sampler.weighted:
        return stock(unit, state, data_iter)
    # The attribute is missing before the first batch, and then False until `_train_step` has run.
    if vars(unit).get(_WEIGHTED) is False:
        raise _unweighted(
            f"{type(unit).__name__} asks for a second batch, and the first has not gone "
            "through MLIPTrainEvalUnit.train_step"
        )
    batch = stock(unit, state, data_iter)
    vars(unit).setdefault(_WEIGHTED, False)
    return batch


def _train_step(stock: Stock, unit: Any, state: Any, data: Any) -> Any:
    """Stand in for `train_step`, and weight each task's loss.

    `data` is one batch, or a whole `Step`, for which the model is updated only once. A batch that
    is not ours, or is not to be weighted, is trained on as usual.
    """
    if isinstance(data, Step):
        step = data
    elif info := _info_to_weight_by(state.train_state):
        step = Step([(data, info)])
    else:
        return stock(unit, state, data)
    device = next(unit.model.parameters()).device
    # Both tables have a row for each batch, and a column for each task.
    planned = [
        [planned_weight(info, _mean_is_over(task)) for task in unit.tasks] for _, info in step
    ]
    counts = [_counts_in(batch.to(device), info, unit.tasks) for batch, info in step]
    weights_of_batches = iter(step_weights(counts, planned, device))
    task_names = [task.name for task in unit.tasks]
    loss_so_far: dict[str, Any] = collections.defaultdict(float)  # of each task, in this step

    def weighted(info: BatchInfo, weights: dict[str, Any], task: Any, task_loss: TaskLoss) -> Any:
        """Return one task's weighted loss on one batch."""
        with replaced(task.loss_fn, _ddp_mean=_mean_on_this_rank):
            value = task_loss()
        if info.filler:
            value = weighted_loss(value, 0)
        elif getattr(task.loss_fn, "reduction", None) != "sum":  # only a mean needs a weight
            value = value * weights[task.name]
        # fairchem logs the last batch's loss, so that carries the value of the earlier ones.
        total = value + loss_so_far[task.name]
        loss_so_far[task.name] = total.detach()
        return total

    for batch, info in as_one_update(step, unit.model, unit.optimizer, *_once_in_a_step(unit)):
        weights = dict(zip(task_names, next(weights_of_batches).float(), strict=True))
        with _task_losses_from(functools.partial(weighted, info, weights)):
            result = stock(unit, state, batch)
        if not loss_so_far:  # `weighted` fills it, and so has never run
            raise _unweighted("MLIPTrainEvalUnit.train_step does not call compute_loss")
    vars(unit)[_WEIGHTED] = True
    return result


def _once_in_a_step(unit: Any) -> list[Paused]:
    """Return what must wait for a step's last batch: clipping, logging, the schedule and EMA."""
    no_clipping_or_logging = {
        "clip_grad_norm": None,
        "last_grad_norm": None,
        "logger": None,
        "print_every": float("inf"),
    }
    paused = [Paused(unit, no_clipping_or_logging), Paused(unit.scheduler, {"step": nothing})]
    if unit.ema_model is not None:
        paused.append(Paused(unit.ema_model, {"update_parameters": nothing}))
    return paused


def _mean_is_over(task: Any) -> str:
    """Return what a task's loss is a mean over if nothing is masked: "atoms" or "samples"."""
    reduction = getattr(task.loss_fn, "reduction", "mean")
    return "atoms" if task.level == "atom" and reduction == "mean" else "samples"


def _mean_on_this_rank(num_samples: int, loss: torch.Tensor) -> Any:
    """Return the mean of this rank's summed `loss`, in place of `DDPMTLoss._ddp_mean`.

    That method would divide by the count over all ranks. Our loss weight does that job.
    """
    mean = loss / max(num_samples, 1)
    parallel = importlib.import_module("fairchem.core.common.gp_utils")
    # Under graph parallelism several ranks share each structure, and `_ddp_mean` corrects the
    # gradient for that. So must its stand-in.
    if parallel.initialized():
        return parallel.scale_backward_grad(mean)
    return mean


def _counts_in(batch: Any, info: BatchInfo, tasks: Any) -> list[float]:
    """Return how many of a batch's values each task's loss is a mean over.

    A task may mask fixed atoms, or other datasets. So its own loss counts, on made-up predictions.
    """
    compute_loss = importlib.import_module(_UNITS).compute_loss
    counts: list[float] = []
    for task in tasks:
        # A filler's planned weight is 0. Another class of loss has no `_ddp_mean` to tell a count.
        if info.filler or not is_a(task.loss_fn, _LOSSES, "DDPMTLoss"):
            counts.append(planned_weight(info, _mean_is_over(task)))  # in proportion to all values
            continue
        made_up = torch.full_like(batch[task.name], _FAR_FROM_ANY_TARGET)
        predictions = {task.name: {task.property: made_up}}
        task_loss = functools.partial(compute_loss, [task], predictions, batch)
        _, count = _sum_and_count(task, task_loss)
        counts.append(count)
    return counts


def _info_to_weight_by(phase: Any) -> BatchInfo | None:
    """Return the `BatchInfo` of the current batch, or None unless it is ours and to be weighted.

    Args:
        phase: torchtnt's state of training or of evaluation, which holds the loader.
    """
    loader = phase.dataloader
    if isinstance(loader, BareLoader) and loader.batch_sampler.weighted:
        return loader.in_hand  # of the batch that it handed out last
    return None


def _eval_step(stock: Stock, unit: Any, state: Any, data: Any) -> Any:
    """Stand in for `eval_step`, and keep each task's sum and count for `_end_evaluation`.

    fairchem keeps only their quotient, and a mean of those is wrong for batches of unequal size.
    """
    info = _info_to_weight_by(state.eval_state)
    if info is None:
        return stock(unit, state, data)
    tallies = vars(unit).setdefault(_TALLIES, {task.name: _Tally() for task in unit.tasks})

    def tallied(task: Any, task_loss: TaskLoss) -> Any:
        total, count = _sum_and_count(task, task_loss)
        if not info.filler:
            tallies[task.name].total += float(total.detach())
            tallies[task.name].count += count
        return total.detach()

    # A filler's metrics go into copies, which are dropped.
    copies = {}
    if info.filler:
        copies = {"running_metrics": copy.deepcopy(unit.running_metrics), "total_atoms": 0}
    with _task_losses_from(tallied), replaced(unit, **copies):
        return stock(unit, state, data)


def _end_evaluation(stock: Stock, unit: Any, state: Any) -> Any:
    """Stand in for `on_eval_epoch_end`, and report the loss of the whole set as one batch."""
    tallies = vars(unit).pop(_TALLIES, None)
    if tallies:
        of_all_ranks = gathered(tallies)
        loss = 0.0
        for name in tallies:
            total = sum(of_rank[name].total for of_rank in of_all_ranks)
            count = sum(of_rank[name].count for of_rank in of_all_ranks)
            loss += total / max(count, 1)
        unit.total_loss_metrics.metric = loss
    return stock(unit, state)
