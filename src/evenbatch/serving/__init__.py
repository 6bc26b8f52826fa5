"""What lies between a plan and a training loop, and knows no framework.

The public sampler and loader are thin shells around this package. In the order of use:

- `_arguments` turns a sampler's arguments into those of its plan, and `_ranks` finds the ranks.
- `_cursor` is all that a sampler remembers. Its place in the epoch is a `_position`.
- `_source` says what a `WeightedLoader` draws from, and `_planned` is the source that follows a
  plan. It gives each batch a `_batch_info`, and uses `_loaders` to copy a DataLoader.
- `_host` stands for the framework that drives the loop.
- `_steps` groups batches into optimiser steps, and `_counts` gives each its share of its step.

The rest are checks: of the sizes (`_spot_check`), the padding (`_collated`), fillers without
weights (`_unweighted`), and that the ranks agree (`_agreement`, `_noticeboard`).

Three words recur. A *pass* is one iteration over a sampler or loader: a whole epoch, or its rest
after a resume. A *look* is a pass that only inspects data, such as `next(iter(loader))`, and must
not move the position. A *filler* is a batch of weight 0 that keeps the ranks in step.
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
from ._open_passes import OpenPasses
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
    "OpenPasses",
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
