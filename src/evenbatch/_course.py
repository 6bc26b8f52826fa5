"""The way through one epoch: one plan, or several where the options changed on the way."""

import dataclasses
import itertools
import warnings
from typing import NamedTuple

import numpy as np

from .planning._options import Options
from .planning._plan import Plan
from .planning._random import derive
from .planning._resuming import Relaned, schedule_of_rest


class Leg(NamedTuple):
    """The options under which what was unseen then was planned, and the steps taken of that."""

    options: Options
    steps: int


@dataclasses.dataclass(frozen=True)
class Course:
    """The steps of `plan` in `epoch`, which follow those of the `earlier` legs.

    `options` are those that the steps were planned under.
    """

    plan: Plan
    epoch: int
    options: Options
    earlier: tuple[Leg, ...] = ()

    @classmethod
    def ordinary(cls, plan: Plan, epoch: int) -> "Course":
        return cls(plan, epoch, plan._problem.options)

    @property
    def first_step(self) -> int:
        return sum(leg.steps for leg in self.earlier)

    @property
    def last_step(self) -> int:
        return self.first_step + self.plan.num_steps


def continued(plan: Plan, epoch: int, legs: list[Leg]) -> tuple[Course, int]:
    """The course on which `plan`'s ranks go on after `legs`, and the steps already done on it."""
    ours = plan._problem.options
    if len(legs) > 1 and legs[-1].steps == 0 and not legs[-1].options.is_traded_for(ours):
        legs = legs[:-1]
    last = legs[-1]
    same_steps = last.options.is_traded_for(ours)
    # Without chunks, steps depend only on the number of lanes.
    untouched = len(legs) == 1 and last.steps == 0
    if untouched or (same_steps and (last.options == ours or not ours.in_memory)):
        legs = [*legs[:-1], Leg(ours, last.steps)]
    elif not same_steps:
        legs = [*legs, Leg(ours, 0)]

    current = plan._with_options(legs[0].options)
    for number, (leg, following) in enumerate(itertools.pairwise(legs)):
        problem = plan._problem.with_options(following.options)
        rest = schedule_of_rest(problem, _unseen(current, epoch, leg.steps), derive(epoch, number))
        if rest is None:
            return Course.ordinary(plan, epoch), plan.num_steps
        current = Plan._of(problem, rest)
    options = legs[-1].options
    if options != ours:
        warnings.warn(
            "The steps stay the same, but the chunks were dealt to other ranks: until this epoch "
            "ends, workers may read files again. Later epochs are not affected.",
            stacklevel=4,
        )
        current = Plan._of(plan._problem, Relaned(current._schedule, current._epoch(epoch), ours))
    course = Course(current, epoch, options, tuple(legs[:-1]))
    return course, course.first_step + legs[-1].steps


def _unseen(plan: Plan, epoch: int, steps: int) -> np.ndarray:
    if steps >= plan.num_steps:
        return np.empty(0, np.int64)
    laid_out, problem = plan._epoch(epoch), plan._problem
    blocks = [
        laid_out.batches(*block, None).members for block in plan._blocks(laid_out, None, steps)
    ]
    # What was to be left out may fit now. What a mixture skipped, though, was never drawn.
    left_out = laid_out.left_out()
    if problem.draws or plan._is_part:
        left_out = left_out[problem.counts[problem.samples.classes_of(left_out)] > 0]
    return np.concatenate([*blocks, left_out])
