"""Measure a training step, and turn that into a cap and a cost."""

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
