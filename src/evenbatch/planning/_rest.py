"""Schedules for what is left of an epoch after a restart under other options.

`_restarts` works out which samples are unseen. Their steps are kept if they can be, and otherwise
they are planned anew.

- A **problem** is a plan's inputs, and a **schedule** lays out its batches.
- A **class** is a set of samples with the same sizes and cost. `problem.counts` is 0 for a class
  that `oversize` skips. All other samples are **wanted**.
- A **group** is a set of samples that shares no step with others; `problem.apart` splits them.
- A **tail** is what `remainder="drop"` leaves out: too few samples for one more step.
- A **filler** is a batch of loss weight 0, for a rank that has no real one.
- The **salt** gives each restart random choices of its own.
"""

from typing import NamedTuple

import numpy as np

from ..support import PlanError
from .base import Batches, Ints, arange, derive, stable_order
from .inputs import BatchTotals, Options, Problem, ProblemBounds, check_company, check_range
from .schedules import (
    Epoch,
    KeptSchedule,
    ListedSchedule,
    Part,
    PartsSchedule,
    Schedule,
    part_schedule,
    places_in,
    planned_as,
    served_as,
)


class Unseen(NamedTuple):
    """What an epoch has not trained on yet.

    Attributes:
        batches: those that were still to come.
        others: samples in none of those, which may be planned now.
        barred: samples that stay out of this epoch.
        steps: the samples of each step that was still to come.
        options: under which those were planned.
    """

    batches: Batches
    others: Ints
    barred: Ints
    steps: Batches
    options: Options


def schedule_of_rest(
    problem: Problem, unseen: Unseen, salt: int, own_means: bool, tails_by_group: bool
) -> tuple[Schedule | None, Ints]:
    """Return a schedule of the `unseen` samples, and those of them that it is not given.

    The schedule is None if no step can be made. Bounds that cannot be met raise `PlanError`.

    Args:
        own_means: scale several padded sizes by their means among these samples, not the dataset.
        tails_by_group: judge each group's tail alone, and not all tails added up.
    """
    check_range(problem)
    check_company(problem)
    # Plan without joining `rows` or cutting steps under a cap. `served_as` does that afterwards.
    inner = planned_as(problem)
    kept = _with_the_same_steps(inner, unseen, salt, tails_by_group)
    schedule, withheld = kept or _anew(inner, unseen, salt, own_means)
    return None if schedule is None else served_as(problem, schedule), withheld


def _with_the_same_steps(
    problem: Problem, unseen: Unseen, salt: int, tails_by_group: bool
) -> tuple[Schedule, Ints] | None:
    """Return a schedule that keeps each step's samples, and the samples in no step; or None.

    Under one `global_batch_size`, other ranks or another cap need not change any step. None means
    that the steps cannot be kept, so that the samples must be planned anew.
    """
    now, then = problem.options, unseen.options
    steps = unseen.steps
    # The options that decide which samples share a step must be the same.
    deciding = ("global_batch_size", "window", "remainder", "padded", "padded_per", "min_samples")
    has_other_rules = any(getattr(now, name) != getattr(then, name) for name in deciding)
    # Without a global count, a step's samples depend on the ranks or on the cap.
    if not now.global_batch_size or has_other_rules:
        return None
    # Steps are not kept by older algorithms, with chunks (`in_memory`), or with fixed widths.
    can_keep = now.features.restart_keeps_steps and not (now.in_memory or now.has_widths)
    has_steps_left = len(steps.counts) > 0
    if not can_keep or not has_steps_left:
        return None
    wanted = problem.counts > 0
    others = np.sort(unseen.others[wanted[problem.samples.classes_of(unseen.others)]])
    # Samples in no step must get one now, unless they are a dropped tail that is too short for one.
    tails = problem.apart(others) if tails_by_group else [others]
    longest_tail = now.global_batch_size - 1 if now.remainder == "drop" else 0
    if max(map(len, tails)) > longest_tail:
        return None
    # A short step may now be too short to give every rank its batches.
    needs_fillers = steps.counts.min() < now.step_batches * now.least_samples
    # A lower cap may now skip a sample of an old step.
    are_all_wanted = wanted[problem.samples.classes_of(steps.members)].all()
    if (needs_fillers and now.remainder != "fill") or not are_all_wanted:
        return None
    return KeptSchedule(problem, steps, problem.key(salt)), unseen.others


