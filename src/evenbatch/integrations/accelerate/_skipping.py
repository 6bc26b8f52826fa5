"""Let Accelerate's `skip_first_batches` take a `WeightedLoader`. `prepare` turns this on.

Scripts call it to resume in mid-epoch. After `accelerator.load_state`, our loader is at that place
already, so skipping is then refused.

An argument of type `Stock` is the original function that one of ours has wrapped.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import accelerate.data_loader

from ...loader import WeightedLoader, source_of
from ...planning import whole
from ...serving import PlannedSource
from ...support import PlanError
from .._patching import Stock, wrapped

_LOADED = "_evenbatch_loaded_epoch"  # a loader's attribute: the epoch of its loaded state


@functools.cache
def enable_skipping() -> None:
    """Wrap `skip_first_batches`, once. Accelerate's would build a loader that gives no weights."""
    wrapped(accelerate.data_loader, "skip_first_batches", _skip_first_batches)


def note_loaded_state(loader: WeightedLoader) -> None:
    """Note that the loader has its position in the current epoch from a state."""
    vars(loader)[_LOADED] = loader.epoch


def _skip_first_batches(stock: Stock, dataloader: Any, num_batches: int = 0) -> Any:
    """Return a loader without its first batches. Any but ours is left to Accelerate's `stock`."""
    if isinstance(dataloader, _Skipping):
        return _Skipping(dataloader.whole, dataloader.skipped + num_batches)
    if not isinstance(dataloader, WeightedLoader):
        return stock(dataloader, num_batches)
    if whole("num_batches", num_batches, 0) == 0:
        return dataloader
    return _Skipping(dataloader, num_batches)


class _Skipping:
    """A loader without the first batches of its epoch. The two share one position."""

    def __init__(self, whole: WeightedLoader, skipped: int) -> None:
        self.whole, self.skipped = whole, skipped
        self._refuse_loaded_state()

    def __getattr__(self, name: str) -> Any:
        if name == "whole":  # not set yet while unpickling, and looking it up would recurse
            raise AttributeError(name)
        return getattr(self.whole, name)

    def __len__(self) -> int:
        return max(len(self.whole) - self.skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        """Yield the epoch from the first batch that is not skipped."""
        self._refuse_loaded_state()
        source = source_of(self.whole)
        if isinstance(source, PlannedSource):
            source.skip(self.skipped)
            yield from self.whole
        else:  # a stream cannot seek
            yield from itertools.islice(self.whole, self.skipped, None)

    def _refuse_loaded_state(self) -> None:
        """Raise `PlanError` if a loaded state has set the position in this epoch already."""
        if vars(self.whole).get(_LOADED) == self.whole.epoch:
            raise PlanError(
                "accelerator.load_state has already put this loader after the batches that were "
                f"trained on, so skipping {self.skipped:,} more would lose them. Remove "
                "skip_first_batches, and loop over the loader itself."
            )
