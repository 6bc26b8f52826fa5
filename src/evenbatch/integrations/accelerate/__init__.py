"""Hugging Face Accelerate.

`_prepare` prepares a loader, `_skipping` skips its first batches, and `_host` refuses one that
Accelerate itself has prepared.
"""

from typing import TYPE_CHECKING

from ...support import imported_late

if TYPE_CHECKING:
    from ._prepare import prepare

__all__ = ["prepare"]

# Importing it checks Accelerate's version, which finding the host must not do.
__getattr__ = imported_late(__name__, prepare="_prepare")
