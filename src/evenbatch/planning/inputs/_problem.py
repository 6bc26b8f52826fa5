"""`Problem`: samples, cost and options together, from which every schedule starts.

Schedules also plan smaller problems that are made from it: a group, an epoch's draws, or the
samples that a restart left.
"""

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
    """The counts, totals and costs of some batches, which lie along the last axis."""

    counts: Ints
    totals: Ints  # a row for each size
    padded: Ints  # entries × longest, a row for each size
    cost: Ints
    unpadded: Ints  # the part of `padded` that is no padding

    def take(self, which: Ints) -> "BatchTotals":
        """Return the totals of the batches at these places."""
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
        """Whether this is, or is part of, a plan that is packed in quicker ways for its size."""
        samples = max(self._whole_size, len(self.samples))
        return self.options.features.hurries_large_plans and samples >= pinned.LARGE_PLAN

    @property
    def tile_items(self) -> int:
        """The fewest samples in a tile; see `packing/_tiling.py`."""
        return pinned.PART_TILE_ITEMS if self.is_large and self._whole_size else pinned.TILE_ITEMS

    def key(self, epoch: int) -> int:
        """Return the key from which all of an epoch's random choices are derived."""
        return derive(self.options.seed, epoch, *self._salt)

    def with_options(self, options: Options) -> "Problem":
        """Return the problem of the same samples under other options, or itself if equal."""
        if options == self.options:
            return self
        cost = None if self.default_cost else self.given_cost
        return Problem(self.samples, options, cost, self.grouping)

    def subset(self, ascending: Ints, salt: int, own_means: bool = False) -> "Problem":
        """Return the problem of these samples, which may repeat, with its own random choices.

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
        """Return the same problem, marked for a schedule that is only counted, never served."""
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
        """Return the problem in which each of a batch's `rows` is a batch of its own."""
        options = self.options.row_by_row()
        problem = Problem(self.samples, options, Cost(self.cost), self.grouping, self._salt)
        problem.shapes, problem.request = self.shapes, self.request
        return problem

    def loosened(self) -> "Problem | None":
        """Return the problem with each band's lengths rounded up to one, so that they mix.

        Return None if there are no bands; see `_bands`.
        """
        bands = LengthOrder(self).bands
        if bands is None:
            return None
        ascending, starts, band = bands
        problem = copy.copy(self)
        problem.lengths = np.maximum.reduceat(self.lengths[:, ascending], starts, axis=1)[:, band]
        if self.entries is not None and self.options.padded_per:
            problem.lengths[self.samples.names.index(self.options.padded_per)] = self.entries
        problem.length_rank = band
        problem.banded = np.diff(starts, append=len(band))[band] > 1
        return problem

    def apart(self, ascending: Ints) -> list[Ints]:
        """Split these samples into the parts that never share a step. Some may be empty."""
        sources, groups = self.grouping.sources, self.labels
        parts = [ascending]
        if self.options.one_source_per_batch and sources is not None:
            parts = np.split(ascending, np.searchsorted(ascending, np.cumsum(sources)))
        if groups is None:
            return parts
        return [part.take(piece) for part in parts for piece in split_by(groups.take(part))]

    def scheduled_apart(self) -> list[Ints]:
        """Return `apart` for all samples that are not skipped, in a problem without draws."""
        samples, wanted = self.samples, self.counts > 0
        if self.labels is not None and self.counts.sum() == len(samples):
            return split_by(self.labels)
        is_in = in_blocks(len(samples), 1, lambda at: wanted[samples.classes_of(at)])
        return self.apart(np.flatnonzero(is_in))

    def merged(self, firsts: Ints) -> "Problem":
        """Return the problem in which the classes from each of `firsts` to the next are one.

        A merged class has the largest sizes and cost of its members.
        """
        cost = Cost(np.maximum.reduceat(self.cost, firsts))
        return Problem(self.samples.merged(firsts), self.options, cost, self.grouping, self._salt)

    def skipped(self) -> Ints:
        """Return the indices of the samples that `oversize` leaves out."""
        counts = self.samples.counts - self.counts
        return (
            self.samples.deal(owners_of(counts), ranges(0 * counts, counts), 0)
            if counts.any()
            else counts[:0]
        )

    def all_but(self, left_out: Ints) -> Ints:
        """Return the number of samples in each class, not counting those in `left_out`."""
        missing = np.bincount(self.samples.classes_of(left_out), minlength=len(self.counts))
        counts: Ints = self.samples.counts - missing
        return counts

    def totals_of(self, batches: Batches) -> BatchTotals:
        """Return the totals of batches whose members are classes."""
        classes, counts = batches.members, batches.counts
        names, options = self.samples.names, self.options
        sizes = self.samples.sizes.take(classes, axis=1)
        entries = entries_in(sizes, names, options)
        totals = batches.reduce(np.add, sizes)
        longest = rounded_lengths(batches.reduce(np.maximum, sizes), names, options)
        cost = options.total.of(batches, self.cost[classes], entries)
        batch_entries = entries_in(totals, names, options)
        if batch_entries is None:
            return BatchTotals(counts, totals, counts * longest, cost, totals)
        padded = batch_entries * lengths_of_entry(longest, names, options)
        unpadded = batches.reduce(np.add, totals_alone(sizes, names, options))
        return BatchTotals(counts, totals, padded, cost, unpadded)

    def totals_of_samples(self, batches: Batches) -> BatchTotals:
        """Return the totals of batches whose members are indices of samples."""
        return self.totals_of(Batches(self.samples.classes_of(batches.members), batches.offsets))

    @functools.cached_property
    def shapes(self) -> Shapes | None:
        """The fixed shapes that batches are padded to, if the option `shapes` is set."""
        return Shapes(self) if self.options.shapes else None

    @functools.cached_property
    def labels(self) -> Ints | None:
        """A number for each sample, if only equal ones may share a step: by group and by width."""
        groups, shapes = self.grouping.groups, self.shapes
        if shapes is None or shapes.budget:
            return groups
        shape_of_class = shapes.number_of(self.lengths[shapes.row])
        num_shapes = len(shapes.widths)

        def label(at: slice) -> Ints:
            group = 0 if groups is None else groups[at].astype(np.int64)
            result: Ints = shape_of_class[self.samples.classes_of(at)] + num_shapes * group
            return result

        top = num_shapes * (1 if groups is None else int(groups.max()) + 1)
        return in_blocks(len(self.samples), top, label)

    @functools.cached_property
    def grouping_digest(self) -> str:
        return self.grouping.digest()

    @functools.cached_property
    def cost_digest(self) -> str:
        """A digest of every sample's cost, given the sizes."""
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
        """Return a batch of the cheapest sample of the `allowed` classes, as a filler.

        Where there is a choice, that sample is under the caps and has no size of 0.
        """
        allowed = (self.counts > 0) & allowed
        for preferred in (~self.over, (self.samples.sizes > 0).all(axis=0)):
            if (allowed & preferred).any():
                allowed = allowed & preferred
        cost = self.cost_alone
        cheapest = allowed & (cost == cost[allowed].min())
        return np.array([self.samples.first_of(cheapest)], np.int64)

    def _oversize_words(self) -> str:
        """Return the message for samples above a cap."""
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
