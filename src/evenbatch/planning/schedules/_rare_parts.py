"""The schedule for draws in parts that share no step, where some part has only a few draws.

Rounding such a part's draws would change its share, or silence it. So its draws differ between
epochs, and an epoch that needs fewer steps than the plan has spreads its largest parts over more.
"""

import warnings

import numpy as np

from ...support import PlanError
from ..base import Ints, derive
from ..inputs import Problem
from ._drawing import Draws
from ._fresh_draws import FreshDraws
from ._mixtures import DrawnSchedule
from ._parts import Part, PartsSchedule
from ._schedule import PartPlanner
from ._step_count import in_steps


class RarePartsSchedule:
    """Gives all epochs as many steps as the most demanding needs. `missing` is epoch 0's."""

    def __init__(self, problem: Problem, plan: PartPlanner, draws: Draws) -> None:
        assert isinstance(draws, FreshDraws)
        self._problem, self._plan, self._draws = problem, plan, draws
        fewest, most = draws.part_counts
        fullest = DrawnSchedule(problem, plan, draws.at_most()).epoch(0).parts
        self._enough = np.zeros_like(most)
        self._enough[most > 0] = [part.schedule.steps for part in fullest]
        # A step needs a sample, so a part with few draws takes one more step when it has one more.
        least = np.minimum(self._enough, fewest)
        growing = int(np.count_nonzero(least < self._enough))
        self.steps = int(least.sum()) + min(growing, draws.count - int(fewest.sum()))
        self._first = self._laid_out(0)
        self._latest, self.missing = (0, self._first), self._first.missing

    def epoch(self, number: int) -> PartsSchedule:
        if (latest := self._latest)[0] != number:
            self._latest = latest = number, self._later(number) if number else self._first
        return latest[1]

    def filler(self, epoch: int, step: int) -> Ints:
        return self.epoch(epoch).filler(epoch, step)

    def _later(self, number: int) -> PartsSchedule:
        """Return an epoch after the first, with a warning if it has new fillers or other draws."""
        try:
            epoch = self._laid_out(number)
        # not pinned: no input is known whose draws do not fit
        except PlanError:
            warnings.warn(
                f"The draws of epoch {number} do not fit the plan's steps, so they are exchanged "
                "for those of epoch 0. Raise num_samples, which makes the epochs more alike.",
                stacklevel=2,
            )
            return self._first
        if epoch.missing and not self.missing:
            warnings.warn(
                "In some epochs a source or group has too few draws for every rank, so its step "
                "has fillers. Multiply the loss by loss_weights(), where they weigh 0.",
                stacklevel=2,
            )
        return epoch

    def _laid_out(self, epoch: int) -> PartsSchedule:
        """Plan an epoch's draws. Spare steps go to the parts with most draws in a step."""
        drawn = self._draws.by_part(epoch)
        counts = np.array([len(samples) for samples in drawn])
        steps = np.minimum(self._enough, counts)
        for _ in range(self.steps - int(steps.sum())):
            steps[(counts / np.maximum(steps, 1)).argmax()] += 1
        parts = []
        for number in np.flatnonzero(counts).tolist():
            problem = self._problem.subset(drawn[number], derive(epoch, number))
            parts.append(Part(drawn[number], in_steps(self._plan, problem, int(steps[number]))))
        return PartsSchedule(self._problem, parts, epoch)
