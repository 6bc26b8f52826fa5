"""Samples, cost and options together: what every way of planning starts from."""

import copy
import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np

from ...support import PlanError
from ..base import Batches, Ints, derive, in_blocks, owners_of, pinned, ranges
from ._conflicts import Request
from ._cost import Cost
from ._entries import (
    entries_in,
    lengths_of_entry,
    rounded_lengths,
    totals_alone,
)
from ._grouping import Grouping
from ._lengths import LengthOrder
from ._options import Options, bound_words
from ._samples import Samples
from ._shapes import Shapes
from ._sorting import split_by
from ._tables import ClassTables


class BatchTotals(NamedTuple):
    """What some batches hold, batch by batch along the last axis."""

    counts: Ints
    totals: Ints  # a row for each size
    padded: Ints  # entries × longest, a row for each size
    cost: Ints
    unpadded: Ints  # the part of `padded` that is no padding

    def take(self, which: Ints) -> "BatchTotals":
        return BatchTotals(*(field[..., which] for field in self))


class Problem(ClassTables):
    """All inputs of a plan, checked against each other, and the smaller problems made from them.

    Attributes:
        request: what the user asked for. A problem that is made from another keeps it.
        banded: for a problem from `loosened`, whether a class shares its band with another.
        is_trial: its batches are only counted, so they need not be mixed or evened out.
    """

    banded: Ints | None = None
    is_trial = False
    _of_draws = False
    _whole_size = 0  # of the problem that this is a part of

    def __init__(
        self,
        samples: Samples,
        options: Options,
        cost: Any,
        grouping: Grouping,
        salt: tuple[int, ...] = (),
        means: Ints | None = None,
    ) -> None:
        """Check the samples against the caps.

        Args:
            cost: None, the name of a size, a function, or a `Cost`.
            salt: makes the random choices differ from those of other problems with this seed.
            means: the mean of each size, if `length_rank` is not to go by that of `samples`.
        """
        super().__init__(samples, options, cost, grouping, means)
        self._salt = salt
        has_parts = grouping.groups is not None or bool(options.one_source_per_batch)
        self.request = Request(options, has_parts)
        if (options.oversize == "error" and self.over.any()) or not self.counts.any():
            raise PlanError(self._oversize_words())

    @property
    def draws(self) -> bool:
        """Whether epochs draw from the samples, rather than take each once."""
        drawing = self.options.num_samples or self.options.one_source_per_batch
        return bool(drawing) or self.grouping.weights is not None

    @property
    def is_drawn(self) -> bool:
        """Whether these samples are one epoch's draws, or some of those."""
        return self.draws or self._of_draws

    @property
    def widening(self) -> float:
        """The share by which a padded batch may widen, to trade samples with its neighbours."""
        return pinned.SEVERAL_WIDENING if self.has_several_lengths else pinned.MAX_EXTRA_PADDING

    @property
    def is_large(self) -> bool:
        """Whether it is, or is part of, a plan that takes the quicker ways of algorithm 2."""
        samples = max(self._whole_size, len(self.samples))
        return self.options.features.hurries_large_plans and samples >= pinned.LARGE_PLAN

    @property
    def tile_items(self) -> int:
        return pinned.PART_TILE_ITEMS if self.is_large and self._whole_size else pinned.TILE_ITEMS

    def key(self, epoch: int) -> int:
        return derive(self.options.seed, epoch, *self._salt)

    def with_options(self, options: Options) -> "Problem":
        if options == self.options:
            return self
        cost = None if self.default_cost else self.given_cost
        return Problem(self.samples, options, cost, self.grouping)

    def subset(self, ascending: Ints, salt: int, own_means: bool = False) -> "Problem":
        """The problem of these samples, which may repeat, with random choices of its own.

        With `own_means`, several padded sizes are compared by their means among these samples.
        """
        samples, grouping = self.samples.subset(ascending), self.grouping.subset(ascending)
        means = None if own_means else self.means
        problem = Problem(samples, self.options, Cost(self.cost), grouping, (salt,), means)
        problem.shapes, problem.request = self.shapes, self.request
        problem._of_draws = self.is_drawn
        problem._whole_size = self._whole_size or len(self.samples)
        return problem

    def as_trial(self) -> "Problem":
        """The same problem, for a schedule that has the same counts and is never served."""
        problem = copy.copy(self)
        problem.is_trial = True
        return problem

    def before_cutting(self) -> "Problem":
        """Return the problem whose steps are then cut. Skipped samples stay skipped."""
        options = self.options.before_cutting()
        # Steps that are filled are balanced only afterwards, so that they stay random.
        cost = self.options.padded_per if self.options.fills_steps else Cost(self.cost)
        problem = Problem(self.samples, options, cost, self.grouping, self._salt)
        problem.counts, problem.request = self.counts, self.request
        return problem

    def row_by_row(self) -> "Problem":
        """The same samples and cost, with each row as a batch."""
        options = self.options.row_by_row()
        problem = Problem(self.samples, options, Cost(self.cost), self.grouping, self._salt)
        problem.shapes, problem.request = self.shapes, self.request
        return problem

    def loosened(self) -> "Problem | None":
        """With nearly equal lengths rounded up to one, if that mixes better within the budget."""
        if (found := LengthOrder(self).bands) is None:
            return None
        ascending, starts, band = found
        problem = copy.copy(self)
        problem.lengths = np.maximum.reduceat(self.lengths[:, ascending], starts, axis=1)[:, band]
        if self.entries is not None and self.options.padded_per:
            problem.lengths[self.samples.names.index(self.options.padded_per)] = self.entries
        problem.length_rank = band
        problem.banded = np.diff(starts, append=len(band))[band] > 1
        return problem

    def apart(self, ascending: Ints) -> list[Ints]:
        """These samples in the parts that never share a step, of which some may be empty."""
        sources, groups = self.grouping.sources, self.labels
        parts = [ascending]
        if self.options.one_source_per_batch and sources is not None:
            parts = np.split(ascending, np.searchsorted(ascending, np.cumsum(sources)))
        if groups is None:
            return parts
        return [part.take(piece) for part in parts for piece in split_by(groups.take(part))]

    def scheduled_apart(self) -> list[Ints]:
        """`apart` for all samples that are not skipped, in a problem that draws none."""
        samples, wanted = self.samples, self.counts > 0
        if self.labels is not None and self.counts.sum() == len(samples):
            return split_by(self.labels)
        is_in = in_blocks(len(samples), 1, lambda at: wanted[samples.classes_of(at)])
        return self.apart(np.flatnonzero(is_in))

    def merged(self, firsts: Ints) -> "Problem":
        """The classes from each of `firsts` on as one class, of their largest sizes and cost."""
        cost = Cost(np.maximum.reduceat(self.cost, firsts))
        return Problem(self.samples.merged(firsts), self.options, cost, self.grouping, self._salt)

    def skipped(self) -> Ints:
        """The samples that `oversize` leaves out."""
        counts = self.samples.counts - self.counts
        return (
            self.samples.deal(owners_of(counts), ranges(0 * counts, counts), 0)
            if counts.any()
            else counts[:0]
        )

    def all_but(self, left_out: Ints) -> Ints:
        """The samples in each class, less these."""
        missing = np.bincount(self.samples.classes_of(left_out), minlength=len(self.counts))
        counts: Ints = self.samples.counts - missing
        return counts

    def totals_of(self, batches: Batches) -> BatchTotals:
        """Of batches whose members are classes."""
        classes, counts = batches.members, batches.counts
        names, options = self.samples.names, self.options
        sizes = self.samples.sizes.take(classes, axis=1)
        entries = entries_in(sizes, names, options)
        totals = batches.reduce(np.add, sizes)
        longest = rounded_lengths(batches.reduce(np.maximum, sizes), names, options)
        cost = options.total.of(batches, self.cost[classes], entries)
        if (held := entries_in(totals, names, options)) is None:
            return BatchTotals(counts, totals, counts * longest, cost, totals)
        padded = held * lengths_of_entry(longest, names, options)
        unpadded = batches.reduce(np.add, totals_alone(sizes, names, options))
        return BatchTotals(counts, totals, padded, cost, unpadded)

    def totals_of_samples(self, batches: Batches) -> BatchTotals:
        return self.totals_of(Batches(self.samples.classes_of(batches.members), batches.offsets))

    @functools.cached_property
    def shapes(self) -> Shapes | None:
        return Shapes(self) if self.options.shapes else None

    @functools.cached_property
    def labels(self) -> Ints | None:
        """A number for each sample, if only equal ones may share a step: by group and by width."""
        groups, shapes = self.grouping.groups, self.shapes
        if shapes is None or shapes.budget:
            return groups
        by_class, kinds = shapes.number_of(self.lengths[shapes.row]), len(shapes.widths)

        def label(at: slice) -> Ints:
            group = 0 if groups is None else groups[at].astype(np.int64)
            result: Ints = by_class[self.samples.classes_of(at)] + kinds * group
            return result

        top = kinds * (1 if groups is None else int(groups.max()) + 1)
        return in_blocks(len(self.samples), top, label)

    @functools.cached_property
    def grouping_digest(self) -> str:
        return self.grouping.digest()

    @functools.cached_property
    def cost_digest(self) -> str:
        if self.given_cost.digest:
            return self.given_cost.digest
        # The cost is a function of the sizes unless it came as an array, so the table says all.
        if self.samples.cost is None:
            return hashlib.sha256(self.cost.astype("<i8").tobytes()).hexdigest()[:32]
        return self.samples.digest_of(self.cost[None], "cost")

    @functools.cached_property
    def length_rank(self) -> Ints:
        """A number for each class. Samples are sorted by it, so that like lengths share a batch."""
        options, lengths = self.options, LengthOrder(self)
        # A plain cap takes its bands from `loosened`, which gives every epoch the same step count.
        searched = options.step_samples or options.in_memory or options.min_total
        if searched and options.extra_padding and lengths.bands:
            return lengths.bands.band
        return lengths.rank

    def smallest_sample(self, allowed: Ints | bool = True) -> Ints:
        """A batch of the cheapest sample of the `allowed` classes, not empty if that can be had."""
        allowed = (self.counts > 0) & allowed
        for preferred in (~self.over, (self.samples.sizes > 0).all(axis=0)):
            if (allowed & preferred).any():
                allowed = allowed & preferred
        cost = self.cost_alone
        cheapest = allowed & (cost == cost[allowed].min())
        return np.array([self.samples.first_of(cheapest)], np.int64)

    def _oversize_words(self) -> str:
        samples = self.samples
        rows = dict(zip(samples.names, self.totals_alone, strict=True))
        name, cap = next(
            (name, cap)
            for name, cap in (self.options.max_total or {}).items()
            if int(rows[name].max()) > cap
        )
        largest = int(rows[name].max())
        rounded = " once padded" if self.options.pad_to_multiple_of > 1 else ""
        if self.options.padded_per not in (None, name):
            rounded += f" ({self.options.padded_per} × {name})"
        ways = ("alone",) if self.over.all() else ("alone", "skip")
        advice = self.request.advice("oversize", *ways)
        return (
            f"{samples.counts[rows[name] > cap].sum():,} of {len(samples):,} samples exceed "
            f"{bound_words('max_total', name, cap)}; the largest is sample "
            f"{samples.first_of(rows[name] == largest)}, of size {largest}{rounded}. "
            f"Raise the cap to {largest}{f', or pass {advice}' if advice else ''}."
        )
