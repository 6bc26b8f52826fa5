"""Ray Train's `prepare_data_loader`, which changes a DataLoader in two ways.

It would drop our sampler for a `DistributedSampler`, so each sampler calls `keep_our_samplers`. And
it returns a `_WrappedDataLoader`, which `WeightedLoader` opens with `loader_inside` and
`batch_mover`. Nothing here imports Ray.

An argument of type `Stock` is the original function that one of ours has wrapped.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..sampler import DistributedBatchSampler
from ..support import held_by
from ._patching import Stock, wrapped

_WRAPPER_DEPTH = 2  # how far down another sampler may hold ours


def loader_inside(loader: Any) -> Any:
    """Return the DataLoader inside Ray's wrapper, or `loader` itself if it is no wrapper."""
    # Ray's `_WrappedDataLoader` keeps it under this name, and so does Lightning Fabric's wrapper.
    return getattr(loader, "_dataloader", loader)


def batch_mover(loader: Any) -> Callable[[Any], Any] | None:
    """Return a function that moves a batch to the device as Ray's wrapper would, if this is one.

    A stream cannot be read through the wrapper, which would fetch ahead of the position.
    """
    if not hasattr(loader, "_move_to_device"):
        return None
    return functools.partial(_move_batch, loader)


def _move_batch(wrapper: Any, batch: Any) -> Any:
    """Start a batch's copy on the wrapper's own CUDA stream, and let later work wait for it."""
    batch = wrapper._move_to_device(batch)  # noqa: SLF001
    wrapper._wait_for_batch(batch)  # noqa: SLF001
    return batch


@functools.cache
def keep_our_samplers() -> None:
    """Wrap Ray's `prepare_data_loader`, once, so that it leaves our sampler in a loader.

    Ray never calls a sampler that it drops, so the sampler could not object by itself.
    """
    version_1 = sys.modules.get("ray.train.torch.train_loop_utils")
    if hasattr(version_1, "_TorchAccelerator"):  # Train V1's function calls this method
        wrapped(vars(version_1)["_TorchAccelerator"], "prepare_data_loader", _prepare_in_method)
    version_2 = sys.modules.get("ray.train.v2.torch.train_loop_utils")
    if version_2:
        wrapped(version_2, "prepare_data_loader", _prepare)


def _prepare_in_method(stock: Stock, accelerator: Any, *arguments: Any, **options: Any) -> Any:
    """Do as `_prepare`, in place of the method of Train V1's `_TorchAccelerator`."""
    return _prepare(functools.partial(stock, accelerator), *arguments, **options)


def _prepare(
    stock: Stock, data_loader: Any, add_dist_sampler: bool = True, *others: Any, **options: Any
) -> Any:
    """Prepare a loader, and add no sampler if its batches are already this rank's."""
    samplers = [getattr(data_loader, name, None) for name in ("sampler", "batch_sampler")]
    parts = (part for sampler in samplers for part in held_by(sampler, _WRAPPER_DEPTH))
    is_ours = any(isinstance(part, DistributedBatchSampler) for part in parts)
    return stock(data_loader, add_dist_sampler and not is_ours, *others, **options)
