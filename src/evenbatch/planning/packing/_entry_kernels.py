"""Even out the ranks of a step whose samples differ in their padded entries.

A cut of the sorted step into runs leaves ranks uneven, since one sample can be much of a batch. So
samples move and swap between batches for as long as the costliest rank gains.

Inside a step, batch `b` belongs to rank `b % ranks`. `load` and `entries` have a row for each item:
its sizes, then the count, then the cost. `limits` has such rows of caps and of floors. For each
batch and dimension, `state` has three numbers: the entries, the longest length and the next
longest. An item of -1 stands for none.
"""

from ..base import (
    LEVELLED_MEMBERS,
    LEVELLING_MOVES,
    LEVELLING_REACH,
    Ints,
    helper,
    kernel,
    large_helper,
)

HELD, LONGEST, NEXT_LONGEST = 0, 1, 2
EVEN_ENOUGH = 7  # a rank within 2 ** -7 of the mean cost needs no levelling


@helper
def total_with(
    load: Ints, entries: Ints, state: Ints, dims: int, d: int, batch: int, out: int, into: int
) -> int:
    """Return a batch's total in dimension `d`, without the item `out` and with `into`."""
    at = 3 * (batch * dims + d)
    held, longest = state[at + HELD], state[at + LONGEST]
    if out >= 0:
        held -= entries[out * dims + d]
        if load[out * dims + d] == longest:
            longest = state[at + NEXT_LONGEST]
    if into >= 0:
        held += entries[into * dims + d]
        longest = max(longest, load[into * dims + d])
    total: int = held * longest
    return total


@large_helper
def count_anew(load: Ints, entries: Ints, owner: Ints, state: Ints, dims: int, batch: int) -> None:
    """Bring the state of one batch up to date, or of all if `batch` is -1."""
    first, stop = (0, len(state)) if batch < 0 else (3 * dims * batch, 3 * dims * (batch + 1))
    for at in range(first, stop):
        state[at] = 0
    for item in range(len(owner)):
        if batch < 0 or owner[item] == batch:
            for d in range(dims):
                at, length = 3 * (owner[item] * dims + d), load[item * dims + d]
                state[at + HELD] += entries[item * dims + d]
                state[at + NEXT_LONGEST] = max(
                    state[at + NEXT_LONGEST], min(state[at + LONGEST], length)
                )
                state[at + LONGEST] = max(state[at + LONGEST], length)


@large_helper
def is_within(
    load: Ints,
    entries: Ints,
    state: Ints,
    limits: Ints,
    batch: int,
    out: int,
    into: int,
    floors: bool,
) -> bool:
    """Return whether a batch keeps its caps, and if asked its `floors`, after such a change."""
    dims = len(limits) // 3
    for d in range(dims - 1):
        total = total_with(load, entries, state, dims, d, batch, out, into)
        if total > limits[d] or (floors and total < limits[dims + d]):
            return False
    return True


