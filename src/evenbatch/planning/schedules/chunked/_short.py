"""The schedule under a padded count with chunks, where a pool's longest samples form short batches.

No batch spans two pools. Each pool is sorted and cut into its own batches, and the room that those
leave goes to the longest samples, which would pad the most. Readers take the pools' batches one
after another. With one chunk in memory, two readers that meet in it share its batches.
"""

import numpy as np

from ...base import (
    Batches,
    Ints,
    ceil_div,
    derive,
    descending_within,
    offsets_of,
    owners_of,
    pinned,
    shuffle_runs,
    spans,
    stable_order,
)
from ...inputs import Problem
from ...packing import blended
from .._counts import counted_filler
from .._listed import ListedEpoch
from .._schedule import NotFound
from . import _short_kernels as kernels
from ._readers import ChunkEpoch, Readers, chunk_order, costs_of, in_places, in_steps, positions


class ShortBatchSchedule:
    """Cuts each pool into batches of its own, or raises `NotFound` if pools are too small."""

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        options, chunks = problem.options, problem.grouping.chunks
        assert chunks is not None
        self._problem, self._size = problem, options.step_samples // options.step_batches
        samples = len(problem.samples)
        readers = options.num_replicas * (options.loader_workers or 1)
        needed = int((-(-chunks // self._size)).sum())
        if (options.in_memory or 1) > 1:
            room = self._room_for(int(np.count_nonzero(chunks))) + readers * (self._size // 2)
            needed = ceil_div(samples + room, self._size)
        self.steps, self.missing = ceil_div(needed, options.step_batches), 0
        usual = ceil_div(samples, options.step_samples)
        # The draws of a mixture lie in other chunks in each epoch, but must take the same steps.
        if steps or problem.is_drawn or self.steps > pinned.SHORT_BATCH_GROWTH * usual + 1:
            raise NotFound
        if not (first := self._with_steps(self.steps)):
            raise NotFound
        # One batch with a pool's giants can keep the other ranks waiting. A second halves it.
        pools = ceil_div(int(np.count_nonzero(chunks)), options.in_memory or 1)
        fewest, more = self.steps, ceil_div(needed + pools, options.step_batches)
        if more <= pinned.SECOND_BATCH_GROWTH * fewest:
            before = self._balance(first)
            if before < pinned.SHORT_BATCH_BALANCE:
                second = self._with_steps(more)
                better = second and self._balance(second) > before
                first = (second if better else self._with_steps(fewest)) or first
        self._first = first

    def _with_steps(self, steps: int) -> ListedEpoch | None:
        """Set the number of steps, and lay out epoch 0."""
        options = self._problem.options
        self.steps, self._readers = steps, Readers.of(options, steps * options.step_batches)
        return self._laid_out(0)

    def _balance(self, epoch: ListedEpoch) -> float:
        """Return the balance, as in `Stats`, of an epoch's first steps."""
        steps = min(self.steps, pinned.BALANCE_STEPS)
        cost = epoch.totals_of(0, steps, None).cost.reshape(-1, self._problem.options.num_replicas)
        return int(cost.sum()) / max(int(cost.max(axis=1).sum()) * cost.shape[1], 1)

    def epoch(self, number: int) -> ListedEpoch:
        return (self._laid_out(number) if number else None) or self._first

    # not pinned: every place has a batch
    def filler(self, epoch: int, step: int) -> Ints:
        return counted_filler(self._problem)

    def _room_for(self, chunks: int) -> int:
        """Return the most samples that the batches of this many chunks can be short of."""
        return (chunks // (self._problem.options.in_memory or 1) + 1) * (self._size - 1)

    def _laid_out(self, number: int) -> ListedEpoch | None:
        """Return an epoch, or None if no order of the chunks gives every batch its samples."""
        problem, options, readers = self._problem, self._problem.options, self._readers
        for attempt in range(2 * pinned.CHUNK_ORDERS):
            key = derive(problem.key(number), attempt)
            order, chunk_ends = chunk_order(problem, 0, key)
            chunks = np.diff(chunk_ends, prepend=0)
            held, batches = self._pools(chunks) if options.in_memory == 1 else self._joined(chunks)
            if (held >= batches * options.least_samples).all():
                break
        else:
            return None
        pool = owners_of(batches)
        period = int(np.sort(batches[pool])[len(pool) // 2])
        made = self._cut(order, held, batches, key)
        if period <= pinned.FEW_POOL_BATCHES and options.num_replicas > 1:
            return ChunkEpoch(problem, order, made, self._matched(order, made, batches, key))
        priorities = readers.priorities(options, period, False, key)
        made = made.take(np.argsort(descending_within(pool, priorities)))
        return in_steps(problem, order, made, pool, readers, priorities)

    def _matched(self, order: Ints, made: Batches, batches: Ints, key: int) -> Ints:
        """Return the batch of each place, where a pool has so few that each one's step matters."""
        cost, pool = costs_of(self._problem, order, made), owners_of(batches)
        by_cost, offsets = descending_within(pool, cost), offsets_of(batches)
        pools, source = np.concatenate([pool, pool]), np.full(len(pool), -1, np.int64)
        pools[self._readers.places] = pool
        # Of equally good steps the first is taken, so their order must be random.
        places = shuffle_runs(self._readers.places.copy(), offsets[1:], derive(key, "places"))
        kernels.match_steps(
            source,
            stable_order(cost.max() - cost[by_cost]),
            cost[by_cost],
            pools,
            np.concatenate([places, offsets]),
            offsets[:-1].copy(),
            self._problem.options.num_replicas,
        )
        source = by_cost[source[self._readers.places]]
        return in_places(self._problem, cost, pool, self._readers, source)

    def _pools(self, chunks: Ints) -> tuple[Ints, Ints]:
        """Return the number of samples and of batches in each pool, where each chunk is one."""
        batches = -(-chunks // self._size)
        spare = len(self._readers.places) - int(batches.sum())
        extra = (np.cumsum(chunks) / chunks.sum() * spare).astype(np.int64)
        return chunks, batches + np.diff(extra, prepend=0)

    def _joined(self, chunks: Ints) -> tuple[Ints, Ints]:
        """Return the number of samples and of batches in each pool of several chunks.

        A reader's last pool leaves its rest to the next reader.
        """
        size, in_memory = self._size, self._problem.options.in_memory or 1
        left, samples = chunks.tolist()[::-1], int(chunks.sum())
        batches_left, pools = len(self._readers.places), []
        for room in self._readers.counts.tolist():
            while room:
                offered = sum(left[-in_memory:])
                spare = max(batches_left * size - samples - self._room_for(len(left)), 0)
                own_spare = spare * min(room, ceil_div(offered, size)) // batches_left
                held = min(offered, room * size - min(own_spare, room * (size - 1)))
                batches = room
                if held == offered < samples:
                    batches = min(max(ceil_div(held, size), (held + own_spare) // size), room)
                pools.append((held, batches))
                room, batches_left, samples = room - batches, batches_left - batches, samples - held
                while left and held >= left[-1]:
                    held -= left.pop()
                if held:
                    left[-1] -= held
        if samples:  # an empty pool makes the caller try another order
            # not pinned: the spare room is calculated to rule this out
            pools.append((0, 1))
        table = np.array(pools, np.int64)
        return table[:, 0].copy(), table[:, 1].copy()

    def _cut(self, order: Ints, held: Ints, batches: Ints, key: int) -> Batches:
        """Cut each pool, from long to short, into batches of positions in `order`."""
        problem, edges, places = self._problem, offsets_of(held), offsets_of(batches)
        members, counts = positions(len(order)), np.empty(places[-1], np.int64)
        for first, stop in spans(edges, pinned.SORTED_POOL_SAMPLES):
            start, end, mine = edges[first], edges[stop], counts[places[first] : places[stop]]
            classes = problem.samples.classes_of(order[start:end])
            pool = owners_of(held[first:stop])
            by_length = descending_within(pool, problem.length_rank[classes])
            cost, least = problem.cost[classes[by_length]], problem.options.least_samples
            kernels.cut_pools(cost, held[first:stop], batches[first:stop], least, self._size, mine)
            load = np.ascontiguousarray(problem.lengths.take(classes, axis=1).T)
            runs, stops = Batches(by_length, offsets_of(mine)), edges[first + 1 + pool] - start
            members[start:end] = start + blended(
                runs, load, derive(key, first), problem.widening, stops=stops
            )
        return Batches(members, offsets_of(counts))
