"""Tell samples apart by what they hold, where their sizes do not.

A sample's fields are the values of a dict, the entries of a tuple or the attributes of an object.
Each field gets a checksum, which is the same in every process. That shows whether two readings
of a stream have the same samples, and whether a source has written over a sample.
"""

import itertools
import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._extras import is_tensor
from ._objects import attributes_of

_MOST_FIELDS = 16
_MOST_PARTS = 64  # of a list or dict inside a field
_DEPTH = 3  # how far down such lists and dicts are followed


def fields_of(sample: Any) -> list[Any]:
    """Return a sample's first fields. A sample without any, such as an array, is one field."""
    if isinstance(sample, dict):
        fields = list(sample.values())
    elif isinstance(sample, (tuple, list)):
        fields = list(sample[:_MOST_FIELDS])
    elif is_tensor(sample):
        fields = [sample]
    else:
        slots = [name for kind in type(sample).__mro__ for name in vars(kind).get("__slots__", ())]
        fields = [*attributes_of(sample).values(), *(getattr(sample, n, None) for n in slots)]
    return fields[:_MOST_FIELDS] or [sample]


def field_checksums(sample: Any) -> list[int]:
    """Return a checksum for each of a sample's fields."""
    return [zlib.crc32(_bytes_of(field, _DEPTH)) for field in fields_of(sample)]


def varying_fields(samples: Sequence[Any]) -> tuple[int, ...]:
    """Return one checksum for each field whose value differs among these samples.

    It covers that field in all the samples, in order. A constant field tells no samples apart.
    """
    columns = itertools.zip_longest(*map(field_checksums, samples))
    return tuple(zlib.crc32(repr(column).encode()) for column in columns if len(set(column)) > 1)


def may_be_same_samples(fields: Sequence[int], other_fields: Sequence[int]) -> bool:
    """Return whether two results of `varying_fields` may be of the same samples, in one order.

    One equal field is enough, such as an id: a random augmentation may have changed all others.
    """
    return not fields or not other_fields or not set(fields).isdisjoint(other_fields)


def _bytes_of(value: Any, depth: int) -> bytes:
    """Return the numbers and texts in a value as bytes, from up to `depth` containers down.

    An object of any other kind gives no bytes.
    """
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if isinstance(value, (str, numbers.Number)):
        return ascii(value).encode()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.tobytes()
    if is_tensor(value):
        has_plain_values = str(value.layout) == "torch.strided" and value.is_cpu
        if not has_plain_values or value.is_nested or value.is_quantized or value.is_complex():
            return b""
        return bytes(value.detach().double().numpy().tobytes())  # NumPy has no bfloat16
    parts: Iterable[Any]
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, Mapping):  # asking it for its values might decode them
        parts = attributes_of(value).values()
    elif isinstance(value, (list, tuple)):
        parts = value
    else:
        return b""
    if not depth:
        return b""
    return b",".join(_bytes_of(part, depth - 1) for part in itertools.islice(parts, _MOST_PARTS))
