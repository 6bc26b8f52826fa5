"""The import paths that the drop-ins were released under. Their code is in `integrations`."""

from ..support import imported_late

__getattr__ = imported_late(__name__, modules="fairchem graphnet metatrain")
