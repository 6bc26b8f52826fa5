"""Plan a stream under a fixed count: which samples of a window make which step, and which batch.

A loader worker only shuffles its buffer into **lots**, small bundles of samples (`plan`). Where the
workers' lots meet, a **window** of several steps' samples is split into steps (`steps`), and each
step into batches (`cut`).

`sizes` has a row for each named size and a column for each sample. `bounds` is the table of their
lengths and costs, and a `key` is the seed of random choices.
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
        lots = Batches(shuffled(count, key), offsets)
        return BufferPlan(lots, cost=0 * offsets[1:], waiting=offsets[:0])

    def steps(self, sizes: Ints, measured: int, counts: Ints, key: int) -> Batches:
        """Split a window's samples into steps. Where those are sorted, the costliest comes first.

        The steps depend on no cap and no number of ranks, so a restart may change those.

        Args:
            measured: how many rows of `sizes` are real sizes. A calibration adds a last row of
                predicted memory, which must not decide the steps.
            counts: the number of samples in each step.
        """
        steps = Batches(shuffled(sizes.shape[1], key), offsets_of(counts))
        # Sort the window by length, so that a step pads little. `padded_per` keeps random steps.
        if self.options.padded and not self.options.padded_per:
            lengths = sizes[:measured, steps.members]
            typical = np.maximum(lengths.mean(axis=1), 1)
            # Several lengths are ordered along a space-filling curve through all of them.
            length = lengths[0] if measured == 1 else curve_rank(lengths, typical)
            longest_first = descending_within(0 * length, length)  # all in one group
            return steps._replace(members=steps.members[longest_first])
        if not self._has_peers:
            return steps
        # Other ranks sort their shares of these steps too, so heavy ones meet.
        bounds, _ = self._bounds(sizes)
        # Under `padded_per`, `cost` is that of one entry of a sample, such as an atom.
        alone = bounds.cost if bounds.cost_entries is None else bounds.cost * bounds.cost_entries
        cost = steps.reduce(np.add, alone[steps.members])
        return splitting.by_cost(steps, cost, window=0 * counts, step_batches=1)

    def cut(self, sizes: Ints, steps: Batches, key: int) -> Cut:
        """Cut each step into as many batches as the options or the cap need. No step is empty."""
        bounds, _ = self._bounds(sizes)
        options = self.options
        numbers = arange(len(steps.counts))
        if options.cuts_steps:  # there is a cap too, which decides the number of batches
            cut = Cutter(bounds, least=1).cut(steps.members, steps.counts, hashed(key, numbers))
            assert cut is not None  # None means that a floor was missed, and there is none
            positions, offsets = cut.batches
            return Cut(Batches(steps.members[positions], offsets), cut.turns)
        # Without a cap, each step is split into the same number of batches, of like cost.
        members, parts = steps.members, options.step_batches
        if options.padded_per:  # a batch costs its entries (such as atoms) × its costliest entry
            bounds.step_batches = parts
            cut = Cutter(bounds, least=1).cut(members, steps.counts, hashed(key, numbers))
            assert cut is not None
            split = cut.batches
        elif options.padded:  # sort each step by length first, so that its batches pad little
            members = members[
                descending_within(owners_of(steps.counts), bounds.length_rank[members])
            ]
            split = splitting.split_padded(
                bounds.cost[members], steps.counts, parts, equal=False, least=1
            )
        else:  # a batch costs the sum of its samples
            split = splitting.split_sums(bounds.cost[members], steps.counts, parts, equal=False)
        # `split` holds positions in `members`. Turn them into samples, and deal to the ranks.
        batches = split._replace(members=members[split.members])
        cost = bounds.costs(batches)
        places = splitting.into_places(cost, options, numbers, derive(key, "ranks"))
        return Cut(batches.take(places), np.full(len(numbers), options.accumulation_steps))
