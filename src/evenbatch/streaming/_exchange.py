"""How ranks hear from each other, away from the process group that carries their gradients."""

import contextlib
import importlib
from typing import Any, TypeVar

from ..support import PlanError, gathered, is_started, side_group, world_size

_T = TypeVar("_T")


class Exchange:
    """Among the processes of `group`, by default all of the job's."""

    def __init__(self, group: Any, ranks: int, timeout: float) -> None:
        if not is_started() or world_size(group) < ranks:
            raise PlanError(
                f"With sharded=True, the {ranks} ranks must agree on their steps, and there is no "
                "process group of them. Call torch.distributed.init_process_group first, or pass "
                "remainder='uneven' if their steps need not be equal."
            )
        dist = importlib.import_module("torch.distributed")
        self._timeout, self._group = timeout, side_group(group or dist.group.WORLD, timeout)

    def gather(self, value: _T) -> list[_T]:
        try:
            return gathered(value, self._group)
        except RuntimeError as error:
            raise RuntimeError(
                "Another rank has died, has stopped reading the stream, or has not answered within "
                f"timeout={self._timeout:g} seconds. Its own output should say why."
            ) from error


def check_same_stream(name: str, digest: int) -> None:
    """The first rank to get here leaves its digest in the job's store, and the others compare.

    Nobody waits for anybody, so this is no collective.
    """
    first = None
    with contextlib.suppress(AttributeError, RuntimeError):  # the store is not public
        store = importlib.import_module("torch.distributed.distributed_c10d")._get_default_store()
        first = store.compare_set(f"evenbatch/{name}", "", str(digest)).decode()
    if first not in (None, str(digest)):
        raise PlanError(
            "With sharded=False every rank must read the same stream, and two do not. Pass "
            "sharded=True if each has its own part; else seed the source's own shuffle, and use "
            "the same options and workers on all ranks."
        )
