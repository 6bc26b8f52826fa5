"""lhotse, whose datasets take a whole `CutSet` at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..sampler import DistributedBatchSampler
from ..sizes import frames
from ..support import PlanError, attributes_of, need

__all__ = ["CutSampler"]

_SOURCES = {"cuts", "iterator", "source"}


class CutSampler(DistributedBatchSampler):
    """In place of lhotse's samplers, for `DataLoader(dataset, sampler=..., batch_size=None)`.

    Each `CutSet` has its longest cut first. That is the order into which lhotse's datasets sort
    it, so the rows of a batch are in the order of `BatchInfo.indices`.

    Args:
        cuts: a `CutSet`. A lazy one is read into memory, without its audio.
        max_duration: the seconds in a batch, padding included. `max_total` counts frames of 10 ms.
        max_cuts: the most cuts in a batch. Without a cap, every batch has that many.
        **options: `DistributedBatchSampler`'s. `padded` is True by default.
    """

    def __init__(
        self,
        cuts: Iterable[Any],
        *,
        max_duration: float | None = None,
        max_cuts: int | None = None,
        **options: Any,
    ) -> None:
        if max_duration is not None:
            if "max_total" in options:
                raise PlanError("max_duration and max_total are the same cap. Give one of them.")
            options["max_total"] = int(frames(max_duration))
        if max_cuts is not None:
            name = "max_samples" if options.get("max_total") else "batch_size"
            if name in options:
                raise PlanError(f"max_cuts and {name} are the same limit. Give one of them.")
            options[name] = max_cuts
        if _is_endless(cuts):
            raise PlanError(
                "These cuts repeat without end, and a CutSampler reads them all first. Pass them "
                "without repeat() and call set_epoch, or batch them with evenbatch.Stream."
            )
        self.cuts = list(cuts)
        sizes = frames([cut.duration for cut in self.cuts])
        super().__init__(sizes, **{"padded": True, **options})
        self._cursor.arrange = self._longest_first

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._cursor.arrange = self._longest_first

    def __iter__(self) -> Iterator[Any]:
        cut_set = need("lhotse", "CutSampler", extra="").CutSet.from_cuts
        return (cut_set(self.cuts[index] for index in batch) for batch in super().__iter__())

    def _longest_first(self, batch: list[int]) -> list[int]:
        return sorted(batch, key=lambda index: -self.cuts[index].duration)


def _is_endless(cuts: Any) -> bool:
    """Return whether a lazy `CutSet` has `repeat()` or `infinite_mux` among its operations."""
    name = type(cuts).__name__
    if name == "LazyInfiniteApproximateMultiplexer":
        return True
    if name == "LazyRepeater" and cuts.times is None:
        return True
    # A `CutSet` holds its lazy operation, and that its source or a list of them.
    own = attributes_of(cuts)
    sources = own.get("iterators") or [own[name] for name in own.keys() & _SOURCES]
    endless = [_is_endless(part) for part in sources]
    # With `stop_early`, a multiplexer ends as soon as one of its sources does.
    return bool(endless) and (all if getattr(cuts, "stop_early", False) else any)(endless)
