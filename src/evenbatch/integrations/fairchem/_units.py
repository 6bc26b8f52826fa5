"""Loss weights and whole steps inside fairchem's training and evaluation units."""

import collections
import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...serving import BatchInfo, Step
from ...support import PlanError, gathered, is_a
from .. import _patching
from .._fillers import weighted_loss
from .._patching import Hook, nothing, replaced
from .._potentials import BareLoader, as_one_update, planned_weight, step_weights
from . import _starting
from ._samplers import Restartable

_UNITS = "fairchem.core.units.mlip_unit.mlip_unit"
_TALLY = "_evenbatch_tally"  # the attribute of an evaluation unit
_WEIGHTED = "_evenbatch_weighted"  # of a training unit: whether any batch has been weighted
_NO_TARGET = 12345.0  # a prediction that misses every target, since a loss of 0 is not counted


@functools.cache
def install() -> None:
    """Wrap the units' methods. A unit whose loader has another sampler behaves as before."""
    training, evaluation = f"{_UNITS}:MLIPTrainEvalUnit", f"{_UNITS}:MLIPEvalUnit"
    hooks = [
        Hook(f"{_UNITS}:compute_loss", ("tasks", "predictions", "batch")),
        Hook("fairchem.core.modules.loss:DDPMTLoss._ddp_mean", ("num_samples", "loss")),
        Hook("torchtnt.framework.unit:TrainUnit.get_next_train_batch", ("state",), _of_any_unit),
        Hook(f"{training}.on_train_start", ("state",), _starting.start_training),
        Hook(f"{training}.get_next_train_batch", ("state", "data_iter"), _next_batch),
        Hook(f"{training}.train_step", ("state", "data"), _train_step),
        Hook(f"{training}.save_state", ("checkpoint_location",), _starting.save),
        Hook(f"{evaluation}.on_eval_epoch_start", ("state",), _starting.start_evaluation),
        Hook(f"{evaluation}.eval_step", ("state", "data"), _eval_step),
        Hook(f"{evaluation}.on_eval_epoch_end", ("state",), _end_evaluation),
    ]
    _patching.install_hooks("fairchem-core", hooks)


def _each_loss(compute: Callable[[Any, Callable[[], Any]], Any]) -> Any:
    """Until the result is closed, a task's loss is `compute(task, its stock loss function)`."""
    units: Any = importlib.import_module(_UNITS)
    stock = units.compute_loss

    def loss_of(task: Any, predictions: Any, batch: Any) -> Any:
        return compute(task, lambda: stock([task], predictions, batch)[task.name])

    def compute_loss(tasks: Any, predictions: Any, batch: Any) -> dict[str, Any]:
        return {task.name: loss_of(task, predictions, batch) for task in tasks}

    return replaced(units, compute_loss=compute_loss)


def _sum_and_count(task: Any, loss: Callable[[], Any]) -> tuple[Any, int]:
    """Return a task's loss before it is divided, and what this rank adds to the divisor."""
    counts = []

    def undivided(num_samples: int, loss: torch.Tensor) -> torch.Tensor:
        counts.append(num_samples)
        return loss

    with replaced(task.loss_fn, _ddp_mean=undivided):
        total = loss()
    if not counts and _is_fairchems_mean(task):
        raise _unweighted(f"the loss of the task {task.name!r} does not call DDPMTLoss._ddp_mean")
    return total, sum(counts)


def _is_fairchems_mean(task: Any) -> bool:
    is_fairchems = is_a(task.loss_fn, "fairchem.core.modules.loss", "DDPMTLoss")
    return is_fairchems and task.loss_fn.reduction != "sum"


def _unweighted(cause: str) -> PlanError:
    way_past = "To do without them, give the sampler weighted: false, and a cap or a count alone."
    return _patching.unweighted("fairchem-core", cause, way_past)


def _of_any_unit(stock: Any, unit: Any, state: Any, data_iter: Any) -> Any:
    """Refuse to let a unit that we have not stepped into train on batches that need weights."""
    loader = state.train_state.dataloader
    sampler = getattr(loader, "batch_sampler", None)
    if isinstance(sampler, Restartable) and sampler.weighted and not sampler._is_in_unit:
        raise _unweighted(f"{type(unit).__name__} has not run MLIPTrainEvalUnit.on_train_start")
    return stock(unit, state, data_iter)


def _next_batch(stock: Any, unit: Any, state: Any, data_iter: Any) -> Any:
    """Compare the ranks before the first batch of each pass, and refuse unweighted training."""
    loader = state.train_state.dataloader
    if not isinstance(loader, BareLoader):
        return stock(unit, state, data_iter)
    if vars(loader).get("compared") is not data_iter:
        vars(loader)["compared"] = data_iter
        loader.source.compare_ranks()
    # A subclass that takes whole steps gets their weights with them.
    if loader.batch_sampler.weighted and not loader.whole_steps:
        if vars(unit).get(_WEIGHTED) is False:
            raise _unweighted(
                f"{type(unit).__name__} asks for a second batch, and the first has not gone "
                "through MLIPTrainEvalUnit.train_step"
            )
        batch = stock(unit, state, data_iter)
        vars(unit).setdefault(_WEIGHTED, False)
        return batch
    return stock(unit, state, data_iter)


