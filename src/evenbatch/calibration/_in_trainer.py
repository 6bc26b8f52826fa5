"""Calibrate a model inside someone else's trainer, for integrations that take a memory limit."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from ..support import own_rank
from ._calibrate import calibrate_within
from ._result import Calibration

_FEWEST_TO_PROBE = 32  # samples. With fewer, the fit would see little but the model's own bytes.
_OPTIMISER_COPIES = 3  # of the parameters: Adam's two moments, and the maximum that AMSGrad keeps


def calibrate_model(
    model: Any,
    loss_of: Callable[[Any], Any],
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    memory_limit: int,
    trains: bool = True,
    **options: Any,
) -> Calibration:
    """Calibrate on a step of `loss_of(batch)` and, if the model `trains`, its backward pass.

    The trainer's optimiser may not exist yet, or may talk to other ranks. So it is not run, and
    room is left for its state. `options` are those of `calibrate`.
    """

    def step(batch: Any) -> None:
        loss = loss_of(batch)
        if trains:
            model.zero_grad()
            loss.backward()

    trained_bytes = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
    reserved = _OPTIMISER_COPIES * trained_bytes
    # A batch never has more than all of the data. Under a generous limit, probes would take long.
    options["most_samples"] = max(len(dataset), _FEWEST_TO_PROBE)
    calibration = calibrate_within(
        step, dataset, collate, memory_limit, state=model, reserved=reserved, **options
    )
    if own_rank() == 0:
        logging.getLogger("evenbatch").info(f"evenbatch: {calibration}")
    gradients = calibration.gradients if trains else 0
    return dataclasses.replace(calibration, gradients=gradients)
