"""The container of size indexes and saved plans: a JSON header, then arrays that can be mapped.

Bytes 0-7 are the magic, 8-15 the header's length and 16-23 its CRC-32, both little-endian. The
header and each array are padded to a multiple of 64 bytes.
"""

import contextlib
import json
import mmap
import os
import secrets
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ._errors import PlanError

_MAGIC = b"\x89evenbat"
_PREFIX = struct.Struct("<8sQQ")
_ALIGN = 64
_BLOCK = 1 << 20

Array = NDArray[Any]


def cache_folder() -> Path:
    if chosen := os.environ.get("EVENBATCH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "evenbatch")


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise PlanError(f"The folder {path.parent} does not exist. Make it first.")


def check_replaceable(path: Path, kind: str, is_kind: Callable[[Path], bool]) -> None:
    """Refuse to write a `kind` of file where it cannot be, or over anything else."""
    check_folder(path)
    if path.exists() and not is_kind(path):
        raise PlanError(f"{path} exists and is no {kind}, so it is kept. Choose another name.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole, so that readers never see a part."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write(
    path: Path,
    kind: str,
    version: int,
    content: Any,
    arrays: Mapping[str, tuple[Any, Sequence[Array]]],
) -> None:
    """Store JSON `content` and flat arrays, each given as its type and its pieces."""
    types = {name: np.dtype(dtype).newbyteorder("<") for name, (dtype, _) in arrays.items()}
    layout = [[name, types[name].str, sum(map(len, arrays[name][1]))] for name in arrays]
    header = json.dumps({"kind": kind, "version": version, "arrays": layout, "content": content})
    encoded = header.encode()
    with replacing(path) as file:
        file.write(_PREFIX.pack(_MAGIC, len(encoded), zlib.crc32(encoded)) + encoded)
        for name, (_, pieces) in arrays.items():
            file.write(bytes(-file.tell() % _ALIGN))
            for piece in pieces:
                for start in range(0, len(piece), _BLOCK):
                    file.write(
                        np.ascontiguousarray(piece[start : start + _BLOCK], types[name]).data
                    )


def is_stored(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read(path: Path, kind: str, version: int) -> tuple[Any, dict[str, Array]]:
    """The content and the arrays, which are mapped read-only and not read."""

    def damaged(fact: str) -> PlanError:
        return PlanError(f"{path} is not a whole evenbatch {kind}: {fact}. Make it again.")

    with path.open("rb") as file:
        prefix, size = file.read(_PREFIX.size), os.fstat(file.fileno()).st_size
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise damaged("it does not start like one")
        _, length, checksum = _PREFIX.unpack(prefix)
        if length > size or zlib.crc32(encoded := file.read(length)) != checksum:
            raise damaged("its header is damaged")
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header = json.loads(encoded)
    if header["kind"] != kind:
        raise damaged(f"it holds a {header['kind']}")
    if header["version"] > version:
        raise PlanError(
            f"{path} has format {header['version']}, and this release reads up to {version}. "
            "Upgrade evenbatch."
        )
    arrays, offset = {}, _PREFIX.size + length
    for name, dtype, count in header["arrays"]:
        offset += -offset % _ALIGN
        if offset + count * np.dtype(dtype).itemsize > size:
            raise damaged("it is cut off")
        arrays[name] = np.frombuffer(mapped, dtype, count, offset)
        offset += arrays[name].nbytes
    return header["content"], arrays
