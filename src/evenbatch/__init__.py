"""Full, even, fresh batches for samples that differ in size.

Only the names exported here are public. Importing this package loads neither torch nor Numba.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from ._errors import PlanError
from .calibration._result import Calibration
from .planning._grouping import Chunks
from .planning._plan import Plan
from .planning._stats import Stats
from .report._notebook import notebook_view
from .sizes._dataset import check_sizes, sizes_of
from .sizes._read import read_sizes
from .sizes._registry import register_format

if TYPE_CHECKING:
    from .calibration._calibrate import calibrate
    from .loader import BatchInfo, Predictions, WeightedLoader
    from .sampler import DistributedBatchSampler

__version__ = "0.1.0"
__all__ = [
    "BatchInfo",
    "Calibration",
    "Chunks",
    "DistributedBatchSampler",
    "Plan",
    "PlanError",
    "Predictions",
    "Stats",
    "WeightedLoader",
    "calibrate",
    "check_sizes",
    "read_sizes",
    "register_format",
    "sizes_of",
]


# Attached here, because planning does not import the views of a plan.
Plan._repr_html_ = notebook_view  # type: ignore[attr-defined]
del notebook_view

_NEED_TORCH = {
    "calibrate": "calibration._calibrate",
    "DistributedBatchSampler": "sampler",
    "BatchInfo": "loader",
    "Predictions": "loader",
    "WeightedLoader": "loader",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "integrations"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("torch") is None:
        raise ImportError(f"{name} needs PyTorch: pip install torch. Plan works without it.")
    return getattr(importlib.import_module(f".{_NEED_TORCH[name]}", __name__), name)
