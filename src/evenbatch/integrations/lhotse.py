"""lhotse, whose datasets take a whole `CutSet` at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..sampler import DistributedBatchSampler, cursor_of
from ..sizes import frames
from ..support import PlanError, need

__all__ = ["CutSampler"]


class CutSampler(DistributedBatchSampler):
    """In place of lhotse's samplers, for `DataLoader(dataset, sampler=..., batch_size=None)`.

    Each `CutSet` has its longest cut first. That is the order into which lhotse's datasets sort
    it, so the rows of a batch are in the order of `BatchInfo.indices`.

    Args:
        cuts: a `CutSet`. A lazy one is read into memory, without its audio.
        max_duration: the seconds in a batch, padding included. `max_total` counts frames of 10 ms.
        **options: `DistributedBatchSampler`'s. `padded` is True by default.
    """

    def __init__(
        self, cuts: Iterable[Any], *, max_duration: float | None = None, **options: Any
    ) -> None:
        if max_duration is not None:
            if "max_total" in options:
                raise PlanError("max_duration and max_total are the same cap. Give one of them.")
            options["max_total"] = int(frames(max_duration))
        self.cuts = list(cuts)
        sizes = frames([cut.duration for cut in self.cuts])
        super().__init__(sizes, **{"padded": True, **options})
        cursor_of(self).arrange = self._longest_first

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        cursor_of(self).arrange = self._longest_first

    def __iter__(self) -> Iterator[Any]:
        cut_set = need("lhotse", "CutSampler", extra="").CutSet.from_cuts
        return (cut_set(self.cuts[index] for index in batch) for batch in super().__iter__())

    def _longest_first(self, batch: list[int]) -> list[int]:
        return sorted(batch, key=lambda index: -self.cuts[index].duration)
