"""Keep compiled kernels as object code, which runs without Numba.

Importing Numba and opening its own cache takes most of a second: many times as long as planning
millions of samples. Kernels call nothing outside themselves, so llvmlite alone can link them.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...support import stored, writing
from ._compiler import is_in_a_file

_KNOWN_NUMBA = ((0, 59), (0, 68))  # the oldest and newest whose calling convention is tested

_ENTRY = "evenbatch_kernel"
_RETURNED = (0, -2)  # Numba's statuses for "a value" and "None"
# An array's address is the first field after Python's header, where `PyArray_DATA` of every built
# extension reads it. `array.ctypes.data` gives the same, but takes longer than a small kernel runs.
_DATA_FIELD = object.__basicsize__
_word_at = ctypes.c_int64.from_address


def is_usable(function: Callable[..., Any]) -> bool:
    """Return whether this kernel may be kept as object code, on this machine and Numba."""
    version = tuple(map(int, re.findall(r"\d+", _numba_version())[:2]))
    known = _KNOWN_NUMBA[0] <= version <= _KNOWN_NUMBA[1]
    return (
        known
        and sys.platform == "linux"
        and platform.machine() == "x86_64"
        and is_in_a_file(function)
    )


def find(name: str) -> Callable[..., int] | None:
    """Return the kernel that `keep` stored under this name for such a processor, or None."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            content = (folder / _file_name(name)).read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                return _Linked(content[32:])
    return None


def keep(name: str, ir: str, symbol: str, args: tuple[Any, ...]) -> Callable[..., int] | None:
    """Store the function `symbol` of Numba's `ir`, if it stands alone and takes `args` our way."""
    module = _llvm().parse_assembly(ir)
    entry = module.get_function(symbol)
    types = [str(argument.type) for argument in entry.arguments]
    parts = (*module.functions, *module.global_variables)
    if (
        len(types) != 2 + len(_words(args))
        or not all(kind in ("i64", "ptr") or kind.endswith("*") for kind in types)
        or any(part.is_declaration and not part.name.startswith("llvm.") for part in parts)
    ):
        return None
    entry.name = _ENTRY
    code = _target().emit_object(module)
    _store(_file_name(name), hashlib.sha256(code).digest() + code)
    return _Linked(code)


def _store(name: str, content: bytes) -> None:
    """Write a file into the first cache folder that can be written, if any can."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with writing.replacing(folder / name) as file:
                file.write(content)
            return


class _Linked:
    """A kernel's object code, linked into this process.

    It is called by Numba's convention: places for the result and an exception, then the arguments.
    """

    def __init__(self, code: bytes) -> None:
        llvm = _llvm()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._address = self._engine.get_function_address(_ENTRY)
        if not self._address:
            raise LookupError("the object code has no kernel")

    def __call__(self, *args: Any) -> int:
        words, places = _words(args), (ctypes.c_int64 * 2)()
        at = ctypes.addressof(places)
        status = _prototype(2 + len(words))(self._address)(at, at + 8, *words)
        if status not in _RETURNED:
            raise AssertionError(f"a kernel ended with status {status}")
        return int(places[0])


def _words(args: tuple[Any, ...]) -> list[int]:
    """Return the arguments as the 64-bit words that a compiled kernel takes.

    A flat array is two unused owners, its count, item size, address, shape and stride.
    """
    words: list[int] = []
    for arg in args:
        if isinstance(arg, np.ndarray):
            count, address = len(arg), _word_at(id(arg) + _DATA_FIELD).value
            words += (0, 0, count, arg.itemsize, address, count, *arg.strides)
        else:
            words.append(arg)
    return words


@functools.cache
def _prototype(words: int) -> Any:
    """Return the ctypes type of a kernel that takes this many words."""
    # Any integer of 64 bits passes as a pointer, which ctypes converts twice as fast.
    return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * words)


def _folders() -> list[Path]:
    """Return the folders for object code, the preferred one first."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "evenbatch")]
    return [Path(__file__).with_name("__pycache__"), stored.cache_folder() / "kernels"]


def _file_name(name: str) -> str:
    """Return the name of a kernel's file, for this processor and these compilers."""
    # The nodes of a cluster share a home folder, and may differ in their instructions.
    key = name, _processor(), _numba_version(), importlib.import_module("llvmlite").__version__
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32] + ".kernel"


@functools.cache
def _numba_version() -> str:
    """Read Numba's version from its source, since importing it or its metadata is slow."""
    spec = importlib.util.find_spec("numba")
    text = Path(spec.origin).with_name("_version.py").read_text() if spec and spec.origin else ""
    found = re.search(r'"version":\s*"([^"]+)"', text)
    return found[1] if found else "unknown"


@functools.cache
def _processor() -> dict[str, str]:
    """Return this processor's name and features, as LLVM takes them."""
    return {
        "cpu": _llvm().get_host_cpu_name(),
        "features": _llvm().get_host_cpu_features().flatten(),
    }


def _target() -> Any:
    """Return LLVM's target machine for this processor."""
    target = _llvm().Target.from_triple(_llvm().get_process_triple())
    return target.create_target_machine(**_processor(), opt=3, reloc="static", jit=True)


@functools.cache
def _llvm() -> Any:
    """Import llvmlite's binding, and prepare it to make code for this machine."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding
