"""Choose the schedule that takes each sample once."""

import contextlib
import warnings

from ._capped import CappedSchedule
from ._chunk_capped import ChunkCappedSchedule, NotFound
from ._chunk_counted import ChunkCountedSchedule
from ._chunk_sweep import ChunkSweepSchedule, has_small_pools
from ._counted import CountedSchedule
from ._problem import Problem
from ._schedule import Schedule


def direct_schedule(problem: Problem, steps: int | None = None) -> Schedule:
    """Under a cap, `steps` asks for that many instead of the fewest."""
    options, chunked = problem.options, problem.grouping.chunks is not None
    if not options.max_total:
        return ChunkCountedSchedule(problem) if chunked else CountedSchedule(problem)
    if not chunked:
        return CappedSchedule(problem, steps)
    kinds: list[type[ChunkCappedSchedule | ChunkSweepSchedule]] = [ChunkCappedSchedule]
    if options.algorithm > 1:
        kinds = [ChunkSweepSchedule] if has_small_pools(problem) else [*kinds, ChunkSweepSchedule]
    for kind in kinds:
        with contextlib.suppress(NotFound):
            schedule: Schedule = kind(problem, steps)
            if steps in (None, schedule.steps):
                return schedule
    schedule = CappedSchedule(problem, steps)
    advice = "Lower min_total" if options.min_total else "Raise max_total"
    warnings.warn(
        "No batches within the bounds were found that keep to the chunks, so the chunks are "
        f"ignored and files will be read many times. {advice}, or raise in_memory.",
        stacklevel=2,
    )
    return schedule
