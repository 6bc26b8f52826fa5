"""One epoch through its restarts.

A restart under other options cuts the epoch into segments. To go on, each stored segment is planned
again, its finished steps are taken away, and what is left is planned under the next one's options.
"""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import numpy as np

from ..support import PlanError
from ._rest import Redealt, Unseen, schedule_of_rest
from ._view import PlanView
from ._witness import StepWitnesses, epoch_witness
from .base import Batches, Ints, derive, join, offsets_of
from .inputs import Features, Options, Problem, whole

_NOTHING = np.empty(0, np.int64)


class Segment(NamedTuple):
    """One stretch of an epoch between two restarts.

    Attributes:
        options: those in force.
        steps: the steps finished under them.
        own_means: as for `Problem.subset`; see `goes_by_own_means`.
        witness: a checksum of the stretch's batches, if the state has one.
        tails_by_group: when it began, each group's dropped tail was judged alone. Before state
            format 3 the tails were added up, which changed steps that could have been kept.
    """

    options: Options
    steps: int
    own_means: bool = False
    witness: str | None = None
    tails_by_group: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class EpochPlan:
    """The plan of one epoch: the steps of `planned`, which follow the `earlier` segments.

    Attributes:
        plan: what is served. That is `planned`, or its very steps dealt to other ranks.
        unplanned: unseen samples that a restart did not offer to `planned`.
        own_means, tails_by_group: those of the latest `Segment`.
        ended_after: if a restart left no step to take, all segments up to it. `plan` is then the
            ordinary one, and counts as finished.
    """

    plan: PlanView
    epoch: int
    planned: PlanView
    earlier: tuple[Segment, ...] = ()
    own_means: bool = False
    unplanned: Ints | None = None
    tails_by_group: bool = False
    ended_after: tuple[Segment, ...] = ()

    @classmethod
    def ordinary(cls, plan: PlanView, epoch: int) -> "EpochPlan":
        """Return the plan of an epoch that has had no restart under other options."""
        return cls(plan, epoch, plan)

    @property
    def first_step(self) -> int:
        """The epoch's steps that were finished before the latest segment."""
        return sum(segment.steps for segment in self.earlier)

    @property
    def last_step(self) -> int:
        """The number of the epoch's steps, over all segments."""
        return self.first_step + self.plan.num_steps

    def batches_in(self, name: str, steps: int) -> int:
        """Return the position after `steps` of the epoch. An error calls that argument `name`."""
        return whole(name, steps, self.first_step, self.last_step) * self.plan.options.stride

    def left_out(self) -> Ints:
        """Return the samples that no step of this epoch has held or will hold, ascending."""
        if self.unplanned is None:
            return self.plan.left_out(self.epoch)
        dropped = self._dropped() if self.earlier else _NOTHING
        return np.sort(np.concatenate([self.unplanned, dropped]))

    def segment(self, steps: int) -> Segment:
        """Return the latest segment as it is stored after `steps` of its own steps."""
        checksum = self._epoch_witness
        if steps < self.planned.num_steps:
            checksum = self._step_witnesses.of(steps, checksum)
        witness = f"{checksum:08x}"
        return Segment(self.planned.options, steps, self.own_means, witness, self.tails_by_group)

    def segments(self, steps: int) -> list[Segment]:
        """Return the segments that a state holds once `steps` of the epoch are finished."""
        if self.ended_after:
            return list(self.ended_after)
        return [*self.earlier, self.segment(steps - self.first_step)]

    def history(self, plan: PlanView) -> list[tuple["EpochPlan", int]]:
        """Return the plan of each earlier segment, and how many of its steps were finished.

        Args:
            plan: the ordinary one, under any options.
        """
        history = []
        for number, segment in enumerate(self.earlier):
            so_far = list(self.earlier[: number + 1])
            then = plan.with_checked_options(segment.options)
            epoch_plan, _ = continued(then, self.epoch, so_far, segment.tails_by_group)
            history.append((epoch_plan, segment.steps))
        return history

    def unseen(self, steps: int, features: Features) -> Unseen:
        """Return what is left after `steps` of the latest segment.

        Args:
            features: those of the algorithm that is to plan the rest.
        """
        plan = self.planned
        no_batches = Batches(_NOTHING, np.zeros(1, np.int64))
        if steps >= plan.num_steps:
            return Unseen(no_batches, _NOTHING, self.left_out(), no_batches, plan.options)
        laid_out = plan.epoch(self.epoch)
        blocks = plan.step_runs(laid_out, None, steps)
        batches = join([laid_out.batches(*block, None) for block in blocks])
        turns = plan.turns(self.epoch, steps, plan.num_steps)
        first_batches = offsets_of(turns) * plan.options.num_replicas
        by_step = Batches(batches.members, batches.offsets[first_batches])
        # What was to be left out may fit now. What a mixture skipped, though, was never drawn.
        if not plan.problem.draws and (features.restart_retries_left_out or not self.earlier):
            return Unseen(batches, self.left_out(), _NOTHING, by_step, plan.options)
        barred = plan.problem.skipped() if self.unplanned is None else self.unplanned
        return Unseen(batches, self._dropped(), barred, by_step, plan.options)

    def _dropped(self) -> Ints:
        """Return the samples that `planned` leaves out by its remainder, and not by its caps."""
        problem, left_out = self.planned.problem, self.planned.left_out(self.epoch)
        dropped: Ints = left_out[problem.counts[problem.samples.classes_of(left_out)] > 0]
        return dropped

    @functools.cached_property
    def _step_witnesses(self) -> StepWitnesses:
        return StepWitnesses(self.planned, self.epoch)

    @functools.cached_property
    def _epoch_witness(self) -> int:
        plan = self.planned
        return epoch_witness(plan.problem, plan.epoch(self.epoch), plan.num_steps)


