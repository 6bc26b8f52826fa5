"""Whole steps inside metatrain's loops.

Its trainers have no function for a step. Each loop takes a batch from a `CombinedDataLoader`, and
is done with it before the next. So that loader's iterator does the work between batches: it holds
the optimiser back until a step's last batch, and tells `_loss` which batch the loop is working on.

`variables` is always the local variables of the trainer's running `train` method.

Other words used here:
- `stock` is the library's own function, which a stand-in gets as its first argument.
- A step is the batches of one update of the model. A rank may run several, one after another.
- A pass is one loop over the training sets, or over the validation sets.
- A pair is a batch and its `BatchInfo`, which has its loss weights. A loader's `source` has them.
- A turn is an entry of `CombinedDataLoader.indices`. In training, it gives one dataset a step.
"""

import contextlib
import importlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.optim.swa_utils import AveragedModel

from ...loader import WeightedLoader
from ...planning import view_of
from ...serving import BatchInfo, in_steps
from ...support import PlanError, gathered, is_a, running_methods
from .._patching import Hook, Stock, nothing, unweighted, wrapped
from .._potentials import BareLoader, Paused, as_one_update
from .._schedules import move_to
from .._watching import EpochWatch
from . import _loss

left_to_metatrain: weakref.WeakSet[Any] = weakref.WeakSet()
"""The training loaders of a run that goes on with metatrain's own batches, and needs no weights."""


class _CombinedDataLoader(Protocol):
    """metatrain's class of that name, which takes turns among the loaders of several datasets."""

    dataloaders: list[Any]
    indices: list[int]  # for each turn of an epoch, the number of the loader whose turn it is

    def __len__(self) -> int:
        """Return the sum of its loaders' lengths."""

    def reset(self) -> None:
        """Make a new iterator of each loader, and shuffle `indices`."""


class Loader(BareLoader):
    """One dataset's planned batches. Its workers start with the first one, once the epoch is set.

    Attributes:
        epoch_watch: times the training epochs under `--watch`. There is one for all training
            sets together, and the loader of the first set holds it.
    """

    epoch_watch: EpochWatch | None = None

    def __init__(self, loader: Any, trains: bool) -> None:
        has_batch_size = view_of(loader.batch_sampler.plan).options.step_samples
        # Steps of a fixed count weigh the same. Otherwise a fuller step weighs more.
        super().__init__(
            WeightedLoader(loader, over="step" if has_batch_size else "epoch", spot_check=False)
        )
        self.trains = trains

    def __len__(self) -> int:
        """Return an epoch's batches; in training its steps, which metatrain sizes schedules by."""
        if self.trains:
            return self.source.steps or 0
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches, but not to a running trainer, which would get no loss weights here.

        A trainer gets its batches from `_iterate`, which reads `self.source` and never calls this.
        """
        # As this is a generator, the check waits for the first batch. It must, since
        # `CombinedDataLoader.reset` makes an iterator of each loader, which stays unused.
        if self.trains and variables_of_train():
            raise _unweighted("the trainer does not take its batches from a CombinedDataLoader")
        yield from super().__iter__()


def _unweighted(cause: str) -> PlanError:
    """Return the error for a trainer whose loss does not get our weights."""
    return unweighted("metatrain", cause, "Run it with mtt, on metatrain's own batches.")


def variables_of_train() -> Mapping[str, Any]:
    """Return the local variables of the running trainer's `train`, or {} if none is running.

    A trainer keeps its model, its optimiser and its loaders nowhere else.
    """
    base = importlib.import_module("metatrain.utils.abc").TrainerInterface
    for variables in running_methods("metatrain", *_modules_of_subclasses(base)):
        if isinstance(variables["self"], base):
            return dict(variables)
    return {}


def _modules_of_subclasses(kind: type) -> Iterator[str]:
    """Yield where a class's subclasses are defined. A user's trainer may have a loop of its own."""
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield subclass.__module__
        yield from _modules_of_subclasses(subclass)


def _iterate(stock: Stock, combined: _CombinedDataLoader) -> Any:
    """Stand in for `CombinedDataLoader.__iter__`, with which every pass over the data begins.

    Our loaders are served in whole steps, with loss weights. Any others are left to metatrain.
    """
    variables = variables_of_train()
    begins_training_epoch = variables.get("train_dataloader") is combined
    if begins_training_epoch:
        _check_built_through_our_hook(combined)
        # Also on metatrain's own batches, since the run may have had ours before a restart.
        _move_schedule(variables, len(combined))
    has_our_loaders = all(isinstance(loader, Loader) for loader in combined.dataloaders)
    if has_our_loaders:
        return _planned_batches(combined, variables)
    return stock(combined)


def _check_built_through_our_hook(combined: _CombinedDataLoader) -> None:
    """Raise `PlanError` unless every training loader came from `build_train_dataloaders`.

    Our stand-in for that function returns a `Loader`, or notes one in `left_to_metatrain`.
    """
    for loader in combined.dataloaders:
        if not isinstance(loader, Loader) and loader not in left_to_metatrain:
            raise _unweighted("the trainer does not call build_train_dataloaders")


def _planned_batches(combined: _CombinedDataLoader, variables: Mapping[str, Any]) -> Iterator[Any]:
    """Return the batches of one pass. In training, first check that all ranks have one plan."""
    for loader in combined.dataloaders:
        if loader.trains:
            loader.source.compare_ranks()
    pairs = _pairs_of(combined, variables)
    epoch_watch = combined.dataloaders[0].epoch_watch
    if epoch_watch is not None:  # --watch: time each batch, and report at the epoch's end
        pairs = epoch_watch.epoch(variables["model"], pairs)
    return (batch for batch, _ in pairs)


def _move_schedule(variables: Mapping[str, Any], epoch_steps: int) -> None:
    """At a restart, move the schedule to the share of the run that is done.

    metatrain makes it for the steps that an epoch has now, and then loads the old count of steps.
    """
    scheduler = variables.get("lr_scheduler")
    epoch = variables.get("epoch")
    is_first_after_restart = epoch and epoch == variables.get("start_epoch")
    # torch's `last_epoch` is the loaded count of steps. With new targets metatrain loads none, so
    # it is 0, and the schedule is meant to begin again.
    if is_first_after_restart and isinstance(scheduler, LambdaLR) and scheduler.last_epoch:
        move_to(scheduler, variables["epoch"] * epoch_steps)


def _pairs_of(
    combined: _CombinedDataLoader, variables: Mapping[str, Any]
) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield the batches of a training or a validation pass, each with its `BatchInfo`."""
    with contextlib.ExitStack() as stack:
        # The classifier's loss is no `LossAggregator`, so the hook on that class misses it.
        if is_a(variables.get("self"), "metatrain.experimental.classifier.trainer", "Trainer"):
            stack.enter_context(
                wrapped(variables["loss_fn"], "forward", _loss.weighted_mean_over_samples)
            )
        if combined.dataloaders[0].trains:
            yield from _training_pairs(combined, variables)
        else:
            yield from _validation_pairs(combined)


