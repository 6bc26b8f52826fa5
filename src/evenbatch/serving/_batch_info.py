"""What a `WeightedLoader` hands out with each batch."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from ..planning import Shape

_STEP: Final = 4  # its place among the fields


class _Fields(NamedTuple):
    indices: list[int]
    weights: dict[str, float]
    filler: bool
    epoch: int
    step: int
    ends_step: bool


@dataclasses.dataclass(eq=False)
class Coverage:
    """Which samples a pass serves. All its batches share one, which is filled in as it goes.

    Attributes:
        is_resumed: it did not begin at the start of its epoch.
        is_finished: its last batch has been handed out.
        length: one more than the highest index. A stream knows it only at its end.
        skipped: how many samples are too large, if it serves all other indices below `length`.
    """

    is_resumed: bool
    is_finished: bool = False
    length: int = 0
    skipped: int | None = None


class _Carrier(int):
    """A step's number, which also holds a batch's sizes and shape, and its pass's coverage.

    To move, cast or pin a batch, DDP, Lightning and DeepSpeed rebuild every tuple, list and dict in
    it, which drops their attributes. A number is passed on as it is.
    """

    sizes: Mapping[str, list[int]]
    shape: Shape | None
    coverage: Coverage


class BatchInfo(_Fields):
    """What a batch is.

    Attributes:
        indices: of its samples, in their order.
        weights: its loss weight for each unit: "samples", and each size by name ("size" if plain).
        filler: it only keeps the ranks in step, and weighs 0.
        epoch, step: where it is. Steps are optimiser steps, from 0 in each epoch.
        ends_step: it is the last batch of its step, so the optimiser steps after it.
        sizes: those of its samples, by name. Unlike those above, it is no entry of the tuple.
        shape: what to pad it to, if the plan has `shapes`. It is no entry either.
    """

    @functools.cached_property
    def sizes(self) -> Mapping[str, list[int]]:
        return getattr(self[_STEP], "sizes", {})

    @functools.cached_property
    def shape(self) -> Shape | None:
        return getattr(self[_STEP], "shape", None)

    @property
    def step(self) -> int:
        return int(self[_STEP])  # a plain number, which a checkpoint can hold

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"step": self.step}

    @property
    def weight(self) -> float:
        """For a loss that is a mean over samples."""
        return self.weights["samples"]

    def to(self, *_: Any, **__: Any) -> "BatchInfo":
        """Itself. Frameworks that move a batch to a device would otherwise rebuild the tuple."""
        return self


BatchInfo.__module__ = "evenbatch.loader"  # its public path, which pickles then name


def step_with_details(
    step: int, sizes: Mapping[str, list[int]], shape: Shape | None, coverage: Coverage
) -> int:
    """Return the `step` of a `BatchInfo`, which carries its sizes, shape and coverage."""
    carrier = _Carrier(step)
    carrier.sizes, carrier.shape, carrier.coverage = sizes, shape, coverage
    return carrier


def coverage_of(info: BatchInfo) -> Coverage | None:
    """Return the coverage of a batch's pass. It is None if no loader of ours made the info."""
    return getattr(info[_STEP], "coverage", None)
