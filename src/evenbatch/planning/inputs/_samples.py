"""Samples sorted into classes: those that share every size and the cost are interchangeable.

The planner packs classes, of which there are far fewer than samples. Only at the end does `deal`
put a sample's index into each place.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np

from ...support import PlanError, verify
from ..base import (
    BLOCK,
    Ints,
    arange,
    expect_work,
    hashed,
    in_blocks,
    narrow,
    offsets_of,
    permuted,
    ranges,
    stable_order,
)
from ._columns import as_columns
from ._cost import quantised
from ._sorting import counted, encoded, ranks_of, sorted_indices, sorted_sparse


class Coding(NamedTuple):
    """Which sample is in which class.

    Attributes:
        codes: a small number for each sample. If None, it is made from `order` when needed.
        present: the codes that have a class, ascending. If None, a code is its class.
        tally, order: the table of `counted`, or else what `sorted_indices` makes of it.
    """

    codes: Ints | None
    present: Ints | None
    tally: Ints | None = None
    order: Ints | None = None


class Samples:
    """The sizes of a dataset as a table with one column a class.

    Each sample has a code, and each code that is `present` belongs to a class.

    Attributes:
        names: the names of the sizes, sorted.
        sizes: `sizes[d, c]` is size `names[d]` of class `c`. Classes ascend by their sizes.
        counts: samples in each class.
        cost: each class's entry of the user's cost array, if there is one.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        sizes: Ints,
        counts: Ints,
        cost: Ints | None,
        coding: Coding,
        digest: str | None = None,
    ) -> None:
        self.names, self.sizes, self.counts, self.cost = names, sizes, counts, cost
        self._coding, self._known_digest, self._count = coding, digest, int(counts.sum())

    @classmethod
    def of(cls, sizes: Any, cost: Any = None, padded_per: str | None = None) -> "Samples":
        """Sort the sizes and any cost array that the user gave into classes."""
        named = as_columns(sizes)
        columns = list(named.values())
        count = len(columns[0])
        if not count:
            raise PlanError("There are no samples: sizes is empty. Give one size a sample.")
        if cost is not None:
            entries = max(int(named[padded_per].max()), 1) if padded_per else 1
            columns.append(quantised(cost, "cost", count, count * entries))
        expect_work(count)
        if len(columns) == 1 and (sparse := sorted_sparse(columns[0])):
            order, values, counts = sparse
            coding = Coding(None, None, order=order)
            table = values[None]
        else:
            codes, present, tally, table = _classify(columns)
            coding = Coding(codes, present, tally)
            counts = tally.sum(axis=0)[present]
        by_class = np.ascontiguousarray(table[: len(named)])
        if count * int(by_class.max()) >> 61:
            raise PlanError(
                f"{count:,} samples of sizes up to {by_class.max():,} could exceed 2**61 in "
                "total. Use a coarser unit."
            )
        return cls(tuple(named), by_class, counts, None if cost is None else table[-1], coding)

    @classmethod
    def from_arrays(
        cls, names: tuple[str, ...], arrays: dict[str, Ints], cost: Ints | None, digest: str | None
    ) -> "Samples":
        """Make samples from the arrays that `as_arrays` returned."""
        coding = Coding(arrays["codes"], arrays["present"], order=arrays["order"])
        expect_work(len(arrays["codes"]))
        sizes = arrays["sizes"].reshape(len(names), -1)
        return cls(names, sizes, arrays["counts"], cost, coding, digest)

    def __len__(self) -> int:
        return self._count

    def as_arrays(self) -> dict[str, Ints]:
        """Return the arrays that a saved plan holds, by name."""
        codes, present = self._codes, self._present
        verify(codes)
        verify(self._order)
        tables = {"present": present, "counts": self.counts, "sizes": self.sizes.ravel()}
        codes = codes.astype(narrow(int(present[-1])), copy=False)
        return {"codes": codes, "order": self._order, **tables}

    def subset(self, indices: Ints) -> "Samples":
        """Return these samples, numbered from 0, with the same classes. Some may be empty."""
        codes, present = self._codes_of(indices), self._present
        tally = counted(codes, int(present[-1]) + 1)
        counts = tally.sum(axis=0)[present]
        return Samples(self.names, self.sizes, counts, self.cost, Coding(codes, present, tally))

    def merged(self, firsts: Ints) -> "Samples":
        """Return the samples with the classes from each of `firsts` to the next as one.

        A merged class has the largest sizes of its members.
        """
        sizes = np.maximum.reduceat(self.sizes, firsts, axis=1)
        coding = Coding(None, None, None, self._order)
        return Samples(self.names, sizes, np.add.reduceat(self.counts, firsts), None, coding)

    def relabelled(self, labels: Ints, count: int) -> "Samples":
        """Return samples without sizes, for `deal`, in which class `c` is part of `labels[c]`.

        Every label is below `count`.
        """
        counts = np.zeros(count, np.int64)
        has_samples = self.counts > 0
        np.add.at(counts, labels[has_samples], self.counts[has_samples])
        order = self._order
        if (np.diff(labels[has_samples]) < 0).any():
            by_label = stable_order(labels)
            verify(order)
            order = order[ranges(self._starts[by_label], self.counts[by_label])]
        return Samples(
            (), np.empty((0, count), np.int64), counts, None, Coding(None, None, None, order)
        )

    def classes_of(self, indices: Ints | slice) -> Ints:
        """Return the class of each of these samples."""
        if self._coding.present is None:
            return self._codes_of(indices).astype(np.int64)
        result: Ints = self._class_of_code.take(self._codes_of(indices))
        return result

    def first_of(self, wanted: Ints) -> int:
        """Return the lowest index whose class is in the mask `wanted`, which has a true entry."""
        for start in range(0, len(self), BLOCK):
            hits = wanted[self.classes_of(slice(start, start + BLOCK))]
            if hits.any():
                return start + int(hits.argmax())
        raise AssertionError("every class has a member")

    def deal(self, classes: Ints, ordinals: Ints, key: int) -> Ints:
        """Return the index of member `ordinals[i]` of class `classes[i]`, for each `i`.

        The members of each class are shuffled by `key`.
        """
        # Both ways give the same keys. The one with fewer hashes is taken.
        few = len(self.counts) < len(classes)
        keys = hashed(key, arange(len(self.counts))).take(classes) if few else hashed(key, classes)
        places = permuted(ordinals, self.counts.take(classes), keys)
        places += self._starts.take(classes)
        verify(self._order, places)
        indices: Ints = self._order.take(places).astype(np.int64)
        return indices

    @functools.cached_property
    def digest(self) -> str:
        """A digest of every sample's sizes, whatever type they came in."""
        return self._known_digest or self.digest_of(self.sizes, repr(self.names))

    def digest_of(self, table: Ints, label: str) -> str:
        """Return a digest of each sample's values in `table`, which has a column a class."""
        digest = hashlib.sha256(f"{label}/{len(self)}".encode())
        for row in table:
            by_code = row.astype("<u2" if row.max() < 1 << 16 else "<i8")[self._class_of_code]
            for start in range(0, len(self), BLOCK):
                digest.update(by_code.take(self._codes_of(slice(start, start + BLOCK))).data)
        return digest.hexdigest()[:32]

    def _codes_of(self, indices: Ints | slice) -> Ints:
        """Return these samples' codes, after verifying that part of any saved plan."""
        verify(self._codes, indices)
        return self._codes[indices] if isinstance(indices, slice) else self._codes.take(indices)

    @functools.cached_property
    def _codes(self) -> Ints:
        """Every sample's code."""
        if self._coding.codes is not None:
            return self._coding.codes
        verify(self._order)
        codes = np.empty(len(self), narrow(len(self.counts)))
        codes[self._order] = np.repeat(np.arange(len(self.counts), dtype=codes.dtype), self.counts)
        return codes

    @property
    def _present(self) -> Ints:
        """The codes that have a class, ascending."""
        return arange(len(self.counts)) if self._coding.present is None else self._coding.present

    @functools.cached_property
    def _class_of_code(self) -> Ints:
        return ranks_of(self._present)

    @functools.cached_property
    def _starts(self) -> Ints:
        """Where each class begins in `_order`."""
        return offsets_of(self.counts)[:-1]

    @functools.cached_property
    def _order(self) -> Ints:
        """All indices, class by class."""
        codes, _, tally, order = self._coding
        if order is not None:
            return order
        assert codes is not None and tally is not None
        return sorted_indices(codes, tally)


def _classify(columns: list[Ints]) -> tuple[Ints, Ints, Ints, Ints]:
    """Return what `encoded` does, for the combinations of values in several columns.

    The last result has a row of values for each column.
    """
    codes, present, tally, values = encoded(columns[0])
    table = values[None]
    for column in columns[1:]:
        other_codes, other_present, _, other_values = encoded(column)
        pairs = _paired(codes, present, other_codes, other_present)
        codes, present, tally, values = encoded(pairs)
        first, second = np.divmod(values, len(other_values))
        table = np.vstack([table[:, first], other_values[second]])
    return codes, present, tally, table


def _paired(first: Ints, first_present: Ints, second: Ints, second_present: Ints) -> Ints:
    """Return one number for each sample's two codes, which sorts as the pairs do."""
    high, low = ranks_of(first_present) * len(second_present), ranks_of(second_present)
    top = len(first_present) * len(second_present)
    return in_blocks(len(first), top, lambda at: high.take(first[at]) + low.take(second[at]))
