"""The way through one epoch: one plan, or several where the options changed on the way."""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import numpy as np

from ._errors import PlanError
from .planning._arrays import Batches, Ints, join
from .planning._options import Options
from .planning._plan import Plan
from .planning._problem import Problem
from .planning._random import derive
from .planning._resuming import Relaned, Unseen, schedule_of_rest
from .planning._witness import epoch_witness, step_witness

_NOTHING = np.empty(0, np.int64)


class Leg(NamedTuple):
    """One stretch of an epoch between two restarts.

    Attributes:
        options: those in force.
        steps: the steps finished under them.
        own_means: as for `Problem.subset`; see `goes_by_own_means`.
        witness: a checksum of the stretch's batches, if the state has one.
    """

    options: Options
    steps: int
    own_means: bool = False
    witness: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Course:
    """The steps of `planned` in `epoch`, which follow those of the `earlier` legs.

    Attributes:
        plan: what is served. That is `planned`, or its very steps dealt to other ranks.
        unplanned: unseen samples that a restart did not offer to `planned`.
    """

    plan: Plan
    epoch: int
    planned: Plan
    earlier: tuple[Leg, ...] = ()
    own_means: bool = False
    unplanned: Ints | None = None

    @classmethod
    def ordinary(cls, plan: Plan, epoch: int) -> "Course":
        return cls(plan, epoch, plan)

    @property
    def first_step(self) -> int:
        return sum(leg.steps for leg in self.earlier)

    @property
    def last_step(self) -> int:
        return self.first_step + self.plan.num_steps

    def left_out(self) -> Ints:
        """The samples that no step of this epoch has held or will hold, ascending."""
        if self.unplanned is None:
            return self.plan.left_out(self.epoch)
        dropped = self._dropped() if self.earlier else _NOTHING
        return np.sort(np.concatenate([self.unplanned, dropped]))

    def leg(self, steps: int) -> Leg:
        """The latest leg, after `steps` of its own steps."""
        problem, checksum = self.planned._problem, self._epoch_witness
        if steps < self.planned.num_steps:
            checksum = step_witness(problem, self.planned._epoch(self.epoch), steps, checksum)
        return Leg(problem.options, steps, self.own_means, f"{checksum:08x}")

    def unseen(self, steps: int, algorithm: int) -> Unseen:
        """What is left after `steps` of its own steps, for a leg under `algorithm`."""
        plan, no_batches = self.planned, Batches(_NOTHING, np.zeros(1, np.int64))
        if steps >= plan.num_steps:
            return Unseen(no_batches, _NOTHING, self.left_out())
        laid_out = plan._epoch(self.epoch)
        blocks = plan._blocks(laid_out, None, steps)
        batches = join([laid_out.batches(*block, None) for block in blocks])
        # What was to be left out may fit now. What a mixture skipped, though, was never drawn.
        if not plan._problem.draws and (algorithm > 1 or not self.earlier):
            return Unseen(batches, self.left_out(), _NOTHING)
        barred = plan._problem.skipped() if self.unplanned is None else self.unplanned
        return Unseen(batches, self._dropped(), barred)

    def _dropped(self) -> Ints:
        """What `planned` leaves out by its remainder, and not by its caps."""
        problem, left_out = self.planned._problem, self.planned.left_out(self.epoch)
        dropped: Ints = left_out[problem.counts[problem.samples.classes_of(left_out)] > 0]
        return dropped

    @functools.cached_property
    def _epoch_witness(self) -> int:
        plan = self.planned
        return epoch_witness(plan._problem, plan._epoch(self.epoch), plan.num_steps)


