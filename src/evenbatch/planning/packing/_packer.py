"""What packers have in common. A packer puts some items, each a class, into batches in bounds."""

import abc
import functools
from typing import NamedTuple

import numpy as np

from ..base import Batches, Ints, derive, group, pinned, run_ends, shuffled_runs, stable_order
from ..inputs import Bounds
from . import _exhaustive as exhaustive


class Packing(NamedTuple):
    """Item `i`, in its packer's order, is in batch `owner[i]`, or in none if that is -1."""

    owner: Ints
    batches: int


class Packer(abc.ABC):
    """Sorts its items by `ranks`, which has an entry for each, and equal ones at random.

    Attributes:
        order: the position of each sorted item among those given.
        ends: where each run of equal rank stops.
        impossible: batch counts that an exhaustive search has ruled out.
    """

    def __init__(self, bounds: Bounds, items: Ints, ranks: Ints, key: int) -> None:
        self.bounds = bounds
        self.key = key
        order = stable_order(ranks)
        self.ends = run_ends(ranks[order])
        self.order: Ints = order[shuffled_runs(self.ends, derive(key, "ties"))]
        self.items: Ints = items[self.order]
        self.load: Ints = bounds.load.take(self.items, axis=0)
        self.impossible: set[int] = set()

    @functools.cached_property
    def fewest(self) -> int:
        """A lower bound on the batches that hold the items."""
        return self.bounds.fewest(self.load)

    @functools.cached_property
    def most(self) -> int:
        """An upper bound on the batches that the items can bring up to the floors."""
        return self.bounds.most(self.load)

    @abc.abstractmethod
    def tight(self, enough: int) -> Packing:
        """Pack into as few batches as can be found, or into `enough`. Floors are not heeded."""

    @abc.abstractmethod
    def stir(self, packing: Packing) -> Packing:
        """Return as many batches, in bounds, with other company for the items."""

    @abc.abstractmethod
    def _adjust(self, tight: Packing, batches: int) -> Packing | None:
        """Turn `tight` into exactly `batches` batches in bounds by heuristics, or return None."""

    def fit(self, tight: Packing, batches: int) -> Packing | None:
        """Return exactly `batches` batches within all bounds, with the slack spread; or None."""
        if not self.fewest <= batches <= self.most:
            return None
        return self._adjust(tight, batches) or self.search(batches)

    def search(self, batches: int) -> Packing | None:
        """Look for exactly `batches` batches by exhaustive search, if there are few items."""
        if len(self.items) > pinned.SEARCHED_ITEMS:
            return None
        try:
            owner = exhaustive.search(self.bounds, self.items, batches, self.key)
        except exhaustive.Undecided:
            return None
        if owner is None:
            self.impossible.add(batches)
            return None
        return Packing(np.array(owner, np.int64), batches)

    def ties_matter(self) -> bool:
        """Return whether a packing may no longer fit once items of equal rank change places."""
        return False

    def mend(self, tight: Packing) -> Packing:
        """Bring as many of these batches as possible up to the floors."""
        return tight

    def classes(self, packing: Packing) -> Batches:
        """Return a packing as batches whose members are classes."""
        return group(self.items, *packing)
