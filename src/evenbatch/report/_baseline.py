"""What a plan is compared with: random batches of a fixed size."""

from collections.abc import Iterator

import numpy as np

from ..planning import (
    Batches,
    Ints,
    PartsSchedule,
    PlanView,
    StepTotals,
    ceil_div,
    derive,
    permuted,
)

_BLOCK_SAMPLES = 1 << 16


def random_batches(plan: PlanView, epoch: int) -> Iterator[StepTotals]:
    """All samples in random order, cut into the plan's number of equal batches, step by step."""
    problem, pool = plan.problem, drawn_samples(plan, epoch)
    samples, step_batches = (
        len(problem.samples) if pool is None else len(pool),
        problem.options.step_batches,
    )
    batches = plan.num_steps * step_batches
    each, odd = divmod(samples, batches)
    stride = ceil_div(_BLOCK_SAMPLES * plan.num_steps, samples) * step_batches
    for first in range(0, batches, stride):
        number = np.arange(first, min(first + stride, batches) + 1)
        offsets = number * each + (number * (odd / batches) + 1e-9).astype(np.int64)
        offsets[number == batches] = samples
        places = np.arange(offsets[0], offsets[-1])
        members = permuted(places, samples, derive(problem.key(epoch), "baseline"))
        members = members if pool is None else pool[members]
        totals = problem.totals_of_samples(Batches(members, offsets - offsets[0]))
        steps = len(totals.counts) // step_batches
        yield StepTotals(totals, np.full(steps, problem.options.accumulation_steps))


def drawn_samples(plan: PlanView, epoch: int) -> Ints | None:
    """The epoch's samples if it draws them, and None if it takes all."""
    laid_out = plan.epoch(epoch)
    if not isinstance(laid_out, PartsSchedule):
        return None
    return np.concatenate([part.samples for part in laid_out.parts])
