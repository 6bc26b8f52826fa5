"""`evenbatch.integrations.graphnet`, under its first name."""

from ..integrations.graphnet import (
    LenMatchBatchSampler,
    RandomChunkSampler,
    _BatchSize,  # noqa: F401  (pickles name it)
)

__all__ = ["LenMatchBatchSampler", "RandomChunkSampler"]
