"""Hugging Face Accelerate."""

import functools
from collections.abc import Iterator
from typing import Any, Literal, cast

import accelerate
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from ..loader import BatchInfo, StreamLoader, WeightedLoader
from ..sampler import DistributedBatchSampler, cursor_of
from ..streaming import progress_of, stream_in
from ..support import CAP_DECIDES, PlanError, check_version

check_version("accelerate", accelerate)

__all__ = ["prepare"]


def prepare(
    accelerator: Any, loader: Any, over: Literal["epoch", "step"] | None = None, **options: Any
) -> WeightedLoader:
    """In place of `accelerator.prepare(loader)`, which would share the batches out again.

    The result yields `(batch, BatchInfo)` on the right device, and `accelerator.save_state` and
    `load_state` include its position. Under a device mesh, the processes of one model replica get
    the same batches. `options` are `WeightedLoader`'s.

    With `global_batch_size` and `max_total` together, it also tells `accelerator.accumulate`, the
    prepared optimiser and the prepared scheduler where each step ends.
    """
    weighted: WeightedLoader
    if (stream := stream_in(loader)) is not None:
        weighted = StreamLoader(loader, over, **options)
        if accelerator.device_placement:
            weighted.on_device = functools.partial(send_to_device, device=accelerator.device)
        ranks = progress_of(stream).ranks
    else:
        sampler = getattr(loader, "batch_sampler", None)
        cuts = (
            isinstance(sampler, DistributedBatchSampler)
            and cursor_of(sampler).plan_so_far.options.cuts_steps
        )
        kind = functools.partial(_SteppingLoader, accelerator) if cuts else WeightedLoader
        weighted = kind(unshared(accelerator, loader), over, **options)
        ranks = cursor_of(weighted.batch_sampler).ranks
    if _mesh_of(accelerator) is not None:
        ranks.follow(*data_parallel_ranks(accelerator))
    accelerator.register_for_checkpointing(weighted)
    return weighted


class _SteppingLoader(WeightedLoader):
    """Accelerate would end a step after a fixed number of batches."""

    def __init__(self, accelerator: Any, *arguments: Any, **options: Any) -> None:
        if accelerator.gradient_accumulation_steps != 1:
            raise PlanError(
                f"{CAP_DECIDES} Leave the Accelerator's gradient_accumulation_steps at 1."
            )
        super().__init__(*arguments, **options)
        self._accelerator = accelerator

    def __iter__(self) -> Iterator[tuple[Any, BatchInfo]]:
        accelerator = self._accelerator
        # `accumulate` calls this method to set sync_gradients from its own count.
        vars(accelerator)["_do_sync"] = lambda *_: None
        try:
            for batch, info in super().__iter__():
                accelerator.sync_gradients = info.ends_step
                yield batch, info
        finally:
            vars(accelerator).pop("_do_sync", None)
            accelerator.sync_gradients = True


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
