"""Prepare a loader for a loop with Accelerate."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, cast

import accelerate
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import send_to_device, synchronize_rng_states
from torch.utils.data import DataLoader

from ...loader import WeightedLoader, set_host, source_of
from ...serving import BatchInfo, Host, Source
from ...streaming import stream_in
from ...support import PlanError, check_version
from .._accumulation import refuse_accumulation, refuse_other_steps
from .._deepspeed import check_deepspeed, tensor_parallel_size
from .._fillers import with_finite_gradient
from .._patching import nothing, replaced, wrapped
from ._skipping import enable_skipping, note_loaded_state

check_version("accelerate", accelerate)

_ACCUMULATION = "the Accelerator's gradient_accumulation_steps"
_PASS = "_evenbatch_pass"  # the attribute of an Accelerator that holds its `_Pass`
_MICRO_BATCH = "train_micro_batch_size_per_gpu"


@dataclasses.dataclass
class _Pass:
    """What an Accelerator's `backward` needs to know of the pass under way.

    Attributes:
        unchecked: its source, until the first backward pass.
        in_hand: the batch that was handed out last.
    """

    unchecked: Source | None = None
    in_hand: BatchInfo | None = None


def prepare(
    accelerator: Any, loader: Any, over: Literal["epoch", "step"] | None = None, **options: Any
) -> WeightedLoader:
    """In place of `accelerator.prepare(loader)`, which would share the batches out again.

    The result yields `(batch, BatchInfo)` on the right device, and `accelerator.save_state` and
    `load_state` include its position. `accelerator.skip_first_batches` takes it too. Under a
    device mesh, the processes of one model replica get the same batches. `options` are
    `WeightedLoader`'s.

    With `global_batch_size` and `max_total` together, it also tells `accelerator.accumulate`, the
    prepared optimiser and the prepared scheduler where each step ends.
    """
    if isinstance(loader, WeightedLoader):
        raise PlanError("prepare makes the WeightedLoader itself. Pass the DataLoader inside it.")
    if way := unsupported_splitting(accelerator):
        raise PlanError(
            f"evenbatch does not support {way}, under which Accelerate cuts each batch up. Use "
            "FSDP, ZeRO or tensor parallelism. If your loop cuts the batches itself, use "
            "evenbatch.WeightedLoader(loader), and give the sampler num_replicas and rank."
        )
    weighted = WeightedLoader(unshared(accelerator, loader), over, **options)
    source = source_of(weighted)
    if source.options.cuts_steps:
        refuse_accumulation(_ACCUMULATION, accelerator.gradient_accumulation_steps)
    if (config := deepspeed_config(accelerator)) is not None:
        check_deepspeed(config, source.options)
        # Accelerate would look for a loader's batch_size. DeepSpeed uses it only in its logs.
        if config.get(_MICRO_BATCH) == "auto":
            config[_MICRO_BATCH] = 1
    if (replicas := data_parallel_ranks(accelerator))[0] != accelerator.num_processes:
        source.ranks.follow(*replicas)
    if _PASS not in vars(accelerator):
        vars(accelerator)[_PASS] = _Pass()
        wrapped(accelerator, "backward", functools.partial(_checked_backward, accelerator))
    enable_skipping()
    set_host(weighted, _AccelerateHost(accelerator))
    accelerator.register_for_checkpointing(weighted)
    return weighted


class _AccelerateHost(Host):
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def iterate(self, loader: Any, source: Source) -> Iterator[Any]:
        """Yield the batches on the device, and leave the pass for `_checked_backward` to check."""
        accelerator, noted = self._accelerator, vars(self._accelerator)[_PASS]
        # As `DataLoaderShard` does. "generator" is that of a random sampler, which ours is not.
        if shared := [kind for kind in accelerator.rng_types if kind != "generator"]:
            synchronize_rng_states(shared)
        pairs = source.pairs()
        if source.options.cuts_steps:
            pairs = _with_steps_ended(accelerator, pairs)
        noted.unchecked = source
        try:
            for batch, info in pairs:
                noted.in_hand = info
                yield on_device(accelerator, batch), info
        finally:
            noted.unchecked = noted.in_hand = None

    def load_state(self, loader: Any, source: Source, state: Mapping[str, Any]) -> None:
        source.load_state_dict(state)
        note_loaded_state(loader)


def _checked_backward(accelerator: Any, backward: Any, loss: Any, **options: Any) -> Any:
    """Check a pass at its first backward pass, and keep a filler's gradient finite.

    Only a backward pass shows that a pass trains, and so runs on all ranks. One rank may look at a
    batch alone.
    """
    noted: _Pass = vars(accelerator)[_PASS]
    # A loop may fetch ahead, so the loss must show too that it was multiplied by 0.
    if noted.in_hand and noted.in_hand.filler and not loss.abs() > 0:
        loss = with_finite_gradient(loss)
    if source := noted.unchecked:
        noted.unchecked = None
        # At 1, a loop may accumulate by itself.
        if accelerator.gradient_accumulation_steps > 1:
            refuse_other_steps(source, _ACCUMULATION, accelerator.gradient_accumulation_steps)
        if source.options.remainder != "uneven":  # or a rank may have no batch at all
            source.compare_ranks()
    return backward(loss, **options)


def _with_steps_ended(accelerator: Any, pairs: Iterator[Any]) -> Iterator[Any]:
    """Let the plan say where steps end. `accumulate` would, by `_do_sync`, from its own count."""
    settings = dict(accelerator.gradient_state.plugin_kwargs)
    if accelerator.distributed_type == "FSDP":
        # Else every rank would hold the whole gradient, so a lower cap would need more memory.
        settings["sync_each_batch"] = True
    with (
        replaced(accelerator, _do_sync=nothing),
        replaced(accelerator.gradient_state, plugin_kwargs=settings),
    ):
        try:
            for batch, info in pairs:
                accelerator.sync_gradients = info.ends_step
                yield batch, info
        finally:
            accelerator.sync_gradients = True


def on_device(accelerator: Any, batch: Any) -> Any:
    """Move a batch as Accelerate's own loaders do."""
    if not accelerator.device_placement:
        return batch
    return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)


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
        non_blocking=accelerator.non_blocking,
    )


def data_parallel_ranks(accelerator: Any) -> tuple[int, int]:
    """Return the number of model replicas and this one's, as Accelerate shares out any loader."""
    if (config := deepspeed_config(accelerator)) is not None:
        sharing = tensor_parallel_size(config)
        return accelerator.num_processes // sharing, accelerator.process_index // sharing
    mesh = getattr(accelerator, "torch_device_mesh", None)  # older versions have none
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


def deepspeed_config(accelerator: Any) -> dict[str, Any] | None:
    """Return DeepSpeed's configuration, if DeepSpeed is in use."""
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    return None if plugin is None else cast(dict[str, Any], plugin.deepspeed_config)


def unsupported_splitting(accelerator: Any) -> str | None:
    """Return the name of a kind of parallelism in use that needs Accelerate's own loader."""
    if getattr(getattr(accelerator, "parallelism_config", None), "sp_size", 1) > 1:
        return "sequence parallelism (sp_size)"
    if accelerator.distributed_type == "MEGATRON_LM":
        return "Megatron-LM and its pipeline parallelism"
    return None
