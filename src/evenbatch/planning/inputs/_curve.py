"""An order in which neighbours are alike in each of several lengths: that of a Hilbert curve.

Any stretch of the curve stays inside a small box, whatever its length. So one order serves batches
of any size, and windows and pools as well as the whole epoch.
"""

import numpy as np

from ..base import Ints, arange, pinned, stable_order


def curve_rank(lengths: Ints, means: Ints) -> Ints:
    """Return each column's place along the curve. `lengths` has a row for each length."""
    bits = max(min(pinned.CURVE_BITS, 60 // len(lengths)), 1)
    # Padding counts as a share of each length's mean, so that is the unit on every axis.
    scaled = lengths / means[:, None]
    points = (scaled * (((1 << bits) - 1) / max(scaled.max(), 1e-9))).astype(np.int32)
    ranks = np.empty(lengths.shape[1], np.int64)
    ranks[stable_order(_distance(points[:60], bits))] = arange(len(ranks))
    return ranks


def _distance(points: Ints, bits: int) -> Ints:
    """Return how far along the curve each column lies (Skilling 2004). Overwrites `points`."""
    for bit in range(bits - 1, 0, -1):
        # Turn and mirror the lower digits into the frame of the sub-cube that this digit selects.
        lower = (1 << bit) - 1
        for axis in points:
            is_high = axis >> bit & 1
            exchanged = (points[0] ^ axis) & lower * (1 - is_high)
            points[0] ^= exchanged | lower * is_high
            axis ^= exchanged
    distance = np.zeros(points.shape[1], np.int64)
    for bit in range(bits - 1, -1, -1):
        for axis in points:  # the digits, read in turn, are a Gray code
            distance = distance << 1 | (distance ^ axis >> bit) & 1
    return distance
