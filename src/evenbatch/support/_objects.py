"""Look into other libraries' objects and patch them, where they have no interface for that."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_MOST_PARTS = 64  # of a list or dict. A longer one holds data, and no wrapped object.
_MISSING = object()


def running_methods(*modules: str) -> Iterator[Mapping[str, Any]]:
    """Yield the local variables of each running method of these modules or packages, nearest first.

    Other frames are left alone: once its variables are read, a frame holds on to them, and the
    user's `del model` would free nothing.
    """
    prefixes = tuple(f"{module}." for module in modules)
    frame: Any = sys._getframe(1)
    while frame is not None:
        is_method = frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self"
        if is_method and f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            yield frame.f_locals
        frame = frame.f_back


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running its `__getattr__`."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def held_by(value: Any, depth: int) -> Iterator[Any]:
    """Yield `value`, and all that it holds in attributes, lists and dicts, `depth` levels down."""
    yield value
    parts = attributes_of(value).values()
    if type(value) in (list, tuple, dict):
        parts = value.values() if isinstance(value, dict) else value
    if depth and len(parts) <= _MOST_PARTS:
        for part in parts:
            yield from held_by(part, depth - 1)


def replaced(owner: Any, **values: Any) -> contextlib.ExitStack:
    """Set attributes on an object, a class or a module at once. Closing the result undoes that.

    So it also serves as `with replaced(owner, name=value):`.
    """
    attributes = vars(owner)
    before = {name: attributes.get(name, _MISSING) for name in values}
    _assign(owner, values)
    undo = contextlib.ExitStack()
    undo.callback(_assign, owner, before)
    return undo


def _assign(owner: Any, values: Mapping[str, Any]) -> None:
    """Set these attributes on `owner`, and remove those whose value is `_MISSING`."""
    for name, value in values.items():
        if isinstance(owner, type):
            if value is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
        # In its own dict, since `Module.__setattr__` would register a value as a submodule.
        elif value is _MISSING:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value
