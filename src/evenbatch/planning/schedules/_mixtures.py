"""The schedule under `weights` and `num_samples`, where each epoch plans its own draws.

Under a cap, all epochs must take the same number of steps, though their draws differ. The number
comes from trial epochs (see `_step_count`). An epoch that it does not suit gets fillers, or as a
last resort other draws: it never fails.
"""

import contextlib
import warnings

import numpy as np

from ...support import PlanError
from ..base import Ints, derive, stable_order
from ..inputs import Problem, ProblemBounds
from ._drawing import Draws
from ._fresh_draws import FreshDraws
from ._parts import Part, PartsSchedule, filler_at
from ._schedule import PartPlanner
from ._step_count import checked_steps, estimated_steps, in_steps


class DrawnSchedule:
    """Plans each epoch's `draws` with `plan`, in as many steps as epoch 0 has.

    `missing` is that of epoch 0. Under a floor, other epochs may have more fillers.
    """

    def __init__(self, problem: Problem, plan: PartPlanner, draws: Draws) -> None:
        self._problem, self._draws, self._plan = problem, draws, plan
        options, drawn = problem.options, self._draws.of(0)
        parts = self._parts_with_a_step(drawn)
        steps = {number: part.schedule.steps for number, part in parts.items()}
        if (
            options.max_total
            and not options.has_widths
            and (self._draws.varies or options.in_memory)
        ):
            fewest, steps = steps, estimated_steps(plan, problem, self._draws, drawn, steps)
            if isinstance(draws, FreshDraws) and draws.varies:
                steps = checked_steps(plan, problem, draws, steps, fewest)
            if steps != fewest:
                parts = {n: self._part(0, n, drawn[n], steps[n]) for n in parts}
        self._first_parts = parts
        self._first = self._interleaved(0, drawn, list(parts.values()))
        self.steps, self.missing = self._first.steps, self._first.missing

    def epoch(self, number: int) -> PartsSchedule:
        if number == 0:
            return self._first
        drawn = self._draws.of(number)
        parts = [self._later_part(number, n, drawn[n]) for n in self._first_parts]
        epoch = self._interleaved(number, drawn, parts)
        if epoch.missing and not self.missing:
            warnings.warn(
                f"The draws of epoch {number} make fewer batches than the plan has, so "
                f"{epoch.missing:,} are fillers, which repeat real data. Multiply the loss by "
                "loss_weights(), where they weigh 0, or lower "
                f"{self._problem.options.floor_words()}.",
                stacklevel=2,
            )
        return epoch

    def filler(self, epoch: int, step: int) -> Ints:
        return filler_at(self._problem, self._first.parts, epoch, step)

    def _parts_with_a_step(self, drawn: list[Ints]) -> dict[int, Part]:
        """Plan epoch 0's parts, by number. Under "drop", leave out those that make no step."""
        parts, refusals = {}, []
        for number, samples in enumerate(drawn):
            try:
                parts[number] = self._part(0, number, samples, None)
            except PlanError as refusal:
                if self._problem.options.remainder != "drop":
                    raise
                refusals.append((len(samples), refusal))
        if not parts:
            raise max(refusals, key=lambda pair: pair[0])[1]
        return parts

    def _interleaved(self, epoch: int, drawn: list[Ints], parts: list[Part]) -> PartsSchedule:
        """Return the epoch of these parts. The draws of any other part are left out."""
        dropped = [samples for n, samples in enumerate(drawn) if n not in self._first_parts]
        return PartsSchedule(
            self._problem, parts, epoch, np.concatenate(dropped) if dropped else None
        )

    def _part(self, epoch: int, number: int, samples: Ints, steps: int | None) -> Part:
        """Plan part `number` of an epoch, in `steps` steps if that is given."""
        problem = self._problem.subset(samples, derive(epoch, number))
        return Part(
            samples, in_steps(self._plan, problem, steps) if steps else self._plan(problem, None)
        )

    def _later_part(self, epoch: int, number: int, samples: Ints) -> Part:
        """Plan a part of a later epoch, with other draws if its own do not fit."""
        return self._fitted(epoch, number, samples) or self._exchanged(epoch, number, samples)

    def _fitted(self, epoch: int, number: int, samples: Ints) -> Part | None:
        """Plan a part with as many batches on each rank as in epoch 0, or return None."""
        first = self._first_parts[number].schedule
        part = None
        with contextlib.suppress(PlanError):
            part = self._part(epoch, number, samples, first.steps)
        uneven = self._problem.options.remainder == "uneven"
        return None if part and uneven and part.schedule.missing != first.missing else part

    def _exchanged(self, epoch: int, number: int, samples: Ints) -> Part:
        """Exchange ever more of a part's draws for those of epoch 0, until the part fits."""
        first, drawn, part, count = self._first_parts[number], samples, None, 1
        while part is None and not np.array_equal(drawn, first.samples):
            drawn, count = _towards(self._problem, samples, first.samples, count), 2 * count
            part = self._fitted(epoch, number, drawn)
        if drawn is not samples:
            options = self._problem.options
            advice = f"Lower {options.floor_words()}, or raise" if options.has_floor else "Raise"
            warnings.warn(
                f"The draws of epoch {epoch} do not fit the plan's steps and bounds, so up to "
                f"{min(count // 2, len(samples)):,} of them are exchanged for draws of epoch 0. "
                f"{advice} num_samples, which makes the epochs more alike.",
                stacklevel=2,
            )
        return part or first._replace(epoch=epoch)


def _towards(problem: Problem, drawn: Ints, target: Ints, count: int) -> Ints:
    """Return `drawn`, with the `count` that differ most in size from `target`'s exchanged."""
    classes_of, share = problem.samples.classes_of, ProblemBounds(problem).share
    drawn, target = (some[stable_order(share[classes_of(some)])] for some in (drawn, target))
    furthest = stable_order(abs(share[classes_of(drawn)] - share[classes_of(target)]))[-count:]
    drawn[furthest] = target[furthest]
    return np.sort(drawn)
