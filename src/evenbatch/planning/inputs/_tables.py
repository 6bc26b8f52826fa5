"""Each class's lengths, cost and count under a plan's options.

A class is a set of samples with the same sizes and cost (see `_samples`). `_shapes` and `_lengths`
work from these tables, and `Problem` adds their results to them.
"""

import functools
from typing import Any

import numpy as np

from ..base import Ints, arange
from ._cost import Cost, class_costs
from ._entries import check_entries, entries_in, padded_lengths, rounded_lengths, totals_alone
from ._grouping import Grouping
from ._options import Options
from ._samples import Samples


class ClassTables:
    """Tables with one column for each class of `samples`.

    Args:
        cost: None, the name of a size, a function, or a `Cost`.
        means: the mean of each size, if lengths are not to be compared by that of `samples`.

    Attributes:
        lengths: the sizes as bounds count them, that is rounded up to `pad_to_multiple_of`.
        entries: each class's under `padded_per`. Otherwise None, and each sample is one.
        cost: what ranks are balanced on. Under `padded_per` it is that of one entry.
        over: whether a class is above a cap.
        counts: the samples to schedule, which leaves out those that `oversize` skips.
    """

    def __init__(
        self, samples: Samples, options: Options, cost: Any, grouping: Grouping, means: Ints | None
    ) -> None:
        self.samples, self.options, self.grouping = samples, options, grouping
        self._given_means = means
        self.lengths = rounded_lengths(samples.sizes, samples.names, options)
        self.entries = entries_in(samples.sizes, samples.names, options)
        check_entries(self.lengths, samples.names, options, options.num_samples or len(samples))

        if not isinstance(cost, Cost):
            cost = class_costs(cost, samples.names, self.lengths, options, len(samples))
        self.given_cost: Cost = cost
        self.default_cost = cost.default
        self.cost_overflowed = cost.wrapped is not None
        self.cost: Ints = cost.values
        if cost.wrapped is not None and not options.features.corrects_cost_overflow:
            self.cost = cost.wrapped

        self.over = np.zeros(len(samples.counts), np.bool_)
        self.counts = samples.counts
        alone = self.totals_alone
        for name, cap in (options.max_total or {}).items():
            is_over = alone[samples.names.index(name)] > min(cap, 1 << 62)
            self.over |= is_over
            if options.oversize_of(name) == "skip":
                self.counts = np.where(is_over, 0, self.counts)

    @property
    def totals_alone(self) -> Ints:
        """For each size and class, the total of a batch that holds only one such sample."""
        return totals_alone(self.lengths, self.samples.names, self.options)

    @property
    def padded_lengths(self) -> Ints:
        """The rows in which a padded batch's samples should be alike."""
        return padded_lengths(self.lengths, self.cost, self.samples.names, self.options)

    @property
    def has_several_lengths(self) -> bool:
        """Whether padded batches are grouped on several lengths at once."""
        if self.entries is not None:
            return len(self.padded_lengths) > 1
        padded_sizes = len(self.options.max_total or self.lengths)
        return self.options.features.groups_by_every_length and padded_sizes > 1

    @functools.cached_property
    def size_rank(self) -> Ints:
        """A number for each class that orders them from small to large."""
        if len(self.lengths) == 1:
            row: Ints = self.lengths[0]
            return row
        # A sample is as long as its largest share, of a cap or else of that size's mean.
        names, caps = self.samples.names, self.options.max_total
        scales = caps or dict(zip(names, self.means.tolist(), strict=True))
        shares = [self.lengths[names.index(name)] / scale for name, scale in scales.items()]
        ranks = np.empty(len(self.cost), np.int64)
        ranks[np.argsort(np.max(shares, axis=0), kind="stable")] = arange(len(ranks))
        return ranks

    @functools.cached_property
    def means(self) -> Ints:
        """A whole number just above the mean of each size, so never 0."""
        if self._given_means is not None:
            return self._given_means
        means: Ints = self.lengths @ self.samples.counts // len(self.samples) + 1
        return means

    @property
    def cost_alone(self) -> Ints:
        """For each class, the cost of a batch that holds only one such sample."""
        return self.cost if self.entries is None else self.cost * self.entries
