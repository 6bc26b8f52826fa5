"""The callback that watches Lightning's training loader, whichever it is."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ...watching import Watch, options_of
from .._patching import wrapped
from .._watching import EpochWatch, usage_of_options
from ._callback import Callback


class Watching(Callback):
    """Logs where the time went after each epoch, and saves the cost in `default_root_dir`.

    It changes no batch, so it also measures a loader that is not ours.

    Args:
        sizes: as for `Watch`.
    """

    _usage = staticmethod(usage_of_options)

    def __init__(self, sizes: Callable[[Any], Any] | None = None) -> None:
        self._sizes = sizes
        self._watch: EpochWatch | None = None
        self._undo = contextlib.ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # `on_fit_start` is too late: `configure_optimizers` may set the loader up before it.
        self._undo.close()
        if stage != "fit":
            return
        self._watch = EpochWatch(trainer.default_root_dir, self._usage)
        # Lightning calls this on each loader after it has added its own sampler.
        wrapper = functools.partial(self._watched, trainer)
        self._undo = wrapped(trainer.strategy, "process_dataloader", wrapper)

    def _watched(self, trainer: Any, stock: Any, loader: Any) -> Any:
        loader = stock(loader)
        if not trainer.training or self._watch is None:
            return loader
        model = self._timed_part(trainer.lightning_module)
        return _WatchedLoader(self._watch, model, loader, self._sizes)

    def _timed_part(self, module: Any) -> Any:
        """Return the part of the `LightningModule` whose own time is measured."""
        return module

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watch:
            self._watch.end_epoch()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._undo.close()
        self._watch = None


class _WatchedLoader(Watch):
    """Stands in for the loader as a `Watch` does, and records into the run's watch."""

    def __init__(self, watch: EpochWatch, model: Any, loader: Any, sizes: Any) -> None:
        super().__init__(model, loader, sizes=sizes)
        self._watch = watch

    def __iter__(self) -> Iterator[Any]:
        self._watch.options = options_of(self.loader)
        return self._watch.watched(self._model, iter(self.loader), self._describe)
