"""An epoch made of parts that are planned apart: groups, sources, or what a restart left."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ..base import (
    PART_RUN_STEPS,
    PART_SAMPLES,
    Batches,
    Ints,
    arange,
    derive,
    hashed,
    join,
    offsets_of,
    owners_of,
    ranges,
    run_ends,
    stable_order,
)
from ..inputs import BatchTotals, Problem, refuse_uneven_parts
from ._schedule import Epoch, Schedule, places_of

_PHASE_BITS = 20  # of the random offset at which a part's steps begin


class Part(NamedTuple):
    """Ascending indices of samples, a schedule that numbers them from 0, and the epoch to use."""

    samples: Ints
    schedule: Schedule
    epoch: int = 0


class _MadeSteps(NamedTuple):
    """Some steps of one part, and a rank's batches in them."""

    steps: range
    batches: Batches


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
        self._made_ahead: dict[tuple[int, int | None], _MadeSteps] = {}  # by part and rank

    def epoch(self, number: int) -> "PartsSchedule":
        return self

    def filler(self, epoch: int, step: int) -> Ints:
        return _filler_beside(self._problem, self.parts, int(self._part[step]))

    def run_end(self, start: int, rank: int | None) -> int:
        step = int(self._step[start])
        length = self._epochs[int(self._part[start])].run_end(step, rank) - step
        return start + max(length, min(start, len(self.parts), PART_RUN_STEPS))

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        by_part = stable_order(self._part[start:stop])
        part, step = self._part[start:stop][by_part], self._step[start:stop][by_part]
        width = len(places_of(self._problem.options, rank))
        found = [
            self._of_part(int(part[first]), int(step[first]), int(step[end - 1]) + 1, rank, width)
            for first, end in itertools.pairwise([0, *run_ends(part).tolist()])
        ]
        place = np.empty(len(part), np.int64)
        place[by_part] = arange(len(part))
        return join(found).take((place[:, None] * width + arange(width)).ravel())

    def _of_part(self, number: int, start: int, stop: int, rank: int | None, width: int) -> Batches:
        """Return the batches of a part's own steps, of which each has `width` for this rank.

        Among many parts, each is asked for a step at a time. A few steps take no longer to make
        than one, so the next ones are made too, and kept until they are asked for.
        """
        made = self._made_ahead.pop((number, rank), None)
        if made is None or start < made.steps.start or stop > made.steps.stop:
            samples, schedule, _ = self.parts[number]
            batches = schedule.steps * self._problem.options.step_batches
            least = PART_SAMPLES * batches // (width * len(samples))
            steps = range(start, max(stop, min(start + least, schedule.steps)))
            members, offsets = self._epochs[number].batches(start, steps.stop, rank)
            made = _MadeSteps(steps, Batches(samples[members], offsets))
        if stop < made.steps.stop:
            self._made_ahead[number, rank] = made
        first = made.steps.start
        return made.batches.between((start - first) * width, (stop - first) * width)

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
    """Return a step's filler without laying out its epoch, whose parts are as long as these."""
    counts = np.array([part.schedule.steps for part in parts], np.int64)
    return _filler_beside(problem, parts, int(interleaved(counts, problem.key(epoch))[0][step]))


def _filler_beside(problem: Problem, parts: list[Part], number: int) -> Ints:
    """Return a filler for a step of part `number`. Algorithm 1 has one for all sources."""
    part, options = parts[number], problem.options
    has_one_filler = not options.features.filler_from_own_source
    if has_one_filler and problem.labels is None and not options.min_samples:
        part = next((other for other in parts if other.schedule.missing), part)
    filler: Ints = part.samples[part.schedule.filler(0, 0)]
    return filler


def interleaved(counts: Ints, key: int) -> tuple[Ints, Ints]:
    """Return each step's part, and its number there, where the parts have `counts` steps.

    Each part's steps are spread evenly from time 0 to 1, and all are then sorted by time.
    """
    phase = (
        hashed(derive(key, "parts"), arange(len(counts))) >> (63 - _PHASE_BITS)
    ) / 2**_PHASE_BITS
    part = owners_of(counts)
    times = (ranges(np.zeros_like(counts), counts) + phase[part]) / counts[part]
    order = np.argsort(times, kind="stable")
    return part[order], order - offsets_of(counts)[part[order]]
