"""One epoch through its restarts.

A restart under other options cuts the epoch into **segments**. To go on, each stored segment is
planned again, its finished steps are taken away, and what is left is planned under the next one's
options.

- The **ordinary** plan is that of a whole epoch, as if there had been no restart.
- **Unseen** samples are those that the epoch has not trained on yet.
- A **witness** is a stored checksum of batches. It shows whether they were planned alike again.
- Options are **traded** (`is_traded_for`) if they are equal, or differ only in ranks and
  accumulation steps with the same product. The steps then stay the same.
- A **turn** is one batch on each rank. A `rank` of None means all ranks.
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
        own_means: to sort samples by several padded sizes, each size is divided by its mean. If
            True, that is the mean of the samples that were left, and not of the whole dataset.
        witness: a checksum of the stretch's batches, if the state has one.
        tails_by_group: a restart keeps the old steps only if the dropped samples (the tail) are
            too few for another step. If True, each group's tail was judged alone. Before state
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
        """Return the position after `steps` of the epoch, which is `steps × Options.stride`.

        Raise `PlanError` if `steps` is outside the latest segment. The error calls it `name`.
        """
        return whole(name, steps, self.first_step, self.last_step) * self.plan.options.stride

    def left_out(self) -> Ints:
        """Return the samples that no step of this epoch has held or will hold, ascending."""
        if self.unplanned is None:  # no restart has planned this epoch anew
            return self.plan.left_out(self.epoch)
        # Here, no `earlier` segments means that the restart left no step, so `planned` is unused.
        dropped = self._dropped() if self.earlier else _NOTHING
        return np.sort(np.concatenate([self.unplanned, dropped]))

    def segment(self, steps: int) -> Segment:
        """Return the latest segment as it is stored after `steps` of its own steps."""
        # The witness covers a few steps from all over the segment, and the next step if any.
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
        if steps >= plan.num_steps:  # the epoch is finished, so what was left out stays out
            return Unseen(no_batches, _NOTHING, self.left_out(), no_batches, plan.options)
        laid_out = plan.epoch(self.epoch)
        blocks = plan.step_runs(laid_out, rank=None, start=steps)
        batches = join([laid_out.batches(*block, None) for block in blocks])
        turns = plan.turns(self.epoch, steps, plan.num_steps)
        first_batches = offsets_of(turns) * plan.options.num_replicas
        # The same samples, with all batches of a step joined into one.
        by_step = Batches(batches.members, batches.offsets[first_batches])
        # Samples that were to be left out may fit now, so offer them again. Older algorithms do
        # so only at an epoch's first restart. A mixture never drew the samples that it skipped.
        is_mixture = plan.problem.draws
        may_retry = features.restart_retries_left_out or not self.earlier
        if not is_mixture and may_retry:
            return Unseen(batches, self.left_out(), _NOTHING, by_step, plan.options)
        # Otherwise offer only what `remainder` dropped from this segment.
        barred = plan.problem.skipped() if self.unplanned is None else self.unplanned
        return Unseen(batches, self._dropped(), barred, by_step, plan.options)

    def _dropped(self) -> Ints:
        """Return the samples that `planned` leaves out by its remainder, and not by its caps."""
        problem, left_out = self.planned.problem, self.planned.left_out(self.epoch)
        # `counts` is 0 for the classes of equal samples that `oversize` skips.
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

    If `plan`'s options give the same steps as the last segment's, that segment goes on. Otherwise a
    new one begins, of the unseen samples. A witness that does not match raises `PlanError`.

    Args:
        plan: the ordinary plan under the options of the restarted run.
        segments: those that a state holds, oldest first.
        tails_by_group: that field of the new `Segment`, if one begins.
    """
    now = plan.options
    # Forget a last segment that finished no step, unless it can go on as it is.
    last = segments[-1]
    is_unused_restart = len(segments) > 1 and last.steps == 0
    if is_unused_restart and not last.options.is_traded_for(now):
        segments = segments[:-1]
    *earlier, last = segments
    # If the epoch has not begun, other options can simply plan all of it.
    has_not_begun = not earlier and last.steps == 0
    if has_not_begun and last.options != now:
        return EpochPlan.ordinary(plan, epoch), 0

    epoch_plan, unseen = _replayed(plan, epoch, segments)
    if epoch_plan.ended_after:  # an earlier restart left no step, so the epoch is finished
        return epoch_plan, epoch_plan.last_step

    # Another algorithm is no change if it makes the same batches. Only ordinary plans are compared,
    # so this holds only in the epoch's first segment.
    then = last.options
    has_other_algorithm = not earlier and then.algorithm != now.algorithm
    if has_other_algorithm and not epoch_plan.plan.depends_on_algorithm(epoch):
        then = then.with_algorithm(now.algorithm)

    if not then.is_traded_for(now):  # the steps change, so a new segment begins
        own_means = goes_by_own_means(plan.problem, segments[0].options, now)
        unseen = epoch_plan.unseen(last.steps, now.features)
        begun = Segment(now, steps=0, own_means=own_means, tails_by_group=tails_by_group)
        epoch_plan = _rest(plan, epoch, segments, begun, unseen)
        # If the unseen samples made no step, there is no `earlier`, and the epoch is finished.
        return epoch_plan, epoch_plan.first_step if epoch_plan.earlier else epoch_plan.last_step

    # The last segment goes on. At most, ranks were traded for accumulation.
    if then != now and now.in_memory:  # `in_memory` is set if the samples lie in chunks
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
        if unseen is not None:  # the last segment is not the first, so it has only a rest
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
    """Return whether a new segment scales padded sizes by their means among the unseen samples.

    The alternative is the whole dataset's means. Only algorithm 1 takes the unseen samples', and
    only for several sizes under a fixed count. Even then it does not in a mixture, under the same
    options as at first, or on a single rank that drops samples. States of format 1 do not store the
    answer, so they rely on exactly this rule.

    Args:
        first: the options of the epoch's first segment.
        options: those of the new segment.
    """
    if options.features.restart_keeps_means or options.max_total or len(problem.samples.names) == 1:
        return False
    drops_a_tail = options.remainder == "drop" and len(problem.samples) % options.step_samples > 0
    is_mixture = problem.draws
    drops_on_one_rank = drops_a_tail and options.num_replicas == 1
    return not (is_mixture or options == first or drops_on_one_rank)


def _rest(
    plan: PlanView, epoch: int, earlier: list[Segment], segment: Segment, unseen: Unseen
) -> EpochPlan:
    """Plan the `unseen` samples under the options of `segment`, which follows the `earlier` ones.

    If they make no step, return the ordinary plan, marked as ended.
    """
    problem = plan.problem.with_options(segment.options)
    salt = derive(epoch, len(earlier) - 1)  # gives each restart its own random choices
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
