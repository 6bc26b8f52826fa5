"""The fixed shapes that a plan's batches are padded to, under the option `shapes`.

Padded batches get one of a few widths (see `_widths`). Others share one budget (see `_budget`).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...support import PlanError
from ..base import BLOCK, Ints, offsets_of
from ._budget import WITHIN_ANOTHER, Budget, budget_for
from ._columns import as_columns
from ._options import PLAIN
from ._tables import ClassTables
from ._widths import Lengths, rows_of, widths_for

Shape = tuple[int, int] | dict[str, int]


class Shapes:
    """A plan's shapes. They are chosen once, and its draws, groups and restarts keep to them.

    Attributes:
        widths, rows: of each shape, where batches are padded.
        row: which of the sizes the widths are for.
        budget: where sizes add up, that of one row.
    """

    def __init__(self, tables: ClassTables) -> None:
        options, self._names = tables.options, tables.samples.names
        self.budget: Budget | None = None
        self.widths = self.rows = np.empty(0, np.int64)
        self.row, self._rows_in_batch = 0, options.rows or 1
        if options.padded:
            self.row = length_row(tables)
            self.widths = widths_for(lengths_of(tables), options)
            self.rows = rows_of(self.widths, options)
        else:
            counts = expected_counts(tables)
            self.budget = budget_for(self._names, tables.lengths, counts, options)

    def listed(self) -> list[Shape]:
        """Return every shape, as `Plan.shapes` gives them."""
        if self.budget is None:
            return list(zip(self.rows.tolist(), self.widths.tolist(), strict=True))
        totals = {**self.budget.totals, "samples": self.budget.slots}
        return [{name: total * self._rows_in_batch for name, total in totals.items()}]

    def number_of(self, lengths: Ints) -> Ints:
        """Return, for each of these lengths, the number of the narrowest shape that holds it."""
        result: Ints = np.searchsorted(self.widths, lengths).clip(max=len(self.widths) - 1)
        return result

    def of(self, sizes: Any) -> Shape:
        """Return the shape of a batch with these sizes; see `Plan.shape_of`."""
        columns = as_columns(sizes)
        shapes = self.listed()
        name = self._names[self.row]
        if not isinstance(sizes, Mapping) and (self.budget is None or len(self._names) == 1):
            columns = {name: columns[PLAIN]}
        count = len(next(iter(columns.values())))
        if isinstance(shape := shapes[0], dict):
            totals = {name: int(column.sum(dtype=np.int64)) for name, column in columns.items()}
            fits = all(n <= shape.get(name, n) for name, n in {**totals, "samples": count}.items())
        elif name not in columns:
            raise PlanError(f"shape_of needs the lengths {name!r}, and got {list(columns)}.")
        else:
            longest = columns[name].max(initial=0, keepdims=True)
            shape = shapes[int(self.number_of(longest)[0])]
            assert isinstance(shape, tuple)
            fits = count <= shape[0] and longest[0] <= shape[1]
        if not fits:
            raise PlanError(
                f"These {count:,} samples do not fit the shape {shape}. Pass the sizes that the "
                "plan was made from, and ask sampler.plan, which is the plan for this job's ranks."
            )
        return shape


def length_row(tables: ClassTables) -> int:
    """Return the row of the one size that widths are for, or raise `PlanError` if several are."""
    names = tables.samples.names
    lengths = list(tables.options.max_total or [n for n in names if n != WITHIN_ANOTHER] or names)
    if len(lengths) > 1:
        raise PlanError(
            f"A padded shape has one width, but there are the lengths {lengths}. Plan on one of "
            "them, or on the longest of each sample's."
        )
    return names.index(lengths[0])


def lengths_of(tables: ClassTables) -> Lengths:
    """Return the distinct lengths that widths are chosen for, with their mean epoch's counts."""
    return Lengths.of(tables.lengths[length_row(tables)], expected_counts(tables))


def expected_counts(tables: ClassTables) -> Ints:
    """Return the number of samples of each class in the mean epoch. They need not be whole."""
    samples = tables.samples
    sources, weights = tables.grouping.sources, tables.grouping.weights
    if weights is None:
        return tables.counts * ((tables.options.num_samples or 0) / tables.counts.sum() or 1)
    scheduled = tables.counts > 0
    edges = np.array([0, len(samples)]) if sources is None else offsets_of(sources)
    shares, drawable = np.zeros(len(scheduled)), 0
    for source in np.flatnonzero([1] if sources is None else weights).tolist():
        by_class = np.zeros(len(scheduled))
        for start in range(edges[source], edges[source + 1], BLOCK):
            at = slice(start, min(start + BLOCK, edges[source + 1]))
            classes = samples.classes_of(at)
            weight = scheduled[classes] * (weights[at] if sources is None else 1)
            by_class += np.bincount(classes, weight, len(by_class))
            drawable += int(np.count_nonzero(weight))
        shares += (
            by_class / max(np.cumsum(by_class)[-1], 1) * (1 if sources is None else weights[source])
        )
    if not drawable:
        # not pinned: the draws are refused later, with the reason
        return tables.counts
    counts: Ints = shares / np.cumsum(shares)[-1] * (tables.options.num_samples or drawable)
    return counts
