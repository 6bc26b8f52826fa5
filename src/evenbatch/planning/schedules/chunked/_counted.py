"""The schedule under a fixed count, with chunks."""

import functools

import numpy as np

from ...base import (
    Batches,
    Ints,
    arange,
    derive,
    descending_within,
    offsets_of,
    on_threads,
    owners_of,
    pinned,
    ranges,
    shuffle_runs,
    spans,
    threads_for,
    union,
)
from ...inputs import Problem
from ...packing import blended, splitting
from .._counts import counted_filler, missing_in, step_counts
from .._listed import ListedEpoch
from ._readers import Readers, chunk_order, in_steps, pool_ends, positions


class ChunkCountedSchedule:
    """Gives each reader the next samples that it needs, since all counts are known in advance."""

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        self._problem, step_batches = problem, problem.options.step_batches
        held = step_counts(len(problem.samples), problem.options, problem.request, steps)[:, None]
        self.steps = len(held)
        self.missing = missing_in(int(held[-1, 0]), problem.options)
        # A step's batches take turns at the odd samples, except where some are missing.
        turned = (arange(step_batches) + arange(self.steps)[:, None]) % step_batches
        table = held // step_batches + (turned < held % step_batches)
        if self.missing:
            table[-1] = splitting.even_counts(held[-1], step_batches, problem.options.least_samples)
        counts = table.ravel()
        self._readers = Readers.of(problem.options, len(counts) - self.missing)
        self._offsets = offsets_of(counts[self._readers.places])

    def filler(self, epoch: int, step: int) -> Ints:
        return self._filler

    @functools.cached_property
    def _filler(self) -> Ints:
        return counted_filler(self._problem)

    def epoch(self, number: int) -> ListedEpoch:
        problem, offsets, key = self._problem, self._offsets, self._problem.key(number)
        order, chunk_ends = chunk_order(problem, len(problem.samples) - int(offsets[-1]), key)
        reader_ends = offsets[np.cumsum(self._readers.counts)]
        ends = pool_ends(chunk_ends, reader_ends, problem.options.in_memory or 1)
        made = Batches(shuffle_runs(positions(len(order)), ends, derive(key, "pools")), offsets)
        ends = union(ends, self._window_ends())

        first, last = (
            np.searchsorted(ends, at, side="right") for at in (offsets[:-1], offsets[1:] - 1)
        )
        period = _typical(np.diff(ends, prepend=0))
        # Readers that meet in a chunk sort it together: that pads less than sorting each share.
        shared = (
            problem.options.total.pads
            and problem.options.in_memory == 1
            and not problem.options.window
        )
        if shared:
            period = _typical(np.diff(chunk_ends, prepend=0))
        priorities = self._readers.priorities(
            problem.options, period * len(first) // len(order), not shared, key
        )
        if problem.options.total.pads:
            self._by_length(order, made, ends, chunk_ends if shared else ends, priorities, key)
        # A batch that spans pools keeps its place. The others trade with those of their count.
        groups = first * (made.counts.max() + 1) + made.counts
        groups = np.where(first == last, groups, groups.max() + 1 + arange(len(first)))
        return in_steps(problem, order, made, groups, self._readers, priorities)

    def _window_ends(self) -> Ints:
        """Return the positions in the readers' samples at which a window of steps ends."""
        options = self._problem.options
        window = self._readers.places // (
            options.step_batches * min(options.window or self.steps, self.steps)
        )
        ends: Ints = self._offsets[np.flatnonzero(np.diff(window)) + 1]
        return ends

    def _by_length(
        self, order: Ints, made: Batches, ends: Ints, sorted_ends: Ints, priorities: Ints, key: int
    ) -> None:
        """Give each pool's longest samples to its highest places, in place.

        A batch that spans two pools has one priority, so it gets like lengths from both.
        """
        problem, edges = self._problem, np.concatenate([[0], sorted_ends])
        all_cuts = union(made.offsets, ends)

        def sort(span: tuple[int, int]) -> None:
            first, stop = span
            start, end = edges[first], edges[stop]
            members = made.members[start:end]
            classes = problem.samples.classes_of(order.take(members))
            held = np.diff(edges[first : stop + 1])
            pool = owners_of(held)
            cuts = all_cuts[np.searchsorted(all_cuts, start) : np.searchsorted(all_cuts, end) + 1]
            batch = np.searchsorted(made.offsets, cuts[:-1], side="right") - 1
            pieces = descending_within(pool[cuts[:-1] - start], priorities[batch])
            counts = np.diff(cuts)[pieces]
            runs = Batches(
                descending_within(pool, problem.length_rank[classes]), offsets_of(counts)
            )
            load = np.ascontiguousarray(problem.lengths.take(classes, axis=1).T)
            stops = (sorted_ends[first:stop] - start).repeat(held)
            mixed = blended(runs, load, derive(key, "blend") ^ first, problem.widening, stops=stops)
            made.members[ranges(cuts[pieces], counts)] = members[mixed]

        on_threads(sort, spans(edges, pinned.SORTED_POOL_SAMPLES), threads_for(len(order)))


def _typical(lengths: Ints) -> int:
    """Return the length of the pool that the median sample is in."""
    ascending = np.sort(lengths)
    return int(ascending[np.searchsorted(np.cumsum(ascending), ascending.sum() // 2)])
