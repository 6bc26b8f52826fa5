"""Optional libraries."""

import importlib
from typing import Any

from ._errors import PlanError


def need(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import `module`, or say how to install it."""
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PlanError(
            f"{purpose} needs {library} (evenbatch's extra {extra or library!r}), which could not "
            f"be imported: {error}. Install it with: pip install {library}"
        ) from error
