"""Optional libraries."""

import importlib
import sys
from typing import Any

from ._errors import PlanError


def need(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import `module`, or say how to install it."""
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        named = "" if extra == "" else f" (evenbatch's extra {extra or library!r})"
        raise PlanError(
            f"{purpose} needs {library}{named}, which could not be imported: {error}. "
            f"Install it with: pip install {library}"
        ) from error


def is_tensor(value: object) -> bool:
    """Without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
