"""The schedule under `max_total`: lay out classes into batches, anew in each epoch."""

import functools
import warnings

import numpy as np

from ...support import PlanError, count_of
from ..base import Batches, Ints, ceil_div, derive, join, pinned
from ..inputs import Problem, ProblemBounds
from ..packing import Fitting, Tiling, dropped, fitted, stirred, stirred_long, tiling_of
from ._dealing import DealtEpoch
from ._schedule import Schedule


class CappedSchedule:
    """Packs each epoch under a cap, always into as many batches as epoch 0.

    A layout is a `Tiling`, whose patterns repeat, and batches for the samples outside it. An epoch
    that finds no layout of its own takes that of epoch 0, stirred.
    """

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        self._problem = problem
        self._bounds = ProblemBounds(problem)
        step_batches = problem.options.step_batches
        self._spare = pinned.SPARE_STEPS * step_batches
        if problem.options.features.hurries_large_steps and step_batches > pinned.MANY_STEP_BATCHES:
            self._spare = step_batches + (pinned.SPARE_STEPS - 1) * pinned.MANY_STEP_BATCHES
        tiling, self._rest = self._layout_of(steps) if steps else self._first_layout()
        self.drops = len(tiling.rest) - len(self._rest.members)
        self._tiling = tiling._replace(rest=np.empty(0, np.int64))
        self._batches = tiling.batches + len(self._rest.counts)
        self.steps = ceil_div(self._batches, step_batches)
        self.missing = self.steps * step_batches - self._batches

    def epoch(self, number: int) -> DealtEpoch:
        key = self._problem.key(number)
        tiling, rest = self._layout(key) if number else (self._tiling, self._rest)
        if self._problem.options.features.stirs_small_batches:
            rest = stirred_long(self._bounds, rest, derive(key, "stir"))
            if len(tiling.repeats) and np.ptp(tiling.repeats) == 0:  # or items could not trade
                patterns = stirred_long(self._bounds, tiling.patterns, derive(key, "stir tile"))
                tiling = tiling._replace(patterns=patterns)
        repeats = np.concatenate([tiling.repeats, np.ones(len(rest.counts), np.int64)])
        return DealtEpoch(self._problem, join([tiling.patterns, rest]), repeats, key)

    def filler(self, epoch: int, step: int) -> Ints:
        return self._filler

    @functools.cached_property
    def _filler(self) -> Ints:
        return filler_for(self._bounds, self)

    def _layout_of(self, steps: int) -> tuple[Tiling, Batches]:
        """Return a layout of exactly this many steps, or raise `PlanError`.

        Algorithm 1 leaves out what does not fit, even unasked.
        """
        problem, options = self._problem, self._problem.options
        batches = min(steps * options.step_batches, int(problem.counts.sum()))
        if options.remainder == "drop":
            batches -= batches % options.step_batches
        may_drop = options.remainder == "drop" or not options.features.keeps_every_draw
        for drops in (0, len(problem.samples)) if may_drop else (0,):
            if found := self._attempts(problem.key(0), batches, drops, pinned.LAYOUT_ATTEMPTS):
                if drops and options.remainder != "drop":
                    warnings.warn(
                        f"This epoch's draws do not fit its {count_of(steps, 'step')}: left_out "
                        "lists the rest. Pass algorithm=2, which leaves no draw out.",
                        stacklevel=2,
                    )
                return found
        raise PlanError(
            f"No plan of {count_of(steps, 'step')} is found under {self._bounds.words()}."
        )

    def _first_layout(self) -> tuple[Tiling, Batches]:
        """Return epoch 0's layout, in as few whole steps as `remainder` allows."""
        problem, bounds, options = self._problem, self._bounds, self._problem.options
        key = problem.key(0)
        while True:
            tiling = tiling_of(bounds, self._spare, derive(key, pinned.TILING_KEY))
            fitting = Fitting(bounds, tiling.rest, tiling.batches, key)
            if found := fitting.even():
                return tiling, found
            fewest, most = bounds.fewest(bounds.load, problem.counts), bounds.most_batches()
            # More samples outside the tiles leave more freedom, unless counting rules it out.
            if not tiling.batches or most - most % options.step_batches < fewest:
                break
            self._spare *= pinned.SPARE_GROWTH
        if options.remainder == "drop":
            if found := fitting.dropping():
                return tiling, found
            raise PlanError(
                f"remainder='drop' would leave out all {problem.counts.sum():,} samples: no step "
                f"could be made for {options.rank_words()} under {bounds.words()}. "
                "Pass remainder='fill', or lower num_replicas"
                + (f" or {options.floor_words()}." if options.has_floor else ".")
            )
        found = fitting.uneven()
        if found is None or options.remainder == "error":
            raise fitting.refusal(even=found is not None)
        return tiling, found

    def _layout(self, key: int) -> tuple[Tiling, Batches]:
        """Return a later epoch's layout, with as many batches as the first."""
        # Where patterns repeat, classes are large, so that dealing alone would be fresh.
        found = self._attempts(
            key,
            self._batches,
            self.drops,
            1 if self._tiling.repeats.max(initial=1) > 1 else pinned.LAYOUT_ATTEMPTS,
        )
        return found or (self._tiling, stirred(self._bounds, self._rest, key))

    def _attempts(
        self, epoch_key: int, total: int, drops: int, attempts: int
    ) -> tuple[Tiling, Batches] | None:
        """Try for a layout of `total` batches that leaves out at most `drops` samples.

        Each attempt keeps more samples outside the tiles. Return None if all fail.
        """
        for attempt in range(attempts):
            key = derive(epoch_key, attempt)
            tiling = tiling_of(
                self._bounds,
                self._spare * pinned.SPARE_GROWTH**attempt,
                derive(key, pinned.TILING_KEY),
            )
            if (batches := total - tiling.batches) <= 0:
                continue  # not pinned: no input is known whose tiles alone exceed the count
            if drops:
                found = dropped(self._bounds, tiling.rest, batches, drops, key)
            else:
                found = fitted(self._bounds, tiling.rest, batches, key)
            if found:
                return tiling, found
        return None


def filler_for(bounds: ProblemBounds, schedule: Schedule) -> Ints:
    """Return a filler batch that keeps the floors: one cheap sample if that is enough."""
    problem = bounds.problem
    alone = (bounds.load >= bounds.floors).all(axis=1) & (problem.counts > 0)
    if (alone & ~problem.over).any() or problem.over[problem.counts > 0].all():
        return problem.smallest_sample(alone)
    # No sample meets the floor by itself, so borrow the shortest real batch.
    batches = schedule.epoch(0).batches(0, schedule.steps, None)
    shortest = np.where(batches.counts, batches.counts, len(problem.samples) + 1).argmin()
    return batches.take(np.array([shortest])).members
