"""The schedule under `groups`: each group is planned alone, and their steps are interleaved."""

import numpy as np

from ...support import PlanError, count_of
from ..base import Ints, derive
from ..inputs import Problem
from ._parts import Part, PartsSchedule, filler_at
from ._schedule import PartPlanner


class GroupedSchedule:
    """Plans each group with `plan`, and interleaves their steps anew in each epoch.

    It also serves a fixed count that skips samples, whose others then form one group.
    """

    def __init__(self, problem: Problem, plan: PartPlanner) -> None:
        self._problem, self._parts, withheld = problem, [], [np.empty(0, np.int64)]
        refusal = None
        for number, group in enumerate(problem.scheduled_apart()):
            try:
                self._parts.append(Part(group, plan(problem.subset(group, derive(number)), None)))
            except PlanError as error:
                refusal = PlanError(
                    f"{error} This is for the group of sample {group[0]}, which has "
                    f"{count_of(len(group), 'sample')}."
                )
                if problem.options.remainder != "drop":
                    raise refusal from None
                withheld.append(group)  # it cannot make one whole step
        if refusal and not self._parts:
            raise refusal
        self._withheld = np.concatenate(withheld)
        first = self.epoch(0)
        self.steps, self.missing = first.steps, first.missing

    def epoch(self, number: int) -> PartsSchedule:
        parts = [part._replace(epoch=number) for part in self._parts]
        return PartsSchedule(self._problem, parts, number, self._withheld)

    def filler(self, epoch: int, step: int) -> Ints:
        return filler_at(self._problem, self._parts, epoch, step)