def _anew(
    problem: Problem, unseen: Unseen, salt: int, own_means: bool
) -> tuple[Schedule | None, Ints]:
    """Plan the unseen samples afresh, group by group. Also return those that get no step."""
    options = problem.options
    samples = np.concatenate([unseen.batches.members, unseen.others])
    wanted = problem.counts[problem.samples.classes_of(samples)] > 0
    groups = problem.apart(np.sort(samples[wanted]))
    # Under "drop", a group that is too small for one whole step is left out.
    least = max(options.step_samples, options.step_batches) if options.remainder == "drop" else 1
    withheld = [samples[~wanted], *(group for group in groups if len(group) < least)]
    parts = []
    for number, group in enumerate(group for group in groups if len(group) >= least):
        part = problem.subset(group, derive(salt, number), own_means)
        try:
            parts.append(Part(group, part_schedule(part)))
        except PlanError:
            if options.remainder == "drop":  # not one step can be made
                withheld.append(group)
            elif kept := _as_they_were(part, group, unseen.batches):
                parts.append(Part(group, kept))
            else:
                raise
    return PartsSchedule(problem, parts, salt) if parts else None, np.concatenate(withheld)


def _as_they_were(problem: Problem, group: Ints, batches: Batches) -> Schedule | None:
    """Return a schedule of a group's old batches, or None if they break the new bounds.

    This is the last resort where no new packing of the group is found. It needs a cap, no fixed
    widths, and old batches that hold exactly the group's samples.

    Args:
        problem: that of the group alone, whose samples are numbered from 0.
        group: the group's samples, as ascending indices into the dataset.
        batches: all that were still to come, of every group.
    """
    # No batch mixes groups, so its first sample tells whether it is this group's.
    real = np.flatnonzero(batches.counts)
    firsts = batches.members[batches.offsets[real]]
    old = batches.take(real[np.isin(firsts, group)])
    order = stable_order(old.members)
    options = problem.options
    has_cap_and_no_widths = options.max_total and not options.has_widths
    # The samples differ if the restart offers some that were left out, or skips some.
    if not has_cap_and_no_widths or not np.array_equal(old.members[order], group):
        # not pinned: the state is then refused
        return None
    # Replace each index into the dataset by its position in `group`.
    renumbered = Batches(stable_order(order), old.offsets)
    classes = Batches(problem.samples.classes_of(renumbered.members), old.offsets)
    # remainder="error" allows no step that is short of batches.
    refused = len(old.counts) % options.step_batches and options.remainder == "error"
    if refused or not ProblemBounds(problem).hold(classes).all():
        # not pinned: the state is then refused
        return None
    return ListedSchedule(problem, renumbered)


class Redealt:
    """An epoch's very steps, handed to another number of ranks with as many batches a step.

    It serves as both the `Schedule` and its only `Epoch`. Each method asks the old epoch about all
    ranks (a rank of None), and those that return batches then pick out the new rank's.
    """

    def __init__(self, schedule: Schedule, epoch: Epoch, options: Options) -> None:
        self.steps, self.missing, self.filler = schedule.steps, schedule.missing, schedule.filler
        self.left_out, self.scheduled = epoch.left_out, epoch.scheduled
        self._epoch, self._options = epoch, options

    def epoch(self, number: int) -> "Redealt":
        return self

    def run_end(self, start: int, rank: int | None) -> int:
        return self._epoch.run_end(start, None)

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        return self._epoch.batches(start, stop, None).take(self._places(stop - start, rank))

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._epoch.totals_of(start, stop, None).take(self._places(stop - start, rank))

    def _places(self, steps: int, rank: int | None) -> Ints:
        """Return where a new rank's batches lie among all batches of this many steps."""
        return places_in(arange(steps), self._options, rank)