def continued(plan: Plan, epoch: int, legs: list[Leg]) -> tuple[Course, int]:
    """The course on which `plan`'s ranks go on after `legs`, and the steps already done on it."""
    ours = plan._problem.options
    if len(legs) > 1 and legs[-1].steps == 0 and not legs[-1].options.is_traded_for(ours):
        legs = legs[:-1]
    if len(legs) == 1 and legs[0].steps == 0 and legs[0].options != ours:
        return Course.ordinary(plan, epoch), 0

    course, unseen = Course.ordinary(plan._with_options(legs[0].options), epoch), None
    for number, leg in enumerate(legs):
        if number:
            unseen = course.unseen(legs[number - 1].steps, leg.options.algorithm)
            course = _rest(plan, epoch, legs[:number], leg, unseen)
            if not course.earlier:
                return course, course.last_step  # not pinned: no release stores such a leg
        _check_witness(course, leg)

    *earlier, last = legs
    then = last.options
    if (
        not earlier
        and then.algorithm != ours.algorithm
        and not course.plan._depends_on_algorithm(epoch)
    ):
        then = then.with_algorithm(ours.algorithm)  # not pinned: it takes two algorithms
    if not then.is_traded_for(ours):
        own_means = goes_by_own_means(plan._problem, legs[0].options, ours)
        unseen = course.unseen(last.steps, ours.algorithm)
        course = _rest(plan, epoch, legs, Leg(ours, 0, own_means), unseen)
        return course, course.first_step if course.earlier else course.last_step
    if then != ours and ours.in_memory:
        warnings.warn(
            "The steps stay the same, but the chunks were dealt to other ranks: until this epoch "
            "ends, workers may read files again. Later epochs are not affected.",
            stacklevel=4,
        )
        if not earlier:
            course = Course.ordinary(plan._with_options(then), epoch)
        steps = Relaned(course.planned._schedule, course.planned._epoch(epoch), ours)
        course = dataclasses.replace(course, plan=Plan._of(plan._problem, steps))
    elif last.options != ours:  # without chunks, steps depend only on the number of lanes
        course = Course.ordinary(plan, epoch)
        if unseen is not None:
            course = _rest(plan, epoch, earlier, last._replace(options=ours), unseen)
    return course, course.first_step + last.steps


def goes_by_own_means(problem: Problem, first: Options, options: Options) -> bool:
    """Whether a leg under `options` compares padded sizes by their means among the unseen samples.

    Algorithm 1 does, except in a mixture, back under the epoch's `first` options, and on a single
    rank that drops samples. States of format 1 do not say so, and rely on exactly this rule.
    """
    if options.algorithm > 1 or options.max_total or len(problem.samples.names) == 1:
        return False
    drops = options.remainder == "drop" and len(problem.samples) % options.step_samples > 0
    return not (problem.draws or options == first or (drops and options.num_replicas == 1))


def _rest(plan: Plan, epoch: int, earlier: list[Leg], leg: Leg, unseen: Unseen) -> Course:
    """The course of `leg`. If it has no step, that is the ordinary one, to be taken as finished."""
    problem, salt = plan._problem.with_options(leg.options), derive(epoch, len(earlier) - 1)
    try:
        schedule, withheld = schedule_of_rest(problem, unseen, salt, leg.own_means)
    except PlanError as error:
        raise PlanError(
            f"The rest of epoch {epoch} cannot be planned under the new options. {error} "
            "Or finish the epoch with the options that the state was saved with."
        ) from error
    unplanned = np.concatenate([unseen.barred, withheld])
    if schedule is None:
        return Course(plan, epoch, plan, unplanned=unplanned)
    rest = Plan._of(problem, schedule)
    return Course(rest, epoch, rest, tuple(earlier), leg.own_means, unplanned)


def _check_witness(course: Course, leg: Leg) -> None:
    if leg.witness is not None and leg.witness != course.leg(leg.steps).witness:
        raise PlanError(
            f"This release plans other batches for epoch {course.epoch} than the one that saved "
            "the state, so going on would lose some samples and repeat others. Finish the epoch "
            "with that release, or begin an epoch with set_epoch instead of loading."
        )
