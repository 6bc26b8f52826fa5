"""Decide which pass a loader's state follows, when that is not simply the latest.

A *pass* is one iteration over a loader. It is *open* from its first batch until it runs out or its
iterator is dropped. A loop may make a second pass inside the first, for a look at a batch or for a
metric, and a thread may read ahead of training. `WeightedLoader` asks this module for its state, so
that a checkpoint taken at such a moment is right, or is refused.
"""

import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from ..support import PlanError
from ._batch_info import BatchInfo, coverage_of
from ._source import Source


@dataclasses.dataclass(eq=False)
class _OpenPass:
    """What is known of one open pass.

    Attributes:
        thread: the one that began it.
        first, latest: the infos of its first batch and of its latest one.
        state: its position, from when another pass began until it hands out its next batch.
        may_be_abandoned: that other pass was more than a look, and may have been the real one.
        is_outdated: the user has set another position since it began.
    """

    thread: int
    first: BatchInfo | None = None
    latest: BatchInfo | None = None
    state: dict[str, Any] | None = None
    may_be_abandoned: bool = False
    is_outdated: bool = False

    @property
    def is_more_than_a_look(self) -> bool:
        """Whether it has gone beyond its first optimiser step."""
        return bool(self.first and self.latest and self.latest.step > self.first.step)

    def is_in_the_middle_of(self, epoch: int) -> bool:
        """Return whether it has served some steps of this epoch, and not yet all."""
        if self.latest is None or self.latest.epoch != epoch:
            return False
        coverage = coverage_of(self.latest)
        return self.is_more_than_a_look and not (coverage and coverage.is_finished)


class OpenPasses:
    """The open passes over one source of batches, the oldest first."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._passes: list[_OpenPass] = []

    def followed(self, items: Iterator[Any], notes_batches: bool) -> Iterator[Any]:
        """Yield a new pass's items, and count it as open meanwhile.

        Args:
            notes_batches: False under a framework that itself knows which pass trains.
        """
        for outer in self._passes:
            if outer.state is None and outer.is_in_the_middle_of(self._source.epoch):
                outer.state = self._source.state_dict()
        this = _OpenPass(threading.get_ident())
        self._passes.append(this)
        try:
            for item in items:
                if notes_batches:
                    this.latest = item[1]
                    this.first = this.first or this.latest
                    this.state, this.may_be_abandoned = None, False
                yield item
                if notes_batches and this.is_outdated:
                    raise PlanError(
                        "The loader's position was set in the middle of this pass, which would go "
                        "on from the old one. Leave the loop, and iterate over the loader anew."
                    )
        finally:
            self._passes.remove(this)
            for outer in self._passes:
                outer.may_be_abandoned |= this.is_more_than_a_look

    def forget_positions(self) -> None:
        """Note that the user has set the position, so that no earlier pass decides it."""
        for each in self._passes:
            each.latest = each.state = None
            each.is_outdated = True

    def state_dict(self, behind: int) -> dict[str, Any]:
        """Return the source's state, or that of an outer pass after a look inside it."""
        if not self._passes:
            return self._source.state_dict(behind)
        newest = self._passes[-1]
        if newest.thread != threading.get_ident():
            raise PlanError(
                "Another thread reads this loader, and may be ahead of training, so a restart from "
                "this state would lose samples. Call state_dict() in that thread after each batch, "
                "pass it on with the batch, and save the one whose batch was trained on last."
            )
        if newest.state is None or newest.state["epoch"] != self._source.epoch:
            return self._source.state_dict(behind)
        if newest.may_be_abandoned:
            raise PlanError(
                "A second pass over this loader has ended while the first is still open, so it is "
                "not known which of them trained. If the first did, call state_dict() before the "
                "second, or give that a loader of its own. If not, `del` the first one's iterator."
            )
        return newest.state
