"""The parts of the sampler and the loader: ranks, the position, and checks of a run."""

from . import _lightning as lightning
from . import _spot_check as spot_check
from ._agreement import check_agreement
from ._arguments import plan_arguments
from ._batch_info import BatchInfo, infos_of_pass
from ._callers import lightning_trainer, locals_of_method, sharding_caller, stream_sharding_caller
from ._collated import PaddingWatch
from ._cursor import Cursor, Provenance
from ._position import EpochUse, Phase, Position
from ._predictions import Predictions
from ._ranks import Ranks

__all__ = [
    "BatchInfo",
    "Cursor",
    "EpochUse",
    "PaddingWatch",
    "Phase",
    "Position",
    "Predictions",
    "Provenance",
    "Ranks",
    "check_agreement",
    "infos_of_pass",
    "lightning",
    "lightning_trainer",
    "locals_of_method",
    "plan_arguments",
    "sharding_caller",
    "spot_check",
    "stream_sharding_caller",
]
