"""What a watch knows of a batch and of its loader."""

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
    """A batch's sizes by name, each a list or a tensor on the CPU. They may not be known."""

    sizes: Mapping[str, Any]
    is_filler: bool = False

    def columns(self) -> dict[str, Ints]:
        """Return the sizes as arrays. A copy from a device must have arrived by now."""
        return {name: np.asarray(sizes, np.int64) for name, sizes in self.sizes.items()}


Describe = Callable[[Any], list[Batch]]
"""Gives the batches in one item of a loader."""


def batches_in(item: Any, sizes: Callable[[Any], Any] | None = None) -> list[Batch]:
    """Describe a bare batch, one that comes with its `BatchInfo`, or a whole `Step` of either."""
    if isinstance(item, Step):
        return [batch for part in item for batch in batches_in(part, sizes)]
    if isinstance(item, tuple) and len(item) == 2 and isinstance(info := item[1], BatchInfo):
        return [Batch(_kept(sizes(item[0])) if sizes else info.sizes, info.filler)]
    return [Batch(_kept(sizes(item)) if sizes else {})]


def _kept(sizes: Any) -> dict[str, Any]:
    """Return a copy of the sizes by name, without waiting for a device."""
    named = sizes if hasattr(sizes, "items") else {PLAIN: sizes}
    return {name: _copied(column) for name, column in named.items()}


def _copied(column: Any) -> Any:
    if isinstance(column, torch.Tensor) and not column.is_cpu:
        return column.detach().to("cpu", non_blocking=True)
    if hasattr(column, "tolist"):
        return column.tolist()
    return list(column) if isinstance(column, (list, tuple)) else column


def check_sizes(batch: Batch) -> None:
    """Raise `PlanError` unless a batch has a whole number for each sample, under each name."""
    # A copy from a device may not have arrived, so only its shape is looked at.
    arrived = {
        name: np.zeros(column.shape, np.int64) if isinstance(column, torch.Tensor) else column
        for name, column in batch.sizes.items()
    }
    try:
        as_columns(arrived)
    except PlanError as error:
        raise PlanError(
            "sizes(batch) must give the size of each sample in the batch, such as [12, 40] or "
            f"{{'atoms': [12, 40], 'edges': [310, 998]}}. {error}"
        ) from None


def options_of(loader: Any) -> Options | None:
    """Return the options that a loader's batches are made under, if they are ours."""
    if isinstance(loader, WeightedLoader):
        return source_of(loader).options
    if isinstance(sampler := getattr(loader, "batch_sampler", None), DistributedBatchSampler):
        return cursor_of(sampler).plan_so_far.options
    return None
