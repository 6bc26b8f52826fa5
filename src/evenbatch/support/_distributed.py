"""Ask `torch.distributed` about the job, in code that must also run in a single process.

It is imported at first use, since planning works without torch. A `group` of None stands for all
of the job's processes. `_gathering` has the exchange between them.
"""

import functools
import importlib
import sys
from typing import Any


@functools.cache
def _dist() -> Any:
    return importlib.import_module("torch.distributed")


def is_started() -> bool:
    """Return whether there is a process group."""
    if sys.modules.get("torch") is None:
        return False
    return bool(_dist().is_available() and _dist().is_initialized())


def world_size(group: Any = None) -> int:
    """Return the number of processes in `group`, or 1 outside a distributed job."""
    return int(_dist().get_world_size(group)) if is_started() else 1


def own_rank(group: Any = None) -> int:
    """Return this process's rank in `group`, or 0 outside a distributed job."""
    return int(_dist().get_rank(group)) if is_started() else 0


def members_of(group: Any = None) -> list[int]:
    """Return the ranks that the processes of `group` have in the whole job."""
    return list(_dist().get_process_group_ranks(group or _dist().group.WORLD))


def timeout_of(group: Any) -> float:
    """Return the seconds for which the collectives of `group` wait."""
    # torch 2.13 has no public way to ask. Its own `_set_pg_timeout` goes by these names.
    group = group or _dist().group.WORLD
    for device in group._device_types:  # noqa: SLF001
        options = getattr(group._get_backend(device), "options", None)  # noqa: SLF001
        if options is not None:
            return float(options._timeout.total_seconds())  # noqa: SLF001
    return float(job_store().timeout.total_seconds())


def job_store() -> Any:
    """Return the key-value store through which the job's processes found each other."""
    return _dist().distributed_c10d._get_default_store()


def innermost(store: Any) -> Any:
    """Return the store that really holds the keys, without the wrappers that prefix them."""
    while isinstance(store, _dist().PrefixStore):
        store = store.underlying_store
    return store


def address_of(store: Any) -> tuple[str, int] | None:
    """Return a store's host and port, or None if it is a file."""
    store = innermost(store)
    return (store.host, store.port) if isinstance(store, _dist().TCPStore) else None
