"""A batch's part in its step. Nothing here reads a device, which would stall the step."""

from typing import Any, NamedTuple

import torch

from .._fillers import weighted_loss
from ._precision import at_least_float32


class Share(NamedTuple):
    """How to weight one batch's loss.

    Attributes:
        weight: a factor that is known beforehand. It is 0 for a filler.
        labels: what the loss is handed as `num_items_in_batch`.
        units, total: the batch's labels and the step's, where only the batches tell those.
    """

    weight: float
    labels: torch.Tensor | None = None
    units: torch.Tensor | None = None
    total: torch.Tensor | None = None

    def of(self, loss: torch.Tensor) -> Any:
        """Return the weighted loss."""
        if self.units is None or self.total is None or not self.weight:
            return weighted_loss(loss, self.weight)
        weighted = at_least_float32(loss) * self.units / self.total * self.weight
        return torch.where(self.units > 0, weighted, 0)  # a mean of no labels is NaN


def shares_by_count(
    counts: list[torch.Tensor], fillers: list[bool], replicas: int, accelerator: Any
) -> tuple[list[Share], torch.Tensor]:
    """Return each batch's share by its count of labels, and the count over all replicas."""
    is_real = [not is_filler for is_filler in fillers]
    own = torch.stack([n * real for n, real in zip(counts, is_real, strict=True)]).sum()
    # The processes of one replica hold the same batches, and count once.
    total = accelerator.gather(own.reshape(1)).sum() / (accelerator.num_processes // replicas)
    total = torch.where(total > 0, total, 1)
    pairs = zip(counts, is_real, strict=True)
    return [Share(replicas if real else 0, None, n, total) for n, real in pairs], total
