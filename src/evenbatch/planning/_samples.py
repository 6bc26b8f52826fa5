"""Samples sorted into classes: those that share every size and the cost are interchangeable."""

import functools
import hashlib
from typing import Any

import numpy as np

from .._errors import PlanError
from ._arrays import BLOCK, Ints, in_blocks, narrow, offsets_of
from ._columns import as_columns
from ._cost import quantised
from ._jit import expect_work
from ._random import hashed, permuted
from ._sorting import counted, encoded, sorted_indices


class Samples:
    """The sizes of a dataset as a table with one column a class.

    Attributes:
        names: the names of the sizes, sorted.
        sizes: `sizes[d, c]` is size `names[d]` of class `c`. Classes ascend by their sizes.
        counts: samples in each class.
        cost: each class's entry of the user's cost array, if there is one.
    """

    def __init__(self, sizes: Any, cost: Any = None) -> None:
        named = as_columns(sizes)
        self.names = tuple(named)
        columns = list(named.values())
        if not len(columns[0]):
            raise PlanError("There are no samples: sizes is empty. Give one size a sample.")
        if cost is not None:
            columns.append(quantised(cost, "cost", len(columns[0]), len(columns[0])))
        expect_work(len(columns[0]))
        self._codes, self._present, self._tally, table = _classify(columns)
        self.counts: Ints = self._tally.sum(axis=0)[self._present]
        self.sizes = np.ascontiguousarray(table[: len(named)])
        self.cost = None if cost is None else table[-1]
        if len(self) * int(self.sizes.max()) >> 61:
            raise PlanError(
                f"{len(self):,} samples of sizes up to {self.sizes.max():,} could pass 2**61 in "
                "total. Use a coarser unit."
            )

    def __len__(self) -> int:
        return len(self._codes)

    def as_arrays(self) -> dict[str, Ints]:
        codes = self._codes.astype(narrow(int(self._present[-1])), copy=False)
        tables = {"present": self._present, "counts": self.counts, "sizes": self.sizes.ravel()}
        return {"codes": codes, "order": self._order, **tables}

    @classmethod
    def from_arrays(
        cls, names: tuple[str, ...], arrays: dict[str, Ints], cost: Ints | None, digest: str
    ) -> "Samples":
        samples = object.__new__(cls)
        samples.names, samples.cost, samples.digest = names, cost, digest
        samples._codes, samples._order = arrays["codes"], arrays["order"]
        samples._present, samples.counts = arrays["present"], arrays["counts"]
        samples.sizes = arrays["sizes"].reshape(len(names), -1)
        expect_work(len(samples))
        return samples

    def subset(self, indices: Ints) -> "Samples":
        """These samples, numbered from 0, with the same classes. Some may then be empty."""
        part = object.__new__(Samples)
        part.names, part.sizes, part.cost = self.names, self.sizes, self.cost
        part._codes, part._present = self._codes[indices], self._present
        part._tally = counted(part._codes, int(self._present[-1]) + 1)
        part.counts = part._tally.sum(axis=0)[self._present]
        return part

    def merged(self, firsts: Ints) -> "Samples":
        """For dealing only: the classes from each of `firsts` on as one, of their largest sizes."""
        whole = object.__new__(Samples)
        whole.names, whole._codes, whole._order = self.names, self._codes, self._order
        whole.sizes = np.maximum.reduceat(self.sizes, firsts, axis=1)
        whole.counts = np.add.reduceat(self.counts, firsts)
        return whole

    def classes_of(self, indices: Ints | slice) -> Ints:
        result: Ints = self._class_of_code.take(self._codes[indices])
        return result

    def first_of(self, wanted: Ints) -> int:
        """The lowest index whose class is among the `wanted`, a mask with a true entry."""
        for start in range(0, len(self), BLOCK):
            hits = wanted[self.classes_of(slice(start, start + BLOCK))]
            if hits.any():
                return start + int(hits.argmax())
        raise AssertionError("every class has a member")

    def deal(self, classes: Ints, ordinals: Ints, key: int) -> Ints:
        """The indices of members `ordinals` of `classes`, each class shuffled by `key`."""
        places = permuted(ordinals, self.counts[classes], hashed(key, classes))
        places += self._starts[classes]
        indices: Ints = self._order[places].astype(np.int64)
        return indices

    @functools.cached_property
    def digest(self) -> str:
        """Of every sample's sizes, whatever type they came in."""
        return self.digest_of(self.sizes, repr(self.names))

    def digest_of(self, table: Ints, label: str) -> str:
        """Of the values that each sample has in `table`, which has a column for each class."""
        digest = hashlib.sha256(f"{label}/{len(self)}".encode())
        for row in table:
            by_code = np.zeros(len(self._class_of_code), "<u2" if row.max() < 1 << 16 else "<i8")
            by_code[self._present] = row
            for start in range(0, len(self), BLOCK):
                digest.update(by_code.take(self._codes[start : start + BLOCK]).data)
        return digest.hexdigest()[:32]

    @functools.cached_property
    def _class_of_code(self) -> Ints:
        return _ranks_of(self._present)

    @functools.cached_property
    def _starts(self) -> Ints:
        return offsets_of(self.counts)[:-1]

    @functools.cached_property
    def _order(self) -> Ints:
        """All indices, class by class."""
        return sorted_indices(self._codes, self._tally)


def _classify(columns: list[Ints]) -> tuple[Ints, Ints, Ints, Ints]:
    """Like `encoded`, with a row of values for each column."""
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
    """One number for each sample's two codes, in their order."""
    high, low = _ranks_of(first_present) * len(second_present), _ranks_of(second_present)
    top = len(first_present) * len(second_present)
    return in_blocks(len(first), top, lambda at: high.take(first[at]) + low.take(second[at]))


def _ranks_of(present: Ints) -> Ints:
    ranks = np.zeros(present[-1] + 1, np.int64)
    ranks[present] = np.arange(len(present))
    return ranks
