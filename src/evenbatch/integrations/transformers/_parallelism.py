"""Fit planned batches to the Trainer's ways of using several devices.

`_batching` calls the refusals before a run. `_steps`, `_backward` and `_evaluation` use the
contexts while it runs.

- replica: one copy of the model. Under tensor parallelism, several processes share one.
- cap: the limit on a batch's total size, such as `max_total` tokens.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from transformers import Trainer

from ...support import PlanError, gathered
from .._patching import wrapped
from ..accelerate._prepare import unsupported_splitting

REPLACE_BATCHES_HINT = "To train on planned batches all the same, pass replace_batches=True."
EQUAL_COUNTS_HINT = "give batching batch_size and drop_last=True in place of a cap"


def was_loaded_sharded(trainer: Trainer) -> bool:
    """Return whether `from_pretrained` has sharded the model, by a `distributed_config`."""
    return getattr(trainer, "is_distributed_loading_by_transformers", False)


def is_sharded(trainer: Trainer) -> bool:
    """Return whether one rank cannot run the model without the others."""
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or was_loaded_sharded(trainer)


def refuse_data_parallel(trainer: Trainer) -> None:
    """Raise `PlanError` if the Trainer would split each batch over the GPUs of one process."""
    gpus = trainer.args.n_gpu
    # The Trainer leaves a quantised model on the GPU that it is on.
    is_quantised = any(getattr(trainer.model, f"is_loaded_in_{n}bit", False) for n in (4, 8))
    if gpus > 1 and not is_quantised:
        raise PlanError(
            f"This process sees {gpus} GPUs, so the Trainer would use nn.DataParallel, which cuts "
            "each batch by its rows and averages their losses. Start one process for each GPU, "
            f"with torchrun --nproc-per-node={gpus}, or choose one with CUDA_VISIBLE_DEVICES=0."
        )


def refuse_split_batches(trainer: Trainer) -> None:
    """Raise `PlanError` if the ranks of one replica would each get only a part of a batch."""
    splitting = unsupported_splitting(trainer.accelerator)
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "cp_size", 1) > 1:
        splitting = "context parallelism (cp_size)"
    distributed_config = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(distributed_config, "pp_size", None) or 1) > 1:
        splitting = "pipeline parallelism (pp_size)"
    if splitting:
        raise PlanError(
            f"evenbatch does not support {splitting} in the Trainer: its loss weights are for "
            "ranks that each run a whole batch. Use FSDP, ZeRO or tensor parallelism. "
            f"{REPLACE_BATCHES_HINT}"
        )


def forget_preparation_for_evaluation(trainer: Any) -> None:
    """Let a model that has only been evaluated so far be wrapped in DDP for training.

    In Accelerate 1.16, `prepare_model` marks a model as prepared also when it is only for
    evaluation, and then returns it as it is. Each rank would train a model of its own.
    """
    if trainer.accelerator.num_processes == 1 or is_sharded(trainer):
        return  # it needs no DDP
    if any(isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()):
        return  # an earlier run has wrapped it
    model = getattr(trainer.model, "_orig_mod", trainer.model)  # inside the compiler's wrapper
    if not vars(model).get("_is_accelerate_prepared"):
        return  # it has not been evaluated
    del vars(model)["_is_accelerate_prepared"]
    # This takes the model's autocast off, in place. Preparing it for training puts that on again.
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    trainer.model_wrapped = trainer.model  # only then does the Trainer prepare a model


@contextlib.contextmanager
def holding_back(trainer: Trainer, model: torch.nn.Module) -> Iterator[None]:
    """Return a context in which a backward pass only adds to the gradients, and ends no step.

    Under `global_batch_size` with a cap, a step may need several batches, which the Trainer's loop
    takes for one. All but the last of them run in this context.

    A sharded model still reduces each batch's gradient, as under `sync_each_batch`. Under `no_sync`
    FSDP would keep the whole gradient on every rank, so a lower cap would need more memory.
    DeepSpeed goes by `sync_gradients` alone.
    """
    accelerator = trainer.accelerator
    syncs_each_batch = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if not (syncs_each_batch or is_sharded(trainer)):
        context = accelerator.no_sync(model)
    accelerator.sync_gradients = False
    with context:
        yield
    # This is for the step's last batch, so it needs no `finally`: after an error that batch never
    # runs, and the Trainer's loop sets the flag anew before each `training_step`.
    accelerator.sync_gradients = True


def gathers_checked(trainer: Trainer) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which gathering tensors of different shapes raises `PlanError`.

    A loss may gather a value for each sample. If the ranks' counts differ, gloo aborts the
    process, and NCCL hangs or returns nonsense.
    """
    if trainer.accelerator.num_processes == 1:
        return contextlib.nullcontext()
    return wrapped(trainer.accelerator, "gather", _checked_gather)


def _checked_gather(gather: Any, tensor: Any) -> Any:
    """Run `accelerator.gather`, or raise `PlanError` if the ranks' tensors differ in shape."""
    shapes = [tuple(part.shape) for part in tree_leaves(tensor) if isinstance(part, torch.Tensor)]
    # A single number has the same shape on every rank, and so needs no exchange.
    if any(shapes) and any(theirs != shapes for theirs in gathered(shapes)):
        raise PlanError(
            f"The loss gathers a tensor of shape {max(shapes)} from all ranks, and on another rank "
            "it has another shape, since planned batches differ in their counts. Gather a sum and "
            f"a count in its place. Or {EQUAL_COUNTS_HINT}, and pass eval_batching=False."
        )
    return gather(tensor)
