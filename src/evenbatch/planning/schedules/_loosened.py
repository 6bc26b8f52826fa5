"""The schedule under a padded cap where lengths seldom tie: nearly equal ones count as tied."""

from ...support import PlanError
from ..base import pinned
from ..inputs import Problem
from ._capped import CappedSchedule
from ._schedule import NotFound, Schedule

_SPREAD = 1.5  # bands pad by their budget, and a little more where a batch spans two


def loosened_schedule(problem: Problem, steps: int | None) -> Schedule:
    """Return a schedule in which the samples of a band mix freely.

    Raise `NotFound` where ties mix well already, or where mixing would cost too much.
    """
    if problem.options.min_total or (loose := problem.loosened()) is None:
        raise NotFound
    try:
        schedule = CappedSchedule(loose, steps)
    except PlanError:  # only the true lengths can prove a refusal
        raise NotFound from None
    if schedule.missing or schedule.drops:
        raise NotFound
    # In a short epoch, one more step is far more than the budget.
    budget = problem.options.extra_padding or pinned.EXTRA_PADDING
    if steps is None and schedule.steps * budget < pinned.FEW_SPARE_STEPS:
        tight = CappedSchedule(problem)
        if schedule.steps > tight.steps * (1 + _SPREAD * budget):
            return tight
    return schedule
