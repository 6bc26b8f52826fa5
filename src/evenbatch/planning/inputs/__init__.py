"""What the user gave, checked and put into tables: options, samples, cost and bounds."""

from ._bounds import WHOLE_CAP, Bounds, ProblemBounds, check_company, check_range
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
from ._sorting import cores, encoded, sorted_indices
from ._totals import PADDED, SUMMED, Total

__all__ = [
    "ALGORITHM",
    "MAX_SIZE",
    "MODES",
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
    "Total",
    "as_column",
    "as_columns",
    "check_company",
    "check_cost",
    "check_grouping",
    "check_options",
    "check_range",
    "cores",
    "encoded",
    "known_algorithm",
    "names_of",
    "sorted_indices",
    "whole",
]
