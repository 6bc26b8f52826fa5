"""What a stream tells its user about a pass: fillers, waiting, and reading again.

`Progress` shows each step to an `Adviser`. Nothing here changes a batch.

Words used here:

- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- A *filler* is a batch of loss weight 0, for a rank that has no *real* one.
- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- Ranks *communicate* if there are several, each reads its own part, and they must take equally many
  steps (`remainder` is not "uneven"). They then *exchange* messages to agree on the steps.
- A rank has *run dry* when its part has no more samples.
- *Waiting* is the share of a step in which a rank idles for the slowest, by the batches' costs.
- The *ledger* records which samples of the shards are used.
"""

import logging
import math
import warnings
from typing import Any

import numpy as np

from ..planning import Ints
from ._position import StreamPosition, WorkerPositions
from ._recipe import Recipe
from ._shard_ledger import Ledger
from ._shards import Shards
from ._steps import StreamStep

_MANY_FILLERS = 0.05  # of all batches
_MUCH_WAITING = 0.10  # of the slowest rank's cost. More than this gets a warning,
_LITTLE_WAITING = 0.05  # whose advice aims at this.
_FEWEST_STEPS = 50  # from which the waiting can be estimated
_MOST_STEPS = 256  # after which it is estimated, if the pass has not ended
_log = logging.getLogger("evenbatch")


class Adviser:
    """Watches the steps of one pass on the first rank.

    Attributes:
        watches_waiting: it still collects the steps' costs, to estimate how long ranks wait.
    """

    def __init__(self, recipe: Recipe, watches_waiting: bool) -> None:
        self._recipe = recipe
        self._watches_fillers = recipe.communicates
        # The advice is a larger buffer, which would not change the steps of a fixed count.
        can_advise = not recipe.step_samples
        can_add_costs = recipe.options().features.has_comparable_costs
        knows_all_ranks = recipe.communicates or recipe.ranks_per_part > 1
        self.watches_waiting = watches_waiting and can_advise and can_add_costs and knows_all_ranks
        self._costs: list[Any] = []  # of each step

    def see(self, step: StreamStep) -> None:
        """Take note of a step, and warn of fillers or waiting once there is reason to."""
        if self._watches_fillers and _has_many_fillers(step):
            self._watches_fillers = False
            _warn_of_fillers(step.after, self._recipe)
        if self.watches_waiting:
            self._costs.append(step.costs())
            if len(self._costs) == _MOST_STEPS:
                self._warn_if_waiting()

    def end(self, position: StreamPosition, ledger: Ledger | None) -> None:
        """Give the advice that is still due at the end of a pass, and log the pass's totals."""
        if self.watches_waiting and len(self._costs) >= _FEWEST_STEPS:
            self._warn_if_waiting()
        if self._recipe.communicates and self._recipe.packing["remainder"] == "drop":
            _say_what_is_dropped(self._recipe, ledger)
        if self._recipe.ranks > 1 and position.batches:
            _log.info(
                f"evenbatch: epoch {self._recipe.epoch or 0} of the stream had "
                f"{position.batches:,} batches, of which {position.fillers:,} "
                f"({position.fillers / position.batches:.2%}) were fillers"
            )

    def _warn_if_waiting(self) -> None:
        """Warn if the costs so far say that ranks wait much for each other, and stop watching.

        The warning names a `buffer` or `lookahead` that should bring the waiting down to
        `_LITTLE_WAITING`.
        """
        self.watches_waiting = False
        recipe = self._recipe
        waiting = _share_of_waiting(np.array(self._costs[:-1]))  # the last step may be short
        if waiting <= _MUCH_WAITING:
            return
        # Chance differences between ranks shrink as the root of the samples that they choose from.
        # So the factor is the square of the wanted gain, rounded up to a power of two.
        factor = 2 ** math.ceil(2 * math.log2(waiting / _LITTLE_WAITING))
        # Ranks that communicate match their batches within `lookahead`, and others within a buffer.
        advice = f"buffer={recipe.buffer * factor}"
        if recipe.communicates:
            advice = f"lookahead={recipe.lookahead * factor}"
            if not recipe.has_shards:
                advice += ", and give each rank the same mix of samples"
        warnings.warn(
            f"By the batches' costs, ranks wait for each other {waiting:.0%} of the time. To "
            f"choose from more samples, pass {advice}.",
            stacklevel=2,
        )


