"""Schedules for what is left of an epoch after the options have changed."""

import numpy as np

from ._arrays import Batches, Ints
from ._composed import PartsSchedule
from ._options import Options
from ._problem import Measures, Problem
from ._schedule import Epoch, Schedule, lanes_in


def schedule_of_rest(problem: Problem, unseen: Ints, salt: int) -> Schedule | None:
    """One epoch of the `unseen` samples, or None if none of them would be scheduled."""
    options, sources = problem.options, problem.grouping.sources
    unseen = np.sort(unseen[problem.counts[problem.samples.classes_of(unseen)] > 0])
    parts = [unseen]
    if options.one_source_per_batch and sources is not None:
        parts = np.split(unseen, np.searchsorted(unseen, np.cumsum(sources)))
    least = max(options.step_samples, options.lanes) if options.remainder == "drop" else 1
    parts = [part for part in parts if len(part) >= least]
    return PartsSchedule(problem, parts, salt) if parts else None


class Relaned:
    """The very steps of one epoch, handed to another number of ranks with as many lanes."""

    def __init__(self, schedule: Schedule, epoch: Epoch, options: Options) -> None:
        self.steps, self.holes, self.filler = schedule.steps, schedule.holes, schedule.filler
        self.left_out, self.scheduled = epoch.left_out, epoch.scheduled
        self._epoch, self._options = epoch, options

    def epoch(self, number: int) -> "Relaned":
        return self

    def block_end(self, start: int, rank: int | None) -> int:
        return self._epoch.block_end(start, None)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        return self._epoch.batches(start, stop, None).take(self._lanes(stop - start, rank))

    def measure(self, start: int, stop: int, rank: int | None) -> Measures:
        return self._epoch.measure(start, stop, None).take(self._lanes(stop - start, rank))

    def _lanes(self, steps: int, rank: int | None) -> Ints:
        return lanes_in(np.arange(steps), self._options, rank)
