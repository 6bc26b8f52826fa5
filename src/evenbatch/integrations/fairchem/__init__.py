"""fairchem, with drop-ins for its batch samplers: change the `_target_` in the Hydra config.

Making one of the `_samplers` also steps into fairchem's units: `_starting` gives them our loader
and its position, and `_units` weights their losses.
"""

from ._samplers import BalancedBatchSampler, MaxAtomDistributedBatchSampler

__all__ = ["BalancedBatchSampler", "MaxAtomDistributedBatchSampler"]
