"""Lightning. Return a `WeightedLoader` from `train_dataloader`: nothing else is needed to train."""

import importlib
from typing import TYPE_CHECKING, Any

from ..loader import StreamLoader, WeightedLoader
from ..sampler import cursor_of
from ..serving import lightning as _hooks
from ..support import PlanError, check_version


def _callback_classes() -> tuple[type, ...]:
    """The same code is published under two names, and each Trainer wants its own base class."""
    classes, error = [], ImportError("This needs Lightning: pip install lightning")
    for name, module_name in (
        ("lightning", "lightning.pytorch"),
        ("pytorch-lightning", "pytorch_lightning"),
    ):
        try:
            module = importlib.import_module(module_name)
            check_version(name, module)
            classes.append(module.Callback)
        except ImportError as failure:
            error = error if isinstance(failure, ModuleNotFoundError) else failure
    if not classes:
        raise error
    return tuple(classes)


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _callback_classes(), {})

__all__ = ["ElasticResume"]


class ElasticResume(Callback):
    """Lets `fit` finish an epoch that was begun with other ranks or options.

    Lightning ends an epoch when its count of batches reaches the loader's length. This moves the
    count, so that it gets there exactly when the unseen samples run out.
    """

    _moves_batch_count = True  # which `WeightedLoader` looks for

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loader = trainer.train_dataloader
        if isinstance(loader, StreamLoader):  # it has no length to count up to
            return
        if not isinstance(loader, WeightedLoader):
            raise PlanError("ElasticResume needs the training loader to be a WeightedLoader.")
        _hooks.load_forgotten_state(trainer, loader)
        sampler, progress = loader.batch_sampler, trainer.fit_loop.epoch_loop.batch_progress
        position = cursor_of(sampler).position
        left = position.epoch_plan.last_step - position.start_step
        if not position.epoch_plan.plan.options.cuts_steps:  # or Lightning counts whole steps
            left = len(sampler.loss_weights())
        if not position.start and not position.epoch_plan.earlier:
            return
        if left > len(loader):
            raise PlanError(
                f"The rest of the epoch has {left:,} batches, and Lightning would stop at "
                f"{len(loader):,}. Resume from the start of the epoch instead."
            )
        shift = len(loader) - left - progress.current.ready
        for count in ("ready", "started", "processed", "completed"):
            setattr(progress.current, count, getattr(progress.current, count) + shift)