def _train_step(stock: Any, unit: Any, state: Any, data: Any) -> Any:
    """Train on a batch, or on each batch of a whole step, with each task's loss weighted."""
    if isinstance(data, Step):
        step = data
    elif info := _weighted_batch(state.train_state):
        step = Step([(data, info)])
    else:
        return stock(unit, state, data)
    device = next(unit.model.parameters()).device
    planned = [[planned_weight(info, _unit_of(task)) for task in unit.tasks] for _, info in step]
    counts = [_counts_in(batch.to(device), info, unit.tasks) for batch, info in step]
    weights_of_batches = iter(step_weights(counts, planned, device))
    so_far: dict[str, Any] = collections.defaultdict(float)

    def weighted(info: BatchInfo, weights: dict[str, Any], task: Any, loss: Any) -> Any:
        with replaced(task.loss_fn, _ddp_mean=_mean_on_this_rank):
            value = loss()
        if info.filler:
            value = weighted_loss(value, 0)
        elif getattr(task.loss_fn, "reduction", None) != "sum":
            value = value * weights[task.name]
        # fairchem logs the last batch's loss, so that carries the value of the earlier ones.
        total = value + so_far[task.name]
        so_far[task.name] = total.detach()
        return total

    unclipped = {"clip_grad_norm": None, "last_grad_norm": None}
    paused: list[Any] = [(unit, unclipped | {"logger": None, "print_every": float("inf")})]
    paused.append((unit.scheduler, {"step": nothing}))
    if unit.ema_model is not None:
        paused.append((unit.ema_model, {"update_parameters": nothing}))
    for batch, info in as_one_update(step, unit.model, unit.optimizer, *paused):
        names, row = [task.name for task in unit.tasks], next(weights_of_batches).float()
        weights = dict(zip(names, row, strict=True))
        with _each_loss(functools.partial(weighted, info, weights)):
            result = stock(unit, state, batch)
        if not so_far:
            raise _unweighted("MLIPTrainEvalUnit.train_step does not call compute_loss")
    vars(unit)[_WEIGHTED] = True
    return result


def _unit_of(task: Any) -> str:
    """Return what a task's loss is a mean over, if nothing is masked."""
    reduction = getattr(task.loss_fn, "reduction", "mean")
    return "atoms" if task.level == "atom" and reduction == "mean" else "samples"


def _mean_on_this_rank(num_samples: int, loss: torch.Tensor) -> Any:
    """Stand in for `DDPMTLoss._ddp_mean`, which divides by the mean count of all ranks."""
    mean = loss / max(num_samples, 1)
    parallel = importlib.import_module("fairchem.core.common.gp_utils")
    return parallel.scale_backward_grad(mean) if parallel.initialized() else mean


def _counts_in(batch: Any, info: BatchInfo, tasks: Any) -> list[float]:
    """Return how many of a batch's values each task's loss is a mean over.

    A task may mask fixed atoms, or other datasets. So its own loss counts, on made-up predictions.
    """
    compute_loss = importlib.import_module(_UNITS).compute_loss
    counts: list[float] = []
    for task in tasks:
        if info.filler or not is_a(task.loss_fn, "fairchem.core.modules.loss", "DDPMTLoss"):
            counts.append(planned_weight(info, _unit_of(task)))  # in proportion to all values
            continue
        made_up = {task.name: {task.property: torch.full_like(batch[task.name], _NO_TARGET)}}
        loss = functools.partial(compute_loss, [task], made_up, batch)
        counts.append(_sum_and_count(task, loss)[1])
    return counts


def _weighted_batch(phase: Any) -> Any:
    """Return the `BatchInfo` of the batch in hand, if its loader is ours and is to be weighted."""
    loader = phase.dataloader
    is_weighted = isinstance(loader, BareLoader) and loader.batch_sampler.weighted
    return loader.in_hand if is_weighted else None


def _eval_step(stock: Any, unit: Any, state: Any, data: Any) -> Any:
    """Evaluate a batch, and keep each task's sum and count. fairchem keeps only their quotient."""
    if not (info := _weighted_batch(state.eval_state)):
        return stock(unit, state, data)
    tally = vars(unit).setdefault(_TALLY, {task.name: [0.0, 0] for task in unit.tasks})

    def tallied(task: Any, loss: Callable[[], Any]) -> Any:
        total, count = _sum_and_count(task, loss)
        if not info.filler:
            tally[task.name][0] += float(total.detach())
            tally[task.name][1] += count
        return total.detach()

    # A filler's figures go into copies, which are dropped.
    copies = {}
    if info.filler:
        copies = {"running_metrics": copy.deepcopy(unit.running_metrics), "total_atoms": 0}
    with _each_loss(tallied), replaced(unit, **copies):
        return stock(unit, state, data)


def _end_evaluation(stock: Any, unit: Any, state: Any) -> Any:
    """Report the loss that the whole set would have as one batch."""
    if tally := vars(unit).pop(_TALLY, None):
        ranks, loss = gathered(tally, None), 0.0
        for name in tally:
            total, count = (sum(rank[name][part] for rank in ranks) for part in (0, 1))
            loss += total / max(count, 1)
        unit.total_loss_metrics.metric = loss
    return stock(unit, state)
