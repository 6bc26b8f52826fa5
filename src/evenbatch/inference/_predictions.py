"""Collect a model's outputs from all ranks, sample by sample."""

import collections
from collections.abc import Sequence
from typing import Any

from ..serving import BatchInfo, Coverage, coverage_of
from ..support import PlanError, gathered, own_rank
from ._cutting import BatchOutputs, Cutter, kept


class Predictions:
    """Collects outputs on each rank, and gives all of them back by sample, in dataset order.

    A metric of the result is the same on any number of ranks.
    """

    def __init__(self) -> None:
        self._batches: collections.deque[BatchOutputs] = collections.deque()
        self._outputs: dict[int, Any] = {}  # of this rank's batches that have been cut
        self._passes: set[Coverage] = set()
        self._cutter = Cutter()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Predictions.__init__(self)  # an older pickle has only the batches, as a list
        vars(self).update(state, _batches=collections.deque(state["_batches"]))

    def add(
        self,
        info: BatchInfo,
        outputs: Any,
        *,
        order: Sequence[int] | None = None,
        sizes: Sequence[int] | None = None,
        mask: Any = None,
        by: Any = None,
    ) -> None:
        """Keep a copy of a batch's outputs on the CPU. Those of a filler are ignored.

        Args:
            info: that came with the batch.
            outputs: a tensor, array or list with an entry for each sample, or for each atom or
                token of all samples end to end; or a dict or tuple of such.
            order: the samples' indices in the order of `outputs`, if the collate function sorts.
            sizes: the entries of each sample, in that order, if they are not the plan's sizes.
            mask: for padded outputs: true at the positions to keep, such as `attention_mask`.
            by: what the outputs have an entry for, where their lengths may not tell: "samples", or
                the name of a size, such as "atoms". A size without a name is called "size", and the
                argument above "sizes". For a dict or tuple of outputs, it may be one too.
        """
        indices = list(info.indices) if order is None else [int(index) for index in order]
        if sorted(indices) != sorted(info.indices):
            raise PlanError("order must hold the dataset indices of info.indices, rearranged.")
        at = {index: position for position, index in enumerate(info.indices)}
        by_name = {name: [own[at[i]] for i in indices] for name, own in info.sizes.items()}
        if sizes is not None:
            by_name = {"sizes": [int(size) for size in sizes]}
        batch = kept(BatchOutputs(indices, by_name, mask, outputs, by))
        if coverage := coverage_of(info):
            self._passes.add(coverage)
        if not info.filler:
            self._batches.append(batch)

    def gather(self, process_group: Any = None, *, partial: bool = False) -> list[Any]:
        """Return a list whose entry `i` is sample `i`'s output, or None if it was left out.

        Call it on every rank.

        Args:
            process_group: the ranks whose outputs are joined. By default, all.
            partial: only a part of the pass was meant to be added.

        Raises:
            PlanError: without `partial`, if samples are missing that the options do not leave
                out. The outputs are kept for another call.
        """
        # Whole batches travel, since many small tensors are slow to pickle.
        ranks = gathered((self._batches, self._outputs, self._passes), process_group)
        self._batches, self._outputs, _ = ranks[own_rank(process_group)]
        for batches, _, _ in ranks:
            for batch in batches:
                self._cutter.see(batch)
        merged: dict[int, Any] = {}
        for batches, outputs, _ in ranks:
            while batches:  # each is let go once it is cut, or memory would hold all twice
                outputs.update(zip(batches[0].indices, self._cutter.cut(batches[0]), strict=True))
                batches.popleft()
            merged |= outputs
        passes = [coverage for _, _, of_rank in ranks for coverage in of_rank]
        length = max([max(merged, default=-1) + 1, *(coverage.length for coverage in passes)])
        if passes and not partial:
            _refuse_missing(passes, length, len(merged))
        return [*map(merged.get, range(length))]


def _refuse_missing(passes: list[Coverage], length: int, added: int) -> None:
    """Raise `PlanError` unless all samples were added that the options do not leave out."""
    has_end = any(coverage.is_finished for coverage in passes)
    has_start = not all(coverage.is_resumed for coverage in passes)
    skipped = [coverage.skipped for coverage in passes if coverage.skipped is not None]
    if skipped:
        missing = length - added - max(skipped)
        if missing <= 0:
            return
        fact = f"{missing:,} of {length:,} samples were never added"
    elif has_start and has_end:
        return
    else:
        fact = f"A part of the pass was never added, and {length - added:,} entries would be None"
    raise PlanError(
        f"{fact}. That happens if the loop stopped early, if it went on from a state in the middle "
        "of the pass, or if some ranks are not among those that gather. Run the whole pass, or "
        "call gather(partial=True) to get None for those samples, as in Lightning's sanity check."
    )


Predictions.__module__ = "evenbatch"  # its public path, which pickles then name
