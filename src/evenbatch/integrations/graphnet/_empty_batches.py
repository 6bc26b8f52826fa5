"""Keep GraphNeT's collate function, which drops events of one pulse, from emptying a batch.

Events of like length share a batch, so some planned batches hold only such events. Before they are
served, each of those trades some of its events with a batch that has others to spare.

An `EpochPlan` has the batches of one epoch. If the run was restarted within that epoch under other
options, such as other ranks, it has those that were planned anew, and its `history` has the earlier
plans, each with the number of its steps that were done.
"""

import collections
import itertools

import numpy as np

from ...planning import EpochPlan, Ints, PlanView
from ...support import PlanError

LEAST_PULSES = 2  # of an event that the collate function keeps
_Batches = list[list[int]]  # the batches of one rank


def traded_batches(plan: PlanView, epoch_plan: EpochPlan, rank: int, kept: Ints) -> _Batches:
    """Return a rank's batches since the epoch's last restart under other options, after trades.

    Such a restart plans the events of the unfinished batches as they were before any trade. If a
    finished batch has traded with one of those, an event is then planned that was served already.
    So the event that it was traded for takes its place.

    Args:
        plan: that of an epoch without such a restart.
        epoch_plan: the one that is being served.
        kept: which events the collate function keeps.
    """
    substitutes: dict[int, list[int]] = {}  # for an event, those that are to take its place
    # Make the trades of each earlier plan again, to learn which events were really served.
    for earlier, steps_done in epoch_plan.history(plan):
        planned = _of_all_ranks(earlier)
        served = [_traded(batches, earlier, kept) for batches in _substituted(planned, substitutes)]
        planned_again = _events_after(planned, steps_done)
        not_yet_served = _events_after(served, steps_done)
        repeated = (planned_again - not_yet_served).elements()
        missed = (not_yet_served - planned_again).elements()
        for event, substitute in zip(repeated, missed, strict=True):
            substitutes.setdefault(event, []).append(substitute)
    if substitutes:
        batches = _substituted(_of_all_ranks(epoch_plan), substitutes)[rank]
    else:
        batches = list(epoch_plan.plan.lists(epoch_plan.epoch, rank))
    return _traded(batches, epoch_plan, kept)


def _of_all_ranks(epoch_plan: EpochPlan) -> list[_Batches]:
    """Return each rank's planned batches."""
    plan = epoch_plan.plan
    return [list(plan.lists(epoch_plan.epoch, rank)) for rank in range(plan.options.num_replicas)]


def _events_after(of_ranks: list[_Batches], steps: int) -> collections.Counter[int]:
    """Count how often each event occurs in all ranks' batches after the first `steps`."""
    later_batches = itertools.chain.from_iterable(batches[steps:] for batches in of_ranks)
    return collections.Counter(itertools.chain.from_iterable(later_batches))


def _substituted(of_ranks: list[_Batches], substitutes: dict[int, list[int]]) -> list[_Batches]:
    """Return all ranks' batches with the substitutes in place. Each is taken out of the dict."""

    def in_place_of(event: int) -> int:
        return substitutes[event].pop() if substitutes.get(event) else event

    return [[list(map(in_place_of, batch)) for batch in batches] for batches in of_ranks]


def _traded(batches: _Batches, epoch_plan: EpochPlan, kept: Ints) -> _Batches:
    """Let each batch with no event that is `kept` trade with the nearest one that has several.

    Later batches come before earlier ones, so that a run that stopped short of this batch loses
    nothing. Among those, the same loader worker's come first, since it has their files in memory.
    `batches` is changed in place. If no batch can spare an event, `PlanError` is raised.
    """
    counts = np.array([np.count_nonzero(kept[batch]) for batch in batches])
    workers = epoch_plan.plan.options.loader_workers or 1
    for empty in np.flatnonzero(counts == 0).tolist():
        offsets = np.flatnonzero(counts > 1) - empty  # of the batches that can spare an event
        if not len(offsets):
            raise PlanError(
                f"A rank has {len(batches):,} batches left in epoch {epoch_plan.epoch}, but only "
                f"{counts.sum():,} events of {LEAST_PULSES} or more pulses. GraphNeT drops the "
                "others, so a batch would be empty. Leave those out of the dataset's selection, or "
                "raise batch_size. After a restart, finish the epoch on the ranks that it had."
            )
        is_earlier = offsets < 0
        is_of_other_worker = offsets % workers > 0  # the workers take the batches in turn
        # `lexsort` sorts by its last key first.
        best = np.lexsort((abs(offsets), is_of_other_worker, is_earlier))[0]
        donor = empty + offsets[best]
        taking, giving = batches[empty], batches[donor]
        # The donor gives up to half of its kept events, and gets dropped ones in return.
        num_traded = min(counts[donor] // 2, len(taking))
        kept_places = [place for place, event in enumerate(giving) if kept[event]]
        for here, there in enumerate(kept_places[:num_traded]):
            taking[here], giving[there] = giving[there], taking[here]
        counts[empty] = num_traded
        counts[donor] -= num_traded
    return batches
