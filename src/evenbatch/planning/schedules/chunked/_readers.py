"""What every schedule over chunks shares.

A DataLoader hands a rank's batch `i` to worker `i % workers`, and each worker has its own cache.
So each worker of each rank is a *reader*, which reads its own stretch of the shuffled chunks, one
*pool* of `in_memory` chunks after another. Only one batch spans two pools, and it lists the
samples of the old one first.
"""

from typing import NamedTuple

import numpy as np

from ...base import (
    Batches,
    Ints,
    arange,
    derive,
    descending_within,
    hashed,
    in_blocks,
    on_threads,
    owners_of,
    permuted,
    ranges,
    shuffle_runs,
    shuffled,
    spans,
    stable_order,
    threads_for,
    union,
)
from ...inputs import Options, Problem
from .._listed import ListedEpoch

_LEVELS = 1 << 12  # of a priority, and of what breaks its ties
_TO_LEVEL = 63 - 12  # the shift from a hash to a level
_MATCHING_ROUNDS = 2


class Readers(NamedTuple):
    """`places` lists the epoch's batches reader by reader; `counts` says how many each has."""

    places: Ints
    counts: Ints

    @classmethod
    def of(cls, options: Options, batches: int) -> "Readers":
        """Return the readers of an epoch that has this many batches over all ranks."""
        workers = max(options.loader_workers or 0, 1)
        turn, rank = np.divmod(arange(batches), options.num_replicas)
        reader = rank * workers + turn % workers
        return cls(stable_order(reader), np.bincount(reader))

    def priorities(self, options: Options, period: int, last_peak: bool, key: int) -> Ints:
        """Give each batch a random priority that every rank computes alike for the same step.

        Each reader puts its costliest batches at its highest priorities, so heavy batches meet in
        one step. The priorities repeat every `period` batches, about a pool's, so that each pool
        has all of them wherever it starts. A reader begins with a top priority, and with
        `last_peak` ends with one, for the pools that are cut short there.
        """
        nth = ranges(np.zeros_like(self.counts), self.counts)
        turn = self.places // options.num_replicas
        phase = nth % min(max(period, 1), len(nth))
        pattern = hashed(
            derive(key, "pattern"), phase * _LEVELS + turn % (options.loader_workers or 1)
        )
        peak = (phase == 0) | (nth == np.repeat(self.counts - 1, self.counts)) & last_peak
        # With one rank there is nobody to keep in step with.
        coarse = np.where(peak, _LEVELS, pattern >> _TO_LEVEL) if options.num_replicas > 1 else 0
        priorities: Ints = coarse * _LEVELS + (hashed(derive(key, "ties"), turn) >> _TO_LEVEL)
        return priorities


def positions(count: int) -> Ints:
    """Return `range(count)` as int32 if that fits, to save memory, and else as int64."""
    return np.arange(count, dtype=np.int64 if count >> 31 else np.int32)


def chunk_order(problem: Problem, drops: int, key: int) -> tuple[Ints, Ints]:
    """Shuffle the chunks and each one's samples. Return the samples, and where chunks end.

    Skipped samples are left out, and so are `drops` random ones.
    """
    counts = problem.grouping.chunks
    assert counts is not None
    turn = shuffled(len(counts), derive(key, "chunks"))
    ends = np.cumsum(counts[turn])
    order = positions(int(ends[-1]))
    order += np.repeat((np.cumsum(counts)[turn] - ends).astype(order.dtype), counts[turn])
    shuffle_runs(order, ends, derive(key, "in"))
    if drops or problem.counts.sum() < len(order):
        classes_of, scheduled = problem.samples.classes_of, problem.counts > 0
        out = np.flatnonzero(in_blocks(len(order), 1, lambda at: ~scheduled[classes_of(order[at])]))
        # Pick among the samples that are still in, and turn those numbers into positions.
        nth = permuted(arange(drops), len(order) - len(out), derive(key, "drops"))
        out = union(out, nth + np.searchsorted(out - arange(len(out)), nth, side="right"))
        order, ends = np.delete(order, out), ends - np.searchsorted(out, ends)
    return order, union(ends[ends > 0])


