"""fairchem, with drop-ins for its batch samplers: change the `_target_` in the Hydra config.

Making one of the `_samplers` also wraps the methods of fairchem's units, which are the objects that
train and evaluate a model. `_starting` gives a unit our loader and its position, and `_units`
weights its losses. Both know a sampler only by its base class, in `_restartable`.
"""

from ._samplers import BalancedBatchSampler, MaxAtomDistributedBatchSampler

__all__ = ["BalancedBatchSampler", "MaxAtomDistributedBatchSampler"]
