"""Measure a training step, and turn that into a cap and a cost.

`_calibrate` chooses trial batches, called **probes**. `_meter` runs the user's step on each and
reads its peak memory and time, while `_preserving` keeps the model as it was. `_fit` fits those
readings to the sizes. The result is the `Calibration` of `_result`, which a sampler takes.
`_in_trainer` does all this for a model inside a trainer.
"""

from typing import TYPE_CHECKING

from ..support import imported_late
from ._fit import fit
from ._result import (
    MEMORY,
    Calibration,
    as_calibration,
    bytes_alone,
    calibrated_arguments,
    calibration_data,
    calibration_from,
    warn_of_bad_time_fit,
    with_limit,
)

if TYPE_CHECKING:
    from ._calibrate import calibrate
    from ._in_trainer import calibrate_model

__all__ = [
    "MEMORY",
    "Calibration",
    "as_calibration",
    "bytes_alone",
    "calibrate",
    "calibrate_model",
    "calibrated_arguments",
    "calibration_data",
    "calibration_from",
    "fit",
    "warn_of_bad_time_fit",
    "with_limit",
]


# Only these need torch.
__getattr__ = imported_late(__name__, calibrate="_calibrate", calibrate_model="_in_trainer")
