"""Whole steps inside metatrain's loops.

Its trainers have no function for a step. Each loop takes a batch from a `CombinedDataLoader`, and
is done with it before the next. So that loader's iterator does the work between batches: it holds
the optimiser back until a step's last batch, and tells `_loss` which batch is in hand.
"""

import contextlib
import importlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.optim.swa_utils import AveragedModel

from ...loader import WeightedLoader
from ...planning import view_of
from ...serving import BatchInfo, in_steps
from ...support import PlanError, gathered, is_a, running_methods
from .._patching import Hook, nothing, unweighted, wrapped
from .._potentials import BareLoader, as_one_update
from .._schedules import move_to
from .._watching import EpochWatch
from . import _loss

left_to_metatrain: weakref.WeakSet[Any] = weakref.WeakSet()
"""The training loaders of a run that goes on with metatrain's own batches, and needs no weights."""


class Loader(BareLoader):
    """One dataset's batches. Its workers start with the first of them, once the epoch is set."""

    watch: EpochWatch | None = None  # of all training loaders, held by the first

    def __init__(self, loader: Any, trains: bool) -> None:
        has_count = view_of(loader.batch_sampler.plan).options.step_samples
        over: Any = "step" if has_count else "epoch"
        super().__init__(WeightedLoader(loader, over, spot_check=False))
        self.trains = trains

    def __len__(self) -> int:
        """The updates of an epoch, by which metatrain sizes its schedule; or else the batches."""
        return (self.source.steps or 0) if self.trains else super().__len__()

    def __iter__(self) -> Iterator[Any]:
        # `_iterate` reads the source, so a trainer gets a batch here only by going past it.
        # This is a generator, since `CombinedDataLoader.reset` makes iterators that stay unused.
        if self.trains and variables_of_train():
            raise _unweighted("the trainer does not take its batches from a CombinedDataLoader")
        yield from super().__iter__()


def _unweighted(cause: str) -> PlanError:
    return unweighted("metatrain", cause, "Run it with mtt, on metatrain's own batches.")


def variables_of_train() -> Mapping[str, Any]:
    """Return the variables of the `train` method that is running. It keeps its model only there."""
    kind = importlib.import_module("metatrain.utils.abc").TrainerInterface
    methods = running_methods("metatrain", *_modules_of_subclasses(kind))
    return next((dict(each) for each in methods if isinstance(each["self"], kind)), {})


def _modules_of_subclasses(kind: type) -> Iterator[str]:
    """Yield where a class's subclasses are defined. A user's trainer may have a loop of its own."""
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield subclass.__module__
        yield from _modules_of_subclasses(subclass)


def _iterate(stock: Any, combined: Any) -> Any:
    """Stand in for `CombinedDataLoader.__iter__`, which is `stock`, and so begin an epoch.

    The schedule is moved for any loader, since a run may also leave evenbatch's batches.
    """
    variables = variables_of_train()
    if "train_dataloader" in variables and variables["train_dataloader"] is combined:
        if not all(isinstance(x, Loader) or x in left_to_metatrain for x in combined.dataloaders):
            raise _unweighted("the trainer does not call build_train_dataloaders")
        _move_schedule(variables, len(combined))
    if not all(isinstance(loader, Loader) for loader in combined.dataloaders):
        return stock(combined)
    first = combined.dataloaders[0]
    for loader in combined.dataloaders:
        if loader.trains:
            loader.source.compare_ranks()
    pairs = _pairs_of(combined, variables)
    if first.watch:
        pairs = first.watch.epoch(variables["model"], pairs)
    return (batch for batch, _ in pairs)


def _move_schedule(variables: Mapping[str, Any], epoch_steps: int) -> None:
    """At a restart, move the schedule to the share of the run that is done.

    metatrain makes it for the steps that an epoch has now, and then loads the old count of steps.
    """
    scheduler, epoch = variables.get("lr_scheduler"), variables.get("epoch")
    is_restart = epoch and epoch == variables.get("start_epoch")
    # With new targets metatrain loads no count, and its schedule is meant to begin again.
    if is_restart and isinstance(scheduler, LambdaLR) and scheduler.last_epoch:
        move_to(scheduler, variables["epoch"] * epoch_steps)


def _pairs_of(combined: Any, variables: Mapping[str, Any]) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield an epoch's batches, each with its `BatchInfo`."""
    with contextlib.ExitStack() as stack:
        # The classifier's loss is a plain one, and no `LossAggregator`.
        if is_a(variables.get("self"), "metatrain.experimental.classifier.trainer", "Trainer"):
            stack.enter_context(
                wrapped(variables["loss_fn"], "forward", _loss.weighted_by_structure)
            )
        if combined.dataloaders[0].trains:
            yield from _training_pairs(combined, variables)
        else:
            yield from _validation_pairs(combined)


def _training_pairs(combined: Any, variables: Mapping[str, Any]) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield the batches of each step, so that the trainer's loop updates once for each step."""
    model, optimiser = variables.get("model"), variables.get("optimizer")
    cuts_steps = any(loader.source.options.cuts_steps for loader in combined.dataloaders)
    if cuts_steps and not isinstance(optimiser, torch.optim.Optimizer):
        raise PlanError(
            "This trainer's loop is not known, so it cannot add up a step of several batches. "
            "Remove --keep-batch-size, or run it with mtt."
        )
    # Each rank shuffles the turns of the datasets itself, and steps must be alike on all.
    combined.indices = gathered(combined.indices, None)[0]
    paused: list[Any] = []
    for value in variables.values():
        if isinstance(value, LRScheduler):
            paused.append((value, {"step": nothing}))
        elif isinstance(value, AveragedModel):
            paused.append((value, {"update_parameters": nothing}))
    steps = [in_steps(loader.source.pairs()) for loader in combined.dataloaders]
    for dataset in combined.indices:
        step = next(steps[dataset])
        losses = _loss.TrainingStep(step)
        for batch, info in as_one_update(step, model, optimiser, *paused):
            with losses.next_in_hand(info):
                yield batch, info
            if variables and not losses.is_weighted:
                raise _unweighted("the trainer has not given a batch to LossAggregator.compute")
    combined.reset()  # which shuffles the turns for the next epoch


def _validation_pairs(combined: Any) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield the batches of each validation set, one set after another."""
    for loader in combined.dataloaders:
        losses = _loss.ValidationPass(len(loader))
        for batch, info in loader.source.pairs():
            with losses.next_in_hand(info):
                yield batch, info


HOOKS = [
    Hook("metatrain.utils.abc:TrainerInterface.train", ("model", "dtype")),
    Hook("metatrain.utils.data.combine_dataloaders:CombinedDataLoader.__iter__", (), _iterate),
    *_loss.HOOKS,
]
