"""Fit each batch's time to its sizes, and find the ranks that are slow whatever they get.

The `WatchReport` calls `fit_of`, and hands the result on to `_causes` and `_forecast`.

A **form** is a way to count a batch's total of a size. There are three kinds:

- summed: the samples' sizes are added up. This is `Form()`.
- padded: the number of samples × the largest size.
- `padded_per="atoms"`, say: the number of atoms × the largest size.

The **terms** of a fit are a constant, the count, and each size and its square. A batch's **own**
time is that of its forward and backward pass, without waiting for other ranks.
"""

from typing import NamedTuple

import numpy as np

from ..calibration import fit
from ..planning import Form, LearntCost, terms_of
from ._timings import Floats, Timings

_MOST_FITTED = 20_000  # batches
_ROUNDS = 3  # of fitting the sizes and the ranks' speeds in turn
_OUTLIER_FACTOR = 6  # times the median error. Such a batch was held up by something else.
_LEAST_OUTLIER = 0.2  # a batch with a smaller relative error is never an outlier
_MOST_OUTLIERS = 0.05  # as a share of the batches
_SIMPLER_WINS = 0.8  # a fit of padded sizes must have at most this share of the other's error
_SLOW = 1.1  # a slow rank takes at least this many times as long as the median rank
# It must also be slower by this many standard errors. Of 1,000 ranks, one reaches 3 by chance.
_CERTAIN = 4
# What a fit needs, to be offered as a cost.
_LEAST_EXPLAINED = 0.5
_WORST_ERROR = 0.2
_FEWEST_BATCHES = 12


class Fit(NamedTuple):
    """How time follows the sizes. Without sizes, it is a constant.

    Attributes:
        cost: the formula, however bad it is.
        form: how its terms add up in a batch.
        seconds: the time that it predicts for each batch, on a rank that is not slow.
        slowness: for each rank, the factor by which it is slower; 1 unless that is certain.
        error: the median relative error.
        explained: the share of the variance of the times that the sizes explain.
    """

    cost: LearntCost
    form: Form
    seconds: Floats
    slowness: Floats
    error: float
    explained: float

    @property
    def is_good(self) -> bool:
        """Whether the fit is close enough, and of enough batches, to balance ranks on."""
        is_close = self.explained >= _LEAST_EXPLAINED and self.error <= _WORST_ERROR
        return is_close and len(self.seconds) >= _FEWEST_BATCHES


def fit_of(timings: Timings, planned: Form) -> Fit:
    """Fit the batches' times to their sizes in each form, and return the best fit.

    We do not know whether the model pads, so the times must tell. Forms are tried from the plainest
    on, and a later one wins only if its error is clearly lower and it explains more.

    Args:
        planned: the form of the plan that made the batches. It matters only if it has
            `padded_per`: such a plan can use no cost of another form, so no other is tried.
    """
    # `timings.forms` lacks the plan's form if the sizes that it needs were not watched.
    if planned.padded_per and planned in timings.forms:
        return _fit_in_form(timings, planned)
    best = _fit_in_form(timings, Form(padded=False))
    if not timings.names:  # no sizes were watched, so every form would fit just a constant
        return best
    padded_forms = timings.forms[1:]  # the first is the summed one
    for form in padded_forms:
        other = _fit_in_form(timings, form)
        if other.error < _SIMPLER_WINS * best.error and other.explained > best.explained:
            best = other
    return best


def _fit_in_form(timings: Timings, form: Form) -> Fit:
    """Fit the batches' times to their totals in one form.

    Each round fits the sizes, and then finds the slow ranks and the outliers. The next round
    corrects for the first and leaves out the second.
    """
    totals = timings.totals_in(form)
    features = np.column_stack([np.ones(len(totals)), totals])
    slowness = np.ones(timings.ranks)
    is_inlier = np.ones(len(totals), np.bool_)
    for _ in range(_ROUNDS):
        measured = timings.own / slowness[timings.rank]  # as if no rank were slow
        # Take every nth batch, so that at most `_MOST_FITTED` are fitted.
        chosen = np.flatnonzero(is_inlier)[:: len(measured) // _MOST_FITTED + 1]
        coefficients = fit(features[chosen], measured[chosen])
        # A fit of relative errors comes out too low for noisy times. Scale it to the true sum.
        coefficients *= measured[chosen].sum() / (features[chosen] @ coefficients).sum()
        seconds = np.maximum(features @ coefficients, np.finfo(np.float64).tiny)
        slowness = _slowness(timings, timings.own / seconds)
        errors = abs(measured / seconds - 1)
        limit = max(_OUTLIER_FACTOR * np.median(errors), np.quantile(errors, 1 - _MOST_OUTLIERS))
        is_inlier = errors <= max(limit, _LEAST_OUTLIER)
    explained = 0.0
    if np.ptp(measured[is_inlier]):  # equal times have no variance to explain
        explained = float(1 - np.var((measured - seconds)[is_inlier]) / np.var(measured[is_inlier]))
    # Name the coefficients: "batch" is the constant, and `terms_of` gives the other names.
    # It needs at least one size. Without any, `zip` drops the terms of the stand-in "".
    terms = ["batch", *terms_of({name: [] for name in timings.names or ("",)})]
    cost = LearntCost(
        timings.names, dict(zip(terms, coefficients.tolist(), strict=False)), form.padded_per
    )
    return Fit(cost, form, seconds, slowness, float(np.median(errors)), explained)


def _slowness(timings: Timings, ratios: Floats) -> Floats:
    """Return the factor by which each rank is slower than the median rank, or 1 if that is unsure.

    Args:
        ratios: each batch's measured time over its fitted time.
    """
    # The batches are sorted by rank. Logarithms turn factors into differences.
    by_rank = np.split(np.log(ratios), np.searchsorted(timings.rank, range(1, timings.ranks)))
    medians = np.array([np.median(logs) for logs in by_rank])
    spread = np.std(np.concatenate(by_rank) - medians[timings.rank])
    # The error of a median is a quarter above that of a mean, and two of them are compared.
    error = 1.25 * np.sqrt(2) * spread / np.sqrt(min(map(len, by_rank)))
    excess = medians - np.quantile(medians, 0.5, method="lower")
    return np.where(excess > max(np.log(_SLOW), _CERTAIN * error), np.exp(excess), 1.0)
