"""Hugging Face Accelerate."""

from typing import Any, Literal

from accelerate.data_loader import prepare_data_loader

from ..loader import WeightedLoader

__all__ = ["prepare"]


def prepare(
    accelerator: Any, loader: Any, over: Literal["epoch", "step"] = "epoch"
) -> WeightedLoader:
    """In place of `accelerator.prepare(loader)`, which would share the batches out again.

    The result yields `(batch, BatchInfo)` on the right device, and `accelerator.save_state` and
    `load_state` include its position.
    """
    weighted = WeightedLoader(_unshared(accelerator, loader), over)
    accelerator.register_for_checkpointing(weighted)
    return weighted


def _unshared(accelerator: Any, loader: Any) -> Any:
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
    )
