"""`torch.distributed`, for code that must also run in a single process."""

from typing import Any, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


def is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size(group: Any) -> int:
    return dist.get_world_size(group) if is_started() else 1


def own_rank(group: Any) -> int:
    return dist.get_rank(group) if is_started() else 0


def gathered(value: _T, group: Any) -> list[_T]:
    """Each process's `value`. All of `group` must call this."""
    if not is_started():
        return [value]
    everyone = [value] * dist.get_world_size(group)
    dist.all_gather_object(everyone, value, group)
    return everyone
