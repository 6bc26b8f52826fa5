"""From some items to a number of batches that the ranks can share, or to the reason why not."""

import bisect
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ...support import PlanError
from ..base import (
    Batches,
    Ints,
    ceil_div,
    derive,
    hashed,
    offsets_of,
    owners_of,
    pinned,
    shuffled,
    stable_order,
)
from ..inputs import PADDED, SUMMED, Bounds, ProblemBounds, Total
from ._packer import Packer, Packing
from ._padded import PaddedPacker
from ._summed import SumPacker

_PACKERS: dict[Total, Callable[[Bounds, Ints, int], Packer]] = {
    SUMMED: SumPacker,
    PADDED: PaddedPacker,
}


def packer_for(bounds: Bounds, items: Ints, key: int) -> Packer:
    """Return the packer that suits the way in which `bounds` counts a total."""
    return _PACKERS[bounds.total](bounds, items, key)


def fitted(bounds: Bounds, items: Ints, batches: int, key: int) -> Batches | None:
    """Return all of `items` in exactly `batches` batches, or None if those are not found."""
    packer = packer_for(bounds, items, key)
    if not packer.fewest <= batches <= packer.most:
        return None
    packing = packer.fit(packer.tight(batches), batches)
    return packing and packer.classes(packing)


def stirred(bounds: Bounds, batches: Batches, key: int) -> Batches:
    """Return as many batches of the same items, in bounds, with other company for each."""
    packer = packer_for(bounds, batches.members, key)
    owner = owners_of(batches.counts)[packer.order]
    return packer.classes(packer.stir(Packing(owner, len(batches.counts))))


