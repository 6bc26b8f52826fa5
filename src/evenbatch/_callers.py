"""Recognise frameworks that would lose data in silence. They give no sign but being the caller."""

import sys
from typing import Any


def calling(class_name: str, depth: int = 8) -> Any:
    """The nearest object of a class of this name whose method is on the stack, or None."""
    frame: Any = sys._getframe(1)
    for _ in range(depth):
        if frame is None:
            break
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if type(caller).__name__ == class_name:
                return caller
        frame = frame.f_back
    return None
