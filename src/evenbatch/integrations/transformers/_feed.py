"""The object that the Trainer's loop gets as its training DataLoader.

`_resuming` makes one `Feed` for each run, around a `TrainerLoader`. `_steps` takes each step from
it, with the `BatchInfo` that the Trainer's loop has no place for.

- step: an optimiser step. It has one or more batches on each rank.
- source: gives this rank's batches, from a plan or a stream, and keeps the position in them.
- pass: one iteration over the feed. A look is a pass that does not move the position.
"""

import collections
import copy
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import Accelerator

from ...serving import BatchInfo, Step, in_steps
from ...support import PlanError
from ..accelerate._prepare import on_device
from ._loaders import TrainerLoader

Pairs = Iterator[tuple[Any, BatchInfo]]


class Feed:
    """Yields bare batches, and keeps their `BatchInfo` until the trainer asks for a step.

    In between, a subclass may wrap this object, or change its batches. Callbacks get it too. So
    only the first pass after `begin_epoch` is that of training. Any other pass only looks at the
    batches, and leaves the position as it is.

    Attributes:
        next_epoch: in a run, the epoch that `begin_epoch` will begin. Otherwise None.
        around: wraps the iterator of each pass of training. `watch` sets it, to time the batches.
    """

    def __init__(self, loader: TrainerLoader, accelerator: Accelerator) -> None:
        self.loader = loader
        self.source = loader.source
        self._accelerator = accelerator
        self.next_epoch: int | None = None
        self.around: Callable[[Pairs], Pairs] = iter
        self._infos: collections.deque[BatchInfo] = collections.deque()
        self._is_awaited = False  # the next pass that starts is that of training

    def __getattr__(self, name: str) -> Any:
        """Give the DataLoader's attributes, such as `collate_fn`."""
        if name == "loader":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def batch_sampler(self) -> Any:
        """A copy of the sampler, so that going through it moves nothing. A stream has none."""
        return copy.copy(self.loader.batch_sampler)

    def __len__(self) -> int:
        """Return the number of batches that the Trainer's loop gets in an epoch.

        Where steps differ in their batches, the loop gets each step as one batch. So the length is
        the same in every epoch.
        """
        # With `cuts_steps`, a step's samples are drawn first, and cut into the batches they need.
        if self.source.steps and self.source.options.cuts_steps:
            return self.source.steps
        return self.source.length()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to look at. In a run, the epochs follow each other by themselves."""
        if self.next_epoch is None:
            self.source.set_epoch(epoch)

    def begin_epoch(self) -> None:
        """Go to the run's next epoch, and take the next pass that starts for that of training."""
        # A stream's `steps` is None. The Trainer takes its whole run for epoch 0, so `_endless`
        # moves its epochs on.
        if self.source.steps is not None and self.next_epoch is not None:
            self.source.set_epoch(self.next_epoch)
            self.next_epoch += 1
        self.source.compare_ranks()  # raises unless all ranks have the same settings and position
        self._is_awaited = True

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches of training, if `begin_epoch` has asked for them, or else of a look."""
        if not self._is_awaited:
            for batch, _ in self.source.look():
                yield on_device(self._accelerator, batch)
            return
        self._is_awaited = False
        self._infos.clear()
        pairs = self._endless() if self.source.steps is None else iter(self.loader)
        for batch, info in self.around(pairs):
            self._infos.append(info)
            yield batch

    def _endless(self) -> Pairs:
        """Yield one epoch of a stream after another."""
        # One pass may be empty, as the rest of a resumed epoch. After two in a row, all will be.
        empty_passes = 0
        while empty_passes < 2:
            empty_passes += 1
            for batch, info in self.loader:
                empty_passes = 0
                yield on_device(self._accelerator, batch), info  # a plan's loader does this itself
            self.source.set_epoch(self.source.epoch + 1)
            self.source.compare_ranks()
        raise PlanError("The training stream gives no whole step. Check that it has samples.")

    def next_step(self, batches: Iterator[Any]) -> Step:
        """Take one step's batches from the Trainer's iterator. At an epoch's end there are none."""
        return next(in_steps((batch, self._next_info()) for batch in batches), Step())

    def _next_info(self) -> BatchInfo:
        """Return the `BatchInfo` of the batch that the Trainer's iterator has just given."""
        if not self._infos:
            raise foreign_batches()
        return self._infos.popleft()


def foreign_batches() -> PlanError:
    """Return the error for a subclass that gives the Trainer other batches than ours."""
    return PlanError(
        "This trainer's get_train_dataloader makes batches of its own, so they are not the planned "
        "ones. Let it return super().get_train_dataloader(), or a wrapper that yields one batch "
        "for each of those. Say how to batch in batching={...}."
    )
