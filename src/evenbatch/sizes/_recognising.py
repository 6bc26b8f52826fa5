"""The sizes that can be seen in a loaded sample."""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

from ._columns import extent, holds_tokens

_TOKEN_KEYS = ("input_ids", "input_values")
TEXT = ", as text"  # ends the names of the lengths of strings
_MAX_FIELDS = 32  # of one sample, that are looked at


def usual_size(sample: Any) -> Any:
    """The size of a sample of PyG, fairchem, metatrain or Hugging Face, or else its length."""
    if getattr(sample, "num_nodes", None) is not None:
        return {"nodes": int(sample.num_nodes), "edges": edges_of(sample)}
    if hasattr(sample, "natoms"):
        return int(sample.natoms)
    if isinstance(sample, Mapping):
        return length_of(sample["input_ids"], "input_ids")
    sample = getattr(sample, "system", sample)
    return len(sample[0] if isinstance(sample, tuple) else sample)


def edges_of(graph: Any) -> int:
    """PyG counts the columns of a sparse `edge_index`, which are its nodes."""
    index: Any = getattr(graph, "edge_index", None)
    if is_sparse(index):
        return int(index._nnz() if hasattr(index, "_nnz") else index.nnz())
    return int(getattr(graph, "num_edges", 0))


def is_sparse(index: Any) -> Any:
    return "sparse" in str(getattr(index, "layout", "")) or hasattr(index, "nnz")


def length_of(value: Any, name: str) -> Any:
    """The size that a sample's field of this name stands for: its value, tokens or length."""
    shape = tuple(getattr(value, "shape", ()))
    if isinstance(value, numbers.Real) or (shape == () and hasattr(value, "item")):
        return value
    # Feature extractors give tensors a first axis of length 1.
    if holds_tokens(name) or (len(shape) == 2 and shape[0] == 1):
        return extent(value)
    return len(value)


def measure_for(sample: Any) -> str | None:
    """The code of a `measure` that suits samples like this one."""
    if getattr(sample, "num_nodes", None) is not None:
        return "lambda sample: sample.num_nodes"
    if isinstance(sample, Mapping):
        keys = [key for key in (*_TOKEN_KEYS, *sample) if key in sample and _shape(sample[key])]
        return f"lambda sample: len(sample[{keys[0]!r}])" if keys else None
    if isinstance(sample, tuple):
        return "lambda sample: len(sample[0])" if sample and _shape(sample[0]) else None
    return "len" if _shape(sample) else None


def seen_sizes(sample: Any) -> dict[str, int]:
    """Every number in a sample that could be its size, by name. The likeliest comes first."""
    found: dict[str, int] = {}
    with contextlib.suppress(Exception):  # samples are anything, and what is odd is not recognised
        if getattr(sample, "num_nodes", None) is not None:
            found = {"nodes": int(sample.num_nodes), "edges": edges_of(sample)}
        elif hasattr(sample, "natoms") or hasattr(sample, "system"):
            found = {"atoms": usual_size(sample)}
        elif isinstance(sample, Mapping):
            found = {key: length_of(sample[key], key) for key in _TOKEN_KEYS if key in sample}
    with contextlib.suppress(Exception):
        if isinstance(sample, Mapping) and "attention_mask" in sample:
            mask = sample["attention_mask"]
            found["attention_mask"] = int(mask.sum() if hasattr(mask, "sum") else sum(mask))
    for name, value in list(_fields(sample).items())[:_MAX_FIELDS]:
        with contextlib.suppress(Exception):
            name += TEXT * isinstance(value, (str, bytes))
            for axis, length in enumerate(_shape(value)):
                found.setdefault(f"{name}, axis {axis}" if axis else name, length)
    return found


def _fields(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return {str(key): value for key, value in sample.items()}
    if isinstance(sample, tuple) and any(map(_shape, sample)):
        fields: dict[str, Any] = {}
        for name, part in zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True):
            fields |= {f"{name} {key}".strip(): value for key, value in _fields(part).items()}
        return fields
    if getattr(sample, "num_nodes", None) is not None:  # a graph's len() counts its attributes
        return {}
    return {"length": sample} if _shape(sample) else dict(getattr(sample, "__dict__", {}))


def _shape(value: Any) -> tuple[int, ...]:
    """Of an array or a plain sequence, and () of anything else."""
    if isinstance(value, Mapping):
        return ()
    with contextlib.suppress(Exception):
        return tuple(map(int, value.shape)) if hasattr(value, "shape") else (len(value),)
    return ()
