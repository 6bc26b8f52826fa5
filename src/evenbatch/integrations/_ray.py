"""Ray Train, whose `prepare_data_loader` would drop our sampler for a `DistributedSampler`."""

import functools
import sys
from typing import Any

from ..sampler import DistributedBatchSampler
from ..support import held_by
from ._patching import wrapped

_WRAPPER_DEPTH = 2  # how far down another sampler may hold ours


@functools.cache
def keep_our_samplers() -> None:
    """Wrap Ray's function, once. Ray never calls a sampler that it drops, so that cannot object."""
    first = sys.modules.get("ray.train.torch.train_loop_utils")
    if hasattr(first, "_TorchAccelerator"):  # Train V1's function calls this method
        wrapped(vars(first)["_TorchAccelerator"], "prepare_data_loader", _prepare_in_method)
    if second := sys.modules.get("ray.train.v2.torch.train_loop_utils"):
        wrapped(second, "prepare_data_loader", _prepare)


def _prepare_in_method(stock: Any, accelerator: Any, *arguments: Any, **options: Any) -> Any:
    return _prepare(functools.partial(stock, accelerator), *arguments, **options)


def _prepare(
    stock: Any, data_loader: Any, add_dist_sampler: bool = True, *others: Any, **options: Any
) -> Any:
    """Prepare a loader, and add no sampler if its batches are already this rank's."""
    samplers = [getattr(data_loader, name, None) for name in ("sampler", "batch_sampler")]
    parts = (part for sampler in samplers for part in held_by(sampler, _WRAPPER_DEPTH))
    is_ours = any(isinstance(part, DistributedBatchSampler) for part in parts)
    return stock(data_loader, add_dist_sampler and not is_ours, *others, **options)
