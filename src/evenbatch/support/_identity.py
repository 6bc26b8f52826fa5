"""Tell a library's classes and functions from a user's, by where they are defined.

A name proves nothing: users copy a library's class, change it, and keep its name.
"""

import functools
import sys
import types
from typing import Any


def is_a(value: Any, module: str, name: str) -> bool:
    """Return whether `value` is an instance of the class `module.name`, without importing it."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def is_exactly(value: Any, module: str, name: str) -> bool:
    """Return whether the type of `value` is the class `module.name`, and no subclass of it."""
    return type(value) is getattr(sys.modules.get(module), name, None)


def package_of(kind: type) -> str | None:
    """Return the top-level package that defines a class, such as "torch".

    Return None if the module that the class names does not hold it, as for one made in a function.
    """
    is_held = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return kind.__module__.partition(".")[0] if is_held else None


def packages_behind(function: Any) -> set[str]:
    """Return the packages that define a function and each of the wrappers around it."""
    packages: set[str] = set()
    while function is not None:
        if isinstance(function, types.MethodType):
            function = function.__func__
            continue
        if isinstance(function, functools.partial):
            packages |= packages_behind(function.func)
        elif isinstance(function, types.FunctionType):
            # `functools.wraps` copies `__module__`, but a function's globals stay its own.
            packages.add(function.__globals__.get("__name__", "").partition(".")[0])
        else:
            packages.add(type(function).__module__.partition(".")[0])
        function = getattr(function, "__wrapped__", None)
    return packages
