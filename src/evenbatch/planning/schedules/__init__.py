"""Ways to lay out every epoch of a problem as steps. `_choose.py` picks one."""

from ._choose import algorithms_may_differ, is_slow_in_algorithm_1, part_schedule, schedule_for
from ._dealing import DealtEpoch
from ._listed import ListedSchedule
from ._parts import Part, PartsSchedule
from ._schedule import Epoch, Schedule, places_in

__all__ = [
    "DealtEpoch",
    "Epoch",
    "ListedSchedule",
    "Part",
    "PartsSchedule",
    "Schedule",
    "algorithms_may_differ",
    "is_slow_in_algorithm_1",
    "part_schedule",
    "places_in",
    "schedule_for",
]
