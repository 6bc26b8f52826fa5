"""An optimiser step: a list of weighted batches, whose gradients add up."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._batch_info import BatchInfo

HoldBack = Callable[[], contextlib.AbstractContextManager[Any]]
"""Makes a context in which gradients only add up, such as DDP's `no_sync`."""


class Step(list[Any]):
    """One rank's batches of one step. It is a list, so frameworks move it to a device as it is."""

    def in_turn(self, hold_back: HoldBack) -> Iterator[Any]:
        """Yield each batch. The caller's work on all but the last is done inside `hold_back()`.

        So gradients are reduced over the ranks only once, in the step's last backward pass.
        """
        for batch in self[:-1]:
            with hold_back():
                yield batch
        yield self[-1]


def in_steps(pairs: Iterable[tuple[Any, BatchInfo]]) -> Iterator[Step]:
    """Group pairs of a batch and its `BatchInfo` into steps, without reading ahead."""
    step = Step()
    for batch, info in pairs:
        step.append((batch, info))
        if info.ends_step:
            yield step
            step = Step()