@large_helper
def improve(
    load: Ints, entries: Ints, limits: Ints, owner: Ints, state: Ints, by_rank: Ints, lacking: int
) -> bool:
    """Make the move or swap that leaves the ranks cheapest, and say whether there was one.

    It gives an item to the batch that is `lacking` some. If that is -1, it must make the costliest
    rank cheaper.
    """
    dims, ranks, items = len(limits) // 3, len(by_rank), len(owner)
    cost, batches = dims - 1, len(state) // (3 * dims)
    heavy = light = 0
    for rank in range(ranks):
        heavy = rank if by_rank[rank] > by_rank[heavy] else heavy
        light = rank if by_rank[rank] < by_rank[light] else light
    best_peak = by_rank[heavy] if lacking < 0 else -1
    best_mine = best_theirs = best_there = -1
    for mine in range(items):
        here = owner[mine]
        if lacking < 0 and here % ranks != heavy:
            continue
        here_before = total_with(load, entries, state, dims, cost, here, -1, -1)
        first, stop = max(mine - LEVELLING_REACH, 0), min(mine + LEVELLING_REACH + 1, items)
        near = stop - first
        # For each item of like length, a swap with it and a move to its batch. Then a move to each
        # batch of the cheapest rank.
        for option in range(2 * near + batches // ranks if lacking < 0 else 1):
            theirs, there = -1, lacking
            if lacking < 0 and option < 2 * near:
                there = owner[first + option // 2]
                theirs = first + option // 2 if option % 2 else -1
            elif lacking < 0:
                there = (option - 2 * near) * ranks + light
            if there == here or not state[3 * (there * dims + dims - 2) + HELD]:
                continue  # an empty place stays empty
            my_change = (
                total_with(load, entries, state, dims, cost, here, mine, theirs) - here_before
            )
            their_change = total_with(load, entries, state, dims, cost, there, theirs, mine)
            their_change -= total_with(load, entries, state, dims, cost, there, -1, -1)
            peak = by_rank[here % ranks] + my_change + their_change
            if there % ranks != here % ranks:
                peak = max(peak - their_change, by_rank[there % ranks] + their_change)
            if 0 <= best_peak <= peak:
                continue
            if not is_within(load, entries, state, limits, here, mine, theirs, True):
                continue
            if is_within(load, entries, state, limits, there, theirs, mine, lacking < 0):
                best_peak, best_mine, best_theirs, best_there = peak, mine, theirs, there
    if best_mine < 0:
        return False
    here = owner[best_mine]
    owner[best_mine] = best_there
    if best_theirs >= 0:
        owner[best_theirs] = here
    for batch in (here, best_there):
        by_rank[batch % ranks] -= total_with(load, entries, state, dims, cost, batch, -1, -1)
        count_anew(load, entries, owner, state, dims, batch)
        by_rank[batch % ranks] += total_with(load, entries, state, dims, cost, batch, -1, -1)
    return True


@large_helper
def first_outside(load: Ints, entries: Ints, state: Ints, limits: Ints, floors: bool) -> int:
    """Return the first batch that is above a cap, or if asked below its `floors`; else -1."""
    dims = len(limits) // 3
    for batch in range(len(state) // (3 * dims)):
        is_used = state[3 * (batch * dims + dims - 2) + HELD] > 0
        if is_used and not is_within(load, entries, state, limits, batch, -1, -1, floors):
            return batch
    return -1


@kernel
def level(
    owners: Ints,
    loads: Ints,
    all_entries: Ints,
    limits: Ints,
    steps: Ints,
    turns: Ints,
    states: Ints,
    by_rank: Ints,
    peaks: Ints,
) -> None:
    """Improve the `owners` of each step's items, which are sorted by length.

    `peaks` gets the cost of each step's costliest rank, or -1 where a bound is still broken.
    """
    dims, ranks = len(limits) // 3, len(by_rank)
    for step in range(len(turns)):
        first, stop, batches = steps[step], steps[step + 1], turns[step] * ranks
        owner, state = owners[first:stop], states[: 3 * dims * batches]
        load, entries = loads[first * dims : stop * dims], all_entries[first * dims : stop * dims]
        count_anew(load, entries, owner, state, dims, -1)
        for rank in range(ranks):
            by_rank[rank] = 0
        for batch in range(batches):
            by_rank[batch % ranks] += total_with(
                load, entries, state, dims, dims - 1, batch, -1, -1
            )
        # No rank can be cheaper than the mean without padding, or than the costliest item.
        total = costliest = 0
        for item in range(len(owner)):
            alone = load[item * dims + dims - 1] * entries[item * dims + dims - 1]
            total, costliest = total + alone, max(costliest, alone)
        enough = max(total // ranks + (total // ranks >> EVEN_ENOUGH), costliest)
        peaks[step] = -1
        if first_outside(load, entries, state, limits, False) >= 0:
            continue
        for _ in range(LEVELLING_MOVES):
            lacking = first_outside(load, entries, state, limits, True)
            is_done = len(owner) > LEVELLED_MEMBERS * batches or highest(by_rank) <= enough
            if (lacking < 0 and is_done) or not improve(
                load, entries, limits, owner, state, by_rank, lacking
            ):
                break
        if first_outside(load, entries, state, limits, True) < 0:
            peaks[step] = highest(by_rank)


@helper
def highest(values: Ints) -> int:
    """Return the largest of some values that are not negative."""
    top = 0
    for value in values:
        top = max(top, value)
    return top
