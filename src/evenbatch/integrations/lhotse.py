"""A sampler for lhotse, whose datasets take a whole `CutSet` in place of an index.

A sample is one cut: a stretch of a recording. Its size is its length in frames of 10 ms.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ..sampler import DistributedBatchSampler
from ..sizes import frames
from ..support import PlanError, attributes_of, need

__all__ = ["CutSampler"]

# The attributes under which a `CutSet` holds its lazy operation, and such an operation its input.
_INPUT_ATTRIBUTES = {"cuts", "iterator", "source"}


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
            # Beside a cap on the duration this is an upper limit, and without one a fixed count.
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
        options.setdefault("padded", True)
        super().__init__(sizes, **options)
        # The cursor serves the batches, and passes the indices of each through `arrange`.
        self._cursor.arrange = self._longest_first

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._cursor.arrange = self._longest_first

    def __iter__(self) -> Iterator[Any]:
        cut_set = need("lhotse", "CutSampler", extra="").CutSet.from_cuts
        return (cut_set(self.cuts[index] for index in batch) for batch in super().__iter__())

    def _longest_first(self, batch: list[int]) -> list[int]:
        """Return a batch's indices in the order in which lhotse's datasets sort its cuts."""
        return sorted(batch, key=lambda index: -self.cuts[index].duration)


def _is_endless(cuts: Any) -> bool:
    """Return whether a lazy `CutSet` never ends, because of a `repeat()` or an `infinite_mux`.

    Such a set is a tree of operations, each of which holds its inputs. `cuts` is any node of it.
    """
    name = type(cuts).__name__
    if name == "LazyInfiniteApproximateMultiplexer":
        return True
    if name == "LazyRepeater" and cuts.times is None:
        return True
    attributes = attributes_of(cuts)
    inputs = attributes.get("iterators")  # of an operation that joins several
    if not inputs:
        inputs = [attributes[name] for name in attributes.keys() & _INPUT_ATTRIBUTES]
    if not inputs:
        return False
    if getattr(cuts, "stop_early", False):  # a multiplexer that ends as soon as one input does
        return all(map(_is_endless, inputs))
    return any(map(_is_endless, inputs))
