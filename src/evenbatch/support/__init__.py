"""What every other folder needs: the error, stored files, optional imports and exchanges."""

from . import _stored as stored
from . import _writing as writing
from ._bars import progress_bar
from ._checksums import mapping_of, verify
from ._contents import may_be_same_samples, varying_fields
from ._distributed import (
    address_of,
    innermost,
    is_started,
    job_store,
    members_of,
    own_rank,
    world_size,
)
from ._errors import PlanError, add_note
from ._extras import imported_late, is_tensor, need
from ._gathering import MissingRanksError, gathered
from ._identity import is_a, is_exactly, package_of, packages_behind
from ._iterating import check_samples, each_sample, holds_samples, is_table, never_rewound
from ._modes import modes_kept
from ._objects import attributes_of, held_by, replaced, running_methods
from ._out_of_memory import is_out_of_memory
from ._versions import OLDEST, VERSION, check_version, is_too_old
from ._words import count_of, some_ranks

__all__ = [
    "OLDEST",
    "VERSION",
    "MissingRanksError",
    "PlanError",
    "add_note",
    "address_of",
    "attributes_of",
    "check_samples",
    "check_version",
    "count_of",
    "each_sample",
    "gathered",
    "held_by",
    "holds_samples",
    "imported_late",
    "innermost",
    "is_a",
    "is_exactly",
    "is_out_of_memory",
    "is_started",
    "is_table",
    "is_tensor",
    "is_too_old",
    "job_store",
    "mapping_of",
    "may_be_same_samples",
    "members_of",
    "modes_kept",
    "need",
    "never_rewound",
    "own_rank",
    "package_of",
    "packages_behind",
    "progress_bar",
    "replaced",
    "running_methods",
    "some_ranks",
    "stored",
    "varying_fields",
    "verify",
    "world_size",
    "writing",
]
