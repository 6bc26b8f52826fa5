"""`Predictions`: collect a model's outputs from all ranks, sample by sample.

The user's own loop adds each batch's outputs. They stay whole until `gather`, which exchanges them
between the ranks and cuts them by sample with `_cutting`.

A *pass* is one iteration over the loader, and its `Coverage` says which samples it serves. Its
`team` is the processes that share the pass. A *filler* is a batch of loss weight 0 that only keeps
the ranks in step.
"""

import collections
from collections.abc import Sequence
from typing import Any

from ..serving import BatchInfo, Coverage, coverage_of
from ..support import MissingRanksError, PlanError, gathered, own_rank
from ._cutting import BatchOutputs, Cutter, checked_copy


class Predictions:
    """Collects outputs on each rank, and gives all of them back by sample, in dataset order.

    A metric of the result is the same on any number of ranks.
    """

    def __init__(self) -> None:
        self._batches: collections.deque[BatchOutputs] = collections.deque()
        self._outputs: dict[int, Any] = {}  # by index, from this rank's batches that are cut
        self._passes: set[Coverage] = set()  # which samples each pass over the data serves
        self._cutter = Cutter()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. An older one has only the batches, as a list."""
        Predictions.__init__(self)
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
            info: the `BatchInfo` that came with the batch.
            outputs: a tensor, array or list with an entry for each sample, or for each atom or
                token of all samples end to end; or a dict or tuple of such.
            order: the samples' indices in the order of `outputs`, if the collate function sorts.
            sizes: the entries of each sample, in that order, if they are not the plan's sizes.
            mask: for padded outputs: true at the positions to keep, such as `attention_mask`.
            by: what the outputs have an entry for, where their lengths may not tell: "samples", or
                the name of a size, such as "atoms". A plan's only size is called "size" if it has
                no name, and "sizes" stands for the argument `sizes`. For a dict or tuple of
                outputs, `by` may be a dict or tuple of such names.
        """
        indices = list(info.indices) if order is None else [int(index) for index in order]
        if sorted(indices) != sorted(info.indices):
            raise PlanError("order must hold the dataset indices of info.indices, rearranged.")
        position_of = {index: position for position, index in enumerate(info.indices)}
        sizes_by_name = {
            name: [column[position_of[index]] for index in indices]
            for name, column in info.sizes.items()
        }
        if sizes is not None:
            sizes_by_name = {"sizes": [int(size) for size in sizes]}
        batch = checked_copy(BatchOutputs(indices, sizes_by_name, mask, outputs, by))
        if coverage := coverage_of(info):
            self._passes.add(coverage)
        if not info.filler:
            self._batches.append(batch)

    def gather(self, process_group: Any = None, *, partial: bool = False) -> list[Any]:
        """Return a list whose entry `i` is sample `i`'s output, or None if it was left out.

        Call it on every rank.

        Args:
            process_group: the ranks whose outputs are joined. By default, all. If several groups
                have an output for a sample, each rank gets that of its sampler's group.
            partial: only a part of the pass was meant to be added.

        Raises:
            PlanError: without `partial`, if samples are missing that the options do not leave
                out. The outputs are kept for another call.
        """
        # Whole batches travel, since many small tensors are slow to pickle. `ranks` gets a tuple
        # for each rank: its uncut batches, its outputs by index, and its passes.
        try:
            ranks = gathered((self._batches, self._outputs, self._passes), process_group)
        except MissingRanksError as error:
            advice = "If only some ranks predict, pass their process group to gather."
            raise MissingRanksError(f"{error} {advice}") from None
        # The exchange may return copies. Keep those, since they are what is cut below.
        self._batches, self._outputs, _ = ranks[own_rank(process_group)]
        # See all batches before cutting any, so that each is cut in a way that fits them all.
        for batches, _, _ in ranks:
            for batch in batches:
                self._cutter.see(batch)
        # Separate groups may have run different models on the same samples. The outputs of this
        # rank's own group are merged last, and so prevail.
        own_teams = {coverage.team for coverage in self._passes}
        ranks.sort(key=lambda rank: any(coverage.team in own_teams for coverage in rank[2]))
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
    """Raise `PlanError` if samples are missing that the options do not leave out.

    Args:
        passes: what the passes over the data were to serve, on all ranks.
        length: the number of samples in the dataset, as far as it is known.
        added: how many samples have an output.
    """
    # A stream, or a plan that draws or drops samples, may not say how many it leaves out. Then it
    # is enough that some pass began at the start, and that some pass reached the end.
    has_end = any(coverage.is_finished for coverage in passes)
    has_start = not all(coverage.is_resumed for coverage in passes)
    skipped = [coverage.skipped for coverage in passes if coverage.skipped is not None]
    if skipped:  # it is known how many samples are left out, so the missing ones can be counted
        missing = length - added - max(skipped)
        if missing <= 0:
            return
        problem = f"{missing:,} of {length:,} samples were never added"
    elif has_start and has_end:
        return
    else:
        problem = (
            f"A part of the pass was never added, and {length - added:,} entries would be None"
        )
    raise PlanError(
        f"{problem}. That happens if the loop stopped early, if it went on from a state in the "
        "middle of the pass, or if some ranks are not among those that gather. Run the whole pass, "
        "or call gather(partial=True) to get None for those samples, as in Lightning's sanity "
        "check."
    )


Predictions.__module__ = "evenbatch"  # its public path, which pickles then name
