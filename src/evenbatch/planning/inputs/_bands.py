"""Bands of nearly equal lengths, whose samples mix freely at the price of some padding.

Sorting by length makes the same batches in every epoch unless many samples tie. Samples of one band
count as tied. A band grows until its padding reaches a price for each sample of a batch, and the
price is the lowest that brings the repeats down to the aim, or else the highest within the budget.
"""

import bisect
import functools

import numpy as np

from ..base import Ints, kernel, pinned

_PRICES = 200  # four to a power of two
_PRICE_UNIT = 256.0


def band_starts(
    lengths: Ints,
    counts: Ints,
    entries: Ints,
    batch: Ints,
    walls: Ints,
    budget: float,
    thinning: float,
) -> Ints | None:
    """Return where bands begin among the ordered classes; None if ties mix well or none fit.

    Args:
        lengths: a row for each padded length.
        counts, entries: each class's samples, and all their padded entries.
        batch: for each class, the samples in a batch of it.
        walls: true at the classes that must begin a band.
        budget: the share of padding that the bands may add.
        thinning: the share of the samples that are sorted together.
    """
    totals = np.maximum(lengths @ entries, 1)
    # In the kernel, each length counts in units that give it the same total.
    alike = np.ascontiguousarray((lengths * (totals.max() / totals)[:, None]).astype(np.int64).T)

    def padding(starts: Ints) -> float:
        """Return the share of padding, if every sample is as long as the longest of its band."""
        padded = np.maximum.reduceat(lengths, starts, axis=1) @ np.add.reduceat(entries, starts)
        return float(1 - (totals / np.maximum(padded, 1)).min())

    # With several lengths, even bands of a single batch pad. That is not charged to the budget.
    if len(lengths) > 1:
        budget += padding(np.flatnonzero(np.diff(np.cumsum(counts / batch) // 1, prepend=-1)))

    @functools.lru_cache(2)
    def starts_at(price: int) -> Ints:
        """Return where bands begin at this step of the scale of prices."""
        opens = np.ones(len(counts), np.uint8)
        if price:
            opens[1:] = walls[1:]
            grow(
                opens,
                alike.ravel(),
                counts,
                batch,
                np.zeros(len(lengths), np.int64),
                (4 + price % 4) << price // 4,
            )
        return np.flatnonzero(opens)

    def mixes(price: int) -> bool:
        """Return whether few enough pairs of samples would meet again in the next epoch."""
        starts = starts_at(price)
        held, mates = np.add.reduceat(counts, starts), batch[starts] - 1
        pairs = held * mates.astype(np.float64)
        again = pairs * np.minimum(mates / np.maximum(held * thinning - 1, 1), 1)
        return bool(np.cumsum(again)[-1] <= pinned.AIMED_REPEATS * np.cumsum(pairs)[-1])

    def overspends(price: int) -> bool:
        return padding(starts_at(price)) > budget

    if mixes(0):
        return None
    price = bisect.bisect(range(_PRICES), False, 1, key=lambda p: overspends(p) or mixes(p))
    starts = starts_at(price - overspends(price))
    return starts if len(starts) < len(counts) else None


@kernel
def grow(opens: Ints, lengths: Ints, counts: Ints, batch: Ints, tops: Ints, price: int) -> None:
    """Mark in `opens` each class that would raise its band's padding above the price.

    `lengths` is flat, class by class. `tops` is scratch space for a band's largest lengths.
    """
    dims = len(tops)
    held = total = members = 0
    for c in range(len(opens)):
        own = top = 0
        for d in range(dims):
            tops[d] = max(tops[d], lengths[c * dims + d])
            own, top = own + lengths[c * dims + d], top + tops[d]
        held, total = held + counts[c], total + own * counts[c]
        if opens[c] or float(top * held - total) * _PRICE_UNIT > float(price) * float(members):
            opens[c] = 1
            held, total, members = counts[c], own * counts[c], batch[c]
            for d in range(dims):
                tops[d] = lengths[c * dims + d]