class Fitting:
    """The ways to pack `items` into steps, together with `beside` batches that exist already."""

    def __init__(self, bounds: ProblemBounds, items: Ints, beside: int, key: int) -> None:
        self._bounds, self._beside, self._key = bounds, beside, key
        self._step_batches = bounds.step_batches
        self._packer = packer = packer_for(bounds, items, key)
        self._few = len(items) <= pinned.SEARCHED_ITEMS
        self._tight = packer.tight(
            self._whole(packer.fewest + (packer.fewest + beside) // bounds.negligible)
        )

    def even(self) -> Batches | None:
        """Pack every item into the fewest batches that make whole steps, or return None."""
        count = self._tight.batches
        first = self._whole(
            self._packer.fewest if self._few else max(count - self._step_batches, 1)
        )
        if self._bounds.is_quick:  # saving a batch or two is seldom possible, and slow to find
            first = self._whole(count)
        last = self._packer.most if self._few else count + 2 * self._step_batches
        return self._first_of(range(first, last + 1, self._step_batches))

    def uneven(self) -> Batches | None:
        """Pack every item, with an incomplete last step as full as can be, or return None."""
        packer, count = self._packer, self._tight.batches
        if self._few:
            options = list(range(packer.fewest, packer.most + 1))
        else:
            top = min(packer.most, self._whole(count))
            options = [count - 1, count, *(top - (1 << k) + 1 for k in range(12))]
            options = [batches for batches in set(options) if count - 1 <= batches <= top]
        options = [batches for batches in options if self._whole(batches) > batches]
        return self._first_of(sorted(options, key=lambda b: (self._whole(b) - b, b)))

    def dropping(self) -> Batches | None:
        """Pack whole steps, with as few items left out as can be found, or return None."""
        packer = self._packer
        top = min(
            self._whole(packer.most + 1) - self._step_batches, self._whole(self._tight.batches)
        )
        if self._few:
            options = range(
                self._whole(packer.most + 1) - self._step_batches, 0, -self._step_batches
            )
        else:
            options = range(top, 0, -self._step_batches)[:2]
        sound = self._bounds.hold(packer.classes(packer.mend(self._tight))).sum()
        best = None
        wanted = [*options, self._whole(int(sound) + 1) - self._step_batches]
        if self._bounds.entries is not None:  # another order of the ties may have fewer of those
            wanted += [self._whole(int(sound * s) + 1) - self._step_batches for s in (0.9, 0.5)]
        counts = [batches for batches in dict.fromkeys(wanted) if batches > 0]
        for batches in counts:
            limit = len(packer.items) - (len(best.members) if best else 0) - 1
            rivalled = batches != counts[-1]
            best = dropped(self._bounds, packer.items, batches, limit, self._key, rivalled) or best
        return best

    def refusal(self, even: bool) -> PlanError:
        """Return the error for finding no whole steps, if `even`, or else no batches at all."""
        bounds, packer, problem = self._bounds, self._packer, self._bounds.problem
        fewest = bounds.fewest(bounds.load, problem.counts) if self._beside else packer.fewest
        most = bounds.most_batches()
        stride = self._step_batches if even else 1
        open_ = range(ceil_div(fewest, stride) * stride, most + 1, stride)
        proof = f"they need at least {fewest:,} batches and can make at most {most:,}"
        if not open_:
            verdict = f"impossible: {proof}"
        elif self._few and packer.impossible.issuperset(open_):
            verdict = "impossible: a search of every grouping shows that none works"
        else:
            verdict = "not found, though it may exist"
        samples = f"the {problem.counts.sum():,} samples"
        if even:
            return PlanError(
                f"An equal share of {samples} for {problem.options.rank_words()} under "
                f"{bounds.words()} is {verdict}. "
                f"Pass {problem.request.advice('remainder', 'fill', 'uneven')}, or change "
                "num_replicas or the bounds."
            )
        return PlanError(
            f"A packing of {samples} under {bounds.words()} is {verdict}. "
            f"Lower {problem.options.floor_words()}, or pass remainder='drop' to leave out what "
            "does not fit."
        )

    def _whole(self, batches: int) -> int:
        """Return the least number of batches, from `batches` up, that makes whole steps."""
        return batches + -(batches + self._beside) % self._step_batches

    def _first_of(self, options: range | list[int]) -> Batches | None:
        """Return a packing into the first of these numbers of batches that works, or None."""
        for batches in options:
            if packing := self._packer.fit(self._tight, batches):
                return self._packer.classes(packing)
        return None


def dropped(
    bounds: Bounds, items: Ints, batches: int, limit: int, key: int, has_rivals: bool = False
) -> Batches | None:
    """Return exactly `batches` batches that leave out few items, `limit` at most; or None.

    A trial takes the first that are found, unless it `has_rivals` that they are compared with.
    """
    if len(items) <= pinned.EVERY_SUBSET:
        for kept in _subsets(items, limit, key):
            packer = packer_for(bounds, kept, key)
            if packer.fewest <= batches <= packer.most and (packing := packer.search(batches)):
                return packer.classes(packing)
        return None
    best = _fullest(bounds, items, batches, key)
    if best is None or len(items) - len(best.members) > limit:
        best = None
    elif bounds.is_trial and not has_rivals:
        return best
    else:
        limit = len(items) - len(best.members) - 1
    for kept in _without_large(bounds, items, batches, limit, key):
        if found := fitted(bounds, kept, batches, key):
            return found
    if best and bounds.features.varies_dropped_samples and bounds.total.pads:
        return _with_others_dropped(bounds, items, best, key)
    return best


def _with_others_dropped(bounds: Bounds, items: Ints, kept: Batches, key: int) -> Batches:
    """Let each left-out item try to take a random one's place.

    Sorting alone would leave out the same items in every epoch.
    """
    classes = len(bounds.load)
    out = owners_of(
        np.bincount(items, minlength=classes) - np.bincount(kept.members, minlength=classes)
    )
    members, counts = kept.members.copy(), kept.counts
    for turn in range(pinned.DROP_SWAPS):
        batches = shuffled(len(counts), derive(key, "hosts", turn))[: len(out)]
        guests = shuffled(len(out), derive(key, "guests", turn))[: len(batches)]
        slots = (
            kept.offsets[batches] + hashed(derive(key, "slots", turn), batches) % counts[batches]
        )
        trial = members.copy()
        trial[slots] = out[guests]
        sound = bounds.hold(Batches(trial, kept.offsets).take(batches))
        members[slots[sound]], out[guests[sound]] = out[guests[sound]], members[slots[sound]]
    return Batches(members, kept.offsets)


def _subsets(items: Ints, limit: int, key: int) -> Iterator[Ints]:
    """Yield the items kept by each way to drop up to `limit`: fewer first, else at random."""
    for drops in range(1, min(limit, len(items) - 1) + 1):
        choices = list(itertools.combinations(sorted(items.tolist()), len(items) - drops))
        order = shuffled(len(choices), derive(key, "subsets")).tolist()
        for choice in dict.fromkeys(choices[i] for i in order):
            yield np.array(choice, np.int64)


def _fullest(bounds: Bounds, items: Ints, batches: int, key: int) -> Batches | None:
    """Return the `batches` most numerous batches in bounds of a tight packing, or None."""
    packer = packer_for(bounds, items, key)
    found = packer.classes(packer.mend(packer.tight(batches)))
    sound = np.flatnonzero(bounds.hold(found))
    if len(sound) < batches:
        return None
    sound = sound[stable_order(hashed(derive(key, "fullest"), sound))]
    return found.take(np.sort(sound[stable_order(found.counts[sound])[-batches:]]))


def _without_large(
    bounds: Bounds, items: Ints, batches: int, limit: int, key: int
) -> Iterator[Ints]:
    """Yield the items less ever more large ones: a random choice that suffices, then the top."""
    items = items[stable_order(bounds.share[items])[::-1]]
    demands = list(bounds.demands(bounds.load[items]))
    running = np.stack([offsets_of(taken) for taken, _ in demands], axis=1)
    excess = np.array([max(int(taken.sum()) - batches * room, 0) for taken, room in demands])

    def suffices(start: int, drops: int) -> bool:
        return bool((running[start + drops] - running[start] >= excess).all())

    least = max(bisect.bisect(range(len(items)), False, key=lambda k: suffices(0, k)), 1)
    for drops in (least + extra for extra in (0, 1, 2, 4, 8, 16)):
        if drops > min(limit, len(items) - batches):
            return
        starts = range(len(items) - drops + 1)
        spare = bisect.bisect(starts, False, key=lambda s, k=drops: not suffices(s, k))  # type: ignore[misc]
        if spare > 1:
            yield np.delete(items, shuffled(spare + drops - 1, derive(key, "large"))[:drops])
        yield items[drops:]
