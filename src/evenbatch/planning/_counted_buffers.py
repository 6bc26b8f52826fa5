"""Plan a stream under a fixed count: which samples of a window make which step, and which batch.

A loader worker only shuffles its buffer into lots. The steps are made where those lots meet.
"""

import numpy as np

from ._buffers import BufferPlan, BufferPlanner
from .base import (
    Batches,
    Ints,
    arange,
    derive,
    descending_within,
    hashed,
    offsets_of,
    owners_of,
    pinned,
    shuffled,
)
from .inputs import curve_rank
from .packing import Cut, Cutter, splitting


class CountPlanner(BufferPlanner):
    """Plans a stream under a fixed count. Samples are named by their column of `sizes`."""

    def plan(self, sizes: Ints, waited: int, key: int, is_last: bool) -> BufferPlan:
        """Return a buffer's samples in random lots, which no option changes. None waits."""
        count = sizes.shape[1]
        offsets = np.append(arange(0, count, pinned.LOT_SAMPLES), count)
        return BufferPlan(Batches(shuffled(count, key), offsets), 0 * offsets[1:], offsets[:0])

    def steps(self, sizes: Ints, measured: int, counts: Ints, key: int) -> Batches:
        """Return steps of these `counts`. Where they are sorted, the costliest comes first.

        They depend on no cap and no number of ranks, so a restart may change those. Only the first
        `measured` sizes count, since a calibration adds one.
        """
        steps = Batches(shuffled(sizes.shape[1], key), offsets_of(counts))
        if self.options.padded and not self.options.padded_per:  # those steps stay random
            lengths = sizes[:measured, steps.members]
            typical = np.maximum(lengths.mean(axis=1), 1)
            rank = lengths[0] if measured == 1 else curve_rank(lengths, typical)
            return steps._replace(members=steps.members[descending_within(0 * rank, rank)])
        if not self._has_peers:
            return steps
        # Other ranks sort their shares of these steps too, so heavy ones meet.
        bounds, _ = self._bounds(sizes)
        alone = bounds.cost if bounds.cost_entries is None else bounds.cost * bounds.cost_entries
        cost = steps.reduce(np.add, alone[steps.members])
        return splitting.by_cost(steps, cost, 0 * counts, 1)

    def cut(self, sizes: Ints, steps: Batches, key: int) -> Cut:
        """Cut each step into as many batches as the options or the cap need. No step is empty."""
        bounds, _ = self._bounds(sizes)
        options = self.options
        numbers = arange(len(steps.counts))
        if options.cuts_steps:
            cut = Cutter(bounds, 1).cut(steps.members, steps.counts, hashed(key, numbers))
            assert cut is not None  # only a floor can be missed
            positions, offsets = cut.batches
            return Cut(Batches(steps.members[positions], offsets), cut.turns)
        members, parts = steps.members, options.step_batches
        if options.padded_per:
            bounds.step_batches = parts
            cut = Cutter(bounds, 1).cut(members, steps.counts, hashed(key, numbers))
            assert cut is not None
            split = cut.batches
        elif options.padded:
            members = members[
                descending_within(owners_of(steps.counts), bounds.length_rank[members])
            ]
            split = splitting.split_padded(bounds.cost[members], steps.counts, parts, False, 1)
        else:
            split = splitting.split_sums(bounds.cost[members], steps.counts, parts, False)
        batches = split._replace(members=members[split.members])
        cost = bounds.costs(batches)
        places = splitting.into_places(cost, options, numbers, derive(key, "ranks"))
        return Cut(batches.take(places), np.full(len(numbers), options.accumulation_steps))
