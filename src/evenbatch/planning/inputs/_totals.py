"""How a batch's total is counted: by adding its sizes up, or as a padded rectangle.

A padded batch has a row for each *entry* of its samples, and every row is as long as the longest.
A sample is one entry, unless the option `padded_per` names a size that counts its entries.
"""

import abc

import numpy as np

from ..base import Batches, Ints, arange


class Total(abc.ABC):
    """One way to count a batch's total. Caps, floors and costs all go by it.

    Attributes:
        pads: short samples take as much room as the longest, so like lengths belong together.
    """

    pads: bool

    @abc.abstractmethod
    def of(self, batches: Batches, values: Ints, entries: Ints | None = None) -> Ints:
        """Return each batch's total of `values`. Its last axis, like `entries`, has the members."""

    @abc.abstractmethod
    def running(self, load: Ints, entries: Ints | None = None) -> Ints:
        """Return the totals of the first row of `load`, of the first two, and so on."""

    @abc.abstractmethod
    def joined(self, total: int, count: int, size: int) -> int:
        """Return the total after a sample of `size` joins `count` samples with this `total`."""

    @abc.abstractmethod
    def pick(self, summed: Ints, padded: Ints) -> Ints:
        """Return whichever of the two is counted in this way."""


class _Summed(Total):
    """A batch's total is the sum of its sizes."""

    pads = False

    def of(self, batches: Batches, values: Ints, entries: Ints | None = None) -> Ints:
        return batches.reduce(np.add, values)

    def running(self, load: Ints, entries: Ints | None = None) -> Ints:
        return load.cumsum(axis=0)

    def joined(self, total: int, count: int, size: int) -> int:
        return total + size

    def pick(self, summed: Ints, padded: Ints) -> Ints:
        return summed


class _Padded(Total):
    """A batch's total is its entries × its largest size."""

    pads = True

    def of(self, batches: Batches, values: Ints, entries: Ints | None = None) -> Ints:
        rows = batches.counts if entries is None else batches.reduce(np.add, entries)
        totals: Ints = batches.reduce(np.maximum, values) * rows
        return totals

    def running(self, load: Ints, entries: Ints | None = None) -> Ints:
        rows = arange(1, len(load) + 1)[:, None] if entries is None else entries.cumsum(axis=0)
        totals: Ints = np.maximum.accumulate(load) * rows
        return totals

    def joined(self, total: int, count: int, size: int) -> int:
        return max(total // max(count, 1), size) * (count + 1)

    def pick(self, summed: Ints, padded: Ints) -> Ints:
        return padded


SUMMED, PADDED = _Summed(), _Padded()
