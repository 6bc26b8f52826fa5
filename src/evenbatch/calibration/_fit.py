"""Least squares with no negative coefficient, for calibration and for the watch."""

import itertools

import numpy as np
from numpy.typing import NDArray

_MOST_TERMS = 6
_PENALTY_PER_TERM = 1.1  # on the squared error, so that a term is used only if it clearly helps
_EXACT = 1e-10  # added to each error, so that the penalty also decides between exact fits


def fit(features: NDArray[np.float64], measured: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the coefficients for which `features @ coefficients` has the least relative error.

    None is negative, so no sample can appear to free memory. Each subset of the terms is fitted,
    and the best without a negative coefficient wins. With so few terms, that needs no SciPy.

    Args:
        features: a row for each batch, and a column for each term.
        measured: each batch's bytes or seconds.
    """
    relative = features / measured[:, None]  # a perfect fit of these gives 1 in every row
    scale = np.maximum(np.linalg.norm(relative, axis=0), 1e-300)  # never 0, to divide by
    best, least_error = np.zeros(len(scale)), np.inf
    for count in range(1, min(len(scale), len(measured), _MOST_TERMS) + 1):
        for terms in map(list, itertools.combinations(range(len(scale)), count)):
            columns = relative[:, terms] / scale[terms]
            solution = np.linalg.lstsq(columns, np.ones(len(measured)), rcond=None)[0]
            error = (np.square(columns @ solution - 1).sum() + _EXACT) * _PENALTY_PER_TERM**count
            if (solution >= 0).all() and error < least_error:
                best, least_error = np.zeros(len(scale)), error
                best[terms] = solution / scale[terms]
    return best
