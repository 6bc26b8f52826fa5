"""How many samples each step takes under a fixed count, and what stands in where some lack."""

import numpy as np

from ...support import PlanError, count_of
from ..base import Ints, ceil_div, even_parts, stable_order
from ..inputs import Options, Problem, Request


def step_counts(samples: int, options: Options, request: Request, steps: int | None = None) -> Ints:
    """Return the number of samples in each step. `steps` may ask for more steps than needed.

    Only the last step can have too few samples for its batches.
    """
    full, least = options.step_samples, options.step_batches * options.least_samples
    if options.remainder == "drop":
        if samples < full:
            raise PlanError(
                f"remainder='drop' would leave out all {samples:,} samples, since a step takes "
                f"{full:,}. Lower the batch size or num_replicas, or pass remainder='fill'."
            )
        return np.full(samples // full, full, np.int64)
    steps = max(ceil_div(samples, full), steps or 0)
    if samples < steps * least:
        return _with_empty_places(samples, options, request, steps)
    # A tail with too few samples for its batches borrows from as few steps as it can.
    short = ceil_div(steps * full - samples, full - least) if steps * full > samples else 1
    whole = np.full(steps - short, min(full, samples), np.int64)
    return np.append(whole, even_parts(samples - (steps - short) * full, short))


def missing_in(last_step: int, options: Options) -> int:
    """Return how many batches are empty in a last step of this many samples."""
    return max(options.step_batches - last_step // options.least_samples, 0)


def counted_filler(problem: Problem) -> Ints:
    """Return a filler batch of the cheapest sample, or of the `min_samples` cheapest."""
    least = problem.options.least_samples
    if least == 1:
        return problem.smallest_sample()
    cheapest = stable_order(problem.cost_alone)
    counts = np.diff(np.minimum(np.cumsum(problem.counts[cheapest]), least), prepend=0)
    classes = np.repeat(cheapest, counts)
    return problem.samples.deal(classes, np.concatenate([*map(np.arange, counts[counts > 0])]), 0)


def _with_empty_places(samples: int, options: Options, request: Request, steps: int) -> Ints:
    """Return each step's samples, where there are too few for every batch to have some.

    Batches are as small as they may be, so that as few as possible are missing.
    """
    least, step_batches = options.least_samples, options.step_batches
    batches, odd = divmod(samples, least)
    last = batches - (steps - 1) * step_batches
    counts = np.append(np.full(steps - 1, step_batches * least), last * least)
    room = options.step_samples - counts
    if options.batch_size:
        room[-1] = last * (options.batch_size - least)
    if last < 1 or room.sum() < odd:
        raise PlanError(
            f"Batches of min_samples={least} or more are impossible for {samples:,} samples in "
            f"{count_of(steps, 'step')} of up to {options.step_samples:,}. Pass remainder='drop' "
            "to leave out the tail, or change the batch size or min_samples."
        )
    if options.remainder == "error":
        raise PlanError(
            f"An equal share of the {samples:,} samples for {options.rank_words()} is "
            f"impossible: they need {count_of(steps, 'step')}, with "
            f"{steps * step_batches:,} batches{f' of {least} or more' * (least > 1)}. "
            f"Pass {request.advice('remainder', 'fill', 'uneven')}."
        )
    result: Ints = counts + np.diff(np.minimum(np.cumsum(room[::-1]), odd), prepend=0)[::-1]
    return result
