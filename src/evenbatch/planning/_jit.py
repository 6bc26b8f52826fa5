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

from . import _machine_code

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MASK = (1 << 63) - 1
_LARGE_INPUT = 20_000  # elements in a kernel's first argument
_PATIENCE = 2.0  # seconds of interpreting, over the life of the process
_LINKING_INPUT, _LINKING_PATIENCE = 1_000, 0.02  # the same, for code that is compiled already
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
    ready: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

    def compiled(args: tuple[Any, ...], build: bool) -> Callable[..., Any] | None:
        kinds = tuple(map(_kind, args))
        if kinds not in ready or (build and not ready[kinds]):
            with _first_use:
                ready[kinds] = ready.get(kinds) or _compiled(function, args, build)
        return ready[kinds]

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        global _interpreted_for
        expect_work(len(args[0]))
        args = tuple(arg if isinstance(arg, np.ndarray) else int(arg) for arg in args)
        choice = _choice()
        build = choice == "always" or _interpreted_for > _PATIENCE
        look = build or _interpreted_for > _LINKING_PATIENCE or len(args[0]) > _LINKING_INPUT
        if look and choice != "never" and (fast := compiled(args, build)):
            return fast(*args)
        start = time.perf_counter()
        result = plain(*(arg.data if isinstance(arg, np.ndarray) else arg for arg in args))
        _interpreted_for += time.perf_counter() - start
        return result

    plain: Callable[..., Any] = function
    wrapped: Callable[..., _R] = run
    return wrapped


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
    function: Callable[..., Any], args: tuple[Any, ...], build: bool
) -> Callable[..., Any] | None:
    """`function` for arguments of these kinds. Without `build`, only if that is quick."""
    if _machine_code.SUPPORTED:
        name = f"{function.__name__} {_source_digest()} {[*map(_kind, args)]}"
        if (found := _machine_code.find(name)) or not build:
            return found
        numba = _numba()
        signature = tuple(map(numba.typeof, args))
        bare = numba.njit([signature], no_cpython_wrapper=True, **_FLAGS)(function)
        symbol = bare.overloads[signature].fndesc.mangled_name
        if kept := _machine_code.keep(name, bare.inspect_llvm(signature), symbol, args):
            return kept
    return _dispatcher(function) if build else None


@functools.cache
def _dispatcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """The ordinary way, which works on any machine."""
    # Numba's cache watches only the kernel's own file, not its helpers'. The name covers both.
    named = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    named.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        dispatcher: Callable[..., Any] = _numba().njit(cache=True, **_FLAGS)(named)
    except RuntimeError:  # no cache folder is writable
        dispatcher = _numba().njit(**_FLAGS)(named)
    return dispatcher


def _numba() -> Any:
    """Numba, once it knows every helper."""
    numba = _imported_numba()
    while _unregistered:
        numba.extending.register_jitable(forceinline=True, **_FLAGS)(_unregistered.pop())
    return numba


@functools.cache
def _imported_numba() -> Any:
    import numba.extending

    numba.extending.overload(wrapping_product, strict=False)(lambda a, b: _unsigned_product)
    return numba


@functools.cache
def _source_digest() -> str:
    here = Path(__file__)
    sources = [here, here.with_name("_machine_code.py"), here.with_name("_pinned.py")]
    sources += sorted(here.parent.glob("_*_kernels.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
