"""Put back all that calibration's training steps have changed.

`calibrate` runs its probes inside `preserved`. Throughout, `state` is the user's argument to
`calibrate`: a list of the model, the optimiser, and whatever else the step changes.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..sizes import random_state_kept
from ..support import PlanError, modes_kept
from ._meter import parameters_of

_SAMPLED_ENTRIES = 64  # of each frozen weight are kept, to see whether it has changed


@contextlib.contextmanager
def preserved(state: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Put back weights, buffers, gradients, every `state_dict` and the random states.

    A model's frozen weights, which under LoRA are nearly all, are not copied. If they change all
    the same, that raises `PlanError`.
    """
    modules = [item for item in state if isinstance(item, torch.nn.Module)]
    others = [item for item in state if not isinstance(item, torch.nn.Module)]
    changing, frozen = _changing_and_frozen(state, modules)
    fingerprints = [_fingerprint_of(parameter) for parameter in frozen]
    # Copies wait on the host, so that they do not count towards a GPU's peak.
    state_dicts = _copied([item.state_dict() for item in others])
    values = _copied(changing)
    gradients = _copied([parameter.grad for parameter in changing])
    submodules = [submodule for module in modules for submodule in module.modules()]
    buffers = [
        (owner, name, buffer, _copied(buffer))
        for owner in submodules
        for name, buffer in owner.named_buffers(recurse=False)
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
            for owner, name, buffer, value in buffers:
                buffer.copy_(value)
                setattr(owner, name, buffer)  # the step may have put another tensor in its place
        for item, state_dict in zip(others, state_dicts, strict=True):
            item.load_state_dict(state_dict)
    if fingerprints != [_fingerprint_of(parameter) for parameter in frozen]:
        raise PlanError(
            "Calibration's steps have changed frozen weights, of which it keeps no copy, so load "
            "the model again. To have them put back, list the module that holds them in "
            "calibrate's state too, as in state=[model, model.teacher, optimiser]. In a trainer, "
            "give a cap in place of the memory limit."
        )


def _changing_and_frozen(
    state: Sequence[Any], modules: list[torch.nn.Module]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Split the parameters in `state` into those that a step may change, and the frozen rest.

    Only the first are copied and put back.

    Args:
        modules: the entries of `state` that are modules.
    """
    # A step may also write to weights that are not trained, such as a teacher's moving average.
    # The user tells us so by giving that module an entry of its own, as in
    # `state=[model, model.teacher, optimiser]`. If `state` has only one module, that is the model.
    written_by_step: set[int] = set()
    if len(modules) > 1:
        untrained = [m for m in modules if not any(p.requires_grad for p in m.parameters())]
        written_by_step = {id(parameter) for parameter in parameters_of(untrained)}
    changing: list[torch.Tensor] = []
    frozen: list[torch.Tensor] = []
    for parameter in parameters_of(state):
        # A weight that was frozen after some training may still have its last gradient. Optimisers
        # update every weight that has one, and the probes clear it, so both must be put back.
        has_gradient = parameter.grad is not None
        if parameter.requires_grad or has_gradient or id(parameter) in written_by_step:
            changing.append(parameter)
        else:
            frozen.append(parameter)
    return changing, frozen


def _fingerprint_of(parameter: torch.Tensor) -> tuple[int, bytes]:
    """Return a cheap value that differs once a weight has been written to.

    It is torch's count of the writes, and a few of the entries. Both are needed: the count misses
    a write through `.data`, and the entries miss a write to a small part.
    """
    # torch keeps no such count for a tensor that was made in inference mode.
    writes = 0 if parameter.is_inference() else parameter._version  # noqa: SLF001
    values = parameter.detach()
    if type(values) is not torch.Tensor or values.is_sparse:  # a quantised one may have no view
        return writes, b""
    entries = values.flatten()[:: values.numel() // _SAMPLED_ENTRIES + 1]
    on_host = torch.empty(len(entries), dtype=entries.dtype, device="cpu").copy_(entries)
    return writes, bytes(on_host.view(torch.uint8).tolist())


def _copied(value: Any) -> Any:
    """Return a deep copy, with tensors on the CPU, also those inside dicts and lists."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) is dict:
        return {key: _copied(entry) for key, entry in value.items()}
    if type(value) is list:
        return [_copied(entry) for entry in value]
    return copy.deepcopy(value)
