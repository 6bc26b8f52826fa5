"""Load samples without moving any random stream that training depends on."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_DEPTH = 5  # attributes deep: a Subset of a dataset with a list of transforms
_LONGEST_LIST = 64  # longer ones hold samples, not transforms


@contextlib.contextmanager
def random_state_kept(dataset: Any = None) -> Iterator[None]:
    """Put back the global states of Python, NumPy and torch, and the dataset's own generators."""
    owners = [random, np.random, *_generators_in(dataset, _DEPTH, set())]
    if torch := sys.modules.get("torch"):
        owners.append(torch.default_generator)
        for gpus in (getattr(torch, kind) for kind in ("cuda", "xpu") if hasattr(torch, kind)):
            # This is false in a forked worker too. Asking a device that is not in use starts it.
            if hasattr(gpus, "default_generators") and gpus.is_initialized():
                owners += gpus.default_generators
    restorers = [*map(_restorer, owners)]
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def _restorer(owner: Any) -> Callable[[], Any]:
    if isinstance(owner, np.random.Generator):
        state = owner.bit_generator.state
        return lambda: setattr(owner.bit_generator, "state", state)
    if hasattr(owner, "getstate"):
        state = owner.getstate()
        return lambda: owner.setstate(state)
    state = owner.get_state()
    return lambda: owner.set_state(state)


def _is_generator(value: Any) -> bool:
    kinds: list[type] = [random.Random, np.random.Generator, np.random.RandomState]
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
    return isinstance(value, tuple(kinds)) and not isinstance(value, random.SystemRandom)


def _generators_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if _is_generator(value):
        yield value
    elif depth and id(value) not in seen and not isinstance(value, (type, type(sys))):
        seen.add(id(value))
        parts = (
            value if isinstance(value, (list, tuple)) else getattr(value, "__dict__", {}).values()
        )
        for part in (
            parts if len(parts) <= _LONGEST_LIST or not isinstance(value, (list, tuple)) else ()
        ):
            yield from _generators_in(part, depth - 1, seen)
