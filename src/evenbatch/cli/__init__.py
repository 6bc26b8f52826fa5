"""The `evenbatch` command."""

from ._flags import main

__all__ = ["main"]
