"""Let pickles of earlier releases open, though the classes that they name have moved.

`pickle` imports a class's module by its stored name. For each module below, that gives a stand-in,
which looks each class up in its present place.
"""

import importlib
import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any

# For each module of evenbatch 0.3 or earlier: the present one, and its classes that have new names.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "compat": ("integrations", {}),
    "compat._base": ("integrations._drop_ins", {}),
    "compat.fairchem": ("integrations.fairchem", {}),
    "compat.graphnet": ("integrations.graphnet", {}),
    "compat.metatrain": ("integrations.metatrain", {}),
    "serving._cutting": ("inference._cutting", {}),
    "serving._predictions": ("inference._predictions", {"_Batch": "BatchOutputs"}),
    "streaming._comparing": ("_migrations._moved_modules", {"Job": "Unused"}),
    "streaming._source": ("streaming._reading", {"Source": "IterableSource"}),
    "streaming._turns": ("streaming._packing", {"Start": "BufferStart"}),
    "streaming._merging": ("streaming._position", {"Marks": "WorkerPositions"}),
    "streaming._state": (
        "streaming._position",
        {"Position": "StreamPosition", "Saved": "SavedPosition"},
    ),
    "streaming._ledger": (
        "streaming._shard_ledger",
        {
            "News": "ShardUpdates",
            "Use": "UsedSamples",
            "Opened": "OpenShard",
            "Leg": "EarlierProgress",
        },
    ),
}

# The private modules of evenbatch 0.1, whose classes are gone.
_GONE_FROM_PLANNING = (
    "arrays bounds bulk capped chunk_capped chunk_counted composed counted dealing drawing "
    "grouping listed merging options problem resuming samples streams"
)
_GONE = ["_course", "_errors", "_ranks", *(f"planning._{n}" for n in _GONE_FROM_PLANNING.split())]
_MOVED.update({module: ("_migrations._stand_ins", {}) for module in _GONE})

# For each module that is still there, its classes that have new names.
_RENAMED = {
    "evenbatch.loader": {"StreamLoader": "WeightedLoader"},
    "evenbatch.integrations.accelerate._prepare": {"_Pass": "_PassUnderWay"},
}


def finder_of_old_names(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for a module, which finds its classes under their earlier names."""

    def find_class(name: str) -> Any:
        if name not in _RENAMED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(sys.modules[module], _RENAMED[module][name])

    return find_class


class Unused:
    """Stands in for a named tuple that a pickle holds, and that nothing reads any more."""

    def __new__(cls, *_fields: Any) -> "Unused":
        return super().__new__(cls)


class _MovedModules:
    """Python's finder and loader of those stand-ins."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        """Offer a stand-in if `name` is a moved module. Python asks only if no real one exists."""
        package, _dot, inside = name.partition(".")
        if package != "evenbatch" or inside not in _MOVED:
            return None
        is_package = any(other.startswith(f"{inside}.") for other in _MOVED)
        return importlib.machinery.ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None  # which asks for an ordinary module

    def exec_module(self, module: types.ModuleType) -> None:
        """Give the stand-in a `__getattr__` that fetches each class from its present module."""
        present, renamed = _MOVED[module.__name__.partition(".")[2]]

        def find_class(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(importlib.import_module(f"evenbatch.{present}"), renamed.get(name, name))

        vars(module)["__getattr__"] = find_class


sys.meta_path.append(_MovedModules())
