"""Figures that describe an epoch, for `Plan.stats`, the log line and the reports.

- A **problem** is a plan's inputs: samples, cost, grouping and options.
- A **turn** is one batch on each rank, and a **run** or block is some consecutive steps.
- A **filler** stands in for a batch that a rank lacks. Here it has the count 0.
- With the option `shapes`, batches are padded either to one of a few **widths**, or to one
  **budget**: a fixed total of each size. `shapes.row` is the size that the widths apply to.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._migrations import with_added_attributes
from .base import Ints, ceil_div, hashed, offsets_of, union
from .inputs import BatchTotals, Problem, best_widths, expected_counts, length_row, lengths_of


@dataclasses.dataclass(frozen=True)
class Stats:
    """One epoch over all ranks. Filler batches count as batches that hold nothing.

    Attributes:
        samples: samples in the dataset, those left out included.
        steps: optimiser steps.
        lower_bound: no plan of the scheduled samples has fewer steps.
        batches: batches over all ranks.
        fillers: how many of those are fillers.
        left_out: samples that `oversize` or `remainder` left out.
        fill: total size ÷ (batches × cap) for the fullest cap; None under a fixed count.
        balance: total cost ÷ (ranks × the sum over steps of the costliest rank's cost).
        padding: 1 − total size ÷ the sum of `count × longest`, for the size that pads most.
            It matters only if batches are padded.
        heaviest: the largest total of any batch, padded if `padded`, for each size by name.
            Sizes that came as one array are named "size".
        mean_samples: samples in the mean batch.
        most_samples: samples in the most numerous batch.
        fills: `fill` for each size that has a cap, by name.
        shapes: how many different shapes a compiled model would meet.
    """

    samples: int
    steps: int
    lower_bound: int
    batches: int
    fillers: int
    left_out: int
    fill: float | None
    balance: float
    padding: float
    heaviest: dict[str, int] = dataclasses.field(hash=False)
    mean_samples: float
    most_samples: int
    fills: dict[str, float] = dataclasses.field(default_factory=dict, hash=False, compare=False)
    shapes: int = dataclasses.field(default=0, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("Stats", state))


class StepTotals(NamedTuple):
    """What the batches of whole steps hold, in step order, and how many a rank has in each step."""

    batches: BatchTotals
    turns: Ints

    def cost_by_rank(self) -> Ints:
        """Return the summed costs, with a row for each step and a column for each rank."""
        by_turn = self.batches.cost.reshape(int(self.turns.sum()), -1)
        return np.add.reduceat(by_turn, offsets_of(self.turns)[:-1])


def summarise(problem: Problem, blocks: Iterable[StepTotals], left_out: int = 0) -> Stats:
    """Add up the totals of runs of whole steps into `Stats`."""
    options, names = problem.options, problem.samples.names
    caps = caps_of(problem)
    # For each size: its real total, its padded total, what counts as fill, its largest batch.
    sizes, padded, filled, heaviest = np.zeros((4, len(names)), np.int64)
    steps = all_batches = real_batches = scheduled = most_samples = 0
    cost = slowest_cost = 0  # over all ranks, and of each step's costliest rank
    shapes = [np.empty(0, np.int64)]
    for run in blocks:
        block = run.batches
        steps += len(run.turns)
        shapes.append(union(_shape_keys(problem, block)))
        all_batches += len(block.counts)
        real_batches += int(np.count_nonzero(block.counts))
        scheduled += int(block.counts.sum())
        most_samples = max(most_samples, int(block.counts.max()))
        sizes += block.unpadded.sum(axis=1)
        padded += block.padded.sum(axis=1)
        # An oversize sample fills its batch, and no more.
        filled += np.minimum(block.unpadded, caps[:, None]).sum(axis=1)
        heaviest = np.maximum(heaviest, options.total.pick(block.totals, block.padded).max(1))
        by_rank = run.cost_by_rank()
        cost += int(by_rank.sum())
        slowest_cost += int(by_rank.max(axis=1).sum())

    # Under "uneven", empty batches are not served. Otherwise they become fillers.
    batches = real_batches if options.remainder == "uneven" else all_batches
    capped = zip(names, filled.tolist(), caps.tolist(), strict=True)
    fills = {name: total / (cap * batches) for name, total, cap in capped if cap}
    return Stats(
        samples=len(problem.samples),
        steps=steps,
        lower_bound=lower_bound(problem, scheduled, filled),
        batches=batches,
        fillers=batches - real_batches,
        left_out=left_out,
        fill=max(fills.values(), default=None),
        balance=cost / (slowest_cost * options.num_replicas) if slowest_cost else 1.0,
        padding=float(((padded - sizes) / np.maximum(padded, 1)).max()),
        heaviest=dict(zip(names, heaviest.tolist(), strict=True)),
        mean_samples=scheduled / real_batches,
        most_samples=most_samples,
        fills=fills,
        shapes=len(union(*shapes)),
    )


def _shape_keys(problem: Problem, block: BatchTotals) -> Ints:
    """Return a number for each real batch, which is the same for batches of one shape."""
    real = block.take(np.flatnonzero(block.counts))
    if shapes := problem.shapes:
        # Padded total ÷ count is the longest sample, which decides the width.
        return shapes.number_of(real.padded[shapes.row] // real.counts).clip(0)
    # Without fixed shapes, a batch's shape is its count and its totals. Hash them together.
    keys = real.counts
    for totals in problem.options.total.pick(real.totals, real.padded):
        keys = hashed(0, keys) ^ totals
    return keys


def waste_of(problem: Problem, steps: StepTotals) -> dict[str, float]:
    """Return, for each size that the plan's shapes bound, the share of them that is padding."""
    shapes = problem.shapes
    if shapes is None:
        return {}
    names, block = problem.samples.names, steps.batches
    shape = shapes.listed()[0]
    if isinstance(shape, dict):  # all batches share this one budget
        room = {name: total * len(block.counts) for name, total in shape.items()}
    else:  # a step has one shape, its fillers too
        first_batches = block.take(offsets_of(steps.turns)[:-1] * problem.options.num_replicas)
        areas = shapes.rows * shapes.widths.astype(np.float64)
        area_by_step = areas[_shape_keys(problem, first_batches)]
        room = {names[shapes.row]: int(area_by_step.sum()) * problem.options.step_batches}
    real = dict(zip(names, block.totals.sum(axis=1).tolist(), strict=True))
    return {name: 1 - real[name] / room[name] for name in names if name in room}


def waste_by_shapes(problem: Problem, most: int) -> list[float]:
    """Return the least share of padding with 1, 2, ... shapes, up to `most` or the last gain."""
    lengths = lengths_of(problem)
    real = float(expected_counts(problem) @ problem.samples.sizes[length_row(problem)])
    return [min(1 - real / padded, 1) for _, padded in best_widths(lengths, problem.options, most)]


def caps_of(problem: Problem) -> Ints:
    """Return the cap on each size of a whole batch, or 0 where there is none."""
    caps = problem.options.max_total or {}
    if problem.shapes and problem.shapes.budget:
        caps = problem.shapes.budget.totals
    rows = problem.options.rows or 1  # `max_total` caps each of a batch's rows
    # The limit keeps a huge cap within int64.
    return np.array([min(caps.get(name, 0) * rows, 1 << 62) for name in problem.samples.names])


def lower_bound(problem: Problem, samples: int, totals: Ints) -> int:
    """Return the fewest steps that could hold this many samples, whose sizes add up to `totals`.

    That is the larger of what the limit on a step's count needs, and what each cap needs.
    """
    options = problem.options
    per_step = options.step_samples or (options.max_samples or samples) * options.step_batches
    pairs = zip(totals.tolist(), caps_of(problem).tolist(), strict=True)
    needs = [ceil_div(total, cap * options.step_batches) for total, cap in pairs if cap]
    if options.fills_steps and options.padded_per and options.max_total:
        # Steps are filled up to the cap on `padded_per` alone. Other caps only cut them.
        entries = int(totals[problem.samples.names.index(options.padded_per)])
        needs = [ceil_div(entries, options.max_total[options.padded_per] * options.step_batches)]
    elif options.cuts_steps:  # a step takes as many batches as the caps need
        needs = []
    return max([ceil_div(samples, per_step), *needs])
