"""What every other folder needs: the error, stored files, optional imports and collectives."""

from . import _stored as stored
from . import _writing as writing
from ._checksums import mapping_of, verify
from ._distributed import gathered, is_started, own_rank, world_size
from ._errors import PlanError
from ._extras import is_tensor, need
from ._versions import check_version
from ._words import count_of

__all__ = [
    "PlanError",
    "check_version",
    "count_of",
    "gathered",
    "is_started",
    "is_tensor",
    "mapping_of",
    "need",
    "own_rank",
    "stored",
    "verify",
    "world_size",
    "writing",
]
