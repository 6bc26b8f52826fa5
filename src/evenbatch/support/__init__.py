"""What every other folder needs: the error, stored files, optional imports and collectives."""

from . import _stored as stored
from . import _writing as writing
from ._checksums import mapping_of, verify
from ._distributed import gathered, is_started, own_rank, world_size
from ._errors import PlanError
from ._extras import is_tensor, need
from ._hooks import check_trainer, replaced
from ._versions import VERSION, check_version
from ._words import CAP_DECIDES, count_of

__all__ = [
    "CAP_DECIDES",
    "VERSION",
    "PlanError",
    "check_trainer",
    "check_version",
    "count_of",
    "gathered",
    "is_started",
    "is_tensor",
    "mapping_of",
    "need",
    "own_rank",
    "replaced",
    "stored",
    "verify",
    "world_size",
    "writing",
]
