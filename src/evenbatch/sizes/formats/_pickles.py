"""Read pickled graphs and tensors. Nothing that a pickle names is run."""

import io
import pickle
from typing import Any

import numpy as np

_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "BoolStorage": "?"}


class Inert(dict[Any, Any]):
    """Stands for every class and function in a pickle, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _STORAGES.get(name, Inert)

    def persistent_load(self, pid: Any) -> Any:
        return pid


def fields_in(value: bytes) -> dict[str, Any]:
    """A graph's attributes, from PyG 1, PyG 2 or a plain dict."""
    fields = Unpickler(io.BytesIO(value)).load()
    for wrapper in ("_store", "_mapping"):
        fields = getattr(fields, "state", None) or fields
        fields = fields.get(wrapper, fields)
    return dict(fields)


def tensor_in(tensor: Inert) -> Any:
    """The values of a pickled torch tensor: five pickles, a count, then its storage's bytes."""
    storage, offset, shape, strides = tensor.arguments[:4]
    stream = io.BytesIO(storage.arguments[0])
    described = [Unpickler(stream).load() for _ in range(5)][3]
    data = np.frombuffer(stream.read()[8:], described[1])
    steps = [stride * data.itemsize for stride in strides]
    return np.ndarray(shape, data.dtype, data.data, offset * data.itemsize, steps)
