"""Read DeepSpeed's config and check its version, for Accelerate, Lightning and the Trainer."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from ..planning import Options
from ..support import OLDEST, PlanError, is_too_old


def check_deepspeed(config: Mapping[str, Any], options: Options) -> None:
    """Warn of a DeepSpeed that is too old, or raise `PlanError` where it would lose batches."""
    deepspeed = importlib.import_module("deepspeed")
    if not is_too_old("deepspeed", deepspeed):
        return
    version = f"DeepSpeed {deepspeed.__version__}"
    fix = f"Upgrade it with: pip install 'deepspeed>={OLDEST['deepspeed']}'"
    zero = config.get("zero_optimization") or {}
    offload_device = (zero.get("offload_optimizer") or {}).get("device", "none")
    offloads = offload_device != "none" or zero.get("cpu_offload")  # the setting's older name
    # With `cuts_steps`, a step's samples are drawn first, and cut into the batches they need.
    if options.cuts_steps and zero.get("stage") != 3 and offloads:
        raise PlanError(
            f"With its optimiser offloaded, {version} keeps only the last batch of a step under "
            f"global_batch_size and max_total. {fix}"
        )
    warnings.warn(f"evenbatch is not tested with {version}. {fix}", stacklevel=2)


def tensor_parallel_size(config: Mapping[str, Any]) -> int:
    """Return how many neighbouring processes share one replica of the model."""
    return int(config.get("tensor_parallel", {}).get("autotp_size") or 1)
