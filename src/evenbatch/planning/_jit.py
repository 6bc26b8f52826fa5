"""Run kernels compiled or interpreted, with the same result.

A kernel is a plain function on flat integer arrays. Interpreted, it is handed memoryviews, whose
elements are Python integers: so nothing may overflow 63 bits but in `wrapping_product`.
Compiling costs seconds, so it waits for an input that repays it.
"""

import functools
import hashlib
import os
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MASK = (1 << 63) - 1
_LARGE_INPUT = 20_000  # elements in a kernel's first argument
_PATIENCE = 2.0  # seconds of interpreting, over the life of the process
_FLAGS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

_unregistered: list[Callable[..., Any]] = []
_interpreted_for = 0.0
_first_use = threading.Lock()


def helper(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Let kernels call `function`, which stays a plain function for everyone else."""
    _unregistered.append(function)
    return function


def wrapping_product(a: Any, b: int) -> Any:
    """`a * b` modulo 2**63, for integers and int64 arrays."""
    return (a * b) & _MASK


def _unsigned_product(a: Any, b: Any) -> Any:
    # Compiled, signed overflow is undefined: the optimiser would remove the mask.
    return np.int64(np.uint64(a) * np.uint64(b)) & _MASK


def expect_work(elements: int) -> None:
    """Switch to compiled kernels for good if this many elements are too many to interpret."""
    global _interpreted_for
    if elements > _LARGE_INPUT:
        _interpreted_for = float("inf")


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `function` a kernel. It takes positional arguments, an array first."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        global _interpreted_for
        expect_work(len(args[0]))
        choice = os.environ.get("EVENBATCH_COMPILE")
        if choice == "always" or (choice != "never" and _interpreted_for > _PATIENCE):
            with _first_use:
                compiled = _compiled(function)
            return compiled(*args)
        start = time.perf_counter()
        result = plain(*map(_as_python, args))
        _interpreted_for += time.perf_counter() - start
        return result

    plain: Callable[..., Any] = function
    wrapped: Callable[..., _R] = run
    return wrapped


def _as_python(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return argument.data
    return argument.item() if isinstance(argument, np.generic) else argument


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    numba = _numba()
    while _unregistered:
        numba.extending.register_jitable(forceinline=True, **_FLAGS)(_unregistered.pop())
    # Numba's cache watches only the kernel's own file, not its helpers'. The name covers both.
    named = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    named.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        return numba.njit(cache=True, **_FLAGS)(named)
    except RuntimeError:  # no cache folder is writable
        return numba.njit(**_FLAGS)(named)


@functools.cache
def _numba() -> Any:
    import numba.extending

    numba.extending.overload(wrapping_product, strict=False)(lambda a, b: _unsigned_product)
    return numba


@functools.cache
def _source_digest() -> str:
    sources = [Path(__file__), *sorted(Path(__file__).parent.glob("_*_kernels.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
