"""Split the time that is lost among its causes."""

from typing import Literal, NamedTuple

import numpy as np

from ._fitting import Fit
from ._timings import Timings, waiting_of

Cause = Literal["batches", "rank", "loader"]

_LITTLE_WAITING = 0.05
_LITTLE_WITHOUT_SIZES = 0.1  # since noise is then a part of it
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
    """Take one cause after the other out of the measured times, and see what waiting is left."""
    measured, fitted = timings.table(timings.own), timings.table(fit.seconds)
    waiting = waiting_of(measured)
    on_equal_ranks = min(waiting_of(measured / fit.slowness), waiting)
    if not timings.names:
        return Losses(waiting - on_equal_ranks, on_equal_ranks, 0.0)
    on_equal_batches = measured / fitted * fitted.mean(axis=1, keepdims=True)
    noise = min(waiting_of(on_equal_batches / fit.slowness), on_equal_ranks)
    # Each cause hides a part of the other. So take the mean of removing ranks first, and last.
    rank = (waiting - on_equal_ranks + max(waiting_of(on_equal_batches) - noise, 0)) / 2
    rank = min(rank, waiting - noise) if (fit.slowness > 1).any() else 0.0
    return Losses(rank, waiting - noise - rank, noise)


def cause_of(timings: Timings, losses: Losses) -> Cause | None:
    """Return the cause that takes most of the wall time, unless all are small."""
    little = _LITTLE_WAITING if timings.names else _LITTLE_WITHOUT_SIZES
    loading, busy = loading_of(timings), busy_share(timings)
    shares: dict[Cause, float] = {}
    if losses.batches >= little:
        shares["batches"] = losses.batches * busy
    if losses.rank >= _LITTLE_WAITING:
        shares["rank"] = losses.rank * busy
    if loading >= _LITTLE_LOADING:
        shares["loader"] = loading
    return max(shares, key=shares.__getitem__, default=None)


def slow_ranks_of(fit: Fit) -> list[int]:
    """Return the ranks that are slow whatever they get."""
    return [int(rank) for rank in np.flatnonzero(fit.slowness > 1)]
