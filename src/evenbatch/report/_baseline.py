"""What a plan is compared with: random batches of a fixed size."""

from collections.abc import Iterator

import numpy as np

from ..planning._arrays import Batches, ceil_div, even_parts, offsets_of
from ..planning._plan import Plan
from ..planning._problem import Measures
from ..planning._random import derive, permuted

_BLOCK_SAMPLES = 1 << 16


def random_batches(plan: Plan, epoch: int) -> Iterator[Measures]:
    """All samples in random order, cut into the plan's number of equal batches, step by step."""
    problem = plan._problem
    samples, lanes = len(problem.samples), problem.options.lanes
    counts = even_parts(samples, plan.num_steps * lanes)
    stride = ceil_div(_BLOCK_SAMPLES * plan.num_steps, samples) * lanes
    done = 0
    for first in range(0, len(counts), stride):
        offsets = offsets_of(counts[first : first + stride])
        places = np.arange(done, done + offsets[-1])
        members = permuted(places, samples, derive(problem.key(epoch), "baseline"))
        yield problem.measure_samples(Batches(members, offsets))
        done += len(places)
