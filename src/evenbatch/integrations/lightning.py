"""Lightning. Return a `WeightedLoader` from `train_dataloader`: nothing else is needed to train."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from .._errors import PlanError
from ..loader import WeightedLoader

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:  # the same code is published under two names, whose classes do not mix
    _older = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    _older = _older or importlib.util.find_spec("lightning") is None
    Callback = importlib.import_module(
        "pytorch_lightning" if _older else "lightning.pytorch"
    ).Callback

__all__ = ["ElasticResume"]


class ElasticResume(Callback):
    """Lets `fit` finish an epoch that was begun with other ranks or options.

    Lightning ends an epoch when its count of batches reaches the loader's length. This moves the
    count, so that it gets there exactly when the unseen samples run out.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, WeightedLoader):
            raise PlanError("ElasticResume needs the training loader to be a WeightedLoader.")
        sampler, progress = loader.batch_sampler, trainer.fit_loop.epoch_loop.batch_progress
        left = len(sampler.loss_weights())
        if not sampler._position.start and not sampler._position.course.earlier:
            return
        if left > len(loader):
            raise PlanError(
                f"The rest of the epoch has {left:,} batches, and Lightning would stop at "
                f"{len(loader):,}. Resume from the start of the epoch instead."
            )
        shift = len(loader) - left - progress.current.ready
        for count in ("ready", "started", "processed", "completed"):
            setattr(progress.current, count, getattr(progress.current, count) + shift)
