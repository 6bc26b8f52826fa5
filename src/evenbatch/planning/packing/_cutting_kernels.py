"""Cutting each step into as few capped batches as fit, the same number on every rank.

Inside a step, batch `b` belongs to rank `b % ranks`. `load` has a row for each item: its sizes,
then 1 for the count, then its cost. `limits` has three such rows: caps, floors and scales. `totals`
has one for each batch. An item of -1 stands for none.
"""

from ..base import STEP_MOVES, STEP_SCANNED, Ints, below, draw, helper, kernel, large_helper

EVEN_ENOUGH = 7  # a rank within 2 ** -7 of the mean cost needs no levelling
WINDOWS = 4  # of items, that are scanned in vain before the search gives up


@helper
def breach(load: Ints, limits: Ints, totals: Ints, batch: int, out: int, into: int) -> int:
    """Return how far `batch` would be outside its bounds without `out` and with `into`."""
    dims, amount = len(limits) // 3, 0
    for d in range(dims - 1):
        total = totals[batch * dims + d]
        total += (load[into * dims + d] if into >= 0 else 0) - (
            load[out * dims + d] if out >= 0 else 0
        )
        amount += max(total - limits[d], limits[dims + d] - total, 0) * limits[2 * dims + d]
    return amount


@helper
def move(
    load: Ints, totals: Ints, owner: Ints, by_rank: Ints, dims: int, item: int, batch: int
) -> None:
    """Put `item` into `batch`, out of the one that it is in, if any."""
    old, cost = owner[item], load[item * dims + dims - 1]
    if old >= 0:
        by_rank[old % len(by_rank)] -= cost
        for d in range(dims):
            totals[old * dims + d] -= load[item * dims + d]
    for d in range(dims):
        totals[batch * dims + d] += load[item * dims + d]
    by_rank[batch % len(by_rank)] += cost
    owner[item] = batch


@helper
def clear(totals: Ints, owner: Ints, by_rank: Ints, used: int) -> None:
    """Empty all batches, whose totals take up the first `used` entries of `totals`."""
    for i in range(used):
        totals[i] = 0
    for i in range(len(owner)):
        owner[i] = -1
    for i in range(len(by_rank)):
        by_rank[i] = 0


@large_helper
def improve(
    load: Ints, limits: Ints, totals: Ints, owner: Ints, by_rank: Ints, bad: int, first: int
) -> bool:
    """Make the best move or swap with one of the items from `first` on, if any gains.

    It lessens the breach of batch `bad`, or if that is -1 the cost of the costliest rank.
    """
    dims, ranks, items = len(limits) // 3, len(by_rank), len(owner)
    heavy = 0
    for rank in range(ranks):
        heavy = rank if by_rank[rank] > by_rank[heavy] else heavy
    best, best_peak = 0, by_rank[heavy] if bad < 0 else 0
    given = taken = home = away = -1
    for mine in range(-1 if bad >= 0 else 0, items):
        here = owner[mine] if mine >= 0 else bad
        if here != bad if bad >= 0 else here % ranks != heavy:
            continue
        before = breach(load, limits, totals, here, -1, -1)
        if 0 < before <= best:  # nothing could mend it better
            break
        for scanned in range(min(items, STEP_SCANNED)):
            other = first + scanned - (items if first + scanned >= items else 0)
            there = owner[other]
            if there == here:
                continue
            for theirs in (other, -1):
                change = load[theirs * dims + dims - 1] if theirs >= 0 else 0
                change -= load[mine * dims + dims - 1] if mine >= 0 else 0
                peak = 0
                if there % ranks != here % ranks:
                    peak = max(by_rank[here % ranks] + change, by_rank[there % ranks] - change)
                if bad < 0 and not 0 < peak < best_peak:
                    continue
                gain = before - breach(load, limits, totals, here, mine, theirs)
                if gain < best:
                    continue
                gain += breach(load, limits, totals, there, -1, -1)
                gain -= breach(load, limits, totals, there, theirs, mine)
                if gain > best or (gain == best and peak < best_peak):
                    best, best_peak, given, taken, home, away = (
                        gain,
                        peak,
                        mine,
                        theirs,
                        here,
                        there,
                    )
    if given >= 0:
        move(load, totals, owner, by_rank, dims, given, away)
    if taken >= 0:
        move(load, totals, owner, by_rank, dims, taken, home)
    return home >= 0


@large_helper
def first_in_breach(load: Ints, limits: Ints, totals: Ints, batches: int) -> int:
    """Return the first batch that is outside its bounds, or -1."""
    for batch in range(batches):
        if breach(load, limits, totals, batch, -1, -1):
            return batch
    return -1


