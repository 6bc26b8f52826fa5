"""Measure a training step, and turn that into a cap and a cost."""

from typing import TYPE_CHECKING, Any

from ._result import (
    MEMORY,
    Calibration,
    as_calibration,
    calibrated_arguments,
    calibration_data,
    calibration_from,
)

if TYPE_CHECKING:
    from ._calibrate import calibrate

__all__ = [
    "MEMORY",
    "Calibration",
    "as_calibration",
    "calibrate",
    "calibrated_arguments",
    "calibration_data",
    "calibration_from",
]


def __getattr__(name: str) -> Any:
    """Only `calibrate` needs torch, so it is imported at its first use."""
    if name != "calibrate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._calibrate import calibrate

    return calibrate
