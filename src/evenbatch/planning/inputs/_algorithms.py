"""The versions of the planner, which users choose with `algorithm=`, and what each switches on.

A released algorithm never changes a batch, so that a stored run goes on as it began. To change a
batch, add a field to `Features`, and a row to `_FEATURES` that switches it on. The rest of the
package asks `Options.features`, and never compares the number.
"""

import dataclasses
from typing import Any

from ...support import PlanError
from ._checks import whole


@dataclasses.dataclass(frozen=True)
class Features:
    """The ways in which an algorithm may differ from the first, which has none of them."""

    # Costs and limits
    corrects_cost_overflow: bool = False
    """Where a cost function overflows int64, its true values count, and not the wrapped ones."""
    refuses_huge_totals: bool = False
    """A reachable cap above `HIGHEST_BOUND` is refused, and not lowered to that in silence."""

    # Padding
    groups_by_every_length: bool = False
    """With several padded lengths, a batch's samples are alike in each, not just in the largest."""
    spends_padding_by_default: bool = False
    """Under a cap on one length, `extra_padding` is above 0 unless the user sets it."""

    # Packing under a cap
    hurries_large_plans: bool = False
    """Plans of `LARGE_PLAN` samples or more are packed in quicker ways."""
    hurries_large_steps: bool = False
    """With over `MANY_STEP_BATCHES` batches in a step, fewer samples are packed one by one."""
    stirs_small_batches: bool = False
    """Batches of few samples swap members for longer, so that they differ between epochs."""
    varies_dropped_samples: bool = False
    """The samples that a padded floor leaves out differ between epochs."""
    deals_to_meet_floors: bool = False
    """If a packing misses a floor, the sorted samples are dealt to and fro among the batches."""

    # Chunks
    sweeps_chunks: bool = False
    """Pools of chunks that are small, or hard to pack one by one, are packed in one sweep."""
    shortens_chunk_search: bool = False
    """Packing pool by pool gives up sooner: after `POOL_NODES`, and after `FLOOR_LAYOUTS`."""
    graphnet_short_batches: bool = False
    """GraphNeT's sampler uses `short_batches`, and keeps its workers when Lightning rebuilds it."""

    # Draws
    draws_afresh: bool = False
    """Every lap through a source has an order of its own, which follows the seed."""
    keeps_every_draw: bool = False
    """Draws that do not fit the epoch's steps are never left out, unless `remainder` is "drop"."""
    filler_from_own_source: bool = False
    """A filler comes from its step's source. Otherwise one filler serves all sources."""

    # Restarts under other options
    restart_keeps_steps: bool = False
    """Under the same `global_batch_size`, the remaining steps keep their samples."""
    restart_retries_left_out: bool = False
    """Every restart in an epoch may schedule samples that were left out, not just the first."""
    restart_keeps_means: bool = False
    """Padded sizes are always compared by the dataset's means, never by the unseen samples'."""

    # Streams
    levels_buffer_costs: bool = False
    """Where ranks are balanced on a named cost, a buffer is packed into batches of like cost."""
    matches_peer_costs: bool = False
    """Ranks that each plan their own samples order their batches so that like costs can meet."""
    has_comparable_costs: bool = False
    """The costs of different buffers have one unit, so they can be compared and added up."""


_ALGORITHM_1 = Features()
_ALGORITHM_2 = Features(
    corrects_cost_overflow=True,
    refuses_huge_totals=True,
    groups_by_every_length=True,
    spends_padding_by_default=True,
    hurries_large_plans=True,
    hurries_large_steps=True,
    stirs_small_batches=True,
    varies_dropped_samples=True,
    deals_to_meet_floors=True,
    sweeps_chunks=True,
    shortens_chunk_search=True,
    graphnet_short_batches=True,
    draws_afresh=True,
    keeps_every_draw=True,
    filler_from_own_source=True,
    restart_keeps_steps=True,
    restart_retries_left_out=True,
    restart_keeps_means=True,
)
_ALGORITHM_3 = dataclasses.replace(
    _ALGORITHM_2, levels_buffer_costs=True, matches_peer_costs=True, has_comparable_costs=True
)
_FEATURES = {1: _ALGORITHM_1, 2: _ALGORITHM_2, 3: _ALGORITHM_3}

NEWEST_ALGORITHM = max(_FEATURES)
ALGORITHM = 2  # the newest that changes a plan. Algorithm 3 changes only streams.


def features_of(algorithm: int) -> Features:
    """Return what an algorithm switches on, or raise `PlanError` if this release lacks it."""
    if algorithm not in _FEATURES:
        raise PlanError(
            f"algorithm={algorithm} is unknown: this release has 1 to {NEWEST_ALGORITHM}. "
            "Name one of those, or upgrade evenbatch."
        )
    return _FEATURES[algorithm]


def known_algorithm(value: Any) -> int:
    """Check an algorithm that a user has named, and return the one that makes a plan's batches."""
    algorithm = whole("algorithm", value, 1)
    features_of(algorithm)  # refuses an unknown one
    return min(algorithm, ALGORITHM)
