"""Filling batches and improving them, where a batch's total is the sum of its sizes.

Items are numbered in ascending order of their first dimension. `load` holds their sizes row by
row, with a last row of zeros for the item that stands for "none".
"""

from ..base import Ints, below, draw, helper, kernel, mix

REPAIR, LEVEL, STIR = 0, 1, 2
SCALE_SHIFT = 20  # keeps the square of a scaled gap within 63 bits
AIM_SLACK_SHIFT = 13  # a gap of one 8,192nd of a cap is not worth closing
COUNTED_MEMBERS = 24  # a batch with more gets no more proposals
# Bits of a random number, which choose the kind of a proposal in `fill` and in `exchange`.
GIVE_BACK, TAKE_RANDOM, SKIP_LARGEST = 0b11, 0b100, 0b1100
NEAR, MOVE_ONE, MOVE_TO_FIRST = 0b1, 0b10001, 0b100000


@helper
def place(queue: Ints, where: Ints, item: int, position: int) -> None:
    """Swap `item` into this position of `queue`, and keep `where` up to date."""
    other = queue[position]
    queue[where[item]] = other
    where[other] = where[item]
    queue[position] = item
    where[item] = position


@helper
def last_run_within(widths: Ints, room: int) -> int:
    """Return the last of the ascending `widths` that is at most `room`. The first must be."""
    # Widths are distinct whole numbers, which bounds the run. Small ones often leave none out.
    high = min(len(widths), room - widths[0] + 1)
    low = high - 1 if widths[high - 1] <= room else 0
    while high - low > 1:
        middle = (low + high) >> 1
        if widths[middle] <= room:
            low = middle
        else:
            high = middle
    return low


@helper
def free_item_below(item: int, taken: int, where: Ints, skip: Ints, start: int, cursor: int) -> int:
    """Return the largest free item from `item` down, but for `taken`, or -1. Shorten `skip`."""
    while item >= 0 and (where[item] < cursor or item == taken):
        lower = skip[item]
        if lower >= 0 and where[lower] < start:
            skip[item] = skip[lower]
        item = skip[item]
    return item


@helper
def shortfall(aim: int, total: int, scale: int) -> int:
    """Return the scaled gap to `aim`, squared so that one large gap outweighs several small."""
    gap = (max(aim - total, 0) * scale) >> SCALE_SHIFT
    return gap * gap


@kernel
def fill(
    queue: Ints,
    where: Ints,
    skip: Ints,
    load: Ints,
    limits: Ints,
    widths: Ints,
    ends: Ints,
    openers: Ints,
    effort: int,
    key: int,
    owner: Ints,
) -> int:
    """Fill one batch after another, and return how many there are.

    For each batch:

    1. Set an aim for each dimension, by how much it binds on the items that are left.
    2. Add random items until one does not fit. That one opens the next batch.
    3. Close the gap: propose to give back up to two members and take up to two free items, and
       accept if that comes nearer to the aims.

    Args:
        queue: the items of the closed batches, then of the open one, then the free ones.
        where: each item's position in `queue`.
        skip: `skip[i]` leads down from item `i` past closed items.
        limits: five rows: caps, scales, totals left, and room for the batch's totals and aims.
        widths, ends: run `r` of the items has the first size `widths[r]`, and stops at `ends[r]`.
        openers: if there are any, a batch opens with the first free one of these.
        effort: proposals for each member. With 0, a batch takes the largest that fit instead.
        owner: gets each item's batch.
    """
    none = len(queue)
    dims = len(limits) // 5
    unit, rest, used, aim = dims, 2 * dims, 3 * dims, 4 * dims
    cursor = batches = top = 0
    waiting = none
    tick = 1
    while cursor < none:
        start = cursor
        most = 1e-30  # the batches that the tightest dimension still needs; never 0
        for d in range(dims):
            most = max(most, float(limits[rest + d]) / float(limits[d]))
        for d in range(dims):
            # A dimension with room to spare over the rest of the epoch need not be filled. One
            # that falls behind gains pressure, which corrects it.
            cap = float(limits[d])
            pressure = float(limits[rest + d]) / cap / most
            limits[aim + d] = int(cap * (3.0 * pressure - 2.0)) - (limits[d] >> AIM_SLACK_SHIFT)
            limits[used + d] = 0

        # The item that did not fit goes first, so that large ones do not pile up at the end.
        while top < len(openers) and where[openers[top]] < cursor:
            top += 1
        item = openers[top] if top < len(openers) else waiting
        while cursor < none and (effort > 0 or cursor == start):
            if item == none or where[item] < cursor:
                tick += 1
                item = queue[cursor + below(draw(key, tick), none - cursor)]
            fits = True
            for d in range(dims):
                fits &= limits[used + d] + load[item * dims + d] <= limits[d]
            if not fits:
                break
            for d in range(dims):
                limits[used + d] += load[item * dims + d]
            place(queue, where, item, cursor)
            cursor += 1
        waiting = item

        # Close the gap. The score is how far the batch is from its aims.
        score = 0
        for d in range(dims):
            score += shortfall(limits[aim + d], limits[used + d], limits[unit + d])
        tries = effort * (min(cursor - start, COUNTED_MEMBERS) + 2) if effort else 1
        while tries > 0 and cursor < none and (score > 0 or effort == 0):
            tries -= 1
            # Propose: give back up to two members, though never the first; take a random
            # item or none; then take the largest item that fits the first dimension.
            out1 = out2 = in1 = in2 = none
            tick += 1
            random = draw(key, tick) if effort else 0
            held = cursor - start - 1
            if held > 0 and random & GIVE_BACK:
                out1 = queue[start + 1 + below(random, held)]
                if random & GIVE_BACK == GIVE_BACK:
                    out2 = queue[start + 1 + below(mix(random), held)]
                    out2 = none if out2 == out1 else out2
            if random & TAKE_RANDOM:
                in1 = queue[cursor + below(mix(random ^ 1), none - cursor)]
            room = limits[0] - limits[used] + load[out1 * dims] + load[out2 * dims]
            room -= load[in1 * dims]
            if room >= widths[0] and not (dims > 1 and random & SKIP_LARGEST == SKIP_LARGEST):
                run = last_run_within(widths, room)
                found = ends[run] - 1
                if dims > 1:  # items of one width differ in the other dimensions
                    found -= below(mix(random ^ 2), ends[run] - (ends[run - 1] if run else 0))
                found = free_item_below(found, in1, where, skip, start, cursor)
                in2 = found if found >= 0 else none
            fits = in1 != none or in2 != none
            trial = 0
            for d in range(dims):
                total = limits[used + d] + load[in1 * dims + d] + load[in2 * dims + d]
                total -= load[out1 * dims + d] + load[out2 * dims + d]
                fits &= total <= limits[d]
                trial += shortfall(limits[aim + d], total, limits[unit + d])
            if not fits or (trial >= score and effort > 0):
                continue
            score = trial
            if effort == 0:  # go on until nothing fits
                tries += 1
            for turn in range(4):
                item = (out1, out2, in1, in2)[turn]
                if item != none:
                    sign = 1 if turn > 1 else -1
                    place(queue, where, item, cursor - (sign < 0))
                    cursor += sign
                    for d in range(dims):
                        limits[used + d] += sign * load[item * dims + d]

        for position in range(start, cursor):
            owner[queue[position]] = batches
        for d in range(dims):
            limits[rest + d] -= limits[used + d]
        batches += 1
    return batches


