"""`torch.distributed`, for code that must also run in a single process.

It is imported at first use, since planning works without torch.
"""

import atexit
import datetime
import functools
import importlib
import sys
import time
from typing import Any, TypeVar

from ._errors import PlanError

_T = TypeVar("_T")
# In seconds. A rank may wait for another's checkpoint, and one that dies is noticed at once anyway.
_LONGEST_WAIT = 6 * 3600
# In seconds. Many times as long as a busy machine keeps a thread waiting for a core.
_PAUSE_AT_EXIT = 0.25


@functools.cache
def _dist() -> Any:
    return importlib.import_module("torch.distributed")


def is_started() -> bool:
    """Return whether there is a process group. Once there is, the process will pause at exit."""
    started = sys.modules.get("torch") is not None and bool(
        _dist().is_available() and _dist().is_initialized()
    )
    if started:
        _pause_at_exit()
    return started


@functools.cache
def _pause_at_exit() -> None:
    """Make this process pause once before Python shuts down, so that gloo's threads can finish."""
    # They free a collective's tensors after it has returned, and need the GIL for that. If Python
    # is shutting down by then, torch aborts a job that has succeeded. They cannot be joined:
    # destroy_process_group leaves them running while anything still refers to the group.
    atexit.register(time.sleep, _PAUSE_AT_EXIT)


def world_size(group: Any) -> int:
    return int(_dist().get_world_size(group)) if is_started() else 1


def own_rank(group: Any) -> int:
    return int(_dist().get_rank(group)) if is_started() else 0


def gathered(value: _T, group: Any) -> list[_T]:
    """Return each process's `value`, without touching a device. All of `group` must call this."""
    if world_size(group) == 1:
        return [value]
    group = group or _dist().group.WORLD
    # NCCL would carry the values through the current GPU, which is the first unless it was set.
    if "cpu:" not in _dist().get_backend_config(group):
        group = side_group(group, _LONGEST_WAIT)
    everyone = [value] * world_size(group)
    _dist().all_gather_object(everyone, value, group)
    return everyone


@functools.cache
def side_group(group: Any, timeout: float) -> Any:
    """Return a group of the same processes on gloo, which runs on the CPU. All must call this."""
    dist = _dist()
    options: dict[str, Any] = {"backend": "gloo", "timeout": datetime.timedelta(seconds=timeout)}
    if group is not dist.group.WORLD:
        options |= {"ranks": dist.get_process_group_ranks(group), "use_local_synchronization": True}
    try:
        return dist.new_group(**options)
    except RuntimeError as error:
        raise PlanError(
            f"The ranks cannot reach each other over gloo: {error}. Set GLOO_SOCKET_IFNAME to the "
            "network interface that joins their machines, such as eth0."
        ) from error
