"""Cutting sorted pools into batches, and putting batches of like cost into one step."""

from ...base import Ints, kernel


@kernel
def cut_pools(cost: Ints, held: Ints, batches: Ints, least: int, most: int, counts: Ints) -> None:
    """Cut each sorted pool into runs of `least` to `most`, so that the costliest is cheapest."""
    start = place = 0
    for pool in range(len(held)):
        stop, low, high = start + held[pool], -1, 0
        for item in range(start, stop):
            high = max(high, cost[item] * most)
        searching = True
        while searching:
            searching = high - low > 1
            bound, item = (low + high) >> 1 if searching else high, start
            for run in range(batches[pool]):
                count = min(bound // cost[item], most) if cost[item] else most
                count = max(min(count, stop - item - (batches[pool] - 1 - run) * least), least)
                counts[place + run] = count
                item += count
            if item == stop:
                high = bound
            else:
                low = bound
        start, place = stop, place + batches[pool]


@kernel
def match_steps(
    source: Ints, costliest: Ints, cost: Ints, pools: Ints, places: Ints, heads: Ints, ranks: int
) -> None:
    """Fill one step after another, starting from the costliest batch that has no place yet.

    Of the steps that are open to its pool, take that whose other pools have the costliest batches
    left, and give each of its places the costliest of its pool.

    Args:
        source: gets the batch of each place. It comes in as -1.
        costliest: all batches in descending order of `cost`, which also descends inside a pool.
        pools: the pool of each place, followed by the pool of each batch.
        places: the places, pool by pool, followed by the offsets of the pools.
        heads: each pool's first batch.
    """
    count = len(source)
    for batch in costliest:
        pool = pools[count + batch]
        while heads[pool] <= batch:
            chosen, best = 0, -1
            for entry in range(places[count + pool], places[count + pool + 1]):
                first = places[entry] - places[entry] % ranks
                if source[first] < 0:
                    total = 0
                    for place in range(first, first + ranks):
                        total += cost[heads[pools[place]]]
                    if total > best:
                        chosen, best = first, total
            for place in range(chosen, chosen + ranks):
                source[place] = heads[pools[place]]
                heads[pools[place]] += 1
