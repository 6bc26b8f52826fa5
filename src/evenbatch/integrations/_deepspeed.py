"""What holds for DeepSpeed under every framework."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from ..planning import Options
from ..support import OLDEST, PlanError, is_too_old


def check_deepspeed(config: Mapping[str, Any], options: Options) -> None:
    """Refuse an old DeepSpeed where it is known to lose batches, and else warn of it."""
    deepspeed = importlib.import_module("deepspeed")
    if not is_too_old("deepspeed", deepspeed):
        return
    version = f"DeepSpeed {deepspeed.__version__}"
    fix = f"Upgrade it with: pip install 'deepspeed>={OLDEST['deepspeed']}'"
    zero = config.get("zero_optimization") or {}
    offloads = (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    if options.cuts_steps and zero.get("stage") != 3 and (offloads or zero.get("cpu_offload")):
        raise PlanError(
            f"With its optimiser offloaded, {version} keeps only the last batch of a step under "
            f"global_batch_size and max_total. {fix}"
        )
    warnings.warn(f"evenbatch is not tested with {version}. {fix}", stacklevel=2)


def tensor_parallel_size(config: Mapping[str, Any]) -> int:
    """Return how many neighbouring processes share one replica of the model."""
    return int(config.get("tensor_parallel", {}).get("autotp_size") or 1)
