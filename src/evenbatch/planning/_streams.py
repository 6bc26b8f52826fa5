"""What every schedule over chunks shares.

A DataLoader hands a rank's batch `i` to worker `i % workers`, and each worker has its own cache.
So each worker of each rank is a *stream*, which reads its own stretch of the shuffled chunks, one
*pool* of `in_memory` chunks after another. Only one batch spans two pools, and it lists the
samples of the old one first.
"""

from typing import NamedTuple

import numpy as np

from ._arrays import (
    Batches,
    Ints,
    arange,
    descending_within,
    in_blocks,
    offsets_of,
    owners_of,
    ranges,
    spans,
    stable_order,
    union,
)
from ._options import Options
from ._problem import Problem
from ._random import derive, hashed, permuted, shuffle_runs, shuffled


class Streams(NamedTuple):
    """`places` lists the epoch's batches stream by stream; `counts` says how many each has."""

    places: Ints
    counts: Ints

    @classmethod
    def of(cls, options: Options, batches: int) -> "Streams":
        workers = max(options.loader_workers or 0, 1)
        turn, rank = np.divmod(arange(batches), options.num_replicas)
        stream = rank * workers + turn % workers
        return cls(stable_order(stream), np.bincount(stream))

    def heights(self, options: Options, period: int, last_peak: bool, key: int) -> Ints:
        """How costly each batch should be, in a pattern that all ranks share.

        It repeats after about a pool's batches, so each pool meets every height once, wherever it
        starts. A stream begins with a peak, and with `last_peak` ends with one, for the pools that
        are cut short there.
        """
        nth = ranges(np.zeros_like(self.counts), self.counts)
        turn = self.places // options.num_replicas
        phase = nth % min(max(period, 1), len(nth))
        pattern = hashed(
            derive(key, "pattern"), phase * 4096 + turn % (options.loader_workers or 1)
        )
        peak = (phase == 0) | (nth == np.repeat(self.counts - 1, self.counts)) & last_peak
        # With one rank there is nobody to keep in step with.
        coarse = np.where(peak, 1 << 12, pattern >> 51) * (options.num_replicas > 1)
        heights: Ints = (coarse << 12) + (hashed(derive(key, "ties"), turn) >> 51)
        return heights


def positions(count: int) -> Ints:
    return np.arange(count, dtype=np.int64 if count >> 31 else np.int32)


def chunk_order(problem: Problem, drops: int, key: int) -> tuple[Ints, Ints]:
    """The scheduled samples less `drops` random ones, chunk by chunk, and where chunks end."""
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
        nth = permuted(arange(drops), len(order) - len(out), derive(key, "drops"))
        out = union(out, nth + np.searchsorted(out - arange(len(out)), nth, side="right"))
        order, ends = np.delete(order, out), ends - np.searchsorted(out, ends)
    return order, union(ends[ends > 0])


def in_steps(
    problem: Problem, order: Ints, made: Batches, groups: Ints, streams: Streams, heights: Ints
) -> Batches:
    """Lane by lane, the batches `made` stream by stream from positions in `order`.

    Batches of one group may change places, and do so to match the other ranks' costs. `made`
    is overwritten.
    """
    cost = _name_samples(problem, order, made)
    source = _matched(groups, cost, heights)

    ranks = problem.options.num_replicas
    turn, rank = np.divmod(streams.places, ranks)
    edges = np.searchsorted(rank, arange(ranks + 1))
    table = np.zeros((ranks + 1, turn.max() + 1), np.int64)
    table[rank, turn] = cost[source]
    for _ in range(2 * (ranks > 1)):
        later, earlier = np.maximum.accumulate(table[::-1])[::-1], table[-1]
        for this in range(ranks):
            mine = slice(edges[this], edges[this + 1])
            others = np.maximum(earlier, later[this + 1])[turn[mine]]
            source[mine] = source[mine][_matched(groups[mine], cost[source[mine]], others)]
            table[this, turn[mine]] = cost[source[mine]]
            earlier = np.maximum(earlier, table[this])
    by_lane = np.empty_like(source)
    by_lane[streams.places] = source
    lanes = Batches(np.empty_like(made.members), offsets_of(made.counts[by_lane]))
    for first, stop in spans(lanes.offsets):
        held = slice(lanes.offsets[first], lanes.offsets[stop])
        lanes.members[held] = made.take(by_lane[first:stop]).members
    return lanes


def _name_samples(problem: Problem, order: Ints, made: Batches) -> Ints:
    """Replace positions by their samples, older chunks first, and return the batches' costs."""
    costs = []
    for first, stop in spans(made.offsets):
        offsets = made.offsets[first : stop + 1]
        members = made.members[offsets[0] : offsets[-1]]
        batch = owners_of(np.diff(offsets)) * len(order)
        members[:] = order.take(np.sort(batch + members) - batch)
        costs.append(problem.measure_samples(Batches(members, offsets - offsets[0])).cost)
    return np.concatenate(costs)


def _matched(groups: Ints, cost: Ints, heights: Ints) -> Ints:
    """For each place, the batch of its group whose cost ranks as the place's height does."""
    source = np.empty(len(groups), np.int64)
    source[descending_within(groups, heights)] = descending_within(groups, cost)
    return source
