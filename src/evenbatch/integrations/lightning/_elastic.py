"""The callback that lets Lightning finish an epoch under other ranks or options."""

from typing import TYPE_CHECKING

from ...loader import source_of
from ...serving import PlannedSource
from ...support import PlanError
from . import _counters
from ._callback import Callback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class ElasticResume(Callback):
    """Lets `fit` finish an epoch that was begun with other ranks or options.

    Lightning ends an epoch when its count of batches reaches the loader's length. This moves the
    count, so that it gets there exactly when the unseen samples run out.
    """

    _moves_batch_count = True  # which `has_elastic_resume` looks for

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Count as done all batches of the epoch but those that the loader has left.

        It does nothing for a stream, or unless `fit` resumes in mid-epoch. It raises `PlanError` if
        more batches are left than the loader's length, where Lightning would stop.
        """
        training_loaders = _counters.training_loaders(trainer)
        loaders = _counters.loaders_in(training_loaders[0])
        if len(training_loaders) != 1 or len(loaders) != 1:
            raise PlanError("ElasticResume needs the training loader to be a WeightedLoader.")
        (loader,) = loaders
        source = source_of(loader)
        if not isinstance(source, PlannedSource):  # a stream has no length to count up to
            return
        _counters.load_forgotten_state(trainer, loader)
        if not source.is_resumed:  # no position was loaded
            return
        if not trainer.fit_loop.epoch_loop.batch_progress.current.ready:  # a new epoch begins
            return
        # Where steps differ in their number of batches, Lightning counts each step as one batch.
        if source.options.cuts_steps:
            left = source.steps_in_pass
        else:
            left = len(loader.batch_sampler.loss_weights())  # one for each batch left
        if left > len(loader):
            raise PlanError(
                f"The rest of the epoch has {left:,} batches, and Lightning would stop at "
                f"{len(loader):,}. Resume from the start of the epoch instead."
            )
        # From this count, `left` more batches bring Lightning to the loader's length.
        _counters.move_batch_count(trainer, len(loader) - left)


ElasticResume.__module__ = "evenbatch.integrations.lightning"  # which pickles then name
