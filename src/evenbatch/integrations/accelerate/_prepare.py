"""Prepare a loader for a loop with Accelerate."""

import functools
from collections.abc import Iterator
from typing import Any, Literal, cast

import accelerate
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from ...loader import WeightedLoader, set_host, source_of
from ...serving import Host, Source
from ...streaming import stream_in
from ...support import check_version
from .._accumulation import refuse_accumulation, warn_of_other_steps
from .._patching import nothing, replaced, wrapped

check_version("accelerate", accelerate)

_ACCUMULATION = "the Accelerator's gradient_accumulation_steps"
_BEGUN = "_evenbatch_begun"  # the attribute of an Accelerator: sources whose pass is not checked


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
    weighted = WeightedLoader(unshared(accelerator, loader), over, **options)
    source = source_of(weighted)
    if source.options.cuts_steps:
        refuse_accumulation(_ACCUMULATION, accelerator.gradient_accumulation_steps)
    if _mesh_of(accelerator) is not None:
        source.ranks.follow(*data_parallel_ranks(accelerator))
    if _BEGUN not in vars(accelerator):
        vars(accelerator)[_BEGUN] = []
        wrapped(accelerator, "backward", functools.partial(_checked_backward, accelerator))
    set_host(weighted, _AccelerateHost(accelerator))
    accelerator.register_for_checkpointing(weighted)
    return weighted


class _AccelerateHost(Host):
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def iterate(self, loader: Any, source: Source) -> Iterator[Any]:
        """Yield the batches on the device, and leave the pass for `_checked_backward` to check."""
        accelerator, begun = self._accelerator, vars(self._accelerator)[_BEGUN]
        pairs = source.pairs()
        if source.options.cuts_steps:
            pairs = _with_steps_ended(accelerator, pairs)
        begun[:] = [source]
        try:
            for batch, info in pairs:
                yield on_device(accelerator, batch), info
        finally:
            begun.clear()


def _checked_backward(accelerator: Any, backward: Any, *arguments: Any, **options: Any) -> Any:
    """Check a pass at its first backward pass.

    Only that shows that it trains, and so runs on all ranks. One rank may look at a batch alone.
    """
    if begun := vars(accelerator)[_BEGUN]:
        source = begun.pop()
        # At 1, a loop may accumulate by itself.
        if accelerator.gradient_accumulation_steps > 1:
            warn_of_other_steps(source, _ACCUMULATION, accelerator.gradient_accumulation_steps)
        if source.options.remainder != "uneven":  # or a rank may have no batch at all
            source.compare_ranks()
    return backward(*arguments, **options)


def _with_steps_ended(accelerator: Any, pairs: Iterator[Any]) -> Iterator[Any]:
    """Let the plan say where steps end. `accumulate` would, by `_do_sync`, from its own count."""
    with replaced(accelerator, _do_sync=nothing):
        try:
            for batch, info in pairs:
                accelerator.sync_gradients = info.ends_step
                yield batch, info
        finally:
            accelerator.sync_gradients = True


def on_device(accelerator: Any, batch: Any) -> Any:
    """Move a batch as Accelerate's own loaders do."""
    return send_to_device(batch, accelerator.device) if accelerator.device_placement else batch


def unshared(accelerator: Any, loader: Any) -> Any:
    """Prepare a loader as for a single process, so that Accelerate keeps all of its batches."""
    if stream_in(loader) is not None:  # its source makes a loader of its own for each pass
        return loader
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
    )


def data_parallel_ranks(accelerator: Any) -> tuple[int, int]:
    """Return the number of model replicas and this one's, as Accelerate shares out any loader."""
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
