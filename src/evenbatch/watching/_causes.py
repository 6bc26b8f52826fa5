"""Split the time that a run loses among its causes, for the `WatchReport`.

The causes are uneven batches, ranks that are slow whatever they get, and a slow loader.

- A batch's **own** time is that of its forward and backward pass, without waiting for other ranks.
- **Waiting** is the share of that time in which ranks wait for the slowest.
- `timings.table` adds up a value of each batch, by step (rows) and rank (columns).
- The **fit** has each batch's time as its sizes predict it, and each rank's factor of slowness.
"""

from typing import Literal, NamedTuple

import numpy as np

from ._fitting import Fit
from ._timings import Timings, waiting_of

Cause = Literal["batches", "rank", "loader"]

# Below these shares of the time, a cause is not worth naming.
_LITTLE_WAITING = 0.05
_LITTLE_WITHOUT_SIZES = 0.1  # higher, since noise then counts as uneven batches
_LITTLE_LOADING = 0.1


class Losses(NamedTuple):
    """The three parts of waiting, which add up to it.

    Attributes:
        rank: from slow ranks.
        batches: from uneven batches.
        noise: what would be left without both. Without sizes it is counted among `batches`.
    """

    rank: float
    batches: float
    noise: float


def loading_of(timings: Timings) -> float:
    """Return the share of the wall time that the worst rank spends on fetching batches."""
    shares = timings.table(timings.loading).sum(axis=0) / timings.table(timings.wall).sum(axis=0)
    return min(float(shares.max()), 1.0)


def busy_share(timings: Timings) -> float:
    """Return the share of the wall time in which some rank is in a forward or backward pass."""
    wall = timings.wall.sum() / timings.ranks
    return min(float(timings.table(timings.own).max(axis=1).sum() / wall), 1.0)


def losses_of(timings: Timings, fit: Fit) -> Losses:
    """Split the waiting into that from slow ranks, from uneven batches and from noise.

    Each cause is divided out of the measured times, to see how much waiting is left without it.
    """
    measured, fitted = timings.table(timings.own), timings.table(fit.seconds)
    waiting = waiting_of(measured)
    waiting_on_equal_ranks = min(waiting_of(measured / fit.slowness), waiting)
    if not timings.names:  # no sizes were watched, so noise cannot be told from uneven batches
        return Losses(
            rank=waiting - waiting_on_equal_ranks, batches=waiting_on_equal_ranks, noise=0.0
        )
    # The times if every rank had had its step's mean batch, with the same noise and slowness.
    times_of_equal_batches = measured / fitted * fitted.mean(axis=1, keepdims=True)
    noise = min(waiting_of(times_of_equal_batches / fit.slowness), waiting_on_equal_ranks)
    # Each cause hides a part of the other. So take the mean of removing ranks first, and last.
    if_removed_first = waiting - waiting_on_equal_ranks
    if_removed_last = max(waiting_of(times_of_equal_batches) - noise, 0)
    rank = (if_removed_first + if_removed_last) / 2
    rank = min(rank, waiting - noise) if (fit.slowness > 1).any() else 0.0
    return Losses(rank=rank, batches=waiting - noise - rank, noise=noise)


def cause_of(timings: Timings, losses: Losses) -> Cause | None:
    """Return the cause that takes most of the wall time, unless all are small."""
    little = _LITTLE_WAITING if timings.names else _LITTLE_WITHOUT_SIZES
    loading, busy = loading_of(timings), busy_share(timings)
    # Losses are shares of the time in the model. `busy` turns them into shares of the wall time.
    shares: dict[Cause, float] = {}
    if losses.batches >= little:
        shares["batches"] = losses.batches * busy
    if losses.rank >= _LITTLE_WAITING:
        shares["rank"] = losses.rank * busy
    if loading >= _LITTLE_LOADING:
        shares["loader"] = loading
    return max(shares, key=shares.__getitem__, default=None)


def slow_ranks_of(fit: Fit) -> list[int]:
    """Return the ranks that are slow whatever batches they get."""
    return [int(rank) for rank in np.flatnonzero(fit.slowness > 1)]
