"""Check a saved plan of format 1. It has today's arrays, but no checksums of the long ones.

The two **long** arrays have an entry for each sample: "codes" says which class of equal samples it
is in, and "order" lists the samples sorted by that. In the short **tables**, "present" has the
codes that occur, and "counts" the number of samples with each.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_CHECKED_SAMPLES = 1 << 24  # checking more would hold up the start
_ENTRIES_IN_CHECKSUM = 64  # of each array that has an entry for each sample


def format_1_is_whole(content: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> bool:
    """Return whether the file's one checksum matches, and its long arrays agree with each other.

    For a very large plan, only the checksum is checked.
    """
    codes, order = arrays["codes"], arrays["order"]
    if content["checksum"] != _checksum(arrays):
        return False
    if len(codes) > _MOST_CHECKED_SAMPLES:
        return True
    if order.max() >= len(codes) or order.min() < 0:
        return False
    # `order` must be the stable argsort of `codes`.
    sorted_codes = np.repeat(arrays["present"].astype(codes.dtype), arrays["counts"])
    is_stable = (order[1:] > order[:-1]) | (sorted_codes[1:] > sorted_codes[:-1])
    return bool(is_stable.all()) and np.array_equal(codes[order], sorted_codes)


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> int:
    """Return the checksum of the tables, and of a few entries of each long array."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        covered = array
        if name in ("codes", "order"):
            covered = array[:: len(array) // _ENTRIES_IN_CHECKSUM + 1]
        checksum = zlib.crc32(np.ascontiguousarray(covered, "<i8").data, checksum)
    return checksum
