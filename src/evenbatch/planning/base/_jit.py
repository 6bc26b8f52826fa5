"""Run kernels compiled or interpreted, with the same result.

A kernel is a plain function on flat integer arrays. Interpreted, it is handed memoryviews, whose
elements are Python integers: so nothing may overflow 63 bits but in `wrapping_product`.

Code that is compiled already is always used. Compiling takes seconds, so it happens only where it
pays: for a huge input, or for a large one once interpreting has cost about as much.
"""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from . import _compiler, _machine_code

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Compile after interpreting for as many seconds as compiling takes. That is never more than twice
# as slow as the best choice.
_PATIENCE = 5.0
# The seconds of plans with this many samples add up, over processes too. Those of smaller plans do
# not, so that a loop of them never waits.
_LARGE_INPUT = 4096
_NOTED_EVERY = 0.25  # seconds of interpreting, for later processes to see
_HUGE_INPUT = 4_000_000  # samples. This many repay the compiler at once,
_HUGE_CALL = 250_000  # as do this many elements for a kernel that NumPy cannot stand in for.
_NUMPY_ELEMENTS = 64  # for fewer, a loop is quicker than NumPy
_LINKING_INPUT, _LINKING_PATIENCE = 1_000, 0.02  # the same for linking, which takes milliseconds

_log = logging.getLogger("evenbatch")
_first_use = threading.Lock()


class _Budget:
    """Decides when compiling pays."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of all interpreting
        self._samples = 0  # of the latest plan
        self._seconds_on_plan = self._seconds_on_large = 0.0
        self._compiles_large = False

    def begin(self, samples: int) -> None:
        self._samples, self._seconds_on_plan = samples, 0.0

    def allows_compiling(self, elements: int) -> bool:
        if self._samples < _LARGE_INPUT and elements < _HUGE_CALL:
            return self._seconds_on_plan > _PATIENCE
        huge = self._samples >= _HUGE_INPUT or elements >= _HUGE_CALL
        self._compiles_large |= huge or self._seconds_on_large + self._earlier > _PATIENCE
        return self._compiles_large

    def spend(self, seconds: float) -> None:
        self.seconds += seconds
        self._seconds_on_plan += seconds
        if self._samples >= _LARGE_INPUT:
            before = self._seconds_on_large
            self._seconds_on_large += seconds
            if self._seconds_on_large // _NOTED_EVERY > before // _NOTED_EVERY:
                _machine_code.note_interpreted(self._earlier + self._seconds_on_large)

    @functools.cached_property
    def _earlier(self) -> float:
        """The seconds that earlier processes spent on large plans."""
        return _machine_code.interpreted_seconds()


_budget = _Budget()


def expect_work(samples: int) -> None:
    """Say how large the plan is that the next kernels work for."""
    _budget.begin(samples)


def kernel(
    function: Callable[_P, _R], in_numpy: Callable[..., Any] | None = None
) -> Callable[_P, _R]:
    """Make `function` a kernel. It takes positional arguments, an array first.

    `in_numpy` does the same with whole arrays, and is used in place of interpreting.
    """
    ready: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

    def compiled(args: tuple[Any, ...], build: bool) -> Callable[..., Any] | None:
        kinds = tuple(map(_kind, args))
        if kinds not in ready or (build and not ready[kinds]):
            with _first_use:
                ready[kinds] = ready.get(kinds) or _compiled(function, args, kinds, build)
        return ready[kinds]

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        args = tuple(arg if isinstance(arg, np.ndarray) else int(arg) for arg in args)
        choice, elements = _choice(), len(args[0])
        build = choice == "always" or _budget.allows_compiling(0 if in_numpy else elements)
        look = build or _budget.seconds > _LINKING_PATIENCE or elements > _LINKING_INPUT
        if look and choice != "never" and (fast := compiled(args, build)):
            return fast(*args)
        start = time.perf_counter()
        if in_numpy and elements >= _NUMPY_ELEMENTS:
            result = in_numpy(*args)
        else:
            result = plain(*(arg.data if isinstance(arg, np.ndarray) else arg for arg in args))
        if choice != "never":
            _budget.spend(time.perf_counter() - start)
        return result

    plain: Callable[..., Any] = function
    wrapped: Callable[..., _R] = run
    return wrapped


def kernel_or(in_numpy: Callable[..., Any]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """`kernel` as a decorator, with a stand-in."""
    return lambda function: kernel(function, in_numpy)


def _choice() -> str | None:
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        return "never"
    return os.environ.get("EVENBATCH_COMPILE")


def _kind(arg: Any) -> Any:
    """All that Numba tells arguments apart by."""
    if not isinstance(arg, np.ndarray):
        return None
    flags = arg.flags
    return arg.dtype.str, arg.ndim, flags.c_contiguous, flags.aligned, flags.writeable


def _compiled(
    function: Callable[..., Any], args: tuple[Any, ...], kinds: tuple[Any, ...], build: bool
) -> Callable[..., Any] | None:
    """`function` for arguments of these kinds. Without `build`, only if that is quick."""
    # Object code rests on Numba's inner workings. Whatever goes wrong, Numba's own way remains.
    with contextlib.suppress(Exception):
        if _machine_code.is_usable(function):
            name = f"{_compiler.identity(function)} {kinds}"
            if (found := _machine_code.find(name)) or not build:
                return found
            _log_compiling(function)
            if kept := _machine_code.keep(name, *_compiler.assembly(function, args), args):
                return kept
    if not build:
        return None
    _log_compiling(function)
    return _compiler.dispatcher(function)


def _log_compiling(function: Callable[..., Any]) -> None:
    _log.info(f"evenbatch: compiling {function.__name__}, which is cached for later runs")