def pool_ends(chunk_ends: Ints, reader_ends: Ints, in_memory: int) -> Ints:
    """Return where pools end, if each reader takes `in_memory` of its chunks at a time."""
    pieces = union(chunk_ends, reader_ends)
    counts = np.diff(np.searchsorted(pieces, reader_ends, side="right"), prepend=0)
    nth = ranges(np.ones_like(counts), counts)
    return union(pieces[nth % min(in_memory, len(pieces) + 1) == 0], reader_ends)


class ChunkEpoch(ListedEpoch):
    """An epoch whose batches are `made` of positions in `order`. Each rank looks up its own."""

    def __init__(self, problem: Problem, order: Ints, made: Batches, source: Ints) -> None:
        super().__init__(problem, Batches(order, made.offsets), source)
        self._positions = Batches(made.members, self._batches.offsets)

    def _taken(self, which: Ints) -> Batches:
        """Return the batches with these numbers. Each lists the samples of older chunks first."""
        taken, order = self._positions.take(which), self._batches.members
        batch = owners_of(taken.counts) * len(order)
        return Batches(order.take(np.sort(batch + taken.members) - batch), taken.offsets)


def in_steps(
    problem: Problem, order: Ints, made: Batches, groups: Ints, readers: Readers, priorities: Ints
) -> ChunkEpoch:
    """Return the epoch of the batches `made` reader by reader from positions in `order`.

    Batches of one group may change places, and do so to match the other ranks' costs.
    """
    cost = costs_of(problem, order, made)
    source = in_places(problem, cost, groups, readers, matched(groups, cost, priorities))
    return ChunkEpoch(problem, order, made, source)


def in_places(problem: Problem, cost: Ints, groups: Ints, readers: Readers, source: Ints) -> Ints:
    """Return the batch of each place, from a first choice for each of the readers' places."""
    ranks = problem.options.num_replicas
    turn, rank = np.divmod(readers.places, ranks)
    edges = np.searchsorted(rank, arange(ranks + 1))
    table = np.zeros((ranks + 1, turn.max() + 1), np.int64)
    table[rank, turn] = cost[source]
    # Then each rank in turn matches its costs to the highest that any other has in each step.
    for _ in range(_MATCHING_ROUNDS if ranks > 1 else 0):
        later, earlier = np.maximum.accumulate(table[::-1])[::-1], table[-1]
        for this in range(ranks):
            mine = slice(edges[this], edges[this + 1])
            others = np.maximum(earlier, later[this + 1])[turn[mine]]
            source[mine] = source[mine][matched(groups[mine], cost[source[mine]], others)]
            table[this, turn[mine]] = cost[source[mine]]
            earlier = np.maximum(earlier, table[this])
    by_place = np.empty_like(source)
    by_place[readers.places] = source
    return by_place


def costs_of(problem: Problem, order: Ints, made: Batches) -> Ints:
    """Return the cost of each batch of positions in `order`."""

    def of_span(span: tuple[int, int]) -> Ints:
        first, stop = span
        offsets = made.offsets[first : stop + 1]
        classes = problem.samples.classes_of(order.take(made.members[offsets[0] : offsets[-1]]))
        batches = Batches(classes, offsets - offsets[0])
        return problem.options.total.of(batches, problem.cost.take(classes))

    return np.concatenate(on_threads(of_span, spans(made.offsets), threads_for(len(order))))


def matched(groups: Ints, cost: Ints, priorities: Ints) -> Ints:
    """Return, for each place, the batch of its group whose cost ranks as its priority does."""
    source = np.empty(len(groups), np.int64)
    source[descending_within(groups, priorities)] = descending_within(groups, cost)
    return source
