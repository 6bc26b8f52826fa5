"""Full, even, fresh batches for samples that differ in size.

Only the names exported here are public. Importing this package loads neither torch nor Numba.
"""

from typing import TYPE_CHECKING, Any

from ._errors import PlanError
from .planning._plan import Plan
from .planning._stats import Stats
from .sizes._read import read_sizes

if TYPE_CHECKING:
    from .sampler import DistributedBatchSampler

__version__ = "0.1.0"
__all__ = ["DistributedBatchSampler", "Plan", "PlanError", "Stats", "read_sizes"]


def __getattr__(name: str) -> Any:
    if name == "DistributedBatchSampler":
        from .sampler import DistributedBatchSampler

        return DistributedBatchSampler
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