def _training_pairs(
    combined: _CombinedDataLoader, variables: Mapping[str, Any]
) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield the batches of each step, so that the trainer's loop updates once for each step.

    Raise `PlanError` if the loop has no optimiser to hold back where steps may have several
    batches, or if it computes a loss without our weights.
    """
    model = variables.get("model")
    optimiser = variables.get("optimizer")
    cuts_steps = any(loader.source.options.cuts_steps for loader in combined.dataloaders)
    if cuts_steps and not isinstance(optimiser, torch.optim.Optimizer):
        raise PlanError(
            "This trainer's loop is not known, so it cannot add up a step of several batches. "
            "Remove --keep-batch-size, or run it with mtt."
        )
    # Each rank shuffles the order of the datasets' turns for itself. A step must be of the same
    # dataset on all ranks, so all take rank 0's order.
    combined.indices = gathered(combined.indices)[0]
    paused = _once_in_a_step(variables)
    steps_of_dataset = [in_steps(loader.source.pairs()) for loader in combined.dataloaders]
    for number in combined.indices:
        step = next(steps_of_dataset[number])
        group = _loss.TrainingStep(step)
        for batch, info in as_one_update(step, model, optimiser, *paused):
            with group.working_on(info):
                yield batch, info
            # Outside a trainer there are no `variables`, and no loss is expected.
            if variables and not group.is_weighted:
                raise _unweighted("the trainer has not given a batch to LossAggregator.compute")
    combined.reset()  # which shuffles the turns for the next epoch


def _once_in_a_step(variables: Mapping[str, Any]) -> list[Paused]:
    """Return the trainer's schedulers and averages of weights, which act once in each step."""
    paused = []
    for value in variables.values():
        if isinstance(value, LRScheduler):
            paused.append(Paused(value, {"step": nothing}))
        elif isinstance(value, AveragedModel):
            paused.append(Paused(value, {"update_parameters": nothing}))
    return paused


def _validation_pairs(combined: _CombinedDataLoader) -> Iterator[tuple[Any, BatchInfo]]:
    """Yield the batches of each validation set, one set after another."""
    for loader in combined.dataloaders:
        group = _loss.ValidationPass(len(loader))
        for batch, info in loader.source.pairs():
            with group.working_on(info):
                yield batch, info


HOOKS = [
    Hook("metatrain.utils.abc:TrainerInterface.train", ("model", "dtype")),
    Hook("metatrain.utils.data.combine_dataloaders:CombinedDataLoader.__iter__", (), _iterate),
    *_loss.HOOKS,
]