@helper
def is_even(by_rank: Ints, costliest: int) -> bool:
    """Return whether no rank costs much more than the mean, or more than the `costliest` item."""
    total = top = 0
    for cost in by_rank:
        total, top = total + cost, max(top, cost)
    return top <= max(total // len(by_rank) + (top >> EVEN_ENOUGH) + 1, costliest)


@large_helper
def mend(owner: Ints, load: Ints, limits: Ints, totals: Ints, by_rank: Ints, batches: int) -> bool:
    """Bring the batches within bounds and level the ranks. Return whether all are in bounds."""
    first = misses = 0
    windows = min((len(owner) + STEP_SCANNED - 1) // STEP_SCANNED, WINDOWS)
    for _ in range(STEP_MOVES + 2 * batches):
        bad = first_in_breach(load, limits, totals, batches)
        if misses == windows or (bad < 0 and is_even(by_rank, load[len(limits) // 3 - 1])):
            break
        misses = 0 if improve(load, limits, totals, owner, by_rank, bad, first) else misses + 1
        first = (first + STEP_SCANNED) % len(owner)
    return first_in_breach(load, limits, totals, batches) < 0


@large_helper
def spread(
    load: Ints, limits: Ints, totals: Ints, owner: Ints, by_rank: Ints, given: Ints, turns: int
) -> None:
    """Put each item into the emptiest batch of its `given` rank, or else of the cheapest rank."""
    dims, ranks = len(limits) // 3, len(by_rank)
    clear(totals, owner, by_rank, turns * ranks * dims)
    for item in range(len(owner)):
        rank, least = given[item], by_rank[0]
        if rank < 0:
            rank = 0
            for other in range(1, ranks):
                rank, least = (other, by_rank[other]) if by_rank[other] < least else (rank, least)
        emptiest, least = rank, -1
        for turn in range(turns if turns > 1 else 0):
            batch, fullness = turn * ranks + rank, 0
            for d in range(dims - 2):
                total = totals[batch * dims + d] + load[item * dims + d]
                fullness = max(fullness, total * limits[2 * dims + d])
            fullness += totals[batch * dims + dims - 2]
            emptiest, least = (batch, fullness) if not 0 <= least <= fullness else (emptiest, least)
        for d in range(dims):
            totals[emptiest * dims + d] += load[item * dims + d]
        by_rank[rank] += load[item * dims + dims - 1]
        owner[item] = emptiest


@large_helper
def first_fit(
    load: Ints, limits: Ints, totals: Ints, owner: Ints, by_rank: Ints, queue: Ints
) -> int:
    """Pack by first-fit decreasing, which heeds no floor, and return the number of batches."""
    dims, items = len(limits) // 3, len(owner)
    for item in range(items):  # a Shell sort, by the largest share of a cap
        share = 0
        for d in range(dims - 2):
            share = max(share, load[item * dims + d] * limits[2 * dims + d])
        owner[item], queue[item] = share, item
    gap = items
    while gap > 1:
        gap = (gap + 1) // 3
        for i in range(gap, items):
            item, at = queue[i], i
            while at >= gap and owner[queue[at - gap]] < owner[item]:
                queue[at] = queue[at - gap]
                at -= gap
            queue[at] = item
    clear(totals, owner, by_rank, (items + len(by_rank)) * dims)
    batches = 0
    for i in range(items):
        item, batch = queue[i], 0
        while batch < batches:
            fits = True
            for d in range(dims - 2):
                fits &= totals[batch * dims + d] + load[item * dims + d] <= limits[d]
            if fits:
                break
            batch += 1
        move(load, totals, owner, by_rank, dims, item, batch)
        batches = max(batches, batch + 1)
    return batches


@helper
def fewest_turns(load: Ints, limits: Ints, items: int, ranks: int) -> int:
    """Return a lower bound on the batches that each rank needs for these items."""
    dims, batches = len(limits) // 3, 1
    for d in range(dims - 2):
        total = large = 0
        for item in range(items):
            total += load[item * dims + d]
            large += 2 * load[item * dims + d] > limits[d]
        batches = max(batches, large, (total + limits[d] - 1) // limits[d])
    return (batches + ranks - 1) // ranks


@kernel
def cut_sums(
    members: Ints,
    offsets: Ints,
    loads: Ints,
    limits: Ints,
    steps: Ints,
    given: Ints,
    owners: Ints,
    totals: Ints,
    by_rank: Ints,
    queue: Ints,
    turns: Ints,
    keys: Ints,
) -> bool:
    """Put the items, costliest first in each step, into batches. False if a floor cannot be met.

    They are spread evenly over the fewest batches that could hold the step. If that breaks a
    bound, items move between batches, and as a last resort first-fit decreasing sets the number.
    """
    dims, ranks, done = len(limits) // 3, len(by_rank), 0
    for step in range(len(turns)):
        start, stop = steps[step], steps[step + 1]
        owner, load = owners[: stop - start], loads[start * dims : stop * dims]
        most = len(owner) // limits[dims + dims - 2]  # batches that can meet the floor on the count
        count, enough, sound = fewest_turns(load, limits, len(owner), ranks), 0, False
        while not sound:
            batches = min(count * ranks, most)
            if batches == count * ranks:
                spread(load, limits, totals, owner, by_rank, given[start:stop], count)
                sound = mend(owner, load, limits, totals, by_rank, batches)
            if not sound:
                enough = first_fit(load, limits, totals, owner, by_rank, queue)
                if enough <= batches:
                    # New batches start with the last items, which are the smallest.
                    spare = len(owner)
                    # not pinned: no case is known where an even spread fails with batches to spare
                    for batch in range(enough, batches):
                        spare -= 1
                        while totals[owner[queue[spare]] * dims + dims - 2] == 1:
                            spare -= 1
                        move(load, totals, owner, by_rank, dims, queue[spare], batch)
                    sound = mend(owner, load, limits, totals, by_rank, batches)
            if not sound:
                if batches == most:
                    return False
                count = max(count + 1, (min(enough, most) + ranks - 1) // ranks - 1)
        # The costliest item is on the first rank, so turn the ranks. Empty places stay last.
        shift = below(draw(keys[step], 0), ranks) if batches == count * ranks else 0
        for place in range(count * ranks):
            batch = place - place % ranks + (place + shift) % ranks
            queue[batch] = offsets[done + place]
            held = totals[batch * dims + dims - 2] if batch < batches else 0
            offsets[done + place + 1] = offsets[done + place] + held
        for item in range(len(owner)):
            members[queue[owner[item]]] = start + item
            queue[owner[item]] += 1
        turns[step] = count
        done += count * ranks
    return True


@large_helper
def cut_runs(
    load: Ints,
    entries: Ints,
    limits: Ints,
    tops: Ints,
    counts: Ints,
    batches: int,
    bound: int,
    least: int,
) -> int:
    """Cut into runs as long as the caps and a `bound` on the cost allow; return how many.

    With `batches`, each later run is left `least` items, and -1 says that this many do not fit.
    `entries` is laid out as `load`, or is empty where every item is one. `tops` has room for the
    run's longest length and its entries in each dimension.
    """
    dims = len(limits) // 3
    items, start, runs = len(load) // dims, 0, 0
    while start < items and (runs < batches or not batches):
        stop, last = start, items - (batches - runs - 1) * least if batches else items
        while stop < last:
            fits = True
            for d in range(dims):
                tops[d] = max(tops[d] if stop > start else 0, load[stop * dims + d])
                held = tops[dims + d] if stop > start else 0
                tops[dims + d] = held + (entries[stop * dims + d] if len(entries) else 1)
                fits &= tops[d] * tops[dims + d] <= (limits[d] if d < dims - 1 else bound)
            if not fits:
                break
            stop += 1
        if stop - start < least:
            return -1
        counts[runs] = stop - start
        start, runs = stop, runs + 1
    return runs if start == items else -1


@kernel
def cut_padded(
    counts: Ints,
    loads: Ints,
    all_entries: Ints,
    limits: Ints,
    steps: Ints,
    tops: Ints,
    ranks: int,
    extra: int,
    turns: Ints,
) -> None:
    """Cut steps that are sorted by length into runs. `counts` gets the samples in each place.

    The largest `entries × costliest` is made least, by bisection. Each rank gets the fewest
    batches that fit, and up to `extra` more. A step that misses the floor on the count gets empty
    batches only.
    """
    dims, done = len(limits) // 3, 0
    least = limits[dims + dims - 2]
    for step in range(len(turns)):
        first, stop = steps[step] * dims, steps[step + 1] * dims
        load, entries, mine = loads[first:stop], all_entries[first:stop], counts[done:]
        items, total, held, top = steps[step + 1] - steps[step], 0, 0, 0
        for item in range(items):
            own = entries[item * dims + dims - 1] if len(entries) else 1
            total += load[item * dims + dims - 1] * own
            held, top = held + own, max(top, load[item * dims + dims - 1])
        high = top * held
        count = (cut_runs(load, entries, limits, tops, mine, 0, high, 1) + ranks - 1) // ranks
        count = max(count, min(count + extra, items // (least * ranks)))
        batches = min(count * ranks, items // least)
        if cut_runs(load, entries, limits, tops, mine, batches, high, least) < 0:
            batches = 0
        low = (total - 1) // max(batches, 1)
        # Single entries are cut to within a thousandth of the best, and others exactly.
        while batches > 1 and high - low > 1 + (0 if len(entries) else high >> 10):
            bound = (low + high) >> 1
            if cut_runs(load, entries, limits, tops, mine, batches, bound, least) < 0:
                low = bound
            else:
                high = bound
        cut_runs(load, entries, limits, tops, mine, batches, high, least)
        for place in range(batches, count * ranks):
            mine[place] = 0
        turns[step] = count
        done += count * ranks
