"""Find the user's own code that a dataset or a measure can reach, for the key of a cached scan.

Python resolves `self.encode` or `helpers.encode` only when it runs. So this goes by names: once
some reached function uses the name "encode", the attribute of that name in every reached class and
module of the user's is reached too. That may include a little too much, and never too little,
short of `eval`.
"""

import contextlib
import dis
import functools
import importlib.metadata
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

# Special methods run without being named. These few never decide what a sample is.
_NOT_FOR_LOADING = {"__init__", "__new__", "__del__", "__repr__", "__str__", "__init_subclass__"}
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


class OwnCode:
    """Collects names and their possible holders, and gives each attribute that they meet once."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._holders: dict[Any, set[str]] = {}  # each with its attributes that were given

    def add_function(self, function: types.FunctionType) -> None:
        """Note the names that a function uses, and the modules that it imports."""
        self._names.update(names_in(function.__code__), _texts_in(function.__code__))
        if is_own(function.__module__):
            for module in _imported_by(function):
                self.add_holder(module)

    def add_holder(self, value: Any) -> None:
        """Note a module, or a class and its bases, as far as they are the user's."""
        if isinstance(value, types.ModuleType) and is_own(value.__name__):
            self._holders.setdefault(value, set())
        for base in value.__mro__ if isinstance(value, type) else ():
            if is_own(base.__module__):
                self._holders.setdefault(base, set())

    def newly_reached(self) -> list[tuple[str, Any]]:
        """The attributes, with their names, that are reached and were not given before."""
        reached = []
        for holder, given in self._holders.items():
            for name, value in sorted(vars(holder).items()):
                if name not in given and self._is_reached(holder, name, value):
                    given.add(name)
                    reached.append((name, value))
        return reached

    def _is_reached(self, holder: Any, name: str, value: Any) -> bool:
        is_class = isinstance(holder, type)
        if name.startswith("__") and name.endswith("__"):
            is_method = is_class and isinstance(value, types.FunctionType)
            # A class that is called while a sample loads is built then.
            return is_method and (name not in _NOT_FOR_LOADING or holder.__name__ in self._names)
        if name in self._names:
            return True
        # torch calls `forward`, and `getattr(self, f"encode_{kind}")` may name any method.
        return is_class and (name == "forward" or ("getattr" in self._names and callable(value)))


def names_in(code: types.CodeType) -> list[str]:
    """The globals, attributes and imports that code uses, its inner functions included."""
    inner = [part for part in code.co_consts if isinstance(part, types.CodeType)]
    return list(dict.fromkeys([*code.co_names, *(n for part in inner for n in names_in(part))]))


def _imported_by(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """The user's modules that a function imports when it runs, which may not have happened yet."""
    package = function.__globals__.get("__package__")
    for instruction in dis.get_instructions(function):
        if instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            for name in (instruction.argval, f"{package}.{instruction.argval}"):
                with contextlib.suppress(Exception):  # it is no module, or the scan will say why
                    if is_own(name.partition(".")[0]):
                        yield importlib.import_module(name)


def _texts_in(code: types.CodeType) -> list[str]:
    return [part for part in code.co_consts if isinstance(part, str)]


@functools.cache
def is_own(module_name: str | None) -> bool:
    """Whether a module is the user's: not Python's, no library's, and not this package's."""
    package = (module_name or "").partition(".")[0]
    if package == "evenbatch":
        return False
    path = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if package and package not in sys.modules:
        path = getattr(importlib.util.find_spec(package), "origin", None)
    if path is None:  # a notebook, or code that was executed from a text
        return package not in sys.stdlib_module_names
    if any(folder in path for folder in _LIBRARY_FOLDERS):
        return _is_installed_from_source(package)
    return not path.startswith(sysconfig.get_path("stdlib"))


@functools.cache
def _is_installed_from_source(package: str) -> bool:
    """Whether pip installed it from a folder or a repository, which it notes as PEP 610 says."""
    try:
        origin = importlib.metadata.distribution(package).read_text("direct_url.json") or ""
    except importlib.metadata.PackageNotFoundError:
        return False
    return "dir_info" in origin or "vcs_info" in origin
