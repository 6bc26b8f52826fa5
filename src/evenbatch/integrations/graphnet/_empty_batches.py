"""Keep GraphNeT's collate function, which drops events of one pulse, from emptying a batch."""

import collections
import itertools

import numpy as np

from ...planning import EpochPlan, Ints, PlanView
from ...support import PlanError

LEAST_PULSES = 2
_Lists = list[list[int]]  # the batches of one rank


def traded_batches(plan: PlanView, epoch_plan: EpochPlan, rank: int, kept: Ints) -> _Lists:
    """Return a rank's batches since the epoch's last restart under other options, after trades.

    Such a restart plans the events of the unfinished batches as they were before any trade. If a
    finished batch has traded with one of those, an event is then planned that was served already.
    So the event that it was traded for takes its place.

    Args:
        plan: the ordinary one.
        kept: which events the collate function keeps.
    """
    substitutes: dict[int, list[int]] = {}
    for earlier, steps in epoch_plan.history(plan):
        planned = _of_all_ranks(earlier)
        served = [_traded(own, earlier, kept) for own in _substituted(planned, substitutes)]
        to_be_planned, owed = _events_after(planned, steps), _events_after(served, steps)
        pairs = (to_be_planned - owed).elements(), (owed - to_be_planned).elements()
        for event, substitute in zip(*pairs, strict=True):
            substitutes.setdefault(event, []).append(substitute)
    if substitutes:
        own = _substituted(_of_all_ranks(epoch_plan), substitutes)[rank]
    else:
        own = list(epoch_plan.plan.lists(epoch_plan.epoch, rank))
    return _traded(own, epoch_plan, kept)


def _of_all_ranks(epoch_plan: EpochPlan) -> list[_Lists]:
    plan = epoch_plan.plan
    return [list(plan.lists(epoch_plan.epoch, rank)) for rank in range(plan.options.num_replicas)]


def _events_after(ranks: list[_Lists], steps: int) -> collections.Counter[int]:
    batches = itertools.chain.from_iterable(own[steps:] for own in ranks)
    return collections.Counter(itertools.chain.from_iterable(batches))


def _substituted(ranks: list[_Lists], substitutes: dict[int, list[int]]) -> list[_Lists]:
    """Return a copy with the substitutes in place. Each is used once, and taken out of the dict."""

    def in_place_of(event: int) -> int:
        return substitutes[event].pop() if substitutes.get(event) else event

    return [[[*map(in_place_of, batch)] for batch in own] for own in ranks]


def _traded(batches: _Lists, epoch_plan: EpochPlan, kept: Ints) -> _Lists:
    """Let each batch with no event that is `kept` trade with the nearest one that has several.

    Batches of the same loader worker come first, since that has the same files in memory. Later
    ones come before earlier ones, so that a run that stopped short of this batch loses nothing.
    """
    counts = np.array([np.count_nonzero(kept[batch]) for batch in batches])
    workers = epoch_plan.plan.options.loader_workers or 1
    for empty in np.flatnonzero(counts == 0).tolist():
        distance = np.flatnonzero(counts > 1) - empty
        if not len(distance):
            raise PlanError(
                f"A rank has {len(batches):,} batches left in epoch {epoch_plan.epoch}, but only "
                f"{counts.sum():,} events of {LEAST_PULSES} or more pulses. GraphNeT drops the "
                "others, so a batch would be empty. Leave those out of the dataset's selection, or "
                "raise batch_size. After a restart, finish the epoch on the ranks that it had."
            )
        nearest = np.lexsort((abs(distance), distance % workers > 0, distance < 0))[0]
        donor = empty + distance[nearest]
        places = [at for at, event in enumerate(batches[donor]) if kept[event]]
        places = places[: min(counts[donor] // 2, len(batches[empty]))]
        for here, there in enumerate(places):
            batches[empty][here], batches[donor][there] = (
                batches[donor][there],
                batches[empty][here],
            )
        counts[empty], counts[donor] = len(places), counts[donor] - len(places)
    return batches
