"""Read pickled graphs and tensors, for the LMDB formats. Nothing that a pickle names is run.

So an untrusted file is safe to read, and neither torch nor PyG is needed.

A torch tensor is pickled as a call, whose arguments are its storage (the flat buffer of values),
offset, shape and strides. PyG is PyTorch Geometric.
"""

import io
import pickle
from typing import Any

import numpy as np

# NumPy's type for each class of torch's storages.
_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "BoolStorage": "?"}
_COUNT_BYTES = 8


class Inert(dict[Any, Any]):
    """Stands for every class and function in a pickle, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Unpickler(pickle.Unpickler):
    """Loads a pickle with an `Inert` in place of each object."""

    def find_class(self, module: str, name: str) -> Any:
        """Return NumPy's type for a class of storage, and `Inert` for every other name."""
        return _STORAGES.get(name, Inert)

    def persistent_load(self, pid: Any) -> Any:
        """Return torch's description of a storage as it is, without loading the storage."""
        return pid


def fields_in(value: bytes) -> dict[str, Any]:
    """Return the attributes of a pickled graph, from PyG 1, PyG 2 or a plain dict."""
    fields = Unpickler(io.BytesIO(value)).load()
    # PyG 2 keeps them in `Data._store._mapping`, and PyG 1 in the object's own state.
    for wrapper in ("_store", "_mapping"):
        # Step from an object to its attributes, and then into the wrapper if there is one.
        fields = getattr(fields, "state", None) or fields
        fields = fields.get(wrapper, fields)
    return dict(fields)


def length_of_tensor(tensor: Inert) -> int:
    """Return the length of a pickled torch tensor, without reading its values."""
    _storage, _offset, shape = tensor.arguments[:3]  # those of `torch._utils._rebuild_tensor_v2`
    return int(shape[0])


def tensor_in(tensor: Inert) -> np.ndarray:
    """Return the values of a pickled torch tensor as an array."""
    storage, offset, shape, strides = tensor.arguments[:4]
    # The storage is kept as `torch.serialization._legacy_save` writes it: five pickles, of which
    # the fourth describes the storage, then its count of entries, then their bytes.
    stream = io.BytesIO(storage.arguments[0])
    _magic, _protocol, _system, description, _keys = (Unpickler(stream).load() for _ in range(5))
    dtype = description[1]  # the storage's class, which `Unpickler` has replaced
    data = np.frombuffer(stream.read()[_COUNT_BYTES:], dtype)
    byte_strides = [stride * data.itemsize for stride in strides]
    return np.ndarray(shape, data.dtype, data.data, offset * data.itemsize, byte_strides)
