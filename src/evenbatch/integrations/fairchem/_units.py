"""Loss weights and whole steps inside fairchem's training and evaluation units."""

import collections
import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...serving import Step
from ...support import gathered
from .. import _patching
from .._fillers import weighted_loss
from .._patching import Hook, nothing, replaced, wrapped
from .._potentials import BareLoader, as_one_update, weight_of
from . import _starting

_UNITS = "fairchem.core.units.mlip_unit.mlip_unit"
_TALLY = "_evenbatch_tally"  # the attribute of an evaluation unit
_NO_TARGET = 12345.0  # a prediction that misses every target, since a loss of 0 is not counted


@functools.cache
def install() -> None:
    """Wrap the units' methods. A unit whose loader has another sampler behaves as before."""
    training, evaluation = f"{_UNITS}:MLIPTrainEvalUnit", f"{_UNITS}:MLIPEvalUnit"
    hooks = [
        Hook(f"{_UNITS}:compute_loss", ("tasks", "predictions", "batch")),
        Hook("fairchem.core.modules.loss:DDPMTLoss._ddp_mean", ("num_samples", "loss")),
        Hook(f"{training}.on_train_start", ("state",), _starting.start_training),
        Hook(f"{training}.get_next_train_batch", ("state", "data_iter"), _next_batch),
        Hook(f"{training}.train_step", ("state", "data"), _train_step),
        Hook(f"{training}.save_state", ("checkpoint_location",), _starting.save),
        Hook(f"{evaluation}.on_eval_epoch_start", ("state",), _starting.start_evaluation),
        Hook(f"{evaluation}.eval_step", ("state", "data"), _eval_step),
        Hook(f"{evaluation}.on_eval_epoch_end", ("state",), _end_evaluation),
    ]
    _patching.install("fairchem-core", hooks)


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
        return loss(), sum(counts)


def _next_batch(stock: Any, unit: Any, state: Any, data_iter: Any) -> Any:
    """Compare the ranks before the first batch of each pass."""
    loader = state.train_state.dataloader
    if isinstance(loader, BareLoader) and vars(loader).get("compared") is not data_iter:
        vars(loader)["compared"] = data_iter
        loader.source.compare_ranks()
    return stock(unit, state, data_iter)


def _train_step(stock: Any, unit: Any, state: Any, data: Any) -> Any:
    """Train on a batch with each task's loss weighted, or on a whole step."""
    if isinstance(data, Step):
        return _train_whole_step(functools.partial(stock, unit, state), unit, data)
    if not (info := _weighted_batch(state.train_state)):
        return stock(unit, state, data)

    def weighted(task: Any, loss: Callable[[], Any]) -> Any:
        reduction = getattr(task.loss_fn, "reduction", "mean")
        by_atom = task.level == "atom" and reduction == "mean"
        return weighted_loss(loss(), weight_of(info, by_atom, is_sum=reduction == "sum"))

    with _each_loss(weighted):
        return stock(unit, state, data)


def _train_whole_step(train_step: Callable[[Any], None], unit: Any, step: Step) -> None:
    """Run `train_step` on each batch, with each task's loss divided by its count in the step."""
    counts = _counts_in(step, unit)
    so_far: dict[str, Any] = collections.defaultdict(float)

    def weighted(is_filler: bool, task: Any, loss: Callable[[], Any]) -> Any:
        def mean_over_step(stock: Any, _: int, loss: torch.Tensor) -> Any:
            return stock(counts[task.name], loss)

        with wrapped(task.loss_fn, "_ddp_mean", mean_over_step):
            # fairchem logs the last batch's loss, so that carries the value of the earlier ones.
            total = weighted_loss(loss(), 0 if is_filler else 1) + so_far[task.name]
        so_far[task.name] = total.detach()
        return total

    unclipped = {"clip_grad_norm": None, "last_grad_norm": None}
    paused: list[Any] = [(unit, unclipped | {"logger": None, "print_every": float("inf")})]
    paused.append((unit.scheduler, {"step": nothing}))
    if unit.ema_model is not None:
        paused.append((unit.ema_model, {"update_parameters": nothing}))
    for batch, info in as_one_update(step, unit.model, unit.optimizer, *paused):
        with _each_loss(functools.partial(weighted, info.filler)):
            train_step(batch)


def _counts_in(step: Step, unit: Any) -> collections.Counter[str]:
    """Return what each task's loss is a mean over, in this rank's real batches of a step.

    A task may mask fixed atoms, or other datasets. So its own loss counts, on made-up predictions.
    """
    compute_loss = importlib.import_module(_UNITS).compute_loss
    device = next(unit.model.parameters()).device
    counts: collections.Counter[str] = collections.Counter()
    for batch in (batch.to(device) for batch, info in step if not info.filler):
        for task in unit.tasks:
            made_up = {task.name: {task.property: torch.full_like(batch[task.name], _NO_TARGET)}}
            loss = functools.partial(compute_loss, [task], made_up, batch)
            counts[task.name] += _sum_and_count(task, loss)[1]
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
