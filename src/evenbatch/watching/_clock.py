"""Clocks for the `Stopwatch` and the `Recorder`, which never make the host wait for a device.

A **mark** is a point in time: a number on the host, or an event in a device's queue of work. Marks
are made while training runs, and turned into seconds later, once the device has passed them.
"""

import time
from typing import Any

import torch

Mark = Any
Span = tuple[Mark, Mark]  # a start and an end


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
    """An accelerator's clock. The host's would not do, since it runs ahead of the device.

    Args:
        backend: torch's module for the device, such as `torch.cuda`.
    """

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device

    def mark(self) -> Mark:
        """Queue an event, which takes the time when the device reaches it."""
        event = self._backend.Event(enable_timing=True)
        event.record(self._backend.current_stream(self._device))
        return event

    def has_passed(self, mark: Mark) -> bool:
        return bool(mark.query())

    def seconds(self, start: Mark, end: Mark) -> float:
        return float(start.elapsed_time(end)) / 1000  # from milliseconds


def clock_of(device: torch.device) -> Clock | None:
    """Return the clock that times work on a device, or None if torch has no events for it."""
    if device.type == "cpu":
        return Clock()
    backend = getattr(torch, device.type, None)
    if hasattr(backend, "Event") and hasattr(backend, "current_stream"):
        return DeviceClock(backend, device)
    return None
