"""Prepare a loader for a loop with Accelerate.

`prepare` returns a `WeightedLoader` whose passes (iterations) run through `_AccelerateHost`. The
helpers at the end also serve transformers' `Trainer`, which is built on Accelerate.

A *source* is what a `WeightedLoader` draws its batches from: a plan or a stream. A *filler* is a
batch of loss weight 0 that only keeps the ranks in step. `options.cuts_steps` means that steps
differ in their number of batches: each is cut into as many as the cap needs. An argument of type
`Stock` is the original function that one of ours has wrapped.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, cast

import accelerate
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import send_to_device, synchronize_rng_states
from torch.utils.data import DataLoader

from ..._migrations import finder_of_old_names
from ...loader import WeightedLoader, set_host, source_of
from ...serving import BatchInfo, Host, Source
from ...streaming import stream_in
from ...support import PlanError, check_version
from .._accumulation import refuse_accumulation, refuse_other_steps
from .._deepspeed import check_deepspeed, tensor_parallel_size
from .._fillers import with_finite_gradient
from .._patching import Stock, nothing, replaced, wrapped
from ._skipping import enable_skipping, note_loaded_state

check_version("accelerate", accelerate)

_ACCUMULATION = "the Accelerator's gradient_accumulation_steps"
_PASS = "_evenbatch_pass"  # the attribute of an Accelerator that holds its `_PassUnderWay`
_DEEPSPEED_BATCH_SIZE = "train_micro_batch_size_per_gpu"

# Lets older pickles of a prepared loader find this module's classes under their earlier names.
__getattr__ = finder_of_old_names(__name__)


@dataclasses.dataclass
class _PassUnderWay:
    """What the loader's current iteration tells `_checked_backward`. Each Accelerator has one.

    Attributes:
        unchecked: the source of the batches, until the first backward pass has checked it.
        in_hand: the info of the batch that was handed out last.
    """

    unchecked: Source | None = None
    in_hand: BatchInfo | None = None


def prepare(
    accelerator: Accelerator,
    loader: Any,
    over: Literal["epoch", "step"] | None = None,
    **options: Any,
) -> WeightedLoader:
    """Prepare a DataLoader of our sampler or of a `Stream`, and return it as a `WeightedLoader`.

    Use it in place of `accelerator.prepare(loader)`, which would share the batches out again.

    The result yields `(batch, BatchInfo)` on the right device, and `accelerator.save_state` and
    `load_state` include its position. `accelerator.skip_first_batches` takes it too. Under a
    device mesh, the processes of one model replica get the same batches.

    This also wraps `accelerator.backward`. Its first call in each iteration over the loader checks
    that the ranks agree, and that the accumulation fits the loss weights. For a filler, it keeps
    the gradient finite.

    With `global_batch_size` and `max_total` together, the loader also tells
    `accelerator.accumulate`, the prepared optimiser and the prepared scheduler where steps end.

    Args:
        accelerator: the loop's `Accelerator`.
        loader: a DataLoader or a `Stream`, as for `WeightedLoader`.
        over: whether samples count equally over each "step" or over the "epoch", as for
            `Plan.loss_weights`. By default "epoch"; for a `Stream` always "step".
        **options: the other options of `WeightedLoader`.
    """
    if isinstance(loader, WeightedLoader):
        raise PlanError("prepare makes the WeightedLoader itself. Pass the DataLoader inside it.")
    splitting = unsupported_splitting(accelerator)
    if splitting:
        raise PlanError(
            f"evenbatch does not support {splitting}, under which Accelerate cuts each batch up. "
            "Use FSDP, ZeRO or tensor parallelism. If your loop cuts the batches itself, use "
            "evenbatch.WeightedLoader(loader), and give the sampler num_replicas and rank."
        )
    weighted = WeightedLoader(unshared(accelerator, loader), over, **options)
    source = source_of(weighted)
    if source.options.cuts_steps:
        refuse_accumulation(_ACCUMULATION, accelerator.gradient_accumulation_steps)
    _prepare_deepspeed(accelerator, source)
    num_replicas, replica = data_parallel_ranks(accelerator)
    if num_replicas != accelerator.num_processes:  # several processes hold one model
        source.ranks.follow(num_replicas, replica)
    _wrap_backward(accelerator)
    enable_skipping()
    set_host(weighted, _AccelerateHost(accelerator))
    accelerator.register_for_checkpointing(weighted)
    return weighted


def _prepare_deepspeed(accelerator: Accelerator, source: Source) -> None:
    """Check DeepSpeed's configuration and fill in its batch size, if DeepSpeed is in use."""
    config = deepspeed_config(accelerator)
    if config is None:
        return
    check_deepspeed(config, source.options)
    # Accelerate would look for a loader's batch_size. DeepSpeed uses it only in its logs.
    if config.get(_DEEPSPEED_BATCH_SIZE) == "auto":
        config[_DEEPSPEED_BATCH_SIZE] = 1


def _wrap_backward(accelerator: Accelerator) -> None:
    """Send `accelerator.backward` through `_checked_backward`, unless that was done before."""
    if _PASS not in vars(accelerator):
        vars(accelerator)[_PASS] = _PassUnderWay()
        wrapped(accelerator, "backward", functools.partial(_checked_backward, accelerator))


