"""Marks in time, on the host or in a device's queue of work. Making one never waits."""

import time
from typing import Any

import torch

Mark = Any
Span = tuple[Mark, Mark]


class Clock:
    """The host's clock, for a model on the CPU."""

    mark: Any = staticmethod(time.perf_counter)

    def has_passed(self, mark: Mark) -> bool:
        """Return whether all work before the mark is done, so that it can be read."""
        return True

    def seconds(self, start: Mark, end: Mark) -> float:
        """Return the time between two marks that have passed."""
        return float(end - start)


class DeviceClock(Clock):
    """Events in an accelerator's stream, since the host runs ahead of the device."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device

    def mark(self) -> Mark:
        event = self._backend.Event(enable_timing=True)
        event.record(self._backend.current_stream(self._device))
        return event

    def has_passed(self, mark: Mark) -> bool:
        return bool(mark.query())

    def seconds(self, start: Mark, end: Mark) -> float:
        return float(start.elapsed_time(end)) / 1000


def clock_of(device: torch.device) -> Clock | None:
    """Return the clock that times work on a device, or None if torch has no events for it."""
    if device.type == "cpu":
        return Clock()
    backend = getattr(torch, device.type, None)
    if hasattr(backend, "Event") and hasattr(backend, "current_stream"):
        return DeviceClock(backend, device)
    return None
