"""Make what a `Survey` compares a plan with: random batches of a fixed size."""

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

_BLOCK_SAMPLES = 1 << 16  # about as many are shuffled and added up at a time


def random_batches(plan: PlanView, epoch: int) -> Iterator[StepTotals]:
    """Shuffle the epoch's samples into as many equally long batches as the plan has.

    Yield their totals in blocks of whole steps, so that the caller can stop early.
    """
    problem = plan.problem
    drawn = drawn_samples(plan, epoch)
    num_samples = len(problem.samples) if drawn is None else len(drawn)
    step_batches = problem.options.step_batches
    num_batches = plan.num_steps * step_batches
    batch_size, extra_samples = divmod(num_samples, num_batches)
    block_batches = ceil_div(_BLOCK_SAMPLES * plan.num_steps, num_samples) * step_batches
    for first in range(0, num_batches, block_batches):
        # The block's batches, and one more for the end of the last.
        numbers = np.arange(first, min(first + block_batches, num_batches) + 1)
        # The extra samples are spread evenly over the epoch.
        extra_before = (numbers * (extra_samples / num_batches) + 1e-9).astype(np.int64)
        offsets = numbers * batch_size + extra_before
        offsets[numbers == num_batches] = num_samples
        places = np.arange(offsets[0], offsets[-1])
        members = permuted(places, num_samples, derive(problem.key(epoch), "baseline"))
        if drawn is not None:
            members = drawn[members]
        totals = problem.totals_of_samples(Batches(members, offsets - offsets[0]))
        steps = len(totals.counts) // step_batches
        yield StepTotals(totals, np.full(steps, problem.options.accumulation_steps))


def drawn_samples(plan: PlanView, epoch: int) -> Ints | None:
    """Return the indices of the samples that an epoch draws, or None if it takes them all."""
    schedule = plan.epoch(epoch)
    if not isinstance(schedule, PartsSchedule):
        return None
    return np.concatenate([part.samples for part in schedule.parts])
