"""From steps of samples to batches of like cost, under a fixed count."""

import numpy as np

from ..base import (
    Batches,
    Ints,
    arange,
    descending_in_runs,
    descending_within,
    hashed,
    offsets_of,
    stable_order,
)
from ..inputs import Options
from . import _splitting_kernels as kernels
from ._heap_kernels import ENTRY


def even_counts(counts: Ints, parts: int, least: int = 1) -> Ints:
    """Share each step's `counts` samples evenly among `parts` batches. Return a row a step.

    Where there are not `least` for each, the last batches are empty.
    """
    column = counts[:, None]
    used = (column // least).clip(1, parts)
    table: Ints = (column // used + (arange(parts) < column % used)) * (arange(parts) < used)
    return table


def even_cut(counts: Ints, parts: int, least: int = 1) -> Ints:
    """Return the offsets of the batches whose sizes `even_counts` gives."""
    return offsets_of(even_counts(counts, parts, least).ravel())


def regrouped(cost: Ints, counts: Ints, window: Ints, step_batches: int, least: int) -> Ints:
    """Return an order of the samples that gives each step random batches of like cost.

    Steps trade only inside their window, whose few large samples then meet in the same steps.
    """
    batches = Batches(arange(len(cost)), even_cut(counts, step_batches, least))
    return by_cost(batches, batches.reduce(np.add, cost), window, step_batches).members


def by_cost(batches: Batches, cost: Ints, window: Ints, step_batches: int) -> Batches:
    """Return the batches of each window, sorted from costly to cheap."""
    # Only batches of one count change places, so that every step keeps its own count.
    kind = np.repeat(window, step_batches) * (batches.counts.max() + 1) + batches.counts
    source = np.empty(len(kind), np.int64)
    source[stable_order(kind)] = descending_within(kind, cost)
    return batches.take(source)


def split_sums(cost: Ints, counts: Ints, parts: int, equal: bool, least: int = 1) -> Batches:
    """Split each step's positions into `parts` batches of like cost; if `equal`, like count too."""
    if parts == 1:
        return Batches(arange(len(cost)), offsets_of(counts))
    order = descending_in_runs(counts, cost)
    members = np.empty(len(cost), np.int64)
    offsets = np.zeros(len(counts) * parts + 1, np.int64)
    scratch = np.empty((2 + ENTRY) * parts + len(cost), np.int64)
    kernels.split_sums(
        cost[order], offsets_of(counts), parts, equal, least, members, offsets, scratch
    )
    return Batches(order[members], offsets)


def split_padded(cost: Ints, counts: Ints, parts: int, equal: bool, least: int) -> Batches:
    """Cut each step, which is sorted by length, into `parts` padded batches of like cost.

    With `equal`, their counts are even instead.
    """
    offsets = even_cut(counts, parts, least)
    if not equal and parts > 1:
        kernels.split_padded(cost, offsets_of(counts), parts, least, offsets)
    return Batches(arange(len(cost)), offsets)


def into_places(cost: Ints, options: Options, steps: Ints, key: int) -> Ints:
    """Return the batch for each place of the whole `steps`, so that the ranks' sums are alike."""
    ranks, micro = options.num_replicas, options.accumulation_steps
    by_rank = arange(len(cost))
    if micro > 1:
        by_rank = split_sums(
            cost, np.full(len(steps), options.step_batches), ranks, equal=True
        ).members
    # Splitting gives the costliest item to the first part: turn the ranks, step by step.
    turned = (arange(ranks) + hashed(key, steps)[:, None] % ranks) % ranks
    table = by_rank.reshape(len(steps), ranks, micro)[arange(len(steps))[:, None], turned]
    result: Ints = table.transpose(0, 2, 1).ravel()
    return result
