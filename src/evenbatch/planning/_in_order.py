"""Batches that keep the samples' order, for code that would notice another.

They are less full than planned ones, and are not balanced.
"""

from collections.abc import Iterable

import numpy as np

from ._plan import Plan, plan_of, view_of
from ._view import PlanView
from .base import Batches, arange
from .inputs import Problem, ProblemBounds
from .schedules import ListedSchedule


def plan_in_order(plan: Plan) -> Plan:
    """Return a plan under the same caps whose batches follow the dataset, rank after rank."""
    problem = view_of(plan).problem
    batches = _cut_in_order(problem, arange(len(problem.samples)))
    return plan_of(PlanView(problem, ListedSchedule(problem, batches)))


def batches_in_order(plan: Plan, indices: Iterable[int]) -> list[list[int]]:
    """Cut `indices` into batches under a plan's caps, without changing their order."""
    members, offsets = _cut_in_order(view_of(plan).problem, np.fromiter(indices, np.int64))
    return [batch.tolist() for batch in np.split(members, offsets[1:-1]) if len(batch)]


def _cut_in_order(problem: Problem, indices: np.ndarray) -> Batches:
    """Make each batch as long as the caps or the count allow, and keep groups apart."""
    options = problem.options
    classes = problem.samples.classes_of(indices)
    # A class is a set of samples of equal sizes and cost. Its count is 0 if `oversize` skips it.
    is_kept = problem.counts[classes] > 0
    indices, classes = indices[is_kept], classes[is_kept]
    # Only samples of one label (their group and padded width) may share a batch.
    edges: list[int] = []  # where the label changes
    if problem.labels is not None:
        edges = (np.flatnonzero(np.diff(problem.labels[indices])) + 1).tolist()
    starts: list[int] = []
    for start, stop in zip([0, *edges], [*edges, len(indices)], strict=True):
        if options.max_total:
            starts += [start + n for n in ProblemBounds(problem).run_starts(classes[start:stop])]
        else:  # a fixed count: each batch has an equal share of a step's samples
            starts += range(start, stop, options.step_samples // options.step_batches)
    return Batches(indices, np.array([*starts, len(indices)], np.int64))
