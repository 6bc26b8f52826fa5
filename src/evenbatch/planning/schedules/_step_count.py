"""One number of steps for all epochs under a cap, though each epoch draws other samples."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterator

import numpy as np

from ...support import PlanError, count_of
from ..base import Batches, Ints, arange, ceil_div, derive, pinned, stable_order
from ..inputs import WHOLE_CAP, Cost, Grouping, Options, Problem, ProblemBounds
from ._drawing import Draws
from ._fresh_draws import FreshDraws
from ._listed import ListedSchedule
from ._schedule import PartPlanner, Schedule

_FURTHER_COUNTS = 4  # step counts that are tried beside the first

Steps = dict[int, int]
"""The steps of each part that has any, by its number."""


def in_steps(plan: PartPlanner, problem: Problem, steps: int) -> Schedule:
    """Return a schedule of exactly `steps` steps, with fillers if it has too few batches."""
    with contextlib.suppress(PlanError):
        schedule = plan(problem, steps)
        if schedule.steps == steps and not (
            schedule.missing and problem.options.remainder == "error"
        ):
            return schedule
    return _with_fillers(plan, problem, steps)


def _with_fillers(plan: PartPlanner, problem: Problem, steps: int) -> Schedule:
    """Spread the fewest batches over `steps` steps, or raise `PlanError` if that is not allowed."""
    fewest = plan(problem, None)
    if fewest.steps == steps:
        return fewest
    if fewest.steps > steps or problem.options.remainder != "fill":
        raise PlanError(
            f"An epoch's draws do not make {count_of(steps, 'step')} under "
            f"{ProblemBounds(problem).words()}. "
            + (
                f"Lower {problem.options.floor_words()}, or raise num_samples."
                if problem.options.has_floor
                else "Raise num_samples."
            )
        )
    batches = fewest.epoch(0).batches(0, fewest.steps, None)
    if np.count_nonzero(batches.counts) < steps and not problem.options.has_floor:
        # not pinned: no input is known that needs more steps than it has batches
        batches = Batches(
            batches.members, arange(len(batches.members) + 1)
        )  # none has fillers alone
    return ListedSchedule(problem, batches, steps)


def estimated_steps(
    plan: PartPlanner, problem: Problem, draws: Draws, first: list[Ints], least: Steps
) -> Steps:
    """Choose one step count for all epochs of each part, though each draws other samples.

    Pack a few trial epochs, and add room for a draw that is heavier than the heaviest of many by
    half of their spread. This is an estimate.
    """
    options, names = problem.options, problem.samples.names
    caps = options.max_total or {}
    alone = problem.totals_alone
    share = np.max([alone[names.index(n)] / cap for n, cap in caps.items()], axis=0)
    share = np.ceil(np.minimum(share, 1) * WHOLE_CAP).astype(np.int64)
    if isinstance(draws, FreshDraws) and draws.count >= pinned.MANY_DRAWS:
        return _calculated_steps(plan, problem, first, draws.spread(share), least)
    weighed = min(max(pinned.WEIGHED_DRAWS // draws.count, 3), pinned.WEIGHED_EPOCHS)
    totals = [draws.totals(epoch, share) for epoch in range(weighed)]
    packed = min(max(pinned.PACKED_DRAWS // draws.count, 1), pinned.PACKED_EPOCHS)
    trials = [draws.of(epoch) if epoch else first for epoch in range(packed)]
    steps, totals_by_part = {}, np.array(totals).T
    for part in least:
        seen = totals_by_part[part]
        problems = [
            _on_one_rank(problem, trial[part], derive(n, part)) for n, trial in enumerate(trials)
        ]
        room = (seen.max() + np.ptp(seen) // 2 - seen[:packed]) // WHOLE_CAP + 1
        with _quiet():
            needed = int(np.max([plan(each, None).steps for each in problems] + room))
        needed += needed // pinned.SPARE_DRAW_BATCHES + 1
        steps[part] = max(_steps_for(needed, options, problems), least[part])
    return steps


def _calculated_steps(
    plan: PartPlanner, problem: Problem, first: list[Ints], spread: Ints, least: Steps
) -> Steps:
    """Estimate each part's steps from epoch 0 alone, given how far its total can stray."""
    steps = {}
    for part in least:
        trial = _on_one_rank(problem, first[part], derive(0, part))
        with _quiet():
            needed = plan(trial, None).steps + int(spread[part]) // WHOLE_CAP + 1
        needed += needed // (2 * pinned.SPARE_DRAW_BATCHES) + 1
        steps[part] = max(_steps_for(needed, problem.options, [trial]), least[part])
    return steps


