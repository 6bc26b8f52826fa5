"""What a `WeightedLoader` hands out with each batch.

A *pass* is one iteration over the loader. A *unit* is what a loss may be a mean over: samples, or
one of their sizes, such as tokens.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from ..planning import Shape

_STEP: Final = 4  # the index of `step` in a `BatchInfo`, whose raw entry is a `_Carrier`


class _Fields(NamedTuple):
    """The entries of a `BatchInfo` as a tuple. That class describes them, and adds properties."""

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
        skipped: how many samples are left out as too large. None unless the pass serves every
            other index below `length`.
        team: the processes that share the pass, if the user has said which.
    """

    is_resumed: bool
    is_finished: bool = False
    length: int = 0
    skipped: int | None = None
    team: tuple[int, ...] | None = None


class _Carrier(int):
    """A step's number, which also holds a batch's sizes and shape, and its pass's coverage.

    To move, cast or pin a batch, DDP, Lightning and DeepSpeed rebuild every tuple, list and dict in
    it, so attributes on the `BatchInfo` itself would be lost. They pass a number on as it is, so
    attributes on this one survive.
    """

    sizes: Mapping[str, list[int]]
    shape: Shape | None
    coverage: Coverage


class BatchInfo(_Fields):
    """Describes one batch: its samples, its loss weights and its place in the epoch.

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
        """The sizes of the batch's samples, by name."""
        return getattr(self[_STEP], "sizes", {})

    @functools.cached_property
    def shape(self) -> Shape | None:
        """The shape to pad the batch to, or None if the plan has no `shapes`."""
        return getattr(self[_STEP], "shape", None)

    @property
    def step(self) -> int:
        """The optimiser step that the batch belongs to, from 0 in each epoch."""
        return int(self[_STEP])  # a plain number, which a checkpoint can hold

    def _asdict(self) -> dict[str, Any]:
        """Return the entries by name, with `step` as a plain number."""
        return super()._asdict() | {"step": self.step}

    @property
    def weight(self) -> float:
        """The factor for a loss that is a mean over the batch's samples."""
        return self.weights["samples"]

    def to(self, *_: Any, **__: Any) -> "BatchInfo":
        """Return this info as it is, so that a framework that moves a batch does not rebuild it."""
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