class _AccelerateHost(Host):
    """Does for a prepared loader what Accelerate's own loaders do for themselves."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def iterate(self, loader: Any, source: Source) -> Iterator[Any]:
        """Yield each batch, moved to the device, with its info.

        Meanwhile, keep the source and the latest info on the Accelerator for `_checked_backward`.
        """
        accelerator = self._accelerator
        under_way: _PassUnderWay = vars(accelerator)[_PASS]
        # Give all ranks the same random states, as Accelerate's `DataLoaderShard.__iter__` does.
        # "generator" is that of a random sampler, which ours is not.
        shared_generators = [kind for kind in accelerator.rng_types if kind != "generator"]
        if shared_generators:
            synchronize_rng_states(shared_generators)
        pairs = source.pairs()
        if source.options.cuts_steps:
            pairs = _with_steps_ended(accelerator, pairs)
        under_way.unchecked = source
        try:
            for batch, info in pairs:
                under_way.in_hand = info
                yield on_device(accelerator, batch), info
        finally:
            under_way.unchecked = None
            under_way.in_hand = None

    def load_state(self, loader: Any, source: Source, state: Mapping[str, Any]) -> None:
        """Move the source to a stored position, from which `skip_first_batches` may not skip."""
        source.load_state_dict(state)
        note_loaded_state(loader)


def _checked_backward(accelerator: Accelerator, backward: Stock, loss: Any, **options: Any) -> Any:
    """Run `accelerator.backward`, with a finite gradient for a filler.

    The first call in an iteration over the loader also checks the run. That cannot be done sooner:
    one rank may look at a batch alone, and only a backward pass shows that all ranks take part.
    """
    under_way: _PassUnderWay = vars(accelerator)[_PASS]
    # A loop that fetches ahead may be training on an earlier batch than `in_hand`. So the loss must
    # also look like a filler's: multiplied by 0, it is 0 or NaN.
    if under_way.in_hand and under_way.in_hand.filler and not loss.abs() > 0:
        loss = with_finite_gradient(loss)
    source = under_way.unchecked
    if source is not None:
        under_way.unchecked = None
        _check_training(accelerator, source)
    return backward(loss, **options)


def _check_training(accelerator: Accelerator, source: Source) -> None:
    """Raise `PlanError` if the accumulation does not fit the weights, or the ranks disagree."""
    if accelerator.gradient_accumulation_steps > 1:  # at 1, a loop may accumulate by itself
        refuse_other_steps(source, _ACCUMULATION, accelerator.gradient_accumulation_steps)
    # Under "uneven" a rank may have no batch at all, and would never join the comparison.
    if source.options.remainder != "uneven":
        source.compare_ranks()


def _with_steps_ended(accelerator: Accelerator, pairs: Iterator[Any]) -> Iterator[Any]:
    """Yield each batch and its info, with `accelerator.sync_gradients` true only at a step's end.

    The prepared optimiser and scheduler step only while that is true. `accelerator.accumulate`
    would set it from a fixed count of batches in its private `_do_sync`, so we turn that off.
    """
    settings = dict(accelerator.gradient_state.plugin_kwargs)
    if accelerator.distributed_type == "FSDP":
        # `accumulate` reads this setting, and then reduces the gradients after every batch.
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


def on_device(accelerator: Accelerator, batch: Any) -> Any:
    """Move a batch as Accelerate's own loaders do."""
    if not accelerator.device_placement:
        return batch
    return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)


def unshared(accelerator: Accelerator, loader: Any) -> Any:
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


def data_parallel_ranks(accelerator: Accelerator) -> tuple[int, int]:
    """Return the number of model replicas and this one's, as Accelerate shares out any loader."""
    config = deepspeed_config(accelerator)
    if config is not None:
        per_replica = tensor_parallel_size(config)
        return accelerator.num_processes // per_replica, accelerator.process_index // per_replica
    mesh = getattr(accelerator, "torch_device_mesh", None)  # older versions have none
    if mesh is None:
        return accelerator.num_processes, accelerator.process_index
    # Accelerate has no function for this, so prepare a dummy loader and see how it was shared out.
    # With one replica, its batch sampler is left as it was, without these attributes.
    shard = prepare_data_loader(
        DataLoader(cast(Any, range(accelerator.num_processes))),
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        dispatch_batches=False,
        torch_device_mesh=mesh,
    ).batch_sampler
    return getattr(shard, "num_processes", 1), getattr(shard, "process_index", 0)


def deepspeed_config(accelerator: Accelerator) -> dict[str, Any] | None:
    """Return DeepSpeed's configuration, if DeepSpeed is in use."""
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    return None if plugin is None else cast(dict[str, Any], plugin.deepspeed_config)


def unsupported_splitting(accelerator: Accelerator) -> str | None:
    """Return the name of a kind of parallelism in use that needs Accelerate's own loader."""
    parallelism = getattr(accelerator, "parallelism_config", None)  # older versions have none
    if getattr(parallelism, "sp_size", 1) > 1:
        return "sequence parallelism (sp_size)"
    if accelerator.distributed_type == "MEGATRON_LM":
        return "Megatron-LM and its pipeline parallelism"
    return None