@helper
def append(links: Ints, item: int, ring: int) -> None:
    """Move `item` to the end of `ring`. `links` holds each node's next, then its previous."""
    links[2 * links[2 * item + 1]] = links[2 * item]
    links[2 * links[2 * item] + 1] = links[2 * item + 1]
    last = links[2 * ring + 1]
    links[2 * last] = links[2 * ring + 1] = item
    links[2 * item] = ring
    links[2 * item + 1] = last


@kernel
def exchange(
    owner: Ints,
    links: Ints,
    load: Ints,
    limits: Ints,
    totals: Ints,
    focus: Ints,
    listed: Ints,
    watched: int,
    mode: int,
    tries: int,
    key: int,
) -> None:
    """Move and swap items between the first `watched` batches of `focus` and any others.

    Here the last two dimensions are the count and the cost, and `limits` has three rows: caps,
    floors, scales. REPAIR lessens the breach of the bounds, and follows it to other batches.
    LEVEL evens out costs within the bounds. STIR takes any swap within them.
    """
    none = len(owner)
    dims = len(limits) // 3
    for item in range(none):
        append(links, item, none + owner[item])
    for tick in range(tries):
        if watched == 0:
            break
        random = draw(key, tick)
        entry = below(random, watched)
        first = focus[entry]
        mine = links[2 * (none + first)]
        append(links, mine, none + first)  # so that members take turns
        if random & NEAR or mode == STIR:
            # Items with near numbers have near sizes, so that their swap is likely to fit.
            reach = 2 + (none >> (1 + ((random >> 1) & 7)))
            theirs = mine + below(mix(random), 2 * reach + 1) - reach
        else:
            theirs = below(mix(random), none)
        if theirs < 0 or theirs >= none or owner[theirs] == first:
            continue
        second = owner[theirs]
        if random & MOVE_ONE == 0 and mode != STIR:
            if random & MOVE_TO_FIRST:
                mine = none
            else:
                theirs = none

        mine_before = before = after = theirs_after = 0
        for d in range(dims - 1):
            cap, floor, scale = limits[d], limits[dims + d], limits[2 * dims + d]
            gain = load[theirs * dims + d] - load[mine * dims + d]
            a, b = totals[first * dims + d], totals[second * dims + d]
            mine_before += max(a - cap, floor - a, 0) * scale
            before += max(b - cap, floor - b, 0) * scale
            after += max(a + gain - cap, floor - a - gain, 0) * scale
            theirs_after += max(b - gain - cap, floor - b + gain, 0) * scale
        if mode == REPAIR and mine_before == 0:
            watched -= 1
            listed[first] = 0
            focus[entry] = focus[watched]
            continue
        if after + theirs_after > mine_before + before:
            continue
        if (theirs == none and totals[first * dims + dims - 2] == 1) or (
            mine == none and totals[second * dims + dims - 2] == 1
        ):
            continue
        if mode == LEVEL:
            gain = load[theirs * dims + dims - 1] - load[mine * dims + dims - 1]
            gap = totals[second * dims + dims - 1] - totals[first * dims + dims - 1]
            if abs(gap - 2 * gain) >= abs(gap):
                continue

        for d in range(dims):
            gain = load[theirs * dims + d] - load[mine * dims + d]
            totals[first * dims + d] += gain
            totals[second * dims + d] -= gain
        for turn in range(2):
            item, batch = (mine, theirs)[turn], (second, first)[turn]
            if item != none:
                owner[item] = batch
                append(links, item, none + batch)
        if theirs_after > 0 and listed[second] == 0:
            listed[second] = 1
            focus[watched] = second
            watched += 1


@kernel
def add_up(owner: Ints, load: Ints, totals: Ints, dims: int) -> None:
    """Add each item's row of `load` to its batch's row of `totals`."""
    for item in range(len(owner)):
        for d in range(dims):
            totals[owner[item] * dims + d] += load[item * dims + d]
