"""What a source of batches offers: a plan or a stream, as loaders and trainers see either.

Each `WeightedLoader` has one source, a `PlannedSource` or a `StreamedSource`. A *pass* is one
iteration over it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ..planning import Options
from ._batch_info import BatchInfo


class Place(NamedTuple):
    """Where a source's next pass begins.

    Attributes:
        step: the optimiser steps of the epoch that are done.
        last_step: the steps that the epoch will have had at its end. None for a stream.
    """

    epoch: int
    step: int
    last_step: int | None


class SourceRanks(Protocol):
    """What an integration may ask of a source's `Ranks`, and tell them."""

    @property
    def likely_size(self) -> int:
        """The number of ranks as far as it is known yet."""

    def follow(self, size: int, rank: int) -> None:
        """Take a framework's data-parallel ranks in place of the job's."""


class Source(Protocol):
    """Gives one rank's batches with their `BatchInfo`, and has an epoch and a state."""

    @property
    def ranks(self) -> SourceRanks:
        """The data-parallel ranks that share the batches."""

    @property
    def options(self) -> Options:
        """The options that the batches are made under."""

    @property
    def over(self) -> str:
        """What the loss weights are exact over: "epoch" or "step"."""

    @property
    def steps(self) -> int | None:
        """The optimiser steps of an ordinary epoch, or None if they are not known beforehand."""

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""

    @property
    def is_resumed(self) -> bool:
        """Whether the pass that is about to begin goes on from a stored position."""

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass."""

    def length(self) -> int:
        """Return this rank's batches in the whole epoch, or raise `TypeError` as `len` does."""

    def pairs(self) -> Iterator[tuple[Any, BatchInfo]]:
        """Yield each batch of the next pass with its info. Nothing happens before the first."""

    def look(self, **loading: Any) -> Iterator[tuple[Any, BatchInfo]]:
        """Yield batches of the current epoch, without moving the position or asking any rank.

        `loading` has arguments of the DataLoader, in place of its own.
        """

    def place(self) -> Place:
        """Return where the next pass begins."""

    def compare_ranks(self) -> None:
        """Raise `PlanError` on all ranks unless their settings and places agree. All must call."""

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        """Return the position after the batches handed out, but for the last `behind` of them."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a stored position in the next pass. A refused state changes nothing."""
