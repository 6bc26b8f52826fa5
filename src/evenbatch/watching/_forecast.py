"""Predict what a plan with the learnt cost would gain, for the `WatchReport`.

The samples that were watched are planned anew. Each planned batch takes its fitted time, times the
ratio of measured to fitted time in one real step. So noise and slow ranks stay as they were, and so
does the time that a step spends outside the model.

- The **pool** is the sizes of the latest watched samples, by name. `PLAIN` names an unnamed size.
- A **form** is a way to count a batch's total: summed, which is `Form()`, or padded.
- A batch's **own** time is that of its forward and backward pass, without waiting for others.
- `timings.table` adds up a value of each batch, by step (rows) and rank (columns).
"""

import warnings
from typing import Any, NamedTuple

import numpy as np

from ..planning import PLAIN, Form, Options, Plan, view_of
from ..support import PlanError
from ._causes import busy_share
from ._fitting import Fit
from ._timings import Floats, Timings, waiting_of

_WINDOW = 16  # steps whose samples may be regrouped, where one step's cannot be split evenly
_WORTH_REGROUPING = 0.03  # the gain that a window must add, to be advised
_USUAL_COUNT = 0.8  # the share of batches that must be equally long, for the count to be fixed
# The options of our own loader that decide how even its steps are.
_KEPT_OPTIONS = {
    "max_total",
    "batch_size",
    "global_batch_size",
    "max_samples",
    "padded",
    "window",
    "pad_to_multiple_of",
    "accumulation_steps",
    "rows",
    "padded_per",
    "batch_overhead",
}


class Forecast(NamedTuple):
    """A plan's options beside `cost`, its waiting, and the share by which it would be faster."""

    options: dict[str, Any]
    waiting: float
    gain: float


def forecast_of(
    timings: Timings, fit: Fit, options: Options | None, may_regroup: bool
) -> Forecast | None:
    """Choose options for a plan with the fitted cost, and predict its gain, if there is a plan.

    Args:
        options: of the watched loader, if evenbatch batches it. They are kept if the sizes that
            they cap were watched. Otherwise options are chosen that give batches like the watched.
        may_regroup: `window` may be advised.
    """
    if options is not None and set(options.max_total or ()) <= set(timings.pool):
        # Where time follows the padding, only a plan that knows of it can be even.
        return _forecast_for(timings, fit, _as_arguments(options) | fit.form.options())
    # Otherwise imitate the watched batches. Advise `window` only if it gains clearly more.
    nearest = _nearest_options(timings, fit)
    plain = _forecast_for(timings, fit, nearest)
    if plain is None or not may_regroup or "global_batch_size" not in nearest:
        return plain
    regrouped = _forecast_for(timings, fit, nearest | {"window": _WINDOW})
    return regrouped if regrouped and regrouped.gain > plain.gain + _WORTH_REGROUPING else plain


def _as_arguments(options: Options) -> dict[str, Any]:
    """Return those of a plan's options that decide its balance, as a user would write them."""
    arguments = {
        name: value for name, value in vars(options).items() if name in _KEPT_OPTIONS and value
    }
    for name in ("pad_to_multiple_of", "accumulation_steps"):
        if arguments.get(name) == 1:  # the default
            del arguments[name]
    if caps := options.max_total:
        arguments["max_total"] = caps[PLAIN] if list(caps) == [PLAIN] else dict(caps)
    return arguments


def _nearest_options(timings: Timings, fit: Fit) -> dict[str, Any]:
    """Return the options of a plan whose batches are most like the watched ones.

    If nearly all had the same number of samples, that is kept. Otherwise the largest totals that
    were seen become the caps.
    """
    counts = timings.totals_in(Form())[:, 0]  # of the samples in each batch
    usual_count = int(np.median(counts))
    batches_by_step_and_rank = timings.table(np.ones(len(counts)))
    accumulation_steps = int(np.median(batches_by_step_and_rank))
    options: dict[str, Any] = {}
    if (counts == usual_count).mean() < _USUAL_COUNT:
        totals = timings.size_totals_in(fit.form).max(axis=0)
        caps = dict(zip(timings.names, map(int, totals), strict=True))
        options["max_total"] = caps[PLAIN] if timings.names == (PLAIN,) else caps
    elif fit.form.padded and not fit.form.padded_per:
        options["batch_size"] = usual_count
    else:
        options["global_batch_size"] = usual_count * accumulation_steps * timings.ranks
    options |= fit.form.options()
    if accumulation_steps > 1:
        options["accumulation_steps"] = accumulation_steps
    return options


def _forecast_for(timings: Timings, fit: Fit, options: dict[str, Any]) -> Forecast | None:
    """Plan the watched samples with these options, and predict the waiting and the gain.

    Return None if no plan can be made, as when the samples are too few.
    """
    sizes = timings.pool[PLAIN] if set(timings.pool) == {PLAIN} else timings.pool
    oversize: Any = {"oversize": "alone"} if "max_total" in options else {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of fillers, which only this small plan has
            plan = Plan(sizes, cost=fit.cost, num_replicas=timings.ranks, **options, **oversize)
    except PlanError:
        return None
    planned = _planned_seconds(plan, timings, fit)
    steps = len(planned)
    # Scales the planned steps to as much work as the watched steps did.
    scale = _watched_work_over_pool(timings, fit, sizes) * plan.num_steps / steps
    # A step takes as long as its slowest rank. The ratios are of planned to watched time.
    watched_model_seconds = timings.table(timings.own).max(axis=1).sum()
    model_time_ratio = planned.max(axis=1).sum() * scale / watched_model_seconds
    # The time outside the model is the same for each step, so it follows the number of steps.
    busy = busy_share(timings)
    wall_time_ratio = busy * model_time_ratio + (1 - busy) * steps * scale / timings.steps
    return Forecast(options, waiting_of(planned), gain=float(1 / wall_time_ratio - 1))


def _planned_seconds(plan: Plan, timings: Timings, fit: Fit) -> Floats:
    """Return the time of each of a plan's steps (rows) on each rank (columns), with real noise.

    A short plan is repeated whole, to meet as many of the watched steps' ratios as it can.
    """
    view = view_of(plan)
    seconds_per_batch = fit.cost.seconds["batch"]
    # A plan scales costs to integers, and leaves out the constant that each batch takes.
    # `block.turns` is the number of batches that a rank has in each step.
    seconds_per_unit = view.problem.given_cost.unit
    fitted = np.concatenate(
        [
            block.cost_by_rank() * seconds_per_unit + seconds_per_batch * block.turns[:, None]
            for block in view.step_totals(0)
        ]
    )
    ratios = timings.table(timings.own) / timings.table(fit.seconds)  # measured over fitted
    repeats = max(len(ratios) // len(fitted), 1)
    shape = (repeats * len(fitted), timings.ranks)
    seconds: Floats = np.resize(fitted, shape) * np.resize(ratios, shape)
    return seconds


def _watched_work_over_pool(timings: Timings, fit: Fit, pool_sizes: Any) -> float:
    """Return the work in the watched steps over the work in the samples that were planned anew.

    They are not quite the same samples: the pool has the warm-up's too, and only the latest.
    """
    if padded_per := fit.form.padded_per:
        # The steps' cost without padding was not recorded, so compare the totals of the size that
        # `padded_per` names, such as atoms. In this form, those are in column 0.
        return float(timings.totals_in(fit.form)[:, 0].sum() / timings.pool[padded_per].sum())
    coefficients = np.array([*fit.cost.seconds.values()][1:])  # without the constant
    return float((timings.totals_in(Form()) @ coefficients).sum() / fit.cost(pool_sizes).sum())
