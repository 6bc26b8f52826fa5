"""Use optional libraries, such as torch or h5py, without importing them before they are needed."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ._errors import PlanError


def need(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import and return `module`, or raise a `PlanError` that says how to install it.

    Args:
        purpose: what needs it, to begin the message, such as "Reading HDF5".
        extra: the extra of evenbatch that installs it. None if that has the library's name, and ""
            if there is none.
    """
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        named = "" if extra == "" else f" (evenbatch's extra {extra or library!r})"
        if isinstance(error, ModuleNotFoundError):
            fix = f"Install it with: pip install {library}"
        else:
            fix = f"It is installed, so install another version of {library} or of what it needs."
        raise PlanError(
            f"{purpose} needs {library}{named}, which could not be imported: {error}. {fix}"
        ) from error


def is_tensor(value: object) -> bool:
    """Return whether `value` is a tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def imported_late(package: str, modules: str = "", **homes: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package`, which imports each name at its first use.

    Args:
        modules: the names of its public submodules, with spaces between them.
        homes: for each other name, the submodule that defines it, as in `prepare="_prepare"`.
    """

    def attribute(name: str) -> Any:
        if name in modules.split():
            return importlib.import_module(f".{name}", package)
        if name in homes:
            return getattr(importlib.import_module(f".{homes[name]}", package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute
