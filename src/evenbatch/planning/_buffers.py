"""Plan one buffer of a stream: which samples make which batch on which rank, and which wait.

1. Pack the samples that waited together with the new ones.
2. Let the emptiest batches wait for the next buffer, unless they hold a sample that has waited.
3. Serve a whole number of turns, a turn being one batch for each rank. Batches of like cost share
   a turn, and the turns come in random order.

From algorithm 3 on, ranks that are balanced on a cost of their own get batches of like cost in the
first place. The samples that those leave over wait.

The drawback is that a sample can only meet those that are within two buffers of it.

Words used here:

- `sizes` has a row for each named size, and a column for each sample.
- A **row** of samples is what is packed under the cap: a whole batch, unless `rows` is set.
- `owner` gives each sample's row. A sample's **load** is what it takes up of each cap.
- `Bounds` is the table of loads, caps and costs that the packers read.
- A sample's **entries** are what is padded under `padded_per`, such as its atoms.
- A **filler** is a batch of loss weight 0, for a rank that has no real one.
- A `key` is the seed of random choices. `pinned` has the constants that decide batches.
"""

from typing import Any, NamedTuple

import numpy as np

from .base import (
    Batches,
    Ints,
    arange,
    ceil_div,
    derive,
    expect_work,
    group,
    owners_of,
    pinned,
    shuffled,
    shuffled_runs,
    stable_order,
)
from .inputs import (
    HIGHEST_BOUND,
    Bounds,
    Options,
    check_entries,
    class_costs,
    curve_rank,
    entries_in,
    entries_table,
    lengths_of_entry,
    padded_lengths,
    rounded_lengths,
    totals_alone,
)
from .packing import fitted, fullness_of, levelled_buffer, packed_buffer


class BufferPlan(NamedTuple):
    """The batches of one buffer. Samples are named by their column in the table of sizes.

    Attributes:
        batches: turn by turn, and in each turn rank by rank. One that is empty needs a filler.
        cost: each batch's. Those of different buffers can be compared.
        waiting: the samples that are left for the next buffer, ascending.
    """

    batches: Batches
    cost: Ints
    waiting: Ints


