"""What lies between a plan and a training loop, and knows no framework.

`_cursor` is a sampler's position. `_source` says what a source of batches is, and `_planned` is the
one that follows a plan. `_host` stands for the framework that drives the loop, and `_steps` groups
batches into optimiser steps. `_counts` gives each batch its share of a step. `_predictions`
collects outputs, which `_cutting` cuts by sample. The other modules check a run at its start.
"""

from . import _spot_check as spot_check
from ._agreement import check_agreement, refuse_differences
from ._arguments import (
    MEASURING,
    SAMPLER_OPTIONS,
    DatasetSizes,
    plan_arguments,
    refuse_unknown_options,
)
from ._batch_info import BatchInfo, Coverage, coverage_of, step_with_details
from ._collated import PaddingWatch, padding_advice
from ._counts import shares_of_step
from ._cursor import Cursor, Provenance
from ._host import Host, IfHostExpects, find_host
from ._loaders import loader_for_a_look, loader_like
from ._noticeboard import PassCheck, Seat, announce_loader
from ._planned import PlannedSource, infos_of_pass
from ._position import EpochUse, Phase, Position
from ._ranks import Ranks
from ._source import Place, Source
from ._steps import HoldBack, Step, in_steps

__all__ = [
    "MEASURING",
    "SAMPLER_OPTIONS",
    "BatchInfo",
    "Coverage",
    "Cursor",
    "DatasetSizes",
    "EpochUse",
    "HoldBack",
    "Host",
    "IfHostExpects",
    "PaddingWatch",
    "PassCheck",
    "Phase",
    "Place",
    "PlannedSource",
    "Position",
    "Provenance",
    "Ranks",
    "Seat",
    "Source",
    "Step",
    "announce_loader",
    "check_agreement",
    "coverage_of",
    "find_host",
    "in_steps",
    "infos_of_pass",
    "loader_for_a_look",
    "loader_like",
    "padding_advice",
    "plan_arguments",
    "refuse_differences",
    "refuse_unknown_options",
    "shares_of_step",
    "spot_check",
    "step_with_details",
]
