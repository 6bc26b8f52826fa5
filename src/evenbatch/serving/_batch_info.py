"""What a `WeightedLoader` hands out with each batch."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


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
        ends_step: it is the last of its step's accumulation.
        sizes: those of its samples, by name. Unlike the others, it is no entry of the tuple.
    """

    sizes: Mapping[str, list[int]] = MappingProxyType({})

    @property
    def weight(self) -> float:
        """For a loss that is a mean over samples."""
        return self.weights["samples"]

    def to(self, *_: Any, **__: Any) -> "BatchInfo":
        """Itself. Frameworks that move a batch to a device would otherwise rebuild the tuple."""
        return self


BatchInfo.__module__ = "evenbatch.loader"  # its public path, which pickles then name
