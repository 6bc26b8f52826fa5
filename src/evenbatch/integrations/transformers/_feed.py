"""What the Trainer's loop takes for its DataLoader."""

import collections
from collections.abc import Iterator
from typing import Any

from ...loader import source_of
from ...serving import BatchInfo, Step, in_steps
from ...support import PlanError
from ..accelerate._prepare import on_device
from ._loaders import TrainerLoader


class Feed:
    """Yields bare batches, and keeps their `BatchInfo` until the trainer asks for a step.

    In between, a subclass may wrap this object, or change its batches.
    """

    def __init__(self, loader: TrainerLoader, accelerator: Any) -> None:
        self.loader, self.source, self._accelerator = loader, source_of(loader), accelerator
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self._infos: collections.deque[BatchInfo] = collections.deque()

    def __getattr__(self, name: str) -> Any:
        """Give the DataLoader's attributes, such as `batch_sampler`."""
        if name == "loader":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self.loader.loader, name)

    def __len__(self) -> int:
        """The same in every epoch: where steps differ in their batches, each counts as one."""
        if self.source.steps and self.source.options.cuts_steps:
            return self.source.steps
        return self.source.length()

    def set_epoch(self, epoch: int) -> None:
        # Where there is no length, the Trainer takes the whole run for its epoch 0.
        if self.source.steps is not None:
            self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        self._infos.clear()
        for batch, info in self._endless() if self.source.steps is None else self.loader:
            self._infos.append(info)
            yield on_device(self._accelerator, batch)

    def _endless(self) -> Iterator[tuple[Any, BatchInfo]]:
        """Yield one epoch after another."""
        empty_passes = 0  # the rest of a resumed epoch may be one
        while empty_passes < 2:
            empty_passes += 1
            for pair in self.loader:
                empty_passes = 0
                yield pair
            self.loader.set_epoch(self.loader.epoch + 1)
            self.source.compare_ranks()  # the trainer does it for the pass that it begins
        raise PlanError("The training stream gives no whole step. Check that it has samples.")

    @property
    def latest_info(self) -> BatchInfo:
        """That of the batch which was yielded last."""
        if not self._infos:
            raise foreign_batches()
        return self._infos[-1]

    def next_step(self, batches: Iterator[Any]) -> Step:
        """Take one step from the Trainer's iterator. It is empty at the end of an epoch."""
        return next(in_steps((batch, self._next_info()) for batch in batches), Step())

    def _next_info(self) -> BatchInfo:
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
