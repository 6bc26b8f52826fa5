"""Packing where a batch's total is the sum of its sizes."""

import numpy as np

from ..base import Ints, arange, derive, owners_of, pinned, shuffled, stable_order
from ..inputs import Bounds
from . import _summed_kernels as kernels
from ._packer import Packer, Packing
from ._splitting import split_sums

_SCALED_CAP = 1 << 40


def scales_of(caps: Ints) -> Ints:
    """Return what a unit of each size counts for, so that every cap counts the same."""
    scales: Ints = np.maximum(_SCALED_CAP // caps, 1)
    return scales


class SumPacker(Packer):
    """Adds items in random order, and closes each batch with those that fit its gap."""

    def __init__(self, bounds: Bounds, items: Ints, key: int, rung: int | None = None) -> None:
        """With `rung`, try only that entry of `Bounds.ladder`. `tight` sets it to the winner."""
        super().__init__(bounds, items, bounds.load[items, 0], key)
        self.rung = rung
        self.scales = scales_of(bounds.caps)

    def tight(self, enough: int) -> Packing:
        first, *later = range(len(self.bounds.ladder)) if self.rung is None else [self.rung]
        best, self.rung = self._fill(*self.bounds.ladder[first]), first
        for rung in later:
            if best.batches <= max(enough, self.fewest):
                break
            packing = self._fill(*self.bounds.ladder[rung])
            # Mixing is given up only for a gain that shows.
            if (
                packing.batches <= enough
                or packing.batches < best.batches - best.batches // self.bounds.negligible
            ):
                best, self.rung = packing, rung
        return best if self.bounds.ladder[self.rung][1] else self.stir(best, floors=False)

    def stir(self, packing: Packing, floors: bool = True) -> Packing:
        search = _LocalSearch(self, packing, floors)
        search.run(kernels.STIR, arange(packing.batches), pinned.STIRS * len(self.items))
        return search.packing

    def fit(self, tight: Packing, batches: int) -> Packing | None:
        found = super().fit(tight, batches)
        floors_missed = not found and self.fewest <= batches <= self.most and self.bounds.has_floor
        may_deal = self.bounds.features.deals_to_meet_floors
        if floors_missed and may_deal and batches not in self.impossible:
            # `tight` cares only for the count. Dealing sorted items to and fro evens out totals.
            lap, place = np.divmod(arange(len(self.items))[::-1], batches)
            folded = Packing(np.where(lap % 2, batches - 1 - place, place), batches)
            found = self._adjust(folded, batches)
            return self.stir(found) if found and not self.bounds.is_trial else found
        return found

    def mend(self, tight: Packing) -> Packing:
        if not self.bounds.has_floor:
            return tight
        search = _LocalSearch(self, tight)
        search.repair()
        return search.packing if (search.totals[:, :-2] <= self.bounds.caps).all() else tight

    def _fill(self, largest_first: bool, effort: int) -> Packing:
        """Pack the items in one of the ways of `Bounds.ladder`."""
        openers = np.empty(0, np.int64)
        if largest_first:
            openers = stable_order(self.bounds.share[self.items])[::-1].copy()
        return self.filled(openers, effort)

    def filled(self, openers: Ints, effort: int) -> Packing:
        """Pack by one run of `kernels.fill`. `openers` are positions among the sorted items."""
        count, dims = self.load.shape
        caps, volume = self.bounds.caps, [column.sum() for column in self.load.T]
        owner = np.empty(count, np.int64)
        batches = kernels.fill(
            arange(count),
            arange(count),
            arange(-1, count - 1),
            np.append(self.load, np.zeros(dims, np.int64)),
            np.concatenate([caps, self.scales, volume, caps, caps]),
            self.load[self.ends - 1, 0],
            self.ends,
            openers,
            effort * (1 if dims == 1 else 3),
            derive(self.key, "fill", effort),
            owner,
        )
        return Packing(owner, batches)

    def _split_evenly(self, batches: int) -> Packing | None:
        """Split the items evenly by their first size, or return None if that breaks a bound."""
        split = split_sums(self.load[:, 0], np.array([len(self.items)]), batches, equal=False)
        owner = np.empty(len(self.items), np.int64)
        owner[split.members] = owners_of(split.counts)
        sound = self.bounds.hold(split._replace(members=self.items[split.members])).all()
        return Packing(owner, batches) if sound else None

    def _adjust(self, tight: Packing, batches: int) -> Packing | None:
        has_large_steps = self.bounds.step_batches > pinned.MANY_STEP_BATCHES
        hurries = has_large_steps and self.bounds.features.hurries_large_steps
        if hurries and batches > tight.batches and (level := self._split_evenly(batches)):
            return level
        owner = tight.owner.copy()
        if batches < tight.batches:
            if tight.batches - batches > 1 + batches // pinned.POURED_BATCHES:
                return None
            # Pour the emptiest batches into the next emptiest, then repair the overflow.
            fullness = np.bincount(owner, self.bounds.share[self.items]).astype(np.int64)
            renamed = np.empty(tight.batches, np.int64)
            renamed[stable_order(fullness)] = arange(tight.batches) + batches - tight.batches
            owner = renamed[owner]
            poured = np.flatnonzero(owner < 0)
            owner[poured] = arange(len(poured)) % batches
        elif batches > tight.batches:
            # Each new batch starts with one item that leaves company behind.
            grouped = stable_order(owner)
            spare = grouped[1:][np.diff(owner[grouped]) == 0]
            chosen = shuffled(len(spare), derive(self.key, "seed"))[: batches - tight.batches]
            owner[spare[chosen]] = arange(tight.batches, batches)
        search = _LocalSearch(self, Packing(owner, batches))
        if not search.repair():
            return None
        if not self.bounds.is_trial:
            search.level(max(self.bounds.step_batches, batches - tight.batches))
        return search.packing


class _LocalSearch:
    """A packing that is improved by random moves and swaps. Its batches are never empty."""

    def __init__(self, packer: SumPacker, packing: Packing, floors: bool = True) -> None:
        bounds, count = packer.bounds, len(packer.items)
        self.packing = Packing(packing.owner.copy(), packing.batches)
        self._key = packer.key
        self._load = np.zeros((count + 1, len(bounds.caps) + 2), np.int64)
        self._load[:count, :-2] = packer.load
        self._load[:count, -2] = 1
        self._load[:count, -1] = bounds.cost[packer.items]
        self._limits = np.zeros((3, self._load.shape[1]), np.int64)
        self._limits[:, :-2] = bounds.caps, bounds.floors * floors, packer.scales
        self.totals = np.zeros((packing.batches, self._load.shape[1]), np.int64)
        kernels.add_up(packing.owner, self._load.ravel(), self.totals.ravel(), len(self._load[0]))

    def repair(self) -> bool:
        """Bring batches within the bounds, and say whether all are."""
        if not len(in_breach := self._in_breach()):
            return True
        self.run(kernels.REPAIR, in_breach, _repair_tries(len(self.packing.owner)))
        return not len(self._in_breach())

    def level(self, extremes: int) -> None:
        """Even out the cheapest and the costliest batches, which decide how long ranks wait."""
        members = len(self.packing.owner) // self.packing.batches
        costs = self.totals[:, -1]
        for _ in range(3):
            order = stable_order(costs)
            if costs[order[-1]] - costs[order[0]] <= 1:
                return
            cheapest, others = order[: extremes + 1], order[extremes + 1 :]
            focus = np.concatenate([cheapest, others[-extremes:]])
            focus.sort()
            self.run(kernels.LEVEL, focus, len(focus) * (6 * members + 24))

    def run(self, mode: int, focus: Ints, tries: int) -> None:
        """Try this many moves and swaps between the batches in `focus` and any others.

        `mode` says which are taken; see `kernels.exchange`.
        """
        owner, batches = self.packing
        listed = np.zeros(batches, np.int64)
        listed[focus] = 1
        self._key = derive(self._key, mode, batches)
        kernels.exchange(
            owner,
            arange(2 * (len(owner) + batches)) >> 1,
            self._load.ravel(),
            self._limits.ravel(),
            self.totals.ravel(),
            np.concatenate([focus, np.zeros(batches - len(focus), np.int64)]),
            listed,
            len(focus),
            mode,
            tries,
            self._key,
        )

    def _in_breach(self) -> Ints:
        """Return the batches that are above a cap or below a floor."""
        totals, (caps, floors, _) = self.totals[:, :-2], self._limits[:, :-2]
        in_breach: Ints = ((totals > caps) | (totals < floors)).any(axis=1).nonzero()[0]
        return in_breach


def _repair_tries(items: int) -> int:
    """Return the moves to try in a repair: many for each of a few items, and else a few each."""
    return (
        min(pinned.REPAIR_TRIES_OF_FEW * items, pinned.REPAIR_TRIES_EXTRA)
        + pinned.REPAIR_TRIES * items
    )
