"""The `evenbatch` command: `_flags` parses its arguments, and `_commands` does the work."""

from ._flags import main

__all__ = ["main"]
