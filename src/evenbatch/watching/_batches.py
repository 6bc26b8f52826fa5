"""Find the sizes of the batches that a watched loader yields, for the `Recorder`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..loader import WeightedLoader, source_of
from ..planning import PLAIN, Ints, Options, as_columns
from ..sampler import DistributedBatchSampler, cursor_of
from ..serving import BatchInfo, Step
from ..support import PlanError


class Batch(NamedTuple):
    """What is recorded of a batch.

    Attributes:
        sizes: of its samples by name, each a list or a tensor on the CPU. Empty if not known.
        is_filler: it only keeps its rank in step with the others.
    """

    sizes: Mapping[str, Any]
    is_filler: bool = False

    def columns(self) -> dict[str, Ints]:
        """Return the sizes as arrays. Call it only once the device has finished the batch."""
        return {name: np.asarray(sizes, np.int64) for name, sizes in self.sizes.items()}


Describe = Callable[[Any], list[Batch]]
"""Gives the batches in one item of a loader."""


def batches_in(item: Any, sizes: Callable[[Any], Any] | None = None) -> list[Batch]:
    """Return the sizes of each batch in one item of a loader.

    Args:
        item: a batch, a pair of a batch and its `BatchInfo`, or a whole `Step` of either.
        sizes: the user's function from a batch to its sizes. It overrides those of a `BatchInfo`.
    """
    if isinstance(item, Step):
        return [batch for part in item for batch in batches_in(part, sizes)]
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], BatchInfo):
        collated, info = item
        return [Batch(_copied_sizes(sizes(collated)) if sizes else info.sizes, info.filler)]
    return [Batch(_copied_sizes(sizes(item)) if sizes else {})]


def _copied_sizes(sizes: Any) -> dict[str, Any]:
    """Return a copy of the sizes by name, without waiting for a device."""
    # Sizes that are no mapping get the name "size".
    named = sizes if hasattr(sizes, "items") else {PLAIN: sizes}
    return {name: _copied_column(column) for name, column in named.items()}


def _copied_column(column: Any) -> Any:
    """Copy one size of a batch's samples. From a device, the copy is only started."""
    if isinstance(column, torch.Tensor) and not column.is_cpu:
        return column.detach().to("cpu", non_blocking=True)
    if hasattr(column, "tolist"):
        return column.tolist()
    return list(column) if isinstance(column, (list, tuple)) else column


def check_sizes(batch: Batch) -> None:
    """Raise `PlanError` unless a batch has a whole number for each sample, under each name."""
    # A copy from a device may not have arrived, so only its shape is looked at.
    checkable = {
        name: np.zeros(column.shape, np.int64) if isinstance(column, torch.Tensor) else column
        for name, column in batch.sizes.items()
    }
    try:
        as_columns(checkable)
    except PlanError as error:
        raise PlanError(
            "sizes(batch) must give the size of each sample in the batch, such as [12, 40] or "
            f"{{'atoms': [12, 40], 'edges': [310, 998]}}. {error}"
        ) from None


def options_of(loader: Any) -> Options | None:
    """Return the options of the plan behind a loader, or None if evenbatch does not batch it."""
    if isinstance(loader, WeightedLoader):
        return source_of(loader).options
    if isinstance(sampler := getattr(loader, "batch_sampler", None), DistributedBatchSampler):
        return cursor_of(sampler).plan_so_far.options
    return None
