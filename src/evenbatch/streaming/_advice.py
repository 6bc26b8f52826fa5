"""What a stream tells its user about a pass: fillers, waiting, and reading again."""

import logging
import math
import warnings
from typing import Any

import numpy as np

from ._position import StreamPosition, WorkerPositions
from ._recipe import Recipe
from ._shard_ledger import Ledger
from ._shards import Shards
from ._steps import StreamStep

_MANY_FILLERS = 0.05  # of all batches
_MUCH_WAITING, _LITTLE_WAITING = 0.10, 0.05  # of the slowest rank's cost
_FEWEST_STEPS, _MOST_STEPS = 50, 256  # from which the waiting is told
_log = logging.getLogger("evenbatch")


class Adviser:
    """Watches the steps of one pass on the first rank.

    Attributes:
        watches_waiting: until it has seen enough steps to tell.
    """

    def __init__(self, recipe: Recipe, watches_waiting: bool) -> None:
        self._recipe, self._watches_fillers = recipe, recipe.communicates
        # No buffer changes the steps of a fixed count, and older costs cannot be added up.
        can_tell = not recipe.step_samples and recipe.algorithm > 2
        knows_all_ranks = recipe.communicates or recipe.sharing > 1
        self.watches_waiting = watches_waiting and can_tell and knows_all_ranks
        self._costs: list[Any] = []  # of each step

    def see(self, step: StreamStep) -> None:
        if self._watches_fillers and _has_many_fillers(step):
            self._watches_fillers = False
            _warn_of_fillers(step.after, self._recipe)
        if self.watches_waiting:
            self._costs.append(step.costs())
            if len(self._costs) == _MOST_STEPS:
                self._tell_waiting()

    def end(self, position: StreamPosition, ledger: Ledger | None) -> None:
        if self.watches_waiting and len(self._costs) >= _FEWEST_STEPS:
            self._tell_waiting()
        if self._recipe.communicates and self._recipe.packing["remainder"] == "drop":
            _say_what_is_dropped(self._recipe, ledger)
        if self._recipe.ranks > 1 and position.batches:
            _log.info(
                f"evenbatch: epoch {self._recipe.epoch or 0} of the stream had "
                f"{position.batches:,} batches, of which {position.fillers:,} "
                f"({position.fillers / position.batches:.2%}) were fillers"
            )

    def _tell_waiting(self) -> None:
        recipe, self.watches_waiting = self._recipe, False
        by_turn = np.array(self._costs[:-1])  # the last step may be short
        costs = by_turn[(by_turn > 0).all(axis=(1, 2))].sum(axis=1)  # fillers have their own advice
        waiting = 1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum() if len(costs) else 0
        if waiting <= _MUCH_WAITING:
            return
        # Chance differences between ranks shrink as the root of the samples that they choose from.
        factor = 2 ** math.ceil(2 * math.log2(waiting / _LITTLE_WAITING))
        advice = f"buffer={recipe.buffer * factor}"
        if recipe.communicates:
            advice = f"lookahead={recipe.lookahead * factor}"
            advice += "" if recipe.has_shards else ", and give each rank the same mix of samples"
        warnings.warn(
            f"By the batches' costs, ranks wait for each other {waiting:.0%} of the time. To "
            f"choose from more samples, pass {advice}.",
            stacklevel=2,
        )


def _say_what_is_dropped(recipe: Recipe, ledger: Ledger | None) -> None:
    """Log the share of an epoch that was left out, since it ended when the first rank ran dry."""
    fact = "the rest of the other ranks' parts is left out, and how much that is is not known"
    if ledger is not None and isinstance(recipe.source, Shards):
        done, opened, *_ = ledger.settled()
        unused = (~done).astype(np.float64)
        for shard, own in opened.items():
            used = own.offset + own.beyond.bit_count()
            # A shard whose end has not been seen is taken to be half used.
            unused[shard] = 1 - used / own.length if own.length else 1 - (used > 0) / 2
        if not unused.any():
            return
        share = unused @ recipe.source.sizes / (recipe.source.sizes.sum() or 1)
        fact = f"about {share:.1%} is left out, from {int((~done).sum()):,} of {len(done):,} shards"
    _log.warning(
        f"evenbatch: epoch {recipe.epoch or 0} of the stream ended with a rank dry: {fact}"
    )


def _has_many_fillers(step: StreamStep) -> bool:
    """Return whether dry ranks are worth a warning. Those of one last step cannot be helped."""
    position = step.after
    if position.fillers <= _MANY_FILLERS * position.batches:
        return False
    real = step.units_and_real()[1]
    return position.fillers > real.size and not real.any(axis=0).all()


def _warn_of_fillers(position: StreamPosition, recipe: Recipe) -> None:
    fix = "Give the ranks parts of more equal size, or pass sharded=False or remainder='drop'."
    if recipe.has_shards:
        fix = "Use several times as many shards as ranks, and map each to its size in bytes."
    warnings.warn(
        f"Some ranks' parts have run out: {position.fillers:,} of the {position.batches:,} batches "
        f"so far are fillers, which train nothing. {fix}",
        stacklevel=2,
    )


def say_if_skipping(recipe: Recipe, marks: WorkerPositions) -> None:
    """Log how much is read again, if the source cannot seek to its place."""
    starts = [mark[0] for mark in marks.workers if mark and mark[0].buffer > 1]
    reason = recipe.source.why_no_state or "had no state_dict when the run was saved"
    blind = [s.buffer - 1 for s in starts if s.source is None or recipe.source.why_no_state]
    if blind and recipe.rank == 0:
        _log.warning(
            f"evenbatch: the source {reason}, so the stream skips ahead: it reads about "
            f"{sum(blind) * recipe.buffer:,} samples again, without using them"
        )