class BufferPlanner:
    """Plans buffers under a cap, for sizes with these `names` and a `cost` that is no array.

    With `has_peers`, other ranks plan parts of their own, and match their batches to these.
    """

    def __init__(
        self, options: Options, names: tuple[str, ...], cost: Any, has_peers: bool = False
    ) -> None:
        self.options, self.names, self._cost = options, names, cost
        self._has_peers = has_peers and options.features.matches_peer_costs
        # Balancing needs a cost, and another rank: one that is planned here, or a peer.
        is_balanced = cost is not None and (has_peers or options.num_replicas > 1)
        can_level = options.features.levels_buffer_costs and not (options.padded or options.rows)
        # To level is to pack batches of like cost, and not only full ones.
        self._levels = is_balanced and can_level
        # A fixed count has no cap, but the packers need one. Give one that is never reached.
        caps = options.max_total or {cost if isinstance(cost, str) else names[0]: HIGHEST_BOUND}
        self._capped = [names.index(name) for name in caps]
        self._caps = np.array([min(cap, HIGHEST_BOUND) for cap in caps.values()], np.int64)
        self._widths = np.array(options.shapes or (), np.int64)
        self._planned = 0  # samples so far, from which `expect_work` judges whether to compile

    def lengths_of(self, sizes: Ints) -> Ints:
        """Return the sizes as the caps count them: rounded up, and padded to their width."""
        lengths = rounded_lengths(sizes, self.names, self.options).copy()
        if len(self._widths):  # `shapes` lists the widths to which the capped size is padded
            row = self._capped[0]
            widths = np.append(self._widths, HIGHEST_BOUND + 1)  # the last is for what fits none
            lengths[row] = widths[np.searchsorted(self._widths, lengths[row])]
        return lengths

    def totals_alone(self, sizes: Ints) -> Ints:
        """Return each total of a batch that holds only this sample."""
        return totals_alone(self.lengths_of(sizes), self.names, self.options)

    def over(self, sizes: Ints) -> Ints:
        """Return a mask of the samples that exceed a cap, or the largest width."""
        return np.asarray(
            (self.totals_alone(sizes)[self._capped] > self._caps[:, None]).any(axis=0)
        )

    def plan(self, sizes: Ints, waited: int, key: int, is_last: bool) -> BufferPlan:
        """Pack a buffer into whole turns of batches, and choose the samples that wait.

        Args:
            sizes: a column for each sample.
            waited: how many samples, at the front, are from the buffer before.
            key: decides the random choices.
            is_last: no buffer follows, so nothing may wait.
        """
        bounds, cost_unit = self._bounds(sizes)
        ranks = self.options.num_replicas
        rows, waiting = self._packed(bounds, waited, key, is_last)
        turns = ceil_div(len(rows.counts), ranks * (self.options.rows or 1))
        if not turns:  # all samples wait, so there are no batches and no costs
            return BufferPlan(rows, rows.counts, waiting)
        # With too few rows, some rank would lack a batch in the last turn.
        if len(rows.counts) < turns * ranks:
            rows = _spread(bounds, rows, turns * ranks, key)
        batches = self._dealt(bounds, rows, turns, key)
        cost = bounds.costs(batches)
        if self._has_peers:
            # Other ranks match their batches to these, so any stretch should offer all costs.
            order = _evenly_mixed(cost)
            batches, cost = batches.take(order), cost[order]
        return BufferPlan(batches, cost * cost_unit, waiting)

    def _packed(self, bounds: Bounds, waited: int, key: int, is_last: bool) -> tuple[Batches, Ints]:
        """Return the rows to serve now, and the samples that wait.

        A row is what is packed under the cap: a whole batch, unless the option `rows` is set.
        """
        items = arange(len(bounds.load))
        # Levelling leaves samples over, which only a later buffer could take.
        may_level = self._levels and not is_last
        owner = levelled_buffer(bounds, waited, key) if may_level else None
        if owner is not None:  # levelling worked; the samples that it left over have the row -1
            return group(items, owner, int(owner.max()) + 1), np.flatnonzero(owner < 0)
        owner = packed_buffer(bounds, waited, key)
        rows = group(items, owner, int(owner.max()) + 1)
        if is_last or not len(chosen := self._rows_to_wait(bounds, owner, waited)):
            return rows, owner[:0]  # no sample waits
        waits = np.zeros(len(rows.counts), np.bool_)
        waits[chosen] = True
        return rows.take(np.flatnonzero(~waits)), np.flatnonzero(waits[owner])

    def _bounds(self, sizes: Ints) -> tuple[Bounds, float]:
        """Return the packers' table for a buffer, and a factor that makes its costs comparable.

        Each buffer scales its costs to integers in its own way, and the factor undoes that. Under
        older algorithms it is always 1.
        """
        self._planned += sizes.shape[1]
        expect_work(self._planned)
        options, names, caps = self.options, self.names, self._caps
        lengths = self.lengths_of(sizes)
        count = sizes.shape[1]
        over = self.over(sizes)
        check_entries(lengths, names, options, count)
        load = lengths_of_entry(lengths, names, options)[self._capped]
        sample_entries = entries_in(lengths, names, options)
        cost = class_costs(self._cost, names, lengths, options, count)
        # Padded batches take samples that are close in `length_rank`. With several lengths to
        # be alike in, that is the place along a space-filling curve through all of them.
        alike = (
            load if sample_entries is None else padded_lengths(lengths, cost.values, names, options)
        )
        has_several_lengths = options.padded and len(alike) > 1
        length_rank = (
            curve_rank(alike, np.maximum(alike.mean(axis=1), 1))
            if has_several_lengths
            else alike[0]
        )
        # Samples of size 0 would fit beside an oversize one, unless the count keeps them out.
        has_empty = not (load if sample_entries is None else sample_entries).all()
        must_cap_count = options.max_samples or (over.any() and has_empty)
        if must_cap_count:
            # Cap the count like one more size, of which each sample has 1.
            most = min(options.max_samples or count, HIGHEST_BOUND) // (options.rows or 1)
            load, caps = np.vstack([load, np.ones(count, np.int64)]), np.append(caps, most)
        load[:, over] = caps[:, None]  # an oversize sample fills its row, and so stays alone
        # Order the caps by how many rows each would need, the tightest first.
        binding = np.argsort(-(load.sum(axis=1) / caps), kind="stable")
        entries = entries_table(sample_entries, load.T.shape, len(self._capped), over)
        bounds = Bounds(
            np.ascontiguousarray(load[binding].T),
            caps[binding],
            floors=0 * caps,
            total=options.total,
            cost=cost.values,
            length_rank=length_rank,
            one_length=not has_several_lengths and entries is None,
            step_batches=options.num_replicas,
            entries=None if entries is None else np.ascontiguousarray(entries[:, binding]),
            cost_entries=sample_entries,
        )
        return bounds, cost.unit if options.features.has_comparable_costs else 1

    def _rows_to_wait(self, bounds: Bounds, owner: Ints, waited: int) -> Ints:
        """Choose the emptiest rows that hold only new samples, so many that whole turns are left.

        Args:
            owner: each sample's row.
            waited: how many samples, at the front, have waited before and must not again.
        """
        fullness, counts = fullness_of(bounds, owner), np.bincount(owner)
        may_wait = np.ones(len(counts), np.bool_)
        may_wait[owner[:waited]] = False
        emptiest = np.flatnonzero(may_wait)[stable_order(fullness[may_wait])]
        # Rows that are not full enough should wait, up to a fixed share of the samples.
        within = np.cumsum(counts[emptiest]) * pinned.WAITING_PARTS <= len(owner)
        wanted = int((within & (fullness[emptiest] < pinned.FULL_ENOUGH)).sum())
        # The emptiest should wait in any case, unless it is quite full.
        if len(emptiest) and fullness[emptiest[0]] < pinned.FULL:
            wanted = max(wanted, 1)
        turn_rows = self.options.num_replicas * (self.options.rows or 1)
        # Let more wait, so that whole turns are served. If too few may wait, serve one turn more.
        count = wanted + (len(counts) - wanted) % turn_rows
        if count > len(emptiest):
            count -= turn_rows
        # Where whole turns cannot be left, all are served, spread over one turn more.
        return emptiest[: max(count, 0)]

    def _dealt(self, bounds: Bounds, rows: Batches, turns: int, key: int) -> Batches:
        """Make the batches of `turns` turns from the rows, so that rows of like cost share a turn.

        Rows are dealt like cards, the costliest first. A **lap** gives one row to each rank, so a
        turn has as many laps as a batch has rows. Every second lap runs backwards, which evens out
        the ranks' sums.
        """
        ranks, batch_rows = self.options.num_replicas, self.options.rows or 1
        mixed = shuffled(len(rows.counts), derive(key, "rows"))
        if ranks > 1:  # a single rank waits for no other, so its rows stay in random order
            cost = bounds.costs(rows)
            mixed = mixed[stable_order(cost[mixed])[::-1]]
        # A seat is one (turn, lap, rank). Choose which seats get a row: if rows are too few,
        # every batch gets its first before any gets its second.
        lap, place = np.divmod(arange(turns * ranks * batch_rows), turns * ranks)
        turn, rank = np.divmod(place, ranks)
        seats = ((turn * batch_rows + lap) * ranks + rank)[: len(mixed)]
        turn, lap, rank = np.unravel_index(np.sort(seats), (turns, batch_rows, ranks))
        batch_of_row = np.empty(len(mixed), np.int64)
        batch_of_row[mixed] = turn * ranks + np.where(lap % 2, ranks - 1 - rank, rank)
        # Shuffle the ranks within each turn, then the turns. `places` says where each batch goes.
        places = shuffled_runs(arange(1, turns + 1) * ranks, derive(key, "ranks")) % ranks
        places += np.repeat(shuffled(turns, derive(key, "turns")), ranks) * ranks
        return group(rows.members, places[batch_of_row][owners_of(rows.counts)], turns * ranks)


def _evenly_mixed(cost: Ints) -> Ints:
    """Return an order of which every stretch has its share of the costly and the cheap batches."""
    # Multiples of the golden ratio, modulo 1, spread evenly however many are taken.
    places = arange(len(cost)) * pinned.GOLDEN_STEP % pinned.GOLDEN_PARTS
    order: Ints = stable_order(cost)[::-1][stable_order(places)]
    return order


def _spread(bounds: Bounds, rows: Batches, count: int, key: int) -> Batches:
    """Return the same samples in `count` rows, or in one each if they are fewer."""
    count = min(count, len(rows.members))
    if refitted := fitted(bounds, rows.members, count, derive(key, "spread")):
        return refitted
    # not pinned: a last resort, for which samples that have company leave it
    return _with_some_alone(rows, count)


# not pinned: see above
def _with_some_alone(rows: Batches, count: int) -> Batches:
    """Move samples out of shared rows into rows of their own, until there are `count` rows."""
    owner = owners_of(rows.counts)
    # Any sample may leave but the first of its row, so that no row becomes empty.
    leaving = (np.flatnonzero(np.diff(owner) == 0) + 1)[: count - len(rows.counts)]
    owner[leaving] = arange(len(rows.counts), count)
    return group(rows.members, owner, count)
