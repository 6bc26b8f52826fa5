"""What a plan is compared with: random batches of a fixed size."""

from collections.abc import Iterator

import numpy as np

from ..planning._arrays import Batches, Ints, ceil_div
from ..planning._parts import PartsSchedule
from ..planning._plan import Plan
from ..planning._problem import Measures
from ..planning._random import derive, permuted

_BLOCK_SAMPLES = 1 << 16


def random_batches(plan: Plan, epoch: int) -> Iterator[Measures]:
    """All samples in random order, cut into the plan's number of equal batches, step by step."""
    problem, pool = plan._problem, drawn_samples(plan, epoch)
    samples, lanes = len(problem.samples) if pool is None else len(pool), problem.options.lanes
    batches = plan.num_steps * lanes
    each, odd = divmod(samples, batches)
    stride = ceil_div(_BLOCK_SAMPLES * plan.num_steps, samples) * lanes
    for first in range(0, batches, stride):
        number = np.arange(first, min(first + stride, batches) + 1)
        offsets = number * each + (number * (odd / batches) + 1e-9).astype(np.int64)
        offsets[number == batches] = samples
        places = np.arange(offsets[0], offsets[-1])
        members = permuted(places, samples, derive(problem.key(epoch), "baseline"))
        members = members if pool is None else pool[members]
        yield problem.measure_samples(Batches(members, offsets - offsets[0]))


def drawn_samples(plan: Plan, epoch: int) -> Ints | None:
    """The epoch's samples if it draws them, and None if it takes all."""
    laid_out = plan._epoch(epoch)
    if not isinstance(laid_out, PartsSchedule):
        return None
    return np.concatenate([part.samples for part in laid_out.parts])