def continued(
    plan: PlanView, epoch: int, segments: list[Segment], tails_by_group: bool
) -> tuple[EpochPlan, int]:
    """Return the epoch's plan with which `plan` goes on after `segments`, and the steps done.

    `tails_by_group` is for a `Segment` that begins now.
    """
    now = plan.options
    # A restart at which no step was finished has decided nothing.
    last = segments[-1]
    if len(segments) > 1 and last.steps == 0 and not last.options.is_traded_for(now):
        segments = segments[:-1]
    *earlier, last = segments
    if not earlier and last.steps == 0 and last.options != now:
        return EpochPlan.ordinary(plan, epoch), 0

    epoch_plan, unseen = _replayed(plan, epoch, segments)
    if epoch_plan.ended_after:
        return epoch_plan, epoch_plan.last_step

    # Another algorithm is no change if it makes the same batches.
    then = last.options
    has_other_algorithm = not earlier and then.algorithm != now.algorithm
    if has_other_algorithm and not epoch_plan.plan.depends_on_algorithm(epoch):
        then = then.with_algorithm(now.algorithm)

    if not then.is_traded_for(now):  # the steps change, so a new segment begins
        own_means = goes_by_own_means(plan.problem, segments[0].options, now)
        unseen = epoch_plan.unseen(last.steps, now.features)
        begun = Segment(now, 0, own_means, None, tails_by_group)
        epoch_plan = _rest(plan, epoch, segments, begun, unseen)
        return epoch_plan, epoch_plan.first_step if epoch_plan.earlier else epoch_plan.last_step

    # The last segment goes on. At most, ranks were traded for accumulation.
    if then != now and now.in_memory:
        warnings.warn(
            "The steps stay the same, but the chunks were dealt to other ranks: until this epoch "
            "ends, workers may read files again. Later epochs are not affected.",
            stacklevel=4,
        )
        if not earlier:
            epoch_plan = EpochPlan.ordinary(epoch_plan.plan.with_checked_options(then), epoch)
        steps = Redealt(epoch_plan.planned.schedule, epoch_plan.planned.epoch(epoch), now)
        epoch_plan = dataclasses.replace(epoch_plan, plan=PlanView(plan.problem, steps))
    elif last.options != now:  # without chunks, steps depend only on the number of batches in each
        epoch_plan = EpochPlan.ordinary(plan, epoch)
        if unseen is not None:
            epoch_plan = _rest(plan, epoch, earlier, last._replace(options=now), unseen)
    return epoch_plan, epoch_plan.first_step + last.steps


def _replayed(
    plan: PlanView, epoch: int, segments: list[Segment]
) -> tuple[EpochPlan, Unseen | None]:
    """Plan the stored segments again, one after another, and check each one's witness.

    Return the last one's plan, and what was unseen when it began, which is None for the first.
    """
    epoch_plan = EpochPlan.ordinary(plan.with_checked_options(segments[0].options), epoch)
    unseen = None
    for number, segment in enumerate(segments):
        if number > 0:
            unseen = epoch_plan.unseen(segments[number - 1].steps, segment.options.features)
            epoch_plan = _rest(plan, epoch, segments[:number], segment, unseen)
            if epoch_plan.ended_after:
                break
        _check_witness(epoch_plan, segment)
    return epoch_plan, unseen


def goes_by_own_means(problem: Problem, first: Options, options: Options) -> bool:
    """Return whether a new segment compares padded sizes by the unseen samples' means.

    Algorithm 1 does, except in a mixture, back under the epoch's `first` options, and on a single
    rank that drops samples. States of format 1 do not say so, and rely on exactly this rule.
    """
    if options.features.restart_keeps_means or options.max_total or len(problem.samples.names) == 1:
        return False
    drops = options.remainder == "drop" and len(problem.samples) % options.step_samples > 0
    return not (problem.draws or options == first or (drops and options.num_replicas == 1))


def _rest(
    plan: PlanView, epoch: int, earlier: list[Segment], segment: Segment, unseen: Unseen
) -> EpochPlan:
    """Plan the `unseen` samples under the options of `segment`, which follows the `earlier` ones.

    If they make no step, return the ordinary plan, marked as ended.
    """
    problem = plan.problem.with_options(segment.options)
    salt = derive(epoch, len(earlier) - 1)
    try:
        schedule, withheld = schedule_of_rest(
            problem, unseen, salt, segment.own_means, segment.tails_by_group
        )
    except PlanError as error:
        raise PlanError(
            f"The rest of epoch {epoch} cannot be planned under the new options. {error} "
            "Or finish the epoch with the options that the state was saved with."
        ) from error
    unplanned = np.concatenate([unseen.barred, withheld])
    if schedule is None:
        return EpochPlan(plan, epoch, plan, unplanned=unplanned, ended_after=(*earlier, segment))
    rest = PlanView(problem, schedule)
    return EpochPlan(
        rest, epoch, rest, tuple(earlier), segment.own_means, unplanned, segment.tails_by_group
    )


def _check_witness(epoch_plan: EpochPlan, segment: Segment) -> None:
    """Raise `PlanError` if the batches are not those that the stored segment was served."""
    if segment.witness is not None and segment.witness != epoch_plan.segment(segment.steps).witness:
        raise PlanError(
            f"This release plans other batches for epoch {epoch_plan.epoch} than the one that "
            "saved the state, so going on would lose samples and repeat others. Finish the epoch "
            "with that release, or begin an epoch with set_epoch instead of loading."
        )
