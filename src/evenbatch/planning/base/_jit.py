"""Run kernels compiled or interpreted, with the same result.

A kernel is a plain function on flat integer arrays. Interpreted, it is handed memoryviews, whose
elements are Python integers: so nothing may overflow 63 bits but in `wrapping_product`.

Code that is compiled already is always used. Compiling takes seconds, so it happens only where it
pays, and that depends on the plan alone: a large plan compiles each kernel that it calls.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from . import _compiler, _machine_code

_P = ParamSpec("_P")
_R = TypeVar("_R")

_LARGE_INPUT = 100_000  # samples. This many repay the compiler,
_HUGE_CALL = 250_000  # as do this many elements for a kernel that NumPy cannot stand in for.
# A smaller plan compiles once it has been interpreted for as many seconds as compiling takes. That
# is never more than twice as slow as the best choice.
_PATIENCE = 5.0
_NUMPY_ELEMENTS = 64  # for fewer, a loop is quicker than NumPy
_LINKING_INPUT, _LINKING_PATIENCE = 1_000, 0.02  # the same for linking, which takes milliseconds

_log = logging.getLogger("evenbatch")
_first_use = threading.Lock()


@dataclasses.dataclass
class _Work:
    """The plan that kernels are working for, and the seconds that were spent on interpreting."""

    samples: int = 0
    seconds_on_plan: float = 0.0
    seconds_in_all: float = 0.0

    def repays_compiling(self, elements: int) -> bool:
        """Return whether the plan, or a call on this many elements, is worth compiling for."""
        is_large = self.samples >= _LARGE_INPUT or elements >= _HUGE_CALL
        return is_large or self.seconds_on_plan > _PATIENCE


_work = _Work()


def expect_work(samples: int, is_new: bool = True) -> None:
    """Say how large the plan is that the next kernels work for, and whether it is being made."""
    if is_new or samples != _work.samples:
        _work.samples, _work.seconds_on_plan = samples, 0.0


def kernel(
    function: Callable[_P, _R], in_numpy: Callable[..., Any] | None = None
) -> Callable[_P, _R]:
    """Make `function` a kernel. It takes positional arguments, an array first.

    `in_numpy` does the same with whole arrays, and is used in place of interpreting.
    """
    ready: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

    def compiled(args: tuple[Any, ...], build: bool) -> Callable[..., Any] | None:
        """Return the compiled kernel for these arguments, or None if that needs `build`."""
        kinds = tuple(map(_kind, args))
        if found := ready.get(kinds):
            return found
        if kinds not in ready or build:
            with _first_use:
                ready[kinds] = ready.get(kinds) or _compiled(function, args, kinds, build)
        return ready[kinds]

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        args = tuple([arg if isinstance(arg, np.ndarray) else int(arg) for arg in args])
        choice, elements = _choice(), len(args[0])
        build = choice == "always" or _work.repays_compiling(0 if in_numpy else elements)
        look = build or _work.seconds_in_all > _LINKING_PATIENCE or elements > _LINKING_INPUT
        if look and choice != "never" and (fast := compiled(args, build)):
            return fast(*args)
        start = time.perf_counter()
        if in_numpy and elements >= _NUMPY_ELEMENTS:
            result = in_numpy(*args)
        else:
            result = plain(*(arg.data if isinstance(arg, np.ndarray) else arg for arg in args))
        if choice != "never":
            seconds = time.perf_counter() - start
            _work.seconds_on_plan += seconds
            _work.seconds_in_all += seconds
        return result

    plain: Callable[..., Any] = function
    wrapped: Callable[..., _R] = run
    return wrapped


def kernel_or(in_numpy: Callable[..., Any]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Return a decorator like `kernel`, which uses `in_numpy` in place of interpreting."""
    return lambda function: kernel(function, in_numpy)


def _choice() -> str | None:
    """Return what the environment says of compiling, such as "always" or "never"."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        return "never"
    return os.environ.get("EVENBATCH_COMPILE")


def _kind(arg: Any) -> Any:
    """Return all that Numba tells an argument's type by, or None for an integer."""
    if not isinstance(arg, np.ndarray):
        return None
    flags = arg.flags
    return arg.dtype, arg.ndim, flags.c_contiguous, flags.aligned, flags.writeable


def _compiled(
    function: Callable[..., Any], args: tuple[Any, ...], kinds: tuple[Any, ...], build: bool
) -> Callable[..., Any] | None:
    """Return `function` compiled for these kinds of arguments, from the cache if it is there.

    If it is not, compile it only with `build`, and otherwise return None.
    """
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
    _say_on_a_terminal()


@functools.cache
def _say_on_a_terminal() -> None:
    """Explain the pause, once in a process."""
    if sys.stderr is not None and sys.stderr.isatty():
        print("evenbatch: compiling the planner, which later runs will not need", file=sys.stderr)
