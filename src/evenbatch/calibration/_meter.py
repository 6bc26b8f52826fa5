"""Run a training step on one batch, and read its time and its peak memory.

`_calibrate` chooses the batches. `state` is the user's list of the model and the optimiser.
"""

import contextlib
import gc
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..support import PlanError, gathered, is_out_of_memory

_TIMINGS = 3  # of each batch, of which the fastest counts
_NO_LOG = "6"  # above every level of the profiler's messages


class Reading(NamedTuple):
    """A step's peak memory in bytes, and its time, which is 0 if it was not timed."""

    memory: int
    seconds: float


class Meter:
    """Measures batches. With several ranks, all run the same ones, and the worst reading counts.

    Args:
        load: reads the samples at some indices, and returns a function that collates them anew.
        advance: moves a progress bar on.

    Attributes:
        probes: how many batches have been read.
        out_of_memory: how many of those ran out of memory.
    """

    def __init__(
        self,
        step: Callable[[Any], Any],
        load: Callable[[Sequence[int]], Callable[[], Any]],
        state: Sequence[Any],
        device: torch.device,
        group: Any,
        advance: Callable[[int], Any] = lambda _: None,
    ) -> None:
        self._step, self._load, self._state = step, load, state
        self._device, self._group, self._advance = device, group, advance
        self._allocator = allocator_of(device)
        self.probes = self.out_of_memory = 0
        self._keeps_gradients = False  # the step zeroes them in place, so they are always there

    def read(self, indices: Sequence[int], timed: bool = True) -> Reading | None:
        """Measure a step on these samples. Return None if any rank runs out of memory."""
        make_batch = self._load(indices)
        reading = None
        try:
            memory = self._peak_memory(make_batch)
            repeats = _TIMINGS if timed else 0
            times = [self._timed_step(make_batch()) for _ in range(repeats)]
            reading = Reading(memory, min(times, default=0.0))
        except Exception as error:
            if not is_out_of_memory(error, or_may_be=len(indices) > 1):
                raise
        if reading is None:  # the error's frames, which held the tensors, are gone by now
            self.free_memory()
        readings = gathered(reading, self._group)
        self.probes += 1
        self._advance(1)
        if None in readings:
            self.out_of_memory += 1
            return None
        memories, seconds = zip(*filter(None, readings), strict=True)
        return Reading(max(memories), max(seconds))

    def free_memory(self) -> None:
        """Hand the allocator's spare blocks back to the device. NCCL, for one, cannot use them."""
        gc.collect()
        if self._allocator:
            self._allocator.empty_cache()

    def _peak_memory(self, make_batch: Callable[[], Any]) -> int:
        """Run one step, and return the most bytes that torch held at once, with the model's."""
        parameters = parameters_of(self._state)
        if not self._keeps_gradients:  # the last probe's would count towards this peak
            for parameter in parameters:
                parameter.grad = None
        if self._allocator:
            self._allocator.reset_peak_memory_stats(self._device)
            self._timed_step(make_batch())
            return int(self._allocator.max_memory_allocated(self._device))
        # The CPU allocator keeps no totals, but reports each allocation to the profiler.
        bytes_before = _bytes_in(
            [[item.state_dict() for item in self._state], [p.grad for p in parameters]], seen=set()
        )
        with _profiler_silenced(), torch.autograd.profiler.profile(profile_memory=True) as profile:  # type: ignore[no-untyped-call,unused-ignore]
            self._step(make_batch())
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=_start_of)]
        return bytes_before + int(np.cumsum([0, *changes]).max())

    def _timed_step(self, batch: Any) -> float:
        """Run one step and return its seconds. Also note whether it keeps the gradient tensors."""
        old_gradients = [
            weakref.ref(p.grad) for p in parameters_of(self._state) if p.grad is not None
        ]
        start = self._now()
        self._step(batch)
        seconds = self._now() - start
        self._keeps_gradients |= any(gradient() is not None for gradient in old_gradients)
        return seconds

    def _now(self) -> float:
        """Wait for the device to finish its work, and return the time."""
        if self._allocator:
            self._allocator.synchronize(self._device)
        return time.perf_counter()


def allocator_of(device: torch.device) -> Any:
    """Return the module of torch that counts a device's memory, or None for the CPU."""
    if device.type == "cpu":
        return None
    # `torch.accelerator` counts from torch 2.9 on, and only for the one kind that it was built for.
    allocator: Any = getattr(torch, "accelerator", None)
    accelerator = None
    if hasattr(allocator, "max_memory_allocated"):
        accelerator = allocator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        allocator = getattr(torch, device.type, None)
    with contextlib.suppress(AttributeError, RuntimeError):
        if allocator.max_memory_allocated(device):  # with the model there, 0 means no counting
            return allocator
    raise PlanError(
        f"torch keeps no count of peak memory on {device.type}, so a memory limit cannot be "
        "measured there. Give max_total in its place, or calibrate with the model on the CPU."
    )


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `device` is the current one, so that no other GPU is started."""
    choose = getattr(getattr(torch, device.type, None), "device", None)  # as `torch.cuda.device`
    return choose(device) if choose and device.type != "cpu" else contextlib.nullcontext()


def _start_of(event: Any) -> Any:
    """Return when an event of the profiler began, to sort by."""
    return event.start_ns() if hasattr(event, "start_ns") else event.start_us()  # before torch 2.4


@contextlib.contextmanager
def _profiler_silenced() -> Iterator[None]:
    """Keep torch's profiler from printing a line at each start and stop.

    Its library, Kineto, reads the variable when it first starts. A user's own value is kept.
    """
    was_set = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", _NO_LOG)
    try:
        yield
    finally:
        if not was_set:
            del os.environ["KINETO_LOG_LEVEL"]


def gradient_bytes(state: Sequence[Any]) -> int:
    """Return the bytes that one copy of all gradients takes."""
    return sum(p.numel() * p.element_size() for p in parameters_of(state) if p.requires_grad)


def parameters_of(state: Sequence[Any]) -> list[torch.Tensor]:
    """Return the parameters of the modules and then of the optimisers in `state`, each once."""
    parameters: list[torch.Tensor] = []
    for item in state:
        if isinstance(item, torch.nn.Module):
            parameters.extend(item.parameters())
    for item in state:
        for group in getattr(item, "param_groups", ()):
            parameters.extend(group["params"])
    return list({id(parameter): parameter for parameter in parameters}.values())


def _bytes_in(value: Any, seen: set[int]) -> int:
    """Return the bytes of the tensors in nested dicts and lists.

    Args:
        seen: the addresses of tensors that are counted already, so that tied weights count once.
    """
    if isinstance(value, torch.Tensor):
        if value.data_ptr() in seen:
            return 0
        seen.add(value.data_ptr())
        return value.numel() * value.element_size()
    if isinstance(value, dict):
        return sum(_bytes_in(entry, seen) for entry in value.values())
    if isinstance(value, list):
        return sum(_bytes_in(entry, seen) for entry in value)
    return 0
