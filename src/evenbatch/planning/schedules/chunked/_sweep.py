"""The schedule under `max_total` with chunks, where pools are small or a floor is tight.

1. Sweep once through the shuffled chunks with full batches, to learn how many they need.
2. Sweep again with slightly lower caps, which spread the samples over the plan's batches.

It packs a little less tightly than `ChunkCappedSchedule`, which calls a packer for each pool.
"""

import functools
from typing import NamedTuple

import numpy as np

from ...base import Batches, Ints, arange, ceil_div, derive, group, join, owners_of, pinned
from ...inputs import Problem, ProblemBounds
from ...packing import blended, packer_for, scales_of
from .._capped import filler_for
from .._listed import ListedEpoch
from .._schedule import NotFound
from . import _sweep_kernels as kernels
from ._readers import Readers, chunk_order, in_steps

_TRIAL_ORDERS = 3  # whose tight sweeps set the number of batches
_SPARE_BATCH_IN = 500  # one in this many batches is added, for orders that need more
_REPACKED_BATCHES = (2, 6, 24)  # at the end, to meet a floor there
_STEP_COUNTS = 5  # tried before giving up


def has_small_pools(problem: Problem) -> bool:
    """Return whether calling a packer for each pool would take longer than the packing."""
    chunks = problem.grouping.chunks
    assert chunks is not None
    pools = ceil_div(int(np.count_nonzero(chunks)), problem.options.in_memory or 1)
    few = pinned.FEW_DRAWN_POOLS if problem.draws else pinned.FEW_POOLS
    samples = min(len(problem.samples), problem.options.num_samples or len(problem.samples))
    return pools > few and samples < pools * pinned.LARGE_POOL


