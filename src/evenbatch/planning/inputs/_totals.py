"""How a batch's total is counted: by adding its sizes up, or as a padded rectangle."""

import abc

import numpy as np

from ..base import Batches, Ints, arange


class Total(abc.ABC):
    """One way to count. Caps, floors and costs all go by it.

    Attributes:
        pads: short samples take as much room as the longest, so like lengths belong together.
    """

    pads: bool

    @abc.abstractmethod
    def of(self, batches: Batches, values: Ints) -> Ints:
        """Each batch's total of `values`, which has an entry for each member on its last axis."""

    @abc.abstractmethod
    def running(self, load: Ints) -> Ints:
        """The totals of the first row of `load`, of the first two, and so on."""

    @abc.abstractmethod
    def joined(self, total: int, count: int, size: int) -> int:
        """The total after a sample of `size` joins a batch of `count` samples and this `total`."""

    @abc.abstractmethod
    def pick(self, summed: Ints, padded: Ints) -> Ints:
        """Of totals that were counted both ways, its own."""


class _Summed(Total):
    pads = False

    def of(self, batches: Batches, values: Ints) -> Ints:
        return batches.reduce(np.add, values)

    def running(self, load: Ints) -> Ints:
        return load.cumsum(axis=0)

    def joined(self, total: int, count: int, size: int) -> int:
        return total + size

    def pick(self, summed: Ints, padded: Ints) -> Ints:
        return summed


class _Padded(Total):
    pads = True

    def of(self, batches: Batches, values: Ints) -> Ints:
        totals: Ints = batches.reduce(np.maximum, values) * batches.counts
        return totals

    def running(self, load: Ints) -> Ints:
        totals: Ints = np.maximum.accumulate(load) * arange(1, len(load) + 1)[:, None]
        return totals

    def joined(self, total: int, count: int, size: int) -> int:
        return max(total // max(count, 1), size) * (count + 1)

    def pick(self, summed: Ints, padded: Ints) -> Ints:
        return padded


SUMMED, PADDED = _Summed(), _Padded()
