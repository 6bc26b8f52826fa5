"""Fit each batch's time to its sizes, and find the ranks that are slow whatever they get."""

from typing import NamedTuple

import numpy as np

from ..calibration import fit
from ..planning import Form, LearntCost, terms_of
from ._timings import Floats, Timings

_MOST_FITTED = 20_000  # batches
_ROUNDS = 3  # of fitting the sizes and the ranks' speeds in turn
_OUTLIER = 6  # times the median error. Such a batch was held up by something else.
_LEAST_OUTLIER = 0.2  # as a relative error
_MOST_OUTLIERS = 0.05  # as a share of the batches
_SIMPLER_WINS = 0.8  # a fit of padded sizes must have at most this share of the other's error
_SLOW = 1.1  # times the usual rank's time
_CERTAIN = 4  # standard errors. Among a thousand ranks, three would be reached by chance.
_LEAST_EXPLAINED, _WORST_ERROR = 0.5, 0.2  # for a cost to be offered
_FEWEST_BATCHES = 12


class Fit(NamedTuple):
    """How time follows the sizes. Without sizes, it is a constant.

    Attributes:
        cost: the formula, however bad it is.
        form: how its terms add up in a batch.
        seconds: what it gives each batch, on a usual rank.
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
        """Whether ranks can be balanced on it."""
        is_close = self.explained >= _LEAST_EXPLAINED and self.error <= _WORST_ERROR
        return is_close and len(self.seconds) >= _FEWEST_BATCHES


def fit_of(timings: Timings, planned: Form) -> Fit:
    """Fit the times in each form, and return the best. A plainer one wins unless clearly worse.

    Args:
        planned: the form of the plan that made the batches.
    """
    if planned.padded_per and planned in timings.forms:  # that plan can take no other cost
        return _fit(timings, planned)
    best = _fit(timings, Form())
    for form in timings.forms[1:] if timings.names else ():
        other = _fit(timings, form)
        if other.error < _SIMPLER_WINS * best.error and other.explained > best.explained:
            best = other
    return best


def _fit(timings: Timings, form: Form) -> Fit:
    totals = timings.totals_in(form)
    features = np.column_stack([np.ones(len(totals)), totals])
    slowness, usual = np.ones(timings.ranks), np.ones(len(totals), np.bool_)
    for _ in range(_ROUNDS):
        own = timings.own / slowness[timings.rank]
        chosen = np.flatnonzero(usual)[:: len(own) // _MOST_FITTED + 1]
        coefficients = fit(features[chosen], own[chosen])
        # Least relative errors come out low, and more so for noisy times.
        coefficients *= own[chosen].sum() / (features[chosen] @ coefficients).sum()
        seconds = np.maximum(features @ coefficients, np.finfo(np.float64).tiny)
        slowness = _slowness(timings, timings.own / seconds)
        errors = abs(own / seconds - 1)
        limit = max(_OUTLIER * np.median(errors), np.quantile(errors, 1 - _MOST_OUTLIERS))
        usual = errors <= max(limit, _LEAST_OUTLIER)
    explained = 1 - np.var((own - seconds)[usual]) / np.var(own[usual]) if np.ptp(own[usual]) else 0
    terms = ["batch", *terms_of({name: [] for name in timings.names or ("",)})]
    cost = LearntCost(
        timings.names, dict(zip(terms, coefficients.tolist(), strict=False)), form.padded_per
    )
    return Fit(cost, form, seconds, slowness, float(np.median(errors)), float(explained))


def _slowness(timings: Timings, ratios: Floats) -> Floats:
    """Return each rank's factor, from the ratios of its measured times to the fitted ones."""
    by_rank = np.split(np.log(ratios), np.searchsorted(timings.rank, range(1, timings.ranks)))
    centres = np.array([np.median(logs) for logs in by_rank])
    spread = np.std(np.concatenate(by_rank) - centres[timings.rank])
    # The error of a median is a quarter above that of a mean, and two of them are compared.
    error = 1.25 * np.sqrt(2) * spread / np.sqrt(min(map(len, by_rank)))
    excess = centres - np.quantile(centres, 0.5, method="lower")
    return np.where(excess > max(np.log(_SLOW), _CERTAIN * error), np.exp(excess), 1.0)