def _share_of_waiting(costs: Ints) -> float:
    """Return the share of the time that ranks wait, from costs by step, turn and rank."""
    has_no_filler = (costs > 0).all(axis=(1, 2))  # fillers have their own advice
    by_step_and_rank = costs[has_no_filler].sum(axis=1)
    if not len(by_step_and_rank):
        return 0.0
    working = by_step_and_rank.mean(axis=1).sum()  # the time that an average rank works
    elapsed = by_step_and_rank.max(axis=1).sum()  # each step lasts as long as its slowest rank
    return float(1 - working / elapsed)


def _say_what_is_dropped(recipe: Recipe, ledger: Ledger | None) -> None:
    """Log the share of an epoch that was left out, since it ended when the first rank ran dry.

    Only a stream of shards can estimate that share, from its ledger. It logs nothing if all was
    used. Any other stream logs that the share is not known.
    """
    left_out = "the rest of the other ranks' parts is left out, and how much that is is not known"
    if ledger is not None and isinstance(recipe.source, Shards):
        # Estimate how much of each shard is unused.
        ledger = ledger.without_pending()
        done = ledger.done
        unused = (~done).astype(np.float64)  # the share of each shard
        for number, shard in ledger.opened.items():
            # All samples before `offset` are used, and `beyond` has a bit for each later one.
            used = shard.offset + shard.beyond.bit_count()
            if shard.length:
                unused[number] = 1 - used / shard.length
            else:  # its end has not been seen, so take it to be half used
                unused[number] = 0.5 if used else 1.0
        if not unused.any():
            return
        # Average those shares, weighted by the shards' sizes.
        share = unused @ recipe.source.sizes / (recipe.source.sizes.sum() or 1)
        unfinished = int((~done).sum())
        left_out = f"about {share:.1%} is left out, from {unfinished:,} of {len(done):,} shards"
    _log.warning(
        f"evenbatch: epoch {recipe.epoch or 0} of the stream ended with a rank dry: {left_out}"
    )


def _has_many_fillers(step: StreamStep) -> bool:
    """Return whether a rank has run dry, and the fillers so far are worth a warning."""
    position = step.after
    if position.fillers <= _MANY_FILLERS * position.batches:
        return False
    _, real = step.units_and_real()  # by turn and rank
    is_a_rank_dry = not real.any(axis=0).all()  # some rank has only fillers in this step
    fill_more_than_a_step = position.fillers > real.size  # those of one step cannot be helped
    return is_a_rank_dry and fill_more_than_a_step


def _warn_of_fillers(position: StreamPosition, recipe: Recipe) -> None:
    """Warn that some ranks serve fillers, and say how to even out their parts."""
    fix = "Give the ranks parts of more equal size, or pass sharded=False or remainder='drop'."
    if recipe.has_shards:
        fix = "Use several times as many shards as ranks, and map each to its size in bytes."
    warnings.warn(
        f"Some ranks' parts have run out: {position.fillers:,} of the {position.batches:,} batches "
        f"so far are fillers, which train nothing. {fix}",
        stacklevel=2,
    )


def say_if_skipping(recipe: Recipe, positions: WorkerPositions) -> None:
    """Log how much a restart reads again, if the source cannot seek to its place."""
    why_no_state = recipe.source.why_no_state
    buffers_read_again = 0
    # A worker that has not begun has no position. Any other reads the buffer before its own again
    # in any case, so only the earlier ones count.
    for start, _ in filter(None, positions.workers):
        can_seek = start.source is not None and not why_no_state
        if start.buffer > 1 and not can_seek:
            buffers_read_again += start.buffer - 1
    if buffers_read_again and recipe.rank == 0:
        reason = why_no_state or "had no state_dict when the run was saved"
        _log.warning(
            f"evenbatch: the source {reason}, so the stream skips ahead: it reads about "
            f"{buffers_read_again * recipe.buffer:,} samples again, without using them"
        )
