"""From a problem to its schedule, and where the algorithms choose differently."""

from ._bounds import check_range
from ._chunk_capped import ChunkCappedSchedule
from ._chunk_sweep import has_small_pools
from ._direct import direct_schedule
from ._merging import merged_schedule
from ._mixtures import DrawnSchedule
from ._parts import PartsSchedule
from ._problem import Problem
from ._schedule import Schedule

__all__ = ["PartsSchedule", "schedule_for"]  # pickles of release 0.1 look for the first here


def schedule_for(problem: Problem) -> Schedule:
    check_range(problem)
    if problem.draws:
        return DrawnSchedule(problem)
    return merged_schedule(problem) or direct_schedule(problem)


def algorithms_may_differ(problem: Problem) -> bool:
    """If False, all algorithms give the same ordinary epochs."""
    options = problem.options
    capped = bool(options.max_total) and (problem.draws or problem.grouping.chunks is not None)
    return capped or bool(options.one_source_per_batch) or problem.cost_overflowed


def is_slow_in_algorithm_1(problem: Problem, schedule: Schedule) -> bool:
    """Whether algorithm 1 may take a minute here, which is why algorithm 2 does otherwise."""
    chunked = bool(problem.options.max_total) and problem.grouping.chunks is not None
    # Under a floor, algorithm 2 gives up sooner on the way of packing that both try first.
    gave_up = bool(problem.options.min_total) and not isinstance(schedule, ChunkCappedSchedule)
    return chunked and (gave_up or has_small_pools(problem))
