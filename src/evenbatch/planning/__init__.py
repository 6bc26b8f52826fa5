"""From sizes to batches, with NumPy and Numba alone.

Start reading at `_plan.py`, the public class, and `schedules/_choose.py`, which says what plans
what. The rest of the package sees a plan through `PlanView`. Each folder imports only from those
before it: `base`, `inputs`, `packing`, `schedules`, and then the files here.
"""

from ._buffers import BufferPlan, BufferPlanner
from ._counted_buffers import CountPlanner
from ._in_order import batches_in_order, plan_in_order
from ._loss_weights import loss_weights
from ._old_pickles import position_data
from ._plan import Plan, plan_of, view_of
from ._restarts import EpochPlan
from ._state import described_problem, dump_state, load_state, position_in
from ._stats import Stats, StepTotals, caps_of, lower_bound, summarise, waste_by_shapes, waste_of
from ._view import PlanView
from .base import Batches, Ints, ceil_div, cores, derive, hashed, owners_of, permuted, shuffled
from .inputs import (
    ALGORITHM,
    MAX_SIZE,
    MODES,
    NEWEST_ALGORITHM,
    NODES,
    PLAIN,
    BatchTotals,
    Chunks,
    Cost,
    Declared,
    Form,
    Grouping,
    LearntCost,
    Options,
    Problem,
    Request,
    Samples,
    Shape,
    as_column,
    as_columns,
    as_cost,
    bytes_in,
    check_cost,
    check_options,
    formula_of,
    known_algorithm,
    names_of,
    remainder_in,
    rows_of,
    terms_of,
    totals_alone,
    whole,
    whole_in,
)
from .schedules import DealtEpoch, PartsSchedule

__all__ = [
    "ALGORITHM",
    "MAX_SIZE",
    "MODES",
    "NEWEST_ALGORITHM",
    "NODES",
    "PLAIN",
    "BatchTotals",
    "Batches",
    "BufferPlan",
    "BufferPlanner",
    "Chunks",
    "Cost",
    "CountPlanner",
    "DealtEpoch",
    "Declared",
    "EpochPlan",
    "Form",
    "Grouping",
    "Ints",
    "LearntCost",
    "Options",
    "PartsSchedule",
    "Plan",
    "PlanView",
    "Problem",
    "Request",
    "Samples",
    "Shape",
    "Stats",
    "StepTotals",
    "as_column",
    "as_columns",
    "as_cost",
    "batches_in_order",
    "bytes_in",
    "caps_of",
    "ceil_div",
    "check_cost",
    "check_options",
    "cores",
    "derive",
    "described_problem",
    "dump_state",
    "formula_of",
    "hashed",
    "known_algorithm",
    "load_state",
    "loss_weights",
    "lower_bound",
    "names_of",
    "owners_of",
    "permuted",
    "plan_in_order",
    "plan_of",
    "position_data",
    "position_in",
    "remainder_in",
    "rows_of",
    "shuffled",
    "summarise",
    "terms_of",
    "totals_alone",
    "view_of",
    "waste_by_shapes",
    "waste_of",
    "whole",
    "whole_in",
]
