"""The callback that watches Lightning's training loader, whichever it is.

A *watch* times each batch. The *cost* is its fit of a batch's time to the samples' sizes, which a
later run can balance the ranks on. An argument of type `Stock` is the original function that one of
ours has wrapped.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...watching import Watch, options_of
from .._patching import Stock, wrapped
from .._watching import EpochWatch, usage_of_options
from ._callback import Callback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class Watching(Callback):
    """Logs where the time went after each epoch, and saves the cost in `default_root_dir`.

    It changes no batch, so it also measures a loader that is not ours.

    Args:
        sizes: as for `Watch`.
    """

    # Returns the sentence that says how to plan with the saved cost. A subclass may replace it.
    _usage = staticmethod(usage_of_options)

    def __init__(self, sizes: Callable[[Any], Any] | None = None) -> None:
        self._sizes = sizes
        self._watch: EpochWatch | None = None
        self._undo = contextlib.ExitStack()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Begin to watch at the start of `fit`: wrap each training loader as it is set up."""
        # `on_fit_start` is too late: `configure_optimizers` may set the loader up before it.
        self._undo.close()  # a `fit` that failed has left its wrapper in place
        if stage != "fit":
            return
        self._watch = EpochWatch(trainer.default_root_dir, self._usage)
        # Lightning calls this on each loader after it has added its own sampler.
        wrapper = functools.partial(self._watched, trainer)
        self._undo = wrapped(trainer.strategy, "process_dataloader", wrapper)

    def _watched(self, trainer: "Trainer", stock: Stock, loader: Any) -> Any:
        """Run the strategy's `process_dataloader`, and wrap the result if it is for training."""
        loader = stock(loader)
        if not trainer.training or self._watch is None:
            return loader
        model = self._timed_part(trainer.lightning_module)
        return _WatchedLoader(self._watch, model, loader, self._sizes)

    def _timed_part(self, module: Any) -> Any:
        """Return the part of the `LightningModule` whose own time is measured."""
        return module

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Log the epoch's report, and save the cost."""
        if self._watch:
            self._watch.end_epoch()

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Stop watching."""
        self._undo.close()
        self._watch = None


class _WatchedLoader(Watch):
    """Stands in for the loader as a `Watch` does, and records into the run's watch."""

    def __init__(self, watch: EpochWatch, model: Any, loader: Any, sizes: Any) -> None:
        super().__init__(model, loader, sizes=sizes)
        self._watch = watch

    def __iter__(self) -> Iterator[Any]:
        """Return the loader's next pass, timed by the run's watch."""
        self._watch.options = options_of(self.loader)
        return self._watch.watched(self._model, iter(self.loader), self._describe)