def _on_one_rank(problem: Problem, samples: Ints, salt: int) -> Problem:
    """Return a trial problem of these samples for one rank.

    There each batch is a step, so no rounding hides how many are needed.
    """
    options = dataclasses.replace(problem.options, num_replicas=1, accumulation_steps=1)
    return problem.with_options(options).subset(samples, salt).as_trial()


def _steps_for(batches: int, options: Options, trials: list[Problem]) -> int:
    """Return enough steps for this many batches, unless the trials cannot make so many."""
    most = min(ProblemBounds(trial).most_batches() for trial in trials)
    enough = ceil_div(min(batches, most), options.step_batches)
    must_be_full = options.has_floor or options.remainder in ("drop", "error")
    return (
        most // options.step_batches
        if must_be_full and enough * options.step_batches > most
        else enough
    )


def checked_steps(
    plan: PartPlanner, problem: Problem, draws: FreshDraws, estimate: Steps, fewest: Steps
) -> Steps:
    """Return the estimate if the hardest of many epochs fit it, or the nearest count that does."""
    epochs = min(
        pinned.TRIAL_DRAWS // max(draws.count, len(draws.sources) // 16), pinned.TRIAL_EPOCHS
    )
    if epochs < 2 * pinned.HARDEST_EPOCHS:  # so many draws vary too little to need this
        return estimate
    # Bounds come before chunks, so an epoch fits if it does without them.
    shapes = problem.shapes
    problem = Problem(problem.samples, problem.options, Cost(problem.cost), Grouping())
    problem.shapes = shapes
    bounds, classes, steps = ProblemBounds(problem), draws.classes(epochs), {}
    for part in estimate:
        hardest = sorted({0, *_hardest(bounds, classes[part])})
        trials = [problem.subset(draws.of(e)[part], derive(e, part)).as_trial() for e in hardest]
        with _quiet():
            steps[part] = _nearest_count(plan, trials, estimate[part], fewest[part])
    return steps


def _hardest(bounds: ProblemBounds, classes: Ints) -> Iterator[int]:
    """Yield the epochs, rows of `classes`, with the most volume and the most large samples.

    Under a floor, the lightest are hard too.
    """
    load = bounds.load
    together = np.maximum((bounds.caps // np.maximum(load, 1)).min(axis=1), 1)
    for rating in (*load.T, WHOLE_CAP // together):
        order = stable_order(rating[classes].sum(axis=1))
        yield from order[-pinned.HARDEST_EPOCHS :].tolist()
        if bounds.has_floor:
            yield from order[: pinned.HARDEST_EPOCHS].tolist()


def _nearest_count(plan: PartPlanner, trials: list[Problem], estimate: int, fewest: int) -> int:
    """Return a step count near `estimate` that all trials fit, or raise `PlanError`."""
    options = trials[0].options
    if options.remainder == "drop":  # what does not fit is left out, but no step may lack a batch
        counts = [estimate + 1 - (1 << n) for n in range(estimate.bit_length())] + [1]
    else:
        counts = list(range(estimate, estimate + _FURTHER_COUNTS + 1))
    reason = "they would give the ranks other numbers of batches"
    lower = range(estimate - 1, fewest - 1, -1)[:_FURTHER_COUNTS]
    for steps in itertools.chain(counts, lower):
        try:
            missing = {in_steps(plan, trial, steps).missing for trial in trials}
        except PlanError as error:
            reason = str(error).partition(". ")[0]
        else:
            if len(missing) == 1 or options.remainder != "uneven":
                return steps
    # not pinned: it is part of the refusal
    advice = f"Lower {options.floor_words()}" if options.has_floor else "Pass remainder='fill'"
    raise PlanError(
        f"Epochs draw different samples, and no number of steps was found that suits them all "
        f"({reason}). {advice}, or raise num_samples. To go on with a run that began under "
        "algorithm=1, pass that."
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence warnings, for trial epochs, which are never served."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
