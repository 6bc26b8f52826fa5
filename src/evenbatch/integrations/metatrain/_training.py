"""Weights and whole steps inside metatrain's loops.

Its trainers have no function for a step. Each loop takes a batch from a `CombinedDataLoader`, and
is done with it before the next. So the loader leaves a note of the batch in hand, for the loss and
the accumulators of figures to read.
"""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.optim.swa_utils import AveragedModel

from ...loader import WeightedLoader
from ...sampler import cursor_of
from ...serving import BatchInfo
from ...support import PlanError, gathered, running_methods
from ...watching import batches_in
from .._fillers import weighted_loss
from .._patching import Hook, nothing, replaced, wrapped
from .._potentials import BareLoader, as_one_update, weight_of
from .._schedules import move_to
from .._watching import EpochWatch

_CLASSIFIER = "metatrain.experimental.classifier"


class _Note:
    """The batch that the trainer is working on, and a factor for its weights."""

    info: BatchInfo | None = None
    scale = 1.0


class Loader(BareLoader):
    """Notes each batch that it yields. Its workers start with the first, once the epoch is set."""

    watch: EpochWatch | None = None  # of all training loaders, held by the first

    def __init__(self, loader: Any, trains: bool) -> None:
        whole_steps = cursor_of(loader.batch_sampler).plan.options.cuts_steps
        over: Any = "step" if whole_steps else "epoch"
        super().__init__(WeightedLoader(loader, over, spot_check=False), whole_steps)
        self.trains = trains
        # metatrain adds a validation loss up over batches and ranks, and weights average 1.
        self._scale = 1.0 if trains else 1 / (len(self) * self.batch_sampler.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        if self.whole_steps:  # `_batches_of` takes them apart
            yield from super().__iter__()
            return
        info = None
        try:
            for batch in super().__iter__():
                _Note.info = info = self.in_hand
                _Note.scale = self._scale
                yield batch
        finally:
            # A `CombinedDataLoader` closes this late, when another loader's batch may be in hand.
            if _Note.info is info:
                _Note.info = None


def variables_of_train() -> Mapping[str, Any]:
    """Return the variables of the `train` method that is running. It keeps its model only there."""
    kind = importlib.import_module("metatrain.utils.abc").TrainerInterface
    return next((dict(each) for each in running_methods() if isinstance(each["self"], kind)), {})


def _iterate(stock: Any, combined: Any) -> Any:
    """Stand in for `CombinedDataLoader.__iter__`, which is `stock`, and so begin an epoch.

    The schedule is moved for any loader, since a run may also leave evenbatch's batches.
    """
    variables = variables_of_train()
    if "train_dataloader" in variables and variables["train_dataloader"] is combined:
        _move_schedule(variables, len(combined))
    if not all(isinstance(loader, Loader) for loader in combined.dataloaders):
        return stock(combined)
    for loader in combined.dataloaders:
        if loader.trains:
            loader.source.compare_ranks()
    batches = _batches_of(combined, variables)
    if watch := combined.dataloaders[0].watch:
        return watch.epoch(
            variables["model"], batches, lambda batch: batches_in((batch, _Note.info))
        )
    return batches


def _move_schedule(variables: Mapping[str, Any], epoch_steps: int) -> None:
    """At a restart, move the schedule to the share of the run that is done.

    metatrain makes it for the steps that an epoch has now, and then loads the old count of steps.
    """
    scheduler, epoch = variables.get("lr_scheduler"), variables.get("epoch")
    is_restart = epoch and epoch == variables.get("start_epoch")
    # With new targets metatrain loads no count, and its schedule is meant to begin again.
    if is_restart and isinstance(scheduler, LambdaLR) and scheduler.last_epoch:
        move_to(scheduler, variables["epoch"] * epoch_steps)


def _batches_of(combined: Any, variables: Mapping[str, Any]) -> Iterator[Any]:
    """Yield an epoch's batches, so that the trainer's loop updates once for each step."""
    has_steps = any(loader.whole_steps for loader in combined.dataloaders)
    with contextlib.ExitStack() as stack:
        # The classifier's loss is a plain one, and no `LossAggregator`.
        if type(variables.get("self")).__module__.startswith(_CLASSIFIER):
            stack.enter_context(wrapped(variables["loss_fn"], "forward", _weighted_by_structure))
        if not has_steps:
            yield from iter(combined.__next__, None)
            return
        if not isinstance(variables.get("optimizer"), torch.optim.Optimizer):
            raise PlanError("This trainer's loop is not known. Remove keep_batch_size.")
        # Each rank shuffles the turns of the datasets itself, and steps must be alike on all.
        combined.indices = gathered(combined.indices, None)[0]
        paused: list[Any] = [
            (v, {"step": nothing}) for v in variables.values() if isinstance(v, LRScheduler)
        ]
        averaged = [value for value in variables.values() if isinstance(value, AveragedModel)]
        paused += [(model, {"update_parameters": nothing}) for model in averaged]
        for step in iter(combined.__next__, None):
            batches = as_one_update(step, variables["model"], variables["optimizer"], *paused)
            for batch, info in batches:
                with replaced(_Note, info=info, scale=1.0):
                    yield batch


def _weighted_loss(stock: Any, loss: Any, predictions: Any, *others: Any, **options: Any) -> Any:
    """Compute a `LossAggregator`'s loss, with the weight of each term multiplied by ours."""
    with contextlib.ExitStack() as stack:
        for term in loss.losses.values():
            if _Note.info and term.target in predictions:
                is_of_atoms = "atom" in predictions[term.target].sample_names
                by_atom, is_sum = (
                    is_of_atoms or term.gradient == "positions",
                    term.reduction == "sum",
                )
                weight = weight_of(_Note.info, by_atom, is_sum) * (1 if is_sum else _Note.scale)
                stack.enter_context(replaced(term, weight=term.weight * weight))
        total = stock(loss, predictions, *others, **options)
    return weighted_loss(total, 0) if _Note.info and _Note.info.filler else total


def _weighted_by_structure(stock: Any, *arguments: Any) -> Any:
    """Weight the classifier's loss. It divides its own sum of those by the batches."""
    weight = weight_of(_Note.info, by_atom=False) if _Note.info else 1
    return weighted_loss(stock(*arguments), weight)


def _unless_filler(stock: Any, *arguments: Any, **options: Any) -> None:
    if _Note.info is None or not _Note.info.filler:
        stock(*arguments, **options)


HOOKS = [
    Hook("metatrain.utils.abc:TrainerInterface.train", ("model", "dtype")),
    Hook("metatrain.utils.data.combine_dataloaders:CombinedDataLoader.__iter__", (), _iterate),
    Hook("metatrain.utils.loss:LossAggregator.compute", ("predictions", "targets"), _weighted_loss),
    Hook("metatrain.utils.metrics:RMSEAccumulator.update", (), _unless_filler),
    Hook("metatrain.utils.metrics:MAEAccumulator.update", (), _unless_filler),
]
