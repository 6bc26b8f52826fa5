"""The two passes of a counting sort."""

import numpy as np

from ..base import Ints, kernel_or, ranges, stable_order


def _count_in_numpy(codes: Ints, counts: Ints) -> None:
    counts += np.bincount(codes, minlength=len(counts))


def _scatter_in_numpy(codes: Ints, first: int, cursors: Ints, order: Ints) -> None:
    counts = np.bincount(codes, minlength=len(cursors))
    order[ranges(cursors, counts)] = first + stable_order(codes)
    cursors += counts


@kernel_or(_count_in_numpy)
def count_codes(codes: Ints, counts: Ints) -> None:
    for i in range(len(codes)):
        counts[codes[i]] += 1


@kernel_or(_scatter_in_numpy)
def scatter_codes(codes: Ints, first: int, cursors: Ints, order: Ints) -> None:
    for i in range(len(codes)):
        code = codes[i]
        order[cursors[code]] = first + i
        cursors[code] += 1
