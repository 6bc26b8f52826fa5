"""Schedules over parts of the samples: mixtures, and what is left of an epoch."""

import dataclasses

import numpy as np

from .._errors import PlanError
from ._arrays import Batches, Ints, ceil_div, join, offsets_of, owners_of, ranges, union
from ._bounds import Bounds
from ._direct import direct_schedule
from ._drawing import Draws
from ._merging import merged_schedule
from ._problem import Measures, Problem
from ._random import derive, hashed
from ._schedule import Schedule, lanes_of

_PROBED_SAMPLES, _WEIGHED_SAMPLES = 20_000, 2_000_000


def schedule_for(problem: Problem) -> Schedule:
    if problem.draws:
        return DrawnSchedule(problem)
    return merged_schedule(problem) or direct_schedule(problem)


class PartsSchedule:
    """One epoch of `parts`, each ascending indices, with the steps of the parts interleaved evenly.

    It is its own only epoch. With `steps`, each part must take that many.
    """

    def __init__(
        self, problem: Problem, parts: list[Ints], salt: int, steps: list[int] | None = None
    ) -> None:
        self._problem, self.parts = problem, parts
        self.problems = [problem.subset(part, derive(salt, n)) for n, part in enumerate(parts)]
        self.schedules = [
            direct_schedule(part, steps[n] if steps else None)
            for n, part in enumerate(self.problems)
        ]
        self._epochs = [schedule.epoch(0) for schedule in self.schedules]
        counts = np.array([schedule.steps for schedule in self.schedules])
        self.steps = int(counts.sum())
        self.holes = sum(schedule.holes for schedule in self.schedules)
        if self.holes and len(parts) > 1 and problem.options.remainder == "uneven":
            raise PlanError(
                "With one_source_per_batch, remainder='uneven' would put the ranks out of step in "
                "mid-epoch. Pass remainder='fill' or 'drop'."
            )
        phase = (hashed(derive(problem.key(salt), "parts"), np.arange(len(parts))) >> 43) / 2**20
        part = owners_of(counts)
        times = (ranges(np.zeros_like(counts), counts) + phase[part]) / counts[part]
        order = np.argsort(times, kind="stable")
        self._part, self._step = part[order], order - offsets_of(counts)[part[order]]

    def epoch(self, number: int) -> "PartsSchedule":
        return self

    def filler(self) -> Ints:
        part = next(n for n, schedule in enumerate(self.schedules) if schedule.holes)
        filler: Ints = self.parts[part][self.schedules[part].filler()]
        return filler

    def block_end(self, start: int, rank: int | None) -> int:
        step = int(self._step[start])
        return start + self._epochs[int(self._part[start])].block_end(step, rank) - step

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        part, step, found = self._part[start:stop], self._step[start:stop], []
        for number in union(part).tolist():
            mine = step[part == number]
            members, offsets = self._epochs[number].batches(int(mine[0]), int(mine[-1]) + 1, rank)
            found.append(Batches(self.parts[number][members], offsets))
        place = np.empty(len(part), np.int64)
        place[np.argsort(part, kind="stable")] = np.arange(len(part))
        width = len(lanes_of(self._problem.options, rank))
        return join(found).take((place[:, None] * width + np.arange(width)).ravel())

    def measure(self, start: int, stop: int, rank: int | None) -> Measures:
        return self._problem.measure_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        pairs = zip(self.parts, self._epochs, strict=True)
        return np.concatenate([self._problem.skipped(), *(p[e.left_out()] for p, e in pairs)])

    def scheduled(self) -> Ints:
        total: Ints = np.sum([epoch.scheduled() for epoch in self._epochs], axis=0)
        return total


class DrawnSchedule:
    """Each epoch plans its own draws, in a number of steps that leaves room for any epoch's."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._draws = problem, Draws(problem)
        self._first = PartsSchedule(problem, self._draws.of(0), 0)
        self._steps = [schedule.steps for schedule in self._first.schedules]
        if problem.options.max_total and (self._draws.varies or problem.options.in_memory):
            first, self._steps = self._steps, self._enough_steps()
            if self._steps != first:
                self._first = PartsSchedule(problem, self._first.parts, 0, self._steps)
        self.steps, self.holes = self._first.steps, self._first.holes

    def epoch(self, number: int) -> PartsSchedule:
        if number == 0:
            return self._first
        epoch = PartsSchedule(self._problem, self._draws.of(number), number, self._steps)
        if (epoch.steps, epoch.holes) != (self.steps, self.holes):
            raise PlanError(
                f"The draws of epoch {number} do not make the plan's {self.steps:,} steps. "
                "Lower min_total, or raise num_samples."
            )
        return epoch

    def filler(self) -> Ints:
        return self._first.filler()

    def _enough_steps(self) -> list[int]:
        """The most that any probed epoch needs, were it heavier than the heaviest seen."""
        problem, draws, lanes = self._problem, self._draws, self._problem.options.lanes
        names, caps = problem.samples.names, problem.options.max_total or {}
        share = np.max([problem.lengths[names.index(n)] / cap for n, cap in caps.items()], axis=0)
        share = np.ceil(np.minimum(share, 1) * 65536).astype(np.int64)
        weighed = min(max(_WEIGHED_SAMPLES // draws.count, 3), 64)
        totals = [draws.totals(epoch, share) for epoch in range(weighed)]
        # On one rank the steps are the batches, with no rounding to hide how many are needed.
        single = problem.with_options(
            dataclasses.replace(problem.options, num_replicas=1, accumulation_steps=1)
        )
        count = min(max(_PROBED_SAMPLES // draws.count, 1), 16)
        probes = [
            PartsSchedule(single, draws.of(epoch) if epoch else self._first.parts, epoch)
            for epoch in range(count)
        ]
        steps = []
        for part, seen in enumerate(np.array(totals).T):
            room = (seen.max() + np.ptp(seen) // 2 - seen[:count]) // 65536 + 1
            needed = int(
                max(p.schedules[part].steps + r for p, r in zip(probes, room, strict=True))
            )
            needed += needed // 2000 + 1
            most = min(_most(probe.problems[part]) for probe in probes)
            enough = ceil_div(min(needed, most), lanes)
            if enough * lanes > most and (
                problem.options.min_total or problem.options.remainder in ("drop", "error")
            ):
                enough = most // lanes
            steps.append(max(enough, self._steps[part]))
        return steps


def _most(problem: Problem) -> int:
    bounds = Bounds(problem)
    return bounds.most(bounds.load, problem.counts)
