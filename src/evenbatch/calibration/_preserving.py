"""Put back all that the probes' training steps have changed."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..sizes import random_state_kept
from ..support import PlanError, modes_kept
from ._meter import parameters_of

_ENTRIES = 64  # of each frozen weight are kept, to see whether it has changed


@contextlib.contextmanager
def preserved(state: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Put back weights, buffers, gradients, every `state_dict` and the random states.

    A model's frozen weights, which under LoRA are nearly all, are not copied. If they change all
    the same, that raises `PlanError`.
    """
    modules = [item for item in state if isinstance(item, torch.nn.Module)]
    others = [item for item in state if not isinstance(item, torch.nn.Module)]
    changing, frozen = _changing_and_frozen(state, modules)
    marks = [_mark_of(parameter) for parameter in frozen]
    # Copies wait on the host, so that they do not count towards a GPU's peak.
    saved = _copied([item.state_dict() for item in others])
    values, gradients = _copied(changing), _copied([p.grad for p in changing])
    parts = [part for module in modules for part in module.modules()]
    buffers = [
        (part, name, b, _copied(b))
        for part in parts
        for name, b in part.named_buffers(recurse=False)
    ]
    try:
        devices = [] if device.type == "cpu" else [device]
        with (
            modes_kept(modules),
            random_state_kept(),
            torch.random.fork_rng(devices, device_type=device.type),
        ):
            yield
    finally:
        with torch.no_grad():
            for parameter, value, gradient in zip(changing, values, gradients, strict=True):
                parameter.copy_(value)
                parameter.grad = None if gradient is None else gradient.to(parameter.device)
            for part, name, buffer, value in buffers:
                setattr(part, name, buffer.copy_(value))
        for item, data in zip(others, saved, strict=True):
            item.load_state_dict(data)
    if marks != [_mark_of(parameter) for parameter in frozen]:
        raise PlanError(
            "Calibration's steps have changed frozen weights, of which it keeps no copy, so load "
            "the model again. To have them put back, list the module that holds them in "
            "calibrate's state too, as in state=[model, model.teacher, optimiser]. In a trainer, "
            "give a cap in place of the memory limit."
        )


def _changing_and_frozen(
    state: Sequence[Any], modules: list[torch.nn.Module]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the parameters that a step can change, and the others."""
    # A module that learns nothing is listed beside another because the step sets its weights, as it
    # does those of a moving average.
    untrained = [m for m in modules if not any(p.requires_grad for p in m.parameters())]
    set_by_step = {id(p) for p in parameters_of(untrained)} if len(modules) > 1 else set()
    changing: list[torch.Tensor] = []
    frozen: list[torch.Tensor] = []
    for p in parameters_of(state):
        can_change = p.requires_grad or p.grad is not None or id(p) in set_by_step
        (changing if can_change else frozen).append(p)
    return changing, frozen


def _mark_of(parameter: torch.Tensor) -> tuple[int, bytes]:
    """Return torch's count of the writes to a weight, and a few of its entries.

    The count misses a write through `.data`, and the entries miss a write to a small part.
    """
    writes = 0 if parameter.is_inference() else parameter._version  # noqa: SLF001
    values = parameter.detach()
    if type(values) is not torch.Tensor or values.is_sparse:  # a quantised one may have no view
        return writes, b""
    entries = values.flatten()[:: values.numel() // _ENTRIES + 1]
    on_host = torch.empty(len(entries), dtype=entries.dtype, device="cpu").copy_(entries)
    return writes, bytes(on_host.view(torch.uint8).tolist())


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) is dict:
        return {key: _copied(entry) for key, entry in value.items()}
    return [*map(_copied, value)] if type(value) is list else copy.deepcopy(value)