class ChunkSweepSchedule:
    """Packs each epoch in one sweep. With `steps`, it takes that many or raises `NotFound`."""

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        self._problem, self._bounds = problem, ProblemBounds(problem, pinned.POOL_NODES)
        options, samples = problem.options, int(problem.counts.sum())
        most = self._bounds.most_batches()
        self._drops = 0
        for tried in [steps] if steps else self._likely_steps():
            self._batches = min(tried * options.step_batches, samples)
            if options.remainder == "drop":
                self._drops = self._batches % options.step_batches
                self._batches -= self._drops
            self.steps = ceil_div(self._batches, options.step_batches)
            self.missing = self.steps * options.step_batches - self._batches
            if not 0 < self._batches <= most or (self.missing and options.remainder == "error"):
                break
            if first := self._laid_out(0):
                self._first = first
                return
        raise NotFound

    def epoch(self, number: int) -> ListedEpoch:
        return (self._laid_out(number) if number else None) or self._first

    def filler(self, epoch: int, step: int) -> Ints:
        return self._filler

    @functools.cached_property
    def _filler(self) -> Ints:
        return filler_for(self._bounds, self)

    def _likely_steps(self) -> list[int]:
        """Return rising step counts to try, from tight sweeps of a few orders of the chunks."""
        keys = [derive(self._problem.key(0), "trial", n) for n in range(_TRIAL_ORDERS)]
        readers = Readers.of(self._problem.options, _Order(self._bounds, 0, keys[0]).needs(None))
        counts = [_Order(self._bounds, 0, key).needs(readers) for key in keys]
        needed = 2 * max(counts) - min(counts) + max(counts) // _SPARE_BATCH_IN
        least = ceil_div(needed, self._problem.options.step_batches)
        extra = [((1 << n) - 1) * (least // _SPARE_BATCH_IN + 1) for n in range(_STEP_COUNTS)]
        return [least + more for more in extra]

    def _laid_out(self, number: int) -> ListedEpoch | None:
        """Return an epoch, or None if none of several orders of the chunks fits its batches."""
        readers = Readers.of(self._problem.options, self._batches)
        for attempt in range(2 * pinned.CHUNK_ORDERS):
            order = _Order(self._bounds, self._drops, derive(self._problem.key(number), attempt))
            if epoch := order.in_steps(readers):
                return epoch
        return None


class _Swept(NamedTuple):
    """The batches of a sweep, and the group in which each may change places."""

    batches: Batches
    groups: Ints


class _Order:
    """One order of the chunks, with what the kernel needs to know of each position in it."""

    def __init__(self, bounds: ProblemBounds, drops: int, key: int) -> None:
        problem = bounds.problem
        self._bounds, self._key = bounds, key
        self._order, self._ends = chunk_order(problem, drops, key)
        self._classes = classes = problem.samples.classes_of(self._order)
        self._load = bounds.load.take(classes, axis=0)
        self._volumes = bounds.share[classes] + 1  # even an empty sample is work left to do
        self._ranks = problem.length_rank[classes] if bounds.total.pads else self._volumes

    def needs(self, readers: Readers | None) -> int:
        """Return the fewest batches that a sweep makes, with readers of about these lengths."""
        return len(self._marks(readers)) - 1

    def in_steps(self, readers: Readers) -> ListedEpoch | None:
        """Return the epoch, or None if as many batches as `readers` has are not found."""
        bounds, problem, wanted = self._bounds, self._bounds.problem, len(readers.places)
        made, groups = self._swept(readers, self._marks(readers))
        if len(groups) < wanted or made.offsets[-1] < len(made.members):
            if not bounds.has_floor or not (mended := self._with_end_repacked(made, wanted)):
                return None
            made, kept = mended
            groups = np.append(groups[:kept], groups.max(initial=0) + 1 + arange(wanted - kept))
        if bounds.total.pads:
            made = Batches(self._blended(made, groups), made.offsets)
        period = len(groups) * (problem.options.in_memory or 1) // len(self._ends)
        priorities = readers.priorities(problem.options, period, True, self._key)
        return in_steps(problem, self._order, made, groups, readers, priorities)

    def _with_end_repacked(self, made: Batches, wanted: int) -> tuple[Batches, int] | None:
        """Pack the last few batches anew, whatever their chunks, or return None.

        Return all batches, and how many of them were kept.
        """
        for count in _REPACKED_BATCHES:
            if (kept := max(wanted - count, 0)) > len(made.counts):
                continue
            rest = made.members[made.offsets[kept] :]
            # not pinned: no case is known to leave nothing
            if not len(rest):
                continue
            packer = packer_for(self._bounds, self._classes[rest], self._key)
            if packing := packer.fit(packer.tight(wanted - kept), wanted - kept):
                return join([made.take(arange(kept)), group(rest[packer.order], *packing)]), kept
        return None

    def _blended(self, made: Batches, groups: Ints) -> Ints:
        """Return the members of padded batches, exchanged between neighbours of one group."""
        group_ends = made.offsets[np.searchsorted(groups, groups, side="right")]
        stops = group_ends[owners_of(made.counts)]
        return blended(
            made, self._load, derive(self._key, "blend"), self._bounds.widening, self._bounds, stops
        )

    def _marks(self, readers: Readers | None) -> Ints:
        """Return the volume that is left before each batch of a tight sweep, and after the last.

        That last mark is negative, by what the last batch lacks of the mean.
        """
        tight = self._swept(readers, np.empty(0, np.int64)).batches
        volumes = tight.reduce(np.add, self._volumes[tight.members])
        lacking = max(int(volumes[:-1].sum()) // max(len(volumes) - 1, 1) - int(volumes[-1]), 0)
        return np.append(np.cumsum(volumes[::-1])[::-1], -lacking)

    def _swept(self, readers: Readers | None, marks: Ints) -> _Swept:
        """Sweep once, at the pace of `marks`. Without any, heed no floor and fill every batch."""
        caps, options = self._bounds.caps, self._bounds.problem.options
        lengths = np.ones(1, np.int64) if readers is None else readers.counts[readers.counts > 0]
        reader_ends, floors = np.cumsum(lengths), self._bounds.floors
        if not len(marks):
            reader_ends[-1], floors = max(reader_ends[-1], len(self._order)), np.zeros_like(caps)
        items = arange(len(self._order))
        offsets, groups = np.zeros((2, reader_ends[-1] + 1), np.int64)
        batches = kernels.sweep(
            items,
            self._load.ravel(),
            self._ranks,
            self._volumes,
            self._ends,
            reader_ends,
            np.concatenate([caps, floors, scales_of(caps), caps, caps]),
            marks,
            offsets,
            groups,
            options.total.pads,
            min(options.in_memory or 1, len(self._ends)),
            self._volumes.sum() // lengths.sum(),
            derive(self._key, "sweep"),
        )
        return _Swept(Batches(items, offsets[: batches + 1]), groups[:batches])
