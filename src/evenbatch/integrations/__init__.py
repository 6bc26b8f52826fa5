"""Helpers for training frameworks, one module each."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Import a module at its first use, since each needs its own framework."""
    if name not in ("accelerate", "lhotse", "lightning", "mace", "nequip", "transformers", "trl"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)
