"""Choose the schedule that takes each sample once."""

import warnings

from ._capped import CappedSchedule
from ._chunk_capped import ChunkCappedSchedule, NotFound
from ._chunk_counted import ChunkCountedSchedule
from ._counted import CountedSchedule
from ._problem import Problem
from ._schedule import Schedule


def direct_schedule(problem: Problem, steps: int | None = None) -> Schedule:
    """Under a cap, `steps` asks for that many instead of the fewest."""
    chunked = problem.grouping.chunks is not None
    if not problem.options.max_total:
        return ChunkCountedSchedule(problem) if chunked else CountedSchedule(problem)
    if not chunked:
        return CappedSchedule(problem, steps)
    try:
        schedule: Schedule = ChunkCappedSchedule(problem, steps)
        if steps in (None, schedule.steps):
            return schedule
    except NotFound:
        pass
    schedule = CappedSchedule(problem, steps)
    warnings.warn(
        "No batches within the bounds were found that keep to the chunks, so the chunks are "
        "ignored and files will be read many times. Lower min_total, or raise in_memory.",
        stacklevel=2,
    )
    return schedule
