"""What a `WeightedLoader` hands out with each batch."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..planning import Shape
from ._cursor import Cursor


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


def infos_of_pass(cursor: Cursor, over: str, across_ranks: bool) -> Iterator[tuple[int, BatchInfo]]:
    """For each batch of the pass under way: the position after it, and what it is."""
    position, samples = cursor.position, cursor.plan.samples
    shapes = cursor.plan.problem.shapes
    weights = {
        unit: cursor.loss_weights(position, unit, over, across_ranks).tolist()
        for unit in ("samples", *samples.names)
    }
    batches = zip(position.after_each_batch(), cursor.batches(position), strict=False)
    for number, (after, indices) in enumerate(batches):
        own = {unit: values[number] for unit, values in weights.items()}
        last = after % position.stride == 0 or number == len(weights["samples"]) - 1
        step = (after - 1) // position.stride
        info = BatchInfo(indices, own, not own["samples"], position.epoch_plan.epoch, step, last)
        sizes = samples.sizes[:, samples.classes_of(np.array(indices))]
        info.sizes = dict(zip(samples.names, sizes.tolist(), strict=True))
        info.shape = shapes.of(dict(zip(samples.names, sizes, strict=True))) if shapes else None
        yield after, info
