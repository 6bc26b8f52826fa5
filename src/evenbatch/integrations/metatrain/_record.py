"""What a checkpoint of metatrain keeps of its plan, so that a restart has the same batches.

The trainers store their `hypers` whole, and never read them back. So the record is one more entry.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...calibration import Calibration, calibration_data, calibration_from
from ...support import PlanError

_ENTRY = "evenbatch"  # the record's key in `hypers`
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The choices that a run made when it began.

    Attributes:
        size: what ranks are balanced on: "atoms", "edges" or "neighbors".
        algorithm: the version of the planner that makes its batches.
        batch_cost: what one more batch costs on the device that it began on, counted in the pairs
            of an atom and a neighbour that a padding model such as PET computes.
        is_unrecorded: the run began without a record, so it keeps the choices of evenbatch 0.3.
        calibration: the model's measured memory and time, if the run has had a memory limit.
    """

    size: str
    algorithm: int
    batch_cost: int = 0
    is_unrecorded: bool = False
    calibration: Calibration | None = None

    def store_in(self, trainer: Any) -> None:
        """Put the record into each checkpoint that the trainer saves from now on."""
        data = {"version": _VERSION, **vars(self)}
        if self.calibration is not None:
            data["calibration"] = calibration_data(self.calibration)
        # A copy, since metatrain writes the original into the options for a restart.
        trainer.hypers = {**trainer.hypers, _ENTRY: data}

    @classmethod
    def in_checkpoint(cls, checkpoint: Mapping[str, Any]) -> "RunRecord | None":
        """Return the record of a loaded checkpoint, if it has one."""
        hypers = checkpoint.get("train_hypers") or {}
        fields = dict(hypers.get(_ENTRY, {}))
        if not fields:
            return None
        version = fields.pop("version")
        if version > _VERSION:
            raise PlanError(
                f"The checkpoint's plan has the newer format {version}. Upgrade evenbatch."
            )
        if stored := fields["calibration"]:
            fields["calibration"] = calibration_from(stored, "The checkpoint's calibration")
        return cls(**fields)
