"""All that is asked of Numba, which is imported only when something must be compiled."""

import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MASK = (1 << 63) - 1
_FLAGS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

_unregistered: list[tuple[Callable[..., Any], bool]] = []


def helper(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Let kernels call `function`, which stays a plain function for everyone else."""
    _unregistered.append((function, True))
    return function


def large_helper(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Let kernels call `function` without copying it into each, which would slow the compiler."""
    _unregistered.append((function, False))
    return function


def wrapping_product(a: Any, b: int) -> Any:
    """Return `a * b` modulo 2**63, for integers and int64 arrays."""
    return (a * b) & _MASK


def _unsigned_product(a: Any, b: Any) -> Any:
    # Compiled, signed overflow is undefined: the optimiser would remove the mask.
    return np.int64(np.uint64(a) * np.uint64(b)) & _MASK


@functools.cache
def identity(function: Callable[..., Any]) -> str:
    """Return a digest of a kernel's module, name and code, and of all that it calls or reads."""
    parts = [
        sys.version_info[:2],
        _FLAGS,
        *_parts(function, set()),
        *_parts(_unsigned_product, set()),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _parts(function: Any, seen: set[Any]) -> Iterator[Any]:
    """Yield a function's name and code, and the constants and unseen functions that it uses."""
    seen.add(function)
    code = function.__code__
    yield function.__module__, function.__qualname__, code.co_code, code.co_consts, code.co_names
    for name in code.co_names:
        used = function.__globals__.get(name)
        if isinstance(used, types.FunctionType) and used not in seen:
            yield from _parts(used, seen)
        elif isinstance(used, (int, float, tuple)):
            yield name, used


def assembly(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[str, str]:
    """Return LLVM's assembly of a kernel for these arguments, and its function's name there."""
    numba = _numba()
    signature = tuple(map(numba.typeof, args))
    bare = numba.njit([signature], no_cpython_wrapper=True, **_FLAGS)(function)
    return bare.inspect_llvm(signature), bare.overloads[signature].fndesc.mangled_name


@functools.cache
def dispatcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the kernel under `numba.njit`, which is slow to start but works on any machine."""
    # Numba's cache watches only the kernel's own file, not its helpers'. The name covers both.
    named = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    named.__qualname__ = f"{function.__name__}_{identity(function)}"
    try:
        cached: Callable[..., Any] = _numba().njit(cache=is_in_a_file(function), **_FLAGS)(named)
    except RuntimeError:  # no cache folder is writable
        cached = _numba().njit(**_FLAGS)(named)
    return cached


def is_in_a_file(function: Callable[..., Any]) -> bool:
    """Return whether a function's source is a plain file, and not in a zip archive."""
    return os.path.isfile(function.__code__.co_filename)


def _numba() -> Any:
    """Return the module `numba`, after registering any new helpers with it."""
    numba = _imported_numba()
    while _unregistered:
        function, inline = _unregistered.pop()
        numba.extending.register_jitable(forceinline=inline, **_FLAGS)(function)
    return numba


@functools.cache
def _imported_numba() -> Any:
    """Import Numba, and tell it how to compile `wrapping_product`."""
    import numba.extending

    numba.extending.overload(wrapping_product, strict=False)(lambda a, b: _unsigned_product)
    return numba
