"""What every other folder needs: the error, stored files, optional imports and collectives."""

from . import _stored as stored
from . import _writing as writing
from ._checksums import mapping_of, verify
from ._distributed import gathered, is_started, own_rank, world_size
from ._errors import PlanError
from ._extras import imported_late, is_tensor, need
from ._objects import attributes_of, held_by, replaced, running_methods
from ._versions import VERSION, check_version
from ._words import count_of

__all__ = [
    "VERSION",
    "PlanError",
    "attributes_of",
    "check_version",
    "count_of",
    "gathered",
    "held_by",
    "imported_late",
    "is_started",
    "is_tensor",
    "mapping_of",
    "need",
    "own_rank",
    "replaced",
    "running_methods",
    "stored",
    "verify",
    "world_size",
    "writing",
]
