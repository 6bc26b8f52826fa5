"""Ways to lay out every epoch of a problem as steps. `_choose.py` picks one."""

from ._choose import (
    algorithms_may_differ,
    is_slow_in_algorithm_1,
    part_schedule,
    planned_as,
    runs_are_independent,
    schedule_for,
    served_as,
)
from ._cut import CutEpoch
from ._dealing import DealtEpoch
from ._kept import KeptSchedule
from ._listed import ListedSchedule
from ._parts import Part, PartsSchedule
from ._schedule import Epoch, Schedule, places_in

__all__ = [
    "CutEpoch",
    "DealtEpoch",
    "Epoch",
    "KeptSchedule",
    "ListedSchedule",
    "Part",
    "PartsSchedule",
    "Schedule",
    "algorithms_may_differ",
    "is_slow_in_algorithm_1",
    "part_schedule",
    "places_in",
    "planned_as",
    "runs_are_independent",
    "schedule_for",
    "served_as",
]
