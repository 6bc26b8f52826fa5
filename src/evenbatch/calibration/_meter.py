"""Run a training step, and read its peak memory from torch's allocator."""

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

_TIMINGS = 3
_NO_LOG = "6"  # above every level of the profiler's messages


class Reading(NamedTuple):
    memory: int
    seconds: float


class Meter:
    """Measures batches. With several ranks, all run the same ones, and the worst reading counts."""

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
        """None if the batch ran out of memory."""
        collated = self._load(indices)
        mine = None
        try:
            memory = self._peak(collated)
            times = [self._time(collated()) for _ in range(_TIMINGS * timed)]
            mine = Reading(memory, min(times, default=0.0))
        except Exception as error:
            if not is_out_of_memory(error, or_may_be=len(indices) > 1):
                raise
        if mine is None:  # the error's frames, which held the tensors, are gone by now
            self.free_memory()
        readings = gathered(mine, self._group)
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

    def _peak(self, collated: Callable[[], Any]) -> int:
        parameters = parameters_of(self._state)
        for parameter in parameters if not self._keeps_gradients else ():
            parameter.grad = None
        if self._allocator:
            self._allocator.reset_peak_memory_stats(self._device)
            self._time(collated())
            return int(self._allocator.max_memory_allocated(self._device))
        # The CPU allocator keeps no totals, but reports each allocation to the profiler.
        held = _bytes_in(
            [[item.state_dict() for item in self._state], [p.grad for p in parameters]]
        )
        with _profiler_silenced(), torch.autograd.profiler.profile(profile_memory=True) as profile:  # type: ignore[no-untyped-call,unused-ignore]
            self._step(collated())
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=_start_of)]
        return held + int(np.cumsum([0, *changes]).max())

    def _time(self, batch: Any) -> float:
        before = [weakref.ref(p.grad) for p in parameters_of(self._state) if p.grad is not None]
        start = self._clock()
        self._step(batch)
        seconds = self._clock() - start
        self._keeps_gradients |= any(gradient() is not None for gradient in before)
        return seconds

    def _clock(self) -> float:
        if self._allocator:
            self._allocator.synchronize(self._device)
        return time.perf_counter()


def allocator_of(device: torch.device) -> Any:
    """Return the module of torch that counts a device's memory, or None for the CPU."""
    if device.type == "cpu":
        return None
    # `torch.accelerator` counts from torch 2.9 on, and only for the one kind that it was built for.
    allocator: Any = getattr(torch, "accelerator", None)
    kind = hasattr(allocator, "max_memory_allocated") and allocator.current_accelerator()
    if not kind or kind.type != device.type:
        allocator = getattr(torch, device.type, None)
    with contextlib.suppress(AttributeError, RuntimeError):
        if allocator.max_memory_allocated(device):  # the model is there, so 0 is no count
            return allocator
    raise PlanError(
        f"torch keeps no count of peak memory on {device.type}, so a memory limit cannot be "
        "measured there. Give max_total in its place, or calibrate with the model on the CPU."
    )


def made_current(device: torch.device) -> Any:
    """Return a context in which `device` is the current one, so that no other GPU is started."""
    choose = getattr(getattr(torch, device.type, None), "device", None)
    return choose(device) if choose and device.type != "cpu" else contextlib.nullcontext()


def _start_of(event: Any) -> Any:
    return event.start_ns() if hasattr(event, "start_ns") else event.start_us()  # before torch 2.4


@contextlib.contextmanager
def _profiler_silenced() -> Iterator[None]:
    """Its library prints lines at each start and stop, unless this is set when it first starts."""
    given = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", _NO_LOG)
    try:
        yield
    finally:
        if not given:
            del os.environ["KINETO_LOG_LEVEL"]


def gradient_bytes(state: Sequence[Any]) -> int:
    return sum(p.numel() * p.element_size() for p in parameters_of(state) if p.requires_grad)


def parameters_of(state: Sequence[Any]) -> list[torch.Tensor]:
    found = [p for item in state if isinstance(item, torch.nn.Module) for p in item.parameters()]
    groups = (group for item in state for group in getattr(item, "param_groups", ()))
    return list({id(p): p for p in (*found, *(p for g in groups for p in g["params"]))}.values())


def _bytes_in(value: Any, seen: set[int] | None = None) -> int:
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        new = value.data_ptr() not in seen
        seen.add(value.data_ptr())
        return value.numel() * value.element_size() * new
    entries = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return sum(_bytes_in(entry, seen) for entry in entries)
