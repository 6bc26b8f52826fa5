"""What a `WeightedLoader` hands out with each batch."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from ..planning import Shape


class _Fields(NamedTuple):
    indices: list[int]
    weights: dict[str, float]
    filler: bool
    epoch: int
    step: int
    ends_step: bool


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

    sizes: Mapping[str, list[int]] = MappingProxyType({})
    shape: Shape | None = None

    @property
    def weight(self) -> float:
        """For a loss that is a mean over samples."""
        return self.weights["samples"]

    def to(self, *_: Any, **__: Any) -> "BatchInfo":
        """Itself. Frameworks that move a batch to a device would otherwise rebuild the tuple."""
        return self


BatchInfo.__module__ = "evenbatch.loader"  # its public path, which pickles then name
