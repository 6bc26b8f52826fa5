"""Load samples without moving any random stream that training depends on.

Measuring and checking sizes runs the dataset's transforms, which may draw random numbers. A run
must go the same way whether or not its sizes had to be measured.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

_DEPTH = 5  # how deep to search attributes: enough for a Subset of a dataset's list of transforms
_LONGEST_LIST = 64  # longer ones hold samples, not transforms


@contextlib.contextmanager
def random_state_kept(dataset: Any = None) -> Iterator[None]:
    """Restore, after the block, the random states of Python, NumPy, torch and the dataset."""
    # The two modules hold the global generators, and have a generator's methods for its state.
    owners = [random, np.random, *_generators_in(dataset, _DEPTH, set())]
    if torch := sys.modules.get("torch"):
        owners.append(torch.default_generator)
        for kind in ("cuda", "xpu"):
            gpus: Any = getattr(torch, kind, None)
            # Asking for the state of a device that is not in use would start it. `is_initialized`
            # is false in a forked worker too.
            if hasattr(gpus, "default_generators") and gpus.is_initialized():
                owners += gpus.default_generators
    restorers = [_restorer(owner) for owner in owners]
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def _restorer(owner: Any) -> Callable[[], Any]:
    """Save a random generator's state now, and return a function that puts it back."""
    if isinstance(owner, np.random.Generator):
        state = owner.bit_generator.state
        return lambda: setattr(owner.bit_generator, "state", state)
    if hasattr(owner, "getstate"):  # Python's
        state = owner.getstate()
        return lambda: owner.setstate(state)
    state = owner.get_state()  # torch's, and NumPy's older kind
    return lambda: owner.set_state(state)


def _is_generator(value: Any) -> bool:
    """Return whether this is a random generator whose state can be saved."""
    kinds: list[type] = [random.Random, np.random.Generator, np.random.RandomState]
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
    return isinstance(value, tuple(kinds)) and not isinstance(value, random.SystemRandom)


def _generators_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Yield the random generators in an object's attributes and short lists, `depth` levels down.

    `seen` collects the ids of the objects that were searched, so that none is searched twice.
    """
    if _is_generator(value):
        yield value
        return
    if depth == 0 or id(value) in seen or isinstance(value, (type, ModuleType)):
        return
    seen.add(id(value))
    if not isinstance(value, (list, tuple)):
        parts = getattr(value, "__dict__", {}).values()
    elif len(value) <= _LONGEST_LIST:
        parts = value
    else:
        return
    for part in parts:
        yield from _generators_in(part, depth - 1, seen)
