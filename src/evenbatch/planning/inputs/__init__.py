"""What the user gave, checked and put into tables: options, samples, cost and bounds.

Arguments become `Options`, and sizes become `Samples`, sorted into classes of equal ones. Together
they make a `Problem`, from which schedules start. Packers see only its `Bounds`.
"""

from ._algorithms import ALGORITHM, NEWEST_ALGORITHM, Features, features_of, known_algorithm
from ._arguments import check_options, remainder_in
from ._bounds import (
    HIGHEST_BOUND,
    WHOLE_CAP,
    Bounds,
    ProblemBounds,
    check_company,
    check_range,
    entries_table,
)
from ._budget import NODES
from ._checks import bytes_in, whole, whole_in
from ._columns import as_column, as_columns, names_of
from ._conflicts import Request, refuse_senseless, refuse_uneven_parts
from ._cost import Cost, check_cost, class_costs
from ._curve import curve_rank
from ._entries import (
    check_entries,
    entries_in,
    lengths_of_entry,
    padded_lengths,
    rounded_lengths,
    totals_alone,
)
from ._forms import Form
from ._grouping import Chunks, Grouping, check_grouping
from ._learnt_cost import LearntCost, as_cost, formula_of, terms_of
from ._memory import memory_for_draws
from ._options import (
    MAX_SIZE,
    MODES,
    PLAIN,
    Declared,
    Options,
)
from ._problem import BatchTotals, Problem
from ._samples import Coding, Samples
from ._shapes import Shape, expected_counts, length_row, lengths_of
from ._sorting import encoded, sorted_indices
from ._totals import PADDED, SUMMED, Total
from ._widths import best_widths, rows_of

__all__ = [
    "ALGORITHM",
    "HIGHEST_BOUND",
    "MAX_SIZE",
    "MODES",
    "NEWEST_ALGORITHM",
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
    "Features",
    "Form",
    "Grouping",
    "LearntCost",
    "Options",
    "Problem",
    "ProblemBounds",
    "Request",
    "Samples",
    "Shape",
    "Total",
    "as_column",
    "as_columns",
    "as_cost",
    "best_widths",
    "bytes_in",
    "check_company",
    "check_cost",
    "check_entries",
    "check_grouping",
    "check_options",
    "check_range",
    "class_costs",
    "curve_rank",
    "encoded",
    "entries_in",
    "entries_table",
    "expected_counts",
    "features_of",
    "formula_of",
    "known_algorithm",
    "length_row",
    "lengths_of",
    "lengths_of_entry",
    "memory_for_draws",
    "names_of",
    "padded_lengths",
    "refuse_senseless",
    "refuse_uneven_parts",
    "remainder_in",
    "rounded_lengths",
    "rows_of",
    "sorted_indices",
    "terms_of",
    "totals_alone",
    "whole",
    "whole_in",
]
