"""Turn what each batch of a step holds into that batch's share of the step.

A loss that is a mean over labels must weigh each batch by its labels. Only the collated batches
show how many those are, so they are counted where the batches are: on the device. Nothing here
reads a value back, which would make the step wait for that device.

A *unit* is a thing that is counted, such as labels. A *filler* is a batch of loss weight 0 that
only keeps the ranks in step.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, device


class StepShares(NamedTuple):
    """How a step's units are spread over this rank's batches.

    Attributes:
        shares: a row for each batch, and a column for each unit. Over all ranks a column adds up
            to 1, or to 0 if the step has none of that unit.
        totals: how many of each unit the step has, over all ranks.
    """

    shares: "Tensor"
    totals: "Tensor"


def shares_of_step(
    counts: "Sequence[Sequence[Tensor | float]]",
    on_device: "device",
    sum_over_ranks: "Callable[[Tensor], Tensor]",
) -> StepShares:
    """Return each batch's share of each unit. All ranks must call this, for one collective.

    Args:
        counts: for each of this rank's batches, how many of each unit it holds. A filler holds 0.
        on_device: where the result is to be.
        sum_over_ranks: adds a tensor up over the data-parallel ranks.
    """
    import torch  # a sampler works without it

    # Other devices, such as Apple's, may have no 64-bit floats.
    dtype = torch.float64 if on_device.type in ("cpu", "cuda") else torch.float32

    def as_scalar(count: "Tensor | float") -> "Tensor":
        """Return a count as a tensor without axes, on the device."""
        if isinstance(count, torch.Tensor):
            return count.to(on_device, dtype)
        # Unlike `torch.tensor`, this copies nothing from the host, and so does not wait.
        return torch.full((), count, dtype=dtype, device=on_device)

    table = torch.stack([as_scalar(count) for row in counts for count in row]).view(len(counts), -1)
    totals = sum_over_ranks(table.sum(dim=0))
    # A unit of which the step has none divides by 0. Its shares become 0.
    return StepShares((table / totals).nan_to_num(nan=0, posinf=0, neginf=0), totals)
