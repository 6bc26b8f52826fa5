"""The whole decision from options to schedule.

The first row of `_TABLE` that matches a problem gives the schedules to try, in order. A schedule
that finds nothing raises `NotFound`, and the next is tried.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

from ..inputs import Options, Problem, check_company, check_range, memory_for_draws
from ._capped import CappedSchedule
from ._counted import CountedSchedule
from ._cut import CutSchedule
from ._fresh_draws import draws_for
from ._grouped import GroupedSchedule
from ._loosened import loosened_schedule
from ._merged import merged_schedule
from ._mixtures import DrawnSchedule
from ._rare_parts import RarePartsSchedule
from ._rows import RowsSchedule
from ._schedule import NotFound, Schedule
from ._shaped import ShapedSchedule
from .chunked._capped import ChunkCappedSchedule
from .chunked._counted import ChunkCountedSchedule
from .chunked._short import ShortBatchSchedule
from .chunked._sweep import ChunkSweepSchedule, has_small_pools

Maker = Callable[[Problem, int | None], Schedule]
"""Makes the schedule of a problem: of the fewest steps, or under a cap of this many."""


class _Facts(NamedTuple):
    """What the choice depends on. In a row of the table, None matches anything."""

    draws: bool | None = None  # epochs draw their samples, and those are still to be planned
    groups: bool | None = None  # the same for groups, or for what a fixed count does not skip
    widths: bool | None = None
    cap: bool | None = None
    padded: bool | None = None
    short_batches: bool | None = None
    chunks: bool | None = None
    sweeps_chunks: bool | None = None  # see `Features`
    small_pools: bool | None = None
    whole_epoch: bool | None = None  # and not one epoch's draws, or what a restart left


def _drawn(problem: Problem, steps: int | None) -> Schedule:
    """Return the schedule for epochs that draw their samples."""
    draws = draws_for(problem)
    make = DrawnSchedule if draws.parts_are_fixed else RarePartsSchedule
    with memory_for_draws(draws.count):
        return make(problem, part_schedule, draws)


def _grouped(problem: Problem, steps: int | None) -> Schedule:
    """Return the schedule that plans each group alone."""
    return GroupedSchedule(problem, part_schedule)


def _chunks_ignored(problem: Problem, steps: int | None) -> Schedule:
    """Return a schedule that ignores the chunks, and warn. This is the last resort."""
    schedule = CappedSchedule(problem, steps)
    options = problem.options
    advice = f"Lower {options.floor_words()}" if options.has_floor else "Raise max_total"
    warnings.warn(
        "No batches within the bounds were found that keep to the chunks, so the chunks are "
        f"ignored and files will be read many times. {advice}, or raise in_memory.",
        stacklevel=2,
    )
    return schedule


# fmt: off
_TABLE: list[tuple[_Facts, list[Maker]]] = [
    (_Facts(draws=True),                     [_drawn]),
    (_Facts(groups=True),                    [_grouped]),
    (_Facts(widths=True),                    [ShapedSchedule]),
    (_Facts(cap=False, chunks=False),        [CountedSchedule]),
    (_Facts(cap=False, short_batches=True),  [ShortBatchSchedule, ChunkCountedSchedule]),
    (_Facts(cap=False, chunks=True),         [ChunkCountedSchedule]),
    (_Facts(chunks=False, padded=True),      [loosened_schedule, CappedSchedule]),
    (_Facts(chunks=False, whole_epoch=True), [merged_schedule, CappedSchedule]),
    (_Facts(chunks=False),                   [CappedSchedule]),
    (_Facts(sweeps_chunks=False),            [ChunkCappedSchedule, _chunks_ignored]),
    (_Facts(small_pools=True),               [ChunkSweepSchedule, _chunks_ignored]),
    (_Facts(),                               [ChunkCappedSchedule, ChunkSweepSchedule, _chunks_ignored]),  # noqa: E501
]
# fmt: on


def schedule_for(problem: Problem) -> Schedule:
    """Check that a problem's bounds can be met, and return the schedule of all its epochs."""
    check_range(problem)
    check_company(problem)
    return served_as(problem, _chosen(planned_as(problem), None, whole_epoch=True))


def planned_as(problem: Problem) -> Problem:
    """Return the problem to plan first, where rows are then joined or steps are then cut."""
    if problem.options.rows:
        return problem.row_by_row()
    return problem.before_cutting() if problem.options.cuts_steps else problem


def served_as(problem: Problem, planned: Schedule) -> Schedule:
    """Join the rows or cut the steps of a schedule of `planned_as(problem)`, if that is needed."""
    if problem.options.rows:
        return RowsSchedule(problem, planned)
    return CutSchedule(problem, planned) if problem.options.cuts_steps else planned


def part_schedule(problem: Problem, steps: int | None = None) -> Schedule:
    """Return a schedule that takes each sample once. Under a cap, `steps` asks for so many."""
    return _chosen(problem, steps, whole_epoch=False)


def _chosen(problem: Problem, steps: int | None, whole_epoch: bool) -> Schedule:
    """Try the schedules that the table lists for a problem, and return the first that works."""
    options, chunks = problem.options, problem.grouping.chunks is not None
    # Samples may be skipped for a cap that only a later stage has.
    skips = bool(((problem.counts < problem.samples.counts) & ~problem.over).any())
    facts = _Facts(
        draws=whole_epoch and problem.draws,
        groups=whole_epoch and (problem.grouping.groups is not None or skips),
        widths=options.has_widths,
        cap=bool(options.max_total),
        padded=options.padded,
        short_batches=bool(options.short_batches),
        chunks=chunks,
        sweeps_chunks=options.features.sweeps_chunks,
        small_pools=chunks and has_small_pools(problem),
        whole_epoch=whole_epoch,
    )
    *first, last = _makers_for(facts)
    for make in first:
        with contextlib.suppress(NotFound):
            schedule = make(problem, steps)
            if steps in (None, schedule.steps):
                return schedule
    return last(problem, steps)


@functools.cache  # each of a plan's groups asks
def _makers_for(facts: _Facts) -> list[Maker]:
    """Return the schedules of the first row of the table that matches."""
    return next(
        makers
        for row, makers in _TABLE
        if all(wanted in (None, fact) for wanted, fact in zip(row, facts, strict=True))
    )


def runs_are_independent(options: Options) -> bool:
    """Return whether threads may ask an epoch for several runs of steps at once.

    Epochs of counted steps keep their latest blocks, and have threads of their own.
    """
    has_blocks = options.cuts_steps or options.has_widths
    return bool(options.max_total or options.in_memory) and not has_blocks


def algorithms_may_differ(problem: Problem) -> bool:
    """Return False if all algorithms are sure to give the same ordinary epochs."""
    options = problem.options
    several = options.padded and len(problem.samples.names) > 1
    return bool(options.max_total) or problem.draws or several or problem.cost_overflowed


def is_slow_in_algorithm_1(problem: Problem, schedule: Schedule) -> bool:
    """Return whether algorithm 1 may take a minute here, where later ones do otherwise."""
    chunked = bool(problem.options.max_total) and problem.grouping.chunks is not None
    # Under a floor, algorithm 2 gives up sooner on the way of packing that both try first.
    gave_up = problem.options.has_floor and not isinstance(schedule, ChunkCappedSchedule)
    return chunked and (gave_up or has_small_pools(problem))
