"""What a plan with the learnt cost would gain.

The samples that were watched are planned anew. Each planned batch takes its fitted time, times the
ratio of measured to fitted time in one real step. So noise and slow ranks stay as they were, and so
does the time that a step spends outside the model.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np

from ..planning import PLAIN, Form, Options, Plan, view_of
from ..support import PlanError
from ._causes import busy_share
from ._fitting import Fit
from ._timings import Timings, waiting_of

_WINDOW = 16  # steps whose samples may be regrouped, where one step's cannot be split evenly
_WORTH_REGROUPING = 0.03  # in gain
_USUAL_COUNT = 0.8  # the share of batches that must be equally long, for the count to be fixed
# The options of our own loader that decide how even its steps are.
_KEPT = {"max_total", "batch_size", "global_batch_size", "max_samples", "padded", "window"}
_KEPT |= {"pad_to_multiple_of", "accumulation_steps", "rows", "padded_per", "batch_overhead"}


class Forecast(NamedTuple):
    """A plan's options beside `cost`, its waiting, and the share by which it would be faster."""

    options: dict[str, Any]
    waiting: float
    gain: float


def forecast_of(
    timings: Timings, fit: Fit, options: Options | None, may_regroup: bool
) -> Forecast | None:
    """Try the options of our own loader, or else those that come nearest to the watched batches."""
    if options is not None and set(options.max_total or ()) <= set(timings.pool):
        # Where time follows the padding, only a plan that knows of it can be even.
        return _tried(timings, fit, _as_arguments(options) | fit.form.options())
    nearest = _nearest_options(timings, fit)
    plain = _tried(timings, fit, nearest)
    if plain is None or not may_regroup or "global_batch_size" not in nearest:
        return plain
    regrouped = _tried(timings, fit, nearest | {"window": _WINDOW})
    return regrouped if regrouped and regrouped.gain > plain.gain + _WORTH_REGROUPING else plain


def _as_arguments(options: Options) -> dict[str, Any]:
    arguments = {name: value for name, value in vars(options).items() if name in _KEPT and value}
    for name in ("pad_to_multiple_of", "accumulation_steps"):
        if arguments.get(name) == 1:  # the default
            del arguments[name]
    if caps := options.max_total:
        arguments["max_total"] = caps.get(PLAIN, dict(caps)) if len(caps) == 1 else dict(caps)
    return arguments


def _nearest_options(timings: Timings, fit: Fit) -> dict[str, Any]:
    """Keep a step's count of samples if it is fixed, and else the largest totals that were seen."""
    counts = timings.totals_in(Form())[:, 0]
    count, batches = int(np.median(counts)), int(np.median(timings.table(np.ones(len(counts)))))
    options: dict[str, Any] = {}
    if (counts == count).mean() < _USUAL_COUNT:
        totals = timings.size_totals_in(fit.form).max(axis=0)
        caps = dict(zip(timings.names, map(int, totals), strict=True))
        options["max_total"] = caps[PLAIN] if timings.names == (PLAIN,) else caps
    elif fit.form.padded and not fit.form.padded_per:
        options["batch_size"] = count
    else:
        options["global_batch_size"] = count * batches * timings.ranks
    options |= fit.form.options()
    if batches > 1:
        options["accumulation_steps"] = batches
    return options


def _tried(timings: Timings, fit: Fit, options: dict[str, Any]) -> Forecast | None:
    """Plan the watched samples. The result is None if they are too few for these options."""
    sizes = timings.pool[PLAIN] if set(timings.pool) == {PLAIN} else timings.pool
    alone: Any = {"oversize": "alone"} if "max_total" in options else {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of fillers, which only this small plan has
            plan = Plan(sizes, cost=fit.cost, num_replicas=timings.ranks, **options, **alone)
    except PlanError:
        return None
    view, constant = view_of(plan), fit.cost.seconds["batch"]
    planned = np.concatenate(
        [
            block.cost_by_rank() * view.problem.given_cost.unit + constant * block.turns[:, None]
            for block in view.step_totals(0)
        ]
    )
    ratios = timings.table(timings.own) / timings.table(fit.seconds)
    rows = max(len(ratios), len(planned)) // len(planned) * len(planned)
    planned = np.resize(planned, (rows, timings.ranks)) * np.resize(ratios, (rows, timings.ranks))

    # The pool and the watched steps are not quite the same samples, so compare by work done.
    if per := fit.form.padded_per:  # without the padding, only the entries are known of the steps
        share = timings.totals_in(fit.form)[:, 0].sum() / timings.pool[per].sum()
    else:
        terms = np.array([*fit.cost.seconds.values()][1:])
        share = (timings.totals_in(Form()) @ terms).sum() / fit.cost(sizes).sum()
    scale = share * plan.num_steps / rows
    busy_now = timings.table(timings.own).max(axis=1).sum()
    busy_then = planned.max(axis=1).sum() * scale / busy_now
    busy = busy_share(timings)
    wall_then = busy * busy_then + (1 - busy) * rows * scale / timings.steps
    return Forecast(options, waiting_of(planned), float(1 / wall_then - 1))
