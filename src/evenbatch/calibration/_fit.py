"""Least squares with no negative coefficient."""

import itertools

import numpy as np
from numpy.typing import NDArray


def fit(features: NDArray[np.float64], measured: NDArray[np.float64]) -> NDArray[np.float64]:
    """Coefficients that make the relative errors least.

    None is negative, so no sample can appear to free memory. There are so few terms that trying
    each subset is quicker than depending on SciPy. A term must earn its place by a tenth.
    """
    relative = features / measured[:, None]
    scale = np.maximum(np.linalg.norm(relative, axis=0), 1e-300)
    best, least = np.zeros(len(scale)), np.inf
    for count in range(1, min(len(scale), len(measured), 6) + 1):
        for terms in map(list, itertools.combinations(range(len(scale)), count)):
            part = relative[:, terms] / scale[terms]
            solution = np.linalg.lstsq(part, np.ones(len(measured)), rcond=None)[0]
            error = (np.square(part @ solution - 1).sum() + 1e-10) * 1.1**count
            if (solution >= 0).all() and error < least:
                best, least = np.zeros(len(scale)), error
                best[terms] = solution / scale[terms]
    return best
