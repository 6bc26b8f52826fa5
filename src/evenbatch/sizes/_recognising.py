"""Recognise the sizes in a loaded sample, for the kinds of sample that common libraries give.

These serve to check stored sizes against real samples, and to suggest a `measure` in messages.

A `measure` is a function from a sample to its size. PyG is PyTorch Geometric.
"""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

from ._columns import extent, holds_tokens

_TOKEN_KEYS = ("input_ids", "input_values")
TEXT = ", as text"  # ends the names of the lengths of strings
_MAX_FIELDS = 32  # of one sample, that are looked at


def usual_size(sample: Any) -> Any:
    """Return the size of a sample of PyG, fairchem, metatrain or Hugging Face, or its length."""
    if _is_graph(sample):
        return {"nodes": int(sample.num_nodes), "edges": edges_of(sample)}
    if hasattr(sample, "natoms"):
        return int(sample.natoms)
    if isinstance(sample, Mapping):
        return length_of(sample["input_ids"], "input_ids")
    sample = getattr(sample, "system", sample)  # metatrain keeps the atoms there
    # A tuple is taken as (input, target, ...), whose size is that of the input.
    return len(sample[0] if isinstance(sample, tuple) else sample)


def edges_of(graph: Any) -> int:
    """Return the number of edges of a PyG graph.

    Its `num_edges` is wrong for a sparse `edge_index`: it counts the columns, which are the nodes.
    """
    index: Any = getattr(graph, "edge_index", None)
    if is_sparse(index):
        return int(index._nnz() if hasattr(index, "_nnz") else index.nnz())
    return int(getattr(graph, "num_edges", 0))


def is_sparse(index: Any) -> bool:
    """Return whether an `edge_index` is a sparse matrix, of torch or of torch_sparse."""
    return "sparse" in str(getattr(index, "layout", "")) or hasattr(index, "nnz")


def length_of(value: Any, name: str) -> Any:
    """Return the size that a sample's field `name` stands for: its value, tokens or length.

    A number stands for itself. Tokens, and a matrix of a single row, count all their entries
    (`extent`). Anything else counts its length.
    """
    shape = tuple(getattr(value, "shape", ()))
    if isinstance(value, numbers.Real) or (shape == () and hasattr(value, "item")):
        return value
    # Feature extractors give tensors a first axis of length 1.
    if holds_tokens(name) or (len(shape) == 2 and shape[0] == 1):
        return extent(value)
    return len(value)


def measure_for(sample: Any) -> str | None:
    """Return the code of a `measure` that suits samples like this one, to suggest in a message."""
    if _is_graph(sample):
        return "lambda sample: sample.num_nodes"
    if isinstance(sample, Mapping):
        # Any field with a length will do, but tokens come first.
        keys = [key for key in (*_TOKEN_KEYS, *sample) if key in sample and _shape(sample[key])]
        return f"lambda sample: len(sample[{keys[0]!r}])" if keys else None
    if isinstance(sample, tuple):
        return "lambda sample: len(sample[0])" if sample and _shape(sample[0]) else None
    return "len" if _shape(sample) else None


def seen_sizes(sample: Any) -> dict[str, int]:
    """Return every number in a sample that could be its size, by name, the likeliest first.

    A sampler compares these with the sizes that it was given, without knowing what those count.
    First come the sizes of known kinds of sample, then the tokens under an attention mask, then the
    length of each axis of each field.
    """
    sizes: dict[str, int] = {}
    with contextlib.suppress(Exception):  # samples are anything, and what is odd is not recognised
        if _is_graph(sample):
            sizes = {"nodes": int(sample.num_nodes), "edges": edges_of(sample)}
        elif hasattr(sample, "natoms") or hasattr(sample, "system"):
            sizes = {"atoms": usual_size(sample)}
        elif isinstance(sample, Mapping):
            sizes = {key: length_of(sample[key], key) for key in _TOKEN_KEYS if key in sample}
    with contextlib.suppress(Exception):
        if isinstance(sample, Mapping) and "attention_mask" in sample:
            mask = sample["attention_mask"]
            sizes["attention_mask"] = int(mask.sum() if hasattr(mask, "sum") else sum(mask))
    for name, value in list(_fields(sample).items())[:_MAX_FIELDS]:
        with contextlib.suppress(Exception):
            if isinstance(value, (str, bytes)):
                name += TEXT
            for axis, length in enumerate(_shape(value)):
                sizes.setdefault(f"{name}, axis {axis}" if axis else name, length)
    return sizes


def _is_graph(sample: Any) -> bool:
    """Return whether a sample knows its number of nodes, as a PyG graph does."""
    return getattr(sample, "num_nodes", None) is not None


def _fields(sample: Any) -> dict[str, Any]:
    """Return a sample's values by name: a dict's entries, a tuple's parts, or its attributes.

    A sample that is itself an array or a sequence of numbers has the one field "length". A graph
    has none.
    """
    if isinstance(sample, Mapping):
        return {str(key): value for key, value in sample.items()}
    if isinstance(sample, tuple) and any(map(_shape, sample)):
        fields: dict[str, Any] = {}
        names = getattr(sample, "_fields", range(len(sample)))  # a named tuple has `_fields`
        for name, part in zip(names, sample, strict=True):
            for key, value in _fields(part).items():
                fields[f"{name} {key}".strip()] = value
        return fields
    if _is_graph(sample):  # a graph's len() counts its attributes
        return {}
    return {"length": sample} if _shape(sample) else dict(getattr(sample, "__dict__", {}))


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, `(length,)` for a sequence, and `()` for anything else."""
    if isinstance(value, Mapping):
        return ()
    with contextlib.suppress(Exception):
        return tuple(map(int, value.shape)) if hasattr(value, "shape") else (len(value),)
    return ()
