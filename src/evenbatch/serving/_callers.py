"""Find the framework that is calling. It gives no other sign, and could lose data in silence.

Callers are known by what they are or hold, and never by a class's name, so a subclass or a renamed
class is treated as its parent is.
"""

import sys
from collections.abc import Iterator
from typing import Any

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def sharding_caller() -> Any:
    """n, if a caller keeps only every n-th batch of a batch sampler, as Accelerate's does."""
    for held in map(_attributes, _callers()):
        if "batch_sampler" in held and "process_index" in held and held.get("num_processes", 1) > 1:
            return held["num_processes"]
    return None


def stream_sharding_caller() -> bool:
    """Whether a caller deals out what an iterable gives, as Accelerate's loaders do."""
    return any(
        "slice_fn" in held or ("dataset" in held and held.get("num_processes", 1) > 1)
        for held in map(_attributes, _callers())
    )


def lightning_trainer() -> Any:
    """Lightning's `Trainer`, if one of its methods is running."""
    kinds = tuple(filter(None, (getattr(sys.modules.get(n), "Trainer", None) for n in _LIGHTNINGS)))
    return (
        next((caller for caller in _callers() if isinstance(caller, kinds)), None)
        if kinds
        else None
    )


def locals_of_method(kind: type) -> dict[str, Any]:
    """The variables of the nearest running method of an object of this kind, if there is one."""
    return next((dict(own) for own in _methods() if isinstance(own.get("self"), kind)), {})


def _callers() -> Iterator[Any]:
    """The objects whose methods are on the stack, the nearest first."""
    return (own.get("self") for own in _methods())


def _methods() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            yield frame.f_locals
        frame = frame.f_back


def _attributes(value: Any) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes
