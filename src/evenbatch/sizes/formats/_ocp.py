"""Open Catalyst LMDB: pickled graphs under keys from 0. Nothing that a pickle names is run."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._format import Structure
from ._lmdb import LmdbFormat, check_count

_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "BoolStorage": "?"}


class OcpLmdb(LmdbFormat):
    name = "ocp-lmdb"

    def keys(self, path: Path, transaction: Any) -> Sequence[int]:
        length = transaction.get(b"length")
        if length is not None:
            return range(check_count(path, _Unpickler(io.BytesIO(length)).load(), transaction))
        return range(transaction.stat()["entries"] - (transaction.get(b"metadata") is not None))

    def atoms_in(self, value: bytes) -> int:
        fields = _fields(value)
        if isinstance(atoms := fields.get("natoms"), int):
            return atoms
        return int(fields["pos"].arguments[2][0])  # a tensor's third argument is its shape

    def structure_in(self, value: bytes) -> Structure:
        fields = _fields(value)
        pbc = fields.get("pbc", True)
        pbc = _tensor(pbc) if isinstance(pbc, _Inert) else pbc
        return Structure(_tensor(fields["pos"]), _tensor(fields["cell"]), pbc)


class _Inert(dict[Any, Any]):
    """Stands for every class and function in a pickle, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _STORAGES.get(name, _Inert)

    def persistent_load(self, pid: Any) -> Any:
        return pid


def _fields(value: bytes) -> dict[str, Any]:
    """A graph's attributes, from PyG 1, PyG 2 or a plain dict."""
    fields = _Unpickler(io.BytesIO(value)).load()
    for wrapper in ("_store", "_mapping"):
        fields = getattr(fields, "state", None) or fields
        fields = fields.get(wrapper, fields)
    return dict(fields)


def _tensor(tensor: _Inert) -> Any:
    """The values of a pickled torch tensor: five pickles, a count, then its storage's bytes."""
    storage, offset, shape, strides = tensor.arguments[:4]
    stream = io.BytesIO(storage.arguments[0])
    described = [_Unpickler(stream).load() for _ in range(5)][3]
    data = np.frombuffer(stream.read()[8:], described[1])
    steps = [stride * data.itemsize for stride in strides]
    return np.ndarray(shape, data.dtype, data.data, offset * data.itemsize, steps)
