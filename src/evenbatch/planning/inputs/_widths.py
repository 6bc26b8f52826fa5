"""The few widths that waste least, where every batch is padded to one of them.

A width takes the samples that are longer than the next width down, in a whole number of steps.
Dynamic programming over the distinct lengths finds the best widths, at a cost that does not depend
on the number of samples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...support import PlanError
from ..base import Ints, arange, ceil_div, pinned, union
from ._options import MAX_SIZE, Options

_NEVER = 1e300  # the cost of a width that cannot keep the options


class Lengths(NamedTuple):
    """The distinct lengths, ascending, and the samples in an epoch that are no longer than each."""

    values: Ints
    up_to: Ints

    @classmethod
    def of(cls, lengths: Ints, counts: Ints) -> "Lengths":
        """Make them from each class's length and count. A length of 0 counts as 1."""
        classes = np.flatnonzero(counts)
        classes = classes[np.argsort(lengths[classes], kind="stable")]
        values = np.maximum(lengths[classes], 1)
        last = np.flatnonzero(np.diff(values, append=-1))
        return cls(values[last], np.rint(np.cumsum(counts[classes])[last]).astype(np.int64))


def rows_of(widths: Ints, options: Options) -> Ints:
    """Return the number of rows in the shape of each width."""
    if not options.max_total:
        count = ceil_div(options.step_samples, options.step_batches)
        if count > MAX_SIZE:
            raise PlanError(
                f"A shape would have {count:,} rows, and the limit is {MAX_SIZE:,}. Lower the "
                "batch size, or remove shapes."
            )
        return np.full(len(widths), count, np.int64)
    cap = min(*options.max_total.values(), 1 << 62)
    rows: Ints = np.minimum(cap // widths, min(options.max_samples or cap, cap))
    return rows


def widths_for(lengths: Lengths, options: Options) -> Ints:
    """Return the best widths, or those of the user's widths that some sample needs."""
    if not isinstance(options.shapes, tuple):
        *_, (widths, _) = best_widths(lengths, options, options.shapes or 1)
        return widths
    given, longest = np.array(options.shapes, np.int64), int(lengths.values[-1])
    if longest > given[-1]:
        raise PlanError(
            f"The widths in shapes end at {given[-1]}, below the longest sample. Add the width "
            f"{longest}, or cut the samples shorter."
        )
    if len(odd := given[given % options.pad_to_multiple_of > 0]):
        raise PlanError(
            f"The width {odd[0]} in shapes is no multiple of pad_to_multiple_of="
            f"{options.pad_to_multiple_of}. Round it up, or remove pad_to_multiple_of."
        )
    used: Ints = given[union(np.searchsorted(given, lengths.values))]
    if rows_of(used, options)[-1] < options.least_samples:
        raise PlanError(
            f"The width {used[-1]} in shapes leaves no room for a batch under max_total. Raise the "
            f"cap to {used[-1] * options.least_samples}, or lower that width to {longest}."
        )
    return used


def best_widths(lengths: Lengths, options: Options, most: int) -> Iterator[tuple[Ints, float]]:
    """Yield the best widths, and an epoch's padded size with them, for 1, 2, ... `most` widths.

    It stops early where one more width gains nothing.
    """
    values, up_to = _candidates(lengths)
    # table[j, i] is the cost of the width j, if the next width down is i - 1.
    table = _costs(up_to[:, None] - np.append(0, up_to[:-1]), values[:, None], options)
    table[np.triu_indices(len(values), 1)] = np.inf
    best, choices, rows = table[:, 0], [np.zeros(len(values), np.int64)], arange(len(values))
    for _ in range(most):
        chosen, end = [], len(values)
        for choice in reversed(choices):
            if end:
                chosen.append(end - 1)
                end = int(choice[end - 1])
        yield values[chosen[::-1]], float(best[-1])
        totals = table + np.append(0, best[:-1])
        choices.append(totals.argmin(axis=1))
        best, before = totals[rows, choices[-1]], best
        if np.array_equal(best, before):
            return


def _candidates(lengths: Lengths) -> Lengths:
    """Thin out very many lengths to some that are spread evenly by count, and some by value."""
    values, up_to = lengths
    if len(values) <= pinned.WIDTH_CANDIDATES:
        return lengths
    shares = arange(1, pinned.WIDTH_CANDIDATES // 2 + 1) / (pinned.WIDTH_CANDIDATES // 2)
    by_count = np.searchsorted(up_to, shares * up_to[-1])
    by_value = np.searchsorted(values, shares * shares * values[-1])
    kept = union(by_count, by_value, np.array([len(values) - 1]))
    return Lengths(values[kept], up_to[kept])


def _costs(samples: Ints, widths: Ints, options: Options) -> Ints:
    """Return the padded size of `samples` samples in whole steps of each width, or `_NEVER`."""
    rows, step_batches = rows_of(widths.ravel(), options)[:, None], options.step_batches
    full = options.step_samples or np.minimum(rows, 1 << 36) * step_batches
    steps = -(-samples // full)
    costs: Ints = steps * (rows * widths * float(step_batches))
    if options.remainder == "drop" and not options.max_total:  # all of these would be dropped
        costs[samples < full] = _NEVER
    elif options.remainder != "fill":
        costs[samples < steps * step_batches * options.least_samples] = _NEVER
    elif options.min_samples:
        costs[
            (samples < options.min_samples) | (samples // options.min_samples * rows < samples)
        ] = _NEVER
    return costs
