"""The container of size indexes and saved plans: a JSON header, then arrays that can be mapped.

Bytes 0-7 are the magic, 8-15 the header's length and 16-23 its CRC-32, both little-endian. The
header and each array are padded to a multiple of 64 bytes. From format 2 on, the file ends with a
checksum for each block of what follows the header.
"""

import json
import mmap
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._checksums import CHECKSUM, CheckedMap, Checksums, blocks_in
from ._errors import PlanError
from ._writing import replacing

_MAGIC = b"\x89evenbat"
_PREFIX = struct.Struct("<8sQQ")
_ALIGN = 64
_WRITTEN_AT_ONCE = 1 << 20  # entries of an array that are converted and written at a time
_CHECKED_FROM = 2  # the first format, of indexes and of plans, with checksums of its blocks
_CHECKED_AT_ONCE = 1 << 21  # bytes, which take about a millisecond

Array = NDArray[Any]


def cache_folder() -> Path:
    """Return the user's folder for evenbatch's caches. `EVENBATCH_CACHE` overrides it."""
    if chosen := os.environ.get("EVENBATCH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "evenbatch")


def write(
    path: Path,
    kind: str,
    version: int,
    content: Any,
    arrays: Mapping[str, tuple[Any, Sequence[Array]]],
) -> None:
    """Write a file with JSON `content` and flat arrays, whole or not at all.

    Args:
        kind: what the file holds, such as "size index". `read` checks it.
        version: of that kind's format.
        arrays: for each name, the dtype to store, and the pieces that are joined into the array.
    """
    types = {name: np.dtype(dtype).newbyteorder("<") for name, (dtype, _) in arrays.items()}
    layout = [[name, types[name].str, sum(map(len, arrays[name][1]))] for name in arrays]
    header = json.dumps({"kind": kind, "version": version, "arrays": layout, "content": content})
    encoded = header.encode()
    with replacing(path) as file:
        file.write(_PREFIX.pack(_MAGIC, len(encoded), zlib.crc32(encoded)) + encoded)
        file.write(bytes(-file.tell() % _ALIGN))
        checksums = Checksums()

        def put(data: memoryview | bytes) -> None:
            file.write(data)
            checksums.add(data)

        for name, (_, pieces) in arrays.items():
            put(bytes(-file.tell() % _ALIGN))
            for piece in pieces:
                for start in range(0, len(piece), _WRITTEN_AT_ONCE):
                    put(
                        np.ascontiguousarray(
                            piece[start : start + _WRITTEN_AT_ONCE], types[name]
                        ).data
                    )
        file.write(checksums.as_bytes())


def is_stored(path: Path) -> bool:
    """Return whether the file begins like one that `write` has made, of any kind."""
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def holds(path: Path, kind: str) -> bool:
    """Return whether the file begins like a stored one of this kind, even if it is damaged."""
    with path.open("rb") as file:
        start = file.read(_PREFIX.size + _ALIGN)
    header_start = json.dumps({"kind": kind}).removesuffix("}").encode()
    return start.startswith(_MAGIC) and header_start in start


class Stored(NamedTuple):
    """What `read` finds in a file: the arguments of `write`, with each array in one piece."""

    content: Any
    arrays: dict[str, Array]
    version: int


def read(path: Path, kind: str, version: int, remedy: str, in_full: bool = False) -> Stored:
    """Open a file that `write` has made, with its arrays mapped read-only.

    A small file is checked at once. Of a large one only the first and last block are, and `verify`
    checks the rest as it is needed.

    Args:
        version: the newest format that the caller can read.
        remedy: the sentence that ends the message for a damaged file.
        in_full: check all of a large file too.
    """

    def damaged(problem: str) -> PlanError:
        return PlanError(f"{path} is not a whole evenbatch {kind}: {problem}. {remedy}")

    with path.open("rb") as file:
        prefix, size = file.read(_PREFIX.size), os.fstat(file.fileno()).st_size
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise damaged("it does not start like one")
        _, header_length, checksum = _PREFIX.unpack(prefix)
        if header_length > size or zlib.crc32(encoded := file.read(header_length)) != checksum:
            raise damaged("its header is damaged")
        header = json.loads(encoded)
        opener = CheckedMap if header["version"] >= _CHECKED_FROM else mmap.mmap
        mapped = opener(file.fileno(), 0, access=mmap.ACCESS_READ)
    if header["kind"] != kind:
        raise damaged(f"it holds a {header['kind']}")
    if header["version"] > version:
        raise PlanError(
            f"{path} has format {header['version']}, and this release reads up to {version}. "
            "Upgrade evenbatch."
        )
    arrays = {}
    offset = _PREFIX.size + header_length
    data_start = offset + -offset % _ALIGN
    for name, dtype, count in header["arrays"]:
        offset += -offset % _ALIGN
        if offset + count * np.dtype(dtype).itemsize > size:
            raise damaged("it is cut off")
        arrays[name] = np.frombuffer(mapped, dtype, count, offset)
        offset += arrays[name].nbytes
    if isinstance(mapped, CheckedMap):
        blocks = blocks_in(offset - data_start)
        if offset + blocks * CHECKSUM.itemsize > size:
            raise damaged("it is cut off")
        if any(mapped[_PREFIX.size + header_length : data_start]):  # padding, which must be zeros
            raise damaged("its header is damaged")
        mapped.watch(data_start, offset, path, remedy)
        mapped.check(None if in_full or size <= _CHECKED_AT_ONCE else np.array([0, blocks - 1]))
    return Stored(header["content"], arrays, header["version"])
