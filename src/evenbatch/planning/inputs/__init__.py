"""What the user gave, checked and put into tables: options, samples, cost and bounds."""

from ._bounds import WHOLE_CAP, Bounds, ProblemBounds, check_company, check_range
from ._budget import NODES
from ._checks import whole
from ._columns import as_column, as_columns, names_of
from ._cost import Cost, check_cost
from ._grouping import Chunks, Grouping, check_grouping
from ._options import (
    ALGORITHM,
    MAX_SIZE,
    MODES,
    PLAIN,
    Declared,
    Options,
    check_options,
    known_algorithm,
)
from ._problem import BatchTotals, Problem
from ._samples import Coding, Samples
from ._shapes import Shape, expected_counts, length_row, lengths_of
from ._sorting import cores, encoded, sorted_indices
from ._totals import PADDED, SUMMED, Total
from ._widths import best_widths

__all__ = [
    "ALGORITHM",
    "MAX_SIZE",
    "MODES",
    "NODES",
    "PADDED",
    "PLAIN",
    "SUMMED",
    "WHOLE_CAP",
    "BatchTotals",
    "Bounds",
    "Chunks",
    "Coding",
    "Cost",
    "Declared",
    "Grouping",
    "Options",
    "Problem",
    "ProblemBounds",
    "Samples",
    "Shape",
    "Total",
    "as_column",
    "as_columns",
    "best_widths",
    "check_company",
    "check_cost",
    "check_grouping",
    "check_options",
    "check_range",
    "cores",
    "encoded",
    "expected_counts",
    "known_algorithm",
    "length_row",
    "lengths_of",
    "names_of",
    "sorted_indices",
    "whole",
]
