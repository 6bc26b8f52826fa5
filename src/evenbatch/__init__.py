"""Full, even, fresh batches for samples that differ in size.

Only the names exported here are public. Importing this package loads neither torch nor Numba.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from . import _migrations  # noqa: F401  (it lets older pickles open)
from .calibration import Calibration
from .planning import Chunks, LearntCost, Plan, Stats
from .report import notebook_view
from .sizes import check_sizes, read_sizes, register_format, sizes_of
from .support import VERSION as __version__  # noqa: F401
from .support import PlanError

if TYPE_CHECKING:
    from .calibration import calibrate
    from .inference import Predictions, predict
    from .loader import BatchInfo, WeightedLoader
    from .sampler import DistributedBatchSampler
    from .streaming import Stream
    from .watching import Watch, WatchReport

__all__ = [
    "BatchInfo",
    "Calibration",
    "Chunks",
    "DistributedBatchSampler",
    "LearntCost",
    "Plan",
    "PlanError",
    "Predictions",
    "Stats",
    "Stream",
    "Watch",
    "WatchReport",
    "WeightedLoader",
    "calibrate",
    "check_sizes",
    "predict",
    "read_sizes",
    "register_format",
    "sizes_of",
]


# Attached here, because planning does not import the views of a plan.
Plan._repr_html_ = notebook_view  # type: ignore[attr-defined]
del notebook_view

# Pickles then name these by their public path, and outlive any move of their files.
for _public in (Calibration, Chunks, LearntCost, Plan, PlanError, Stats):
    _public.__module__ = __name__

# The module of each name that is imported only at its first use, since it may load torch.
_IMPORTED_LATE = {
    "calibrate": "calibration",
    "DistributedBatchSampler": "sampler",
    "Stream": "streaming",
    "predict": "inference",
    "BatchInfo": "loader",
    "Predictions": "inference",
    "WeightedLoader": "loader",
    "Watch": "watching",
    "WatchReport": "watching",
}


def __getattr__(name: str) -> Any:
    """Import a subpackage, or a name of `_IMPORTED_LATE`, at its first use."""
    if name in ("integrations", "padding"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _IMPORTED_LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    needs_torch = name in ("calibrate", "Watch", "WatchReport", "WeightedLoader")
    if needs_torch and importlib.util.find_spec("torch") is None:
        raise ImportError(f"{name} needs PyTorch: pip install torch. The sampler works without it.")
    return getattr(importlib.import_module(f".{_IMPORTED_LATE[name]}", __name__), name)
