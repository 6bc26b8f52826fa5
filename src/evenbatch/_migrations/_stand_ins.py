"""What `pickle` finds in place of the private modules of evenbatch 0.1, which are gone.

`_moved_modules` sends it here. A class that is public today is found as it is. Any other becomes a
`StandIn`, from which `plan_pickles` then takes the plan's inputs.
"""

import sys
from typing import Any

_PUBLIC_CLASSES = ("Chunks", "PlanError", "Stats")


class StandIn:
    """Keeps a pickled object's attributes, or as `entries` the fields of a named tuple."""

    entries: tuple[Any, ...]

    def __new__(cls, *entries: Any) -> "StandIn":
        stand_in = super().__new__(cls)
        stand_in.entries = entries
        return stand_in

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None  # such as a method, which a pickle of a bound method looks up


def __getattr__(name: str) -> Any:
    """Return the class that takes the place of the one that had this name."""
    if name.islower() or name.isupper():  # no class has such a name
        raise AttributeError(name)
    if name in _PUBLIC_CLASSES:
        return getattr(sys.modules["evenbatch"], name)
    return StandIn
