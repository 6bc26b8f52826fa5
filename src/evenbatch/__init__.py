"""Full, even, fresh batches for samples that differ in size.

Only the names exported here are public. Importing this package loads neither torch nor Numba.
"""

from typing import TYPE_CHECKING, Any

from ._errors import PlanError
from .planning._grouping import Chunks
from .planning._plan import Plan
from .planning._stats import Stats
from .sizes._dataset import check_sizes, sizes_of
from .sizes._read import read_sizes
from .sizes._registry import register_format

if TYPE_CHECKING:
    from .sampler import DistributedBatchSampler

__version__ = "0.1.0"
__all__ = [
    "Chunks",
    "DistributedBatchSampler",
    "Plan",
    "PlanError",
    "Stats",
    "check_sizes",
    "read_sizes",
    "register_format",
    "sizes_of",
]


def __getattr__(name: str) -> Any:
    if name == "DistributedBatchSampler":
        from .sampler import DistributedBatchSampler

        return DistributedBatchSampler
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
