"""Hugging Face Accelerate."""

from typing import Any, Literal, cast

import accelerate
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from ..loader import WeightedLoader
from ..sampler import cursor_of
from ..support import check_version

check_version("accelerate", accelerate)

__all__ = ["prepare"]


def prepare(
    accelerator: Any, loader: Any, over: Literal["epoch", "step"] = "epoch", **options: Any
) -> WeightedLoader:
    """In place of `accelerator.prepare(loader)`, which would share the batches out again.

    The result yields `(batch, BatchInfo)` on the right device, and `accelerator.save_state` and
    `load_state` include its position. Under a device mesh, the processes of one model replica get
    the same batches. `options` are `WeightedLoader`'s.
    """
    weighted = WeightedLoader(unshared(accelerator, loader), over, **options)
    if _mesh_of(accelerator) is not None:
        cursor_of(weighted.batch_sampler).ranks.follow(*data_parallel_ranks(accelerator))
    accelerator.register_for_checkpointing(weighted)
    return weighted


def unshared(accelerator: Any, loader: Any) -> Any:
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
    )


def data_parallel_ranks(accelerator: Any) -> tuple[int, int]:
    """The number of model replicas and this one's: as Accelerate would share out any loader."""
    mesh = _mesh_of(accelerator)
    if mesh is None:
        return accelerator.num_processes, accelerator.process_index
    shard = prepare_data_loader(
        DataLoader(cast(Any, range(accelerator.num_processes))),
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        dispatch_batches=False,
        torch_device_mesh=mesh,
    ).batch_sampler
    return getattr(shard, "num_processes", 1), getattr(shard, "process_index", 0)


def _mesh_of(accelerator: Any) -> Any:
    # DeepSpeed's mesh is not public, and versions before 1.3 have none.
    return getattr(accelerator, "_prepare_device_mesh", lambda: None)()
