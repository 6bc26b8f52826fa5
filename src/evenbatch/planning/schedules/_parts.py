"""An epoch made of parts that are planned apart: groups, sources, or what a restart left."""

import functools
from typing import NamedTuple

import numpy as np

from ..base import (
    Batches,
    Ints,
    arange,
    derive,
    hashed,
    join,
    offsets_of,
    owners_of,
    ranges,
    stable_order,
    union,
)
from ..inputs import BatchTotals, Problem, refuse_uneven_parts
from ._schedule import Epoch, Schedule, places_of

_PHASE_BITS = 20  # of the random offset at which a part's steps begin


class Part(NamedTuple):
    """Ascending indices of samples, a schedule that numbers them from 0, and the epoch to use."""

    samples: Ints
    schedule: Schedule
    epoch: int = 0


class PartsSchedule:
    """The steps of `parts`, interleaved evenly. It is its own only epoch.

    `withheld` are samples that are left out, though no cap skips them and no part has them.
    """

    def __init__(
        self, problem: Problem, parts: list[Part], salt: int, withheld: Ints | None = None
    ) -> None:
        self._problem, self.parts = problem, parts
        self._withheld = [] if withheld is None else [withheld]
        counts = np.array([part.schedule.steps for part in parts], np.int64)
        self.steps = int(counts.sum())
        self.missing = sum(part.schedule.missing for part in parts)
        if self.missing and len(parts) > 1:
            refuse_uneven_parts(problem.options)
        self._part, self._step = interleaved(counts, problem.key(salt))

    def epoch(self, number: int) -> "PartsSchedule":
        return self

    def filler(self, epoch: int, step: int) -> Ints:
        return _filler_beside(self._problem, self.parts, int(self._part[step]))

    def run_end(self, start: int, rank: int | None) -> int:
        step = int(self._step[start])
        return start + self._epochs[int(self._part[start])].run_end(step, rank) - step

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        part, step, found = self._part[start:stop], self._step[start:stop], []
        for number in union(part).tolist():
            mine = step[part == number]
            members, offsets = self._epochs[number].batches(int(mine[0]), int(mine[-1]) + 1, rank)
            found.append(Batches(self.parts[number].samples[members], offsets))
        place = np.empty(len(part), np.int64)
        place[stable_order(part)] = arange(len(part))
        width = len(places_of(self._problem.options, rank))
        return join(found).take((place[:, None] * width + arange(width)).ravel())

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._problem.totals_of_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        pairs = zip(self.parts, self._epochs, strict=True)
        dropped = [part.samples[epoch.left_out()] for part, epoch in pairs]
        return np.concatenate([self._problem.skipped(), *dropped, *self._withheld])

    def scheduled(self) -> Ints:
        total: Ints = np.sum([epoch.scheduled() for epoch in self._epochs], axis=0)
        return total

    @functools.cached_property
    def _epochs(self) -> list[Epoch]:
        return [part.schedule.epoch(part.epoch) for part in self.parts]


def filler_at(problem: Problem, parts: list[Part], epoch: int, step: int) -> Ints:
    """For an epoch whose parts have as many steps as these, without laying it out."""
    counts = np.array([part.schedule.steps for part in parts], np.int64)
    return _filler_beside(problem, parts, int(interleaved(counts, problem.key(epoch))[0][step]))


def _filler_beside(problem: Problem, parts: list[Part], number: int) -> Ints:
    """A filler for a step of part `number`. Algorithm 1 has one filler for all sources."""
    part, options = parts[number], problem.options
    if options.algorithm == 1 and problem.labels is None and not options.min_samples:
        part = next((other for other in parts if other.schedule.missing), part)
    filler: Ints = part.samples[part.schedule.filler(0, 0)]
    return filler


def interleaved(counts: Ints, key: int) -> tuple[Ints, Ints]:
    """For each step, its part and its number there, where the parts have `counts` steps.

    Each part's steps are spread evenly from time 0 to 1, and all are then sorted by time.
    """
    phase = (
        hashed(derive(key, "parts"), arange(len(counts))) >> (63 - _PHASE_BITS)
    ) / 2**_PHASE_BITS
    part = owners_of(counts)
    times = (ranges(np.zeros_like(counts), counts) + phase[part]) / counts[part]
    order = np.argsort(times, kind="stable")
    return part[order], order - offsets_of(counts)[part[order]]
