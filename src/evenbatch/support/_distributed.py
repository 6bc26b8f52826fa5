"""`torch.distributed`, for code that must also run in a single process.

It is imported at first use, since planning works without torch.
"""

import importlib
import sys
from typing import Any, TypeVar

_T = TypeVar("_T")


def _dist() -> Any:
    return importlib.import_module("torch.distributed")


def is_started() -> bool:
    return sys.modules.get("torch") is not None and bool(
        _dist().is_available() and _dist().is_initialized()
    )


def world_size(group: Any) -> int:
    return int(_dist().get_world_size(group)) if is_started() else 1


def own_rank(group: Any) -> int:
    return int(_dist().get_rank(group)) if is_started() else 0


def gathered(value: _T, group: Any) -> list[_T]:
    """Each process's `value`. All of `group` must call this."""
    if not is_started():
        return [value]
    everyone = [value] * _dist().get_world_size(group)
    _dist().all_gather_object(everyone, value, group)
    return everyone
