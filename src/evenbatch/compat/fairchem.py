"""`evenbatch.integrations.fairchem`, under its first name."""

from ..integrations.fairchem import BalancedBatchSampler, MaxAtomDistributedBatchSampler

__all__ = ["BalancedBatchSampler", "MaxAtomDistributedBatchSampler"]
