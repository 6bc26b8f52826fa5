"""Digests of files and of Python objects, which tell whether stored sizes still apply."""

import contextlib
import copyreg
import functools
import hashlib
import logging
import numbers
import os
import sys
import time
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._own_code import OwnCode, is_own, names_in

REACHED = "reached code"
_MAX_DEPTH = 100
_PICKLE_PROTOCOL = 4
_DESCRIPTORS = (
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
)


class Undigestible(Exception):
    """An object holds something whose content cannot be seen, such as a database connection."""


def identity(files: Iterable[Path]) -> str:
    """Changes whenever one of the files is written, even if its size and date are put back."""
    facts = [(file.name, *_facts(file.stat())[: 2 if _is_touched(file) else 3]) for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _is_touched(file: Path) -> bool:
    """Under root, SQLite sets the owner of a log even to read it, which moves its change time."""
    return file.name.endswith("-wal") and hasattr(os, "geteuid") and os.geteuid() == 0


def let_settle(files: Iterable[Path]) -> None:
    """Wait out the clock tick of the latest change: a write within it would leave no trace."""
    changed = max(file.stat().st_ctime_ns for file in files)
    tick = 2.0 if changed % 10**9 == 0 else 0.02
    time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))


def digest_of(value: Any, follow_paths: bool = True) -> str:
    """Of an object's data and code, and of the files that it names. The same in every process.

    Objects are taken apart as `pickle` would. Libraries that hash a pickle cannot take a lambda or
    follow a path to its file, which is most of what a dataset holds. Of the user's own classes and
    modules, only what that code can reach is included, so an unrelated edit changes nothing.

    Raises:
        Undigestible: if some part cannot be pickled, and is no known kind of handle.
    """
    return "".join(digests_of({"value": value}, follow_paths).values())


def digests_of(parts: Mapping[str, Any], follow_paths: bool = True) -> dict[str, str]:
    """A digest of each part, and under `REACHED` one of the code that they reach together."""
    code, digests = OwnCode(), {}
    for name, value in parts.items():
        walk = _Walk(follow_paths, code)
        walk.add(value, 0)
        digests[name] = walk.hexdigest()
    walk = _Walk(follow_paths, code)
    while reached := code.newly_reached():
        walk.add(reached, 0)
    return digests | {REACHED: walk.hexdigest()}


def _facts(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Walk:
    def __init__(self, follow_paths: bool, code: OwnCode) -> None:
        self.digest, self.code = hashlib.sha256(), code
        self._follow_paths = follow_paths
        self._open: set[int] = set()
        self._done: dict[int, tuple[int, Any]] = {}  # the value keeps its id from being reused

    def hexdigest(self) -> str:
        return self.digest.hexdigest()[:32]

    def add(self, value: Any, depth: int) -> None:
        if isinstance(value, (str, os.PathLike)):
            self._text(os.fspath(value))
            if self._follow_paths:
                self._path(os.fspath(value))
        elif isinstance(value, (bytes, bytearray, memoryview)):
            self._text(len(value))
            self.digest.update(bytes(value))
        elif value is None or isinstance(value, (numbers.Number, range, slice, np.generic)):
            self._text(value)
        elif isinstance(value, np.memmap) and value.filename:
            self.add((value.filename, value.shape, value.offset), depth)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._text((value.shape, value.dtype))
            self.digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif depth == _MAX_DEPTH:
            raise Undigestible("objects that are nested too deeply")
        elif id(value) not in self._open and id(value) not in self._done:
            self._open.add(id(value))
            for part in self._parts(value):
                self.add(part, depth + 1)
            self._open.remove(id(value))
            self._text("]")
        else:
            self._text(self._done.get(id(value), (None,))[0])

    def _parts(self, value: Any) -> Iterable[Any]:
        """What an object is made of."""
        if isinstance(value, (list, tuple, np.ndarray)):
            self._text("[")
            return value.flat if isinstance(value, np.ndarray) else value
        if isinstance(value, (set, frozenset)):
            return sorted(digest_of(member, self._follow_paths) for member in value)
        if isinstance(value, (dict, types.MappingProxyType)):
            return list(value.items())
        if isinstance(value, types.CodeType):
            self._text((value.co_code, value.co_names))
            return value.co_consts
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, (staticmethod, classmethod)):
            return [value.__func__]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger)):
            self._text(getattr(value, "__name__", ""))
            self.code.add_holder(value)
            return ()
        if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
            tensor = value.detach().cpu()
            return [(tensor.double() if tensor.is_floating_point() else tensor).to_dense().numpy()]
        if type(value).__module__ == "operator":
            return [repr(value)]
        if isinstance(getattr(value, "_fingerprint", None), str):  # a Hugging Face dataset
            return [value._fingerprint]
        self._done[id(value)] = len(self._done), value
        return [type(value), getattr(type(value), "__call__", None), *_pickled_parts(value)]  # noqa: B004

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        """Its code and all the values that it uses, less the functions of other libraries."""
        self._done[id(function)] = len(self._done), function
        self.code.add_function(function)
        names, known = names_in(function.__code__), function.__globals__
        used = [
            known[name]
            for name in names
            if name in known and not _is_foreign_function(known[name], function.__module__)
        ]
        cells = [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]

    def _text(self, value: Any) -> None:
        self.digest.update(repr(value).encode("utf-8", "backslashreplace") + b"\0")

    def _path(self, name: Any) -> None:
        if not isinstance(name, str) or not (1 < len(name) < 4096 and set(name) - set("./")):
            return
        try:
            if os.path.isdir(name):
                with os.scandir(name) as entries:
                    files = [e for e in entries if e.is_file() and not _is_scratch(e.name)]
                self._text(sorted((file.name, _facts(file.stat())) for file in files))
            elif os.path.isfile(name):
                self._text(_facts(os.stat(name)))
        except OSError:  # text that only looks like a path
            return


def _pickled_parts(value: Any) -> list[Any]:
    if type(value).__module__ in ("_thread", "threading", "multiprocessing.synchronize"):
        return []  # a lock holds no data
    if isinstance(value, _DESCRIPTORS):
        return [value.__name__]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception as error:
        if name := _file_of(value):
            return [name]
        raise Undigestible(f"a {type(value).__name__}") from error
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    _, arguments, *rest = reduced
    return [arguments, *rest[:1], *(list(items or ()) for items in rest[1:3])]


def _file_of(handle: Any) -> str | None:
    """The path behind an open file, HDF5 object or LMDB environment."""
    for find in (lambda: handle.file.filename, lambda: handle.path(), lambda: handle.name):
        with contextlib.suppress(Exception):
            if isinstance(name := find(), str) and os.path.exists(name):  # type: ignore[no-untyped-call]
                return name
    return None


def _is_scratch(name: str) -> bool:
    return name.startswith(".") or name.endswith(("lock", ".log", "-shm"))


def _is_set(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _is_foreign_function(value: Any, module: str) -> bool:
    """Whether it is a function of an installed library, in another module than this one."""
    if not isinstance(value, types.FunctionType):
        return False
    return value.__module__ != module and not is_own(value.__module__)
