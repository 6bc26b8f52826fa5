"""One number of steps for all epochs under a cap, though each epoch draws other samples."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterator

import numpy as np

from .._errors import PlanError
from . import _pinned as pinned
from ._arrays import Ints, ceil_div, stable_order
from ._bounds import Bounds
from ._cost import Cost
from ._direct import direct_schedule
from ._drawing import Draws
from ._grouping import Grouping
from ._listed import ListedSchedule
from ._problem import Problem
from ._random import derive
from ._schedule import Schedule

_WHOLE_CAP = 65536  # shares of a cap are counted in these parts
_FURTHER_COUNTS = 4  # step counts that are tried beside the first


def in_steps(problem: Problem, steps: int) -> Schedule:
    """A schedule of exactly `steps` steps, with fillers if the bounds allow too few batches."""
    with contextlib.suppress(PlanError):
        if (schedule := direct_schedule(problem, steps)).steps == steps:
            return schedule
    return _with_fillers(problem, steps)  # not pinned: c00ea34 raised instead


def _with_fillers(problem: Problem, steps: int) -> Schedule:
    fewest = direct_schedule(problem)
    if fewest.steps == steps:
        return fewest
    if fewest.steps > steps or problem.options.remainder != "fill":
        raise PlanError(
            f"An epoch's draws do not make {steps:,} steps under {Bounds(problem).words()}. "
            + (
                "Lower min_total, or raise num_samples."
                if problem.options.min_total
                else "Raise num_samples."
            )
        )
    return ListedSchedule(problem, fewest.epoch(0).batches(0, fewest.steps, None), steps)


def estimated_steps(
    problem: Problem, draws: Draws, first: list[Ints], least: list[int]
) -> list[int]:
    """For each part: pack a few trial epochs, and add room for a heavier draw than any seen."""
    options, names, lanes = problem.options, problem.samples.names, problem.options.lanes
    caps = options.max_total or {}
    share = np.max([problem.lengths[names.index(n)] / cap for n, cap in caps.items()], axis=0)
    share = np.ceil(np.minimum(share, 1) * _WHOLE_CAP).astype(np.int64)
    weighed = min(max(pinned.WEIGHED_DRAWS // draws.count, 3), 64)
    totals = [draws.totals(epoch, share) for epoch in range(weighed)]
    # On one rank the steps are the batches, with no rounding to hide how many are needed.
    single = problem.with_options(
        dataclasses.replace(options, num_replicas=1, accumulation_steps=1)
    )
    packed = min(max(pinned.PACKED_DRAWS // draws.count, 1), 16)
    trials = [draws.of(epoch) if epoch else first for epoch in range(packed)]
    steps = []
    for part, seen in enumerate(np.array(totals).T):
        problems = [single.subset(trial[part], derive(n, part)) for n, trial in enumerate(trials)]
        room = (seen.max() + np.ptp(seen) // 2 - seen[:packed]) // _WHOLE_CAP + 1
        with _quiet():
            needed = int(np.max([direct_schedule(each).steps for each in problems] + room))
        needed += needed // 2000 + 1
        most = min(Bounds(each).most_batches() for each in problems)
        enough = ceil_div(min(needed, most), lanes)
        if enough * lanes > most and (options.min_total or options.remainder in ("drop", "error")):
            enough = most // lanes
        steps.append(max(enough, least[part]))
    return steps


def checked_steps(
    problem: Problem, draws: Draws, estimate: list[int], fewest: list[int]
) -> list[int]:
    """The estimate if the hardest of many epochs fit it, or else the nearest count that they do."""
    epochs = min(
        pinned.TRIAL_DRAWS // max(draws.count, len(draws.sources) // 16), pinned.TRIAL_EPOCHS
    )
    if epochs < 2 * pinned.HARDEST_EPOCHS:  # so many draws vary too little to need this
        return estimate
    # Bounds come before chunks, so an epoch fits if it does without them.
    problem = Problem(problem.samples, problem.options, Cost(problem.cost), Grouping())
    bounds, steps = Bounds(problem), []
    for part, classes in enumerate(draws.classes(epochs)):
        hardest = {0, *_hardest(bounds, classes)}
        trials = [problem.subset(draws.of(e)[part], derive(e, part)) for e in sorted(hardest)]
        with _quiet():
            steps.append(_nearest_count(trials, estimate[part], fewest[part]))
    return steps


def _hardest(bounds: Bounds, classes: Ints) -> Iterator[int]:
    """The epochs, rows of `classes`, with the most volume and the most large samples.

    Under a floor, the lightest are hard too.
    """
    load = bounds.load
    together = np.maximum((bounds.caps // np.maximum(load, 1)).min(axis=1), 1)
    for rating in (*load.T, _WHOLE_CAP // together):
        order = stable_order(rating[classes].sum(axis=1))
        yield from order[-pinned.HARDEST_EPOCHS :].tolist()
        if bounds.floors.any():
            yield from order[: pinned.HARDEST_EPOCHS].tolist()


def _nearest_count(trials: list[Problem], estimate: int, fewest: int) -> int:
    options = trials[0].options
    if options.remainder == "drop":  # what does not fit is left out, but no step may lack a batch
        counts = [estimate + 1 - (1 << n) for n in range(estimate.bit_length())] + [1]
    else:
        counts = list(range(estimate, estimate + _FURTHER_COUNTS + 1))
    reason = "they would give the ranks other numbers of batches"
    lower = range(estimate - 1, fewest - 1, -1)[:_FURTHER_COUNTS]
    for steps in itertools.chain(counts, lower):
        try:
            holes = {in_steps(trial, steps).holes for trial in trials}
        except PlanError as error:
            reason = str(error).partition(". ")[0]
        else:
            if len(holes) == 1 or options.remainder != "uneven":
                return steps
    advice = "Lower min_total" if options.min_total else "Pass remainder='fill'"
    raise PlanError(
        f"Epochs draw different samples, and no number of steps was found that suits them all "
        f"({reason}). {advice}, or raise num_samples. To go on with a run that an earlier release "
        "began, pass algorithm=1."
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Trial epochs are not served, so what they would warn of is no news to the user."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
