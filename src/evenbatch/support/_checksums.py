"""Mapped files that check each block against its CRC-32 when it is first read."""

import mmap
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import PlanError

BLOCK_BYTES = 1 << 14  # part of the stored formats
CHECKSUM = np.dtype("<u4")


class CheckedMap(mmap.mmap):
    """A file whose bytes from `start` to `stop` are followed by one checksum for each block."""

    def watch(self, start: int, stop: int, path: Path, remedy: str) -> None:
        self._start, self._stop, self._path, self._remedy = start, stop, path, remedy
        self._address = np.frombuffer(self, np.uint8).ctypes.data
        self._checked = np.zeros(blocks_in(stop - start), np.bool_)
        self.unchecked = len(self._checked)

    def block_of(self, address: Any) -> Any:
        return (address - self._address - self._start) // BLOCK_BYTES

    def check(self, blocks: NDArray[Any] | None = None) -> None:
        """These blocks, by default all."""
        todo = np.flatnonzero(~self._checked) if blocks is None else blocks[~self._checked[blocks]]
        with memoryview(self) as whole:
            for block in dict.fromkeys(todo.tolist()):
                first = self._start + block * BLOCK_BYTES
                found = zlib.crc32(whole[first : min(first + BLOCK_BYTES, self._stop)])
                at = self._stop + block * CHECKSUM.itemsize
                if found != int.from_bytes(whole[at : at + CHECKSUM.itemsize], "little"):
                    raise PlanError(
                        f"{self._path} is damaged: the checksum of the block at byte {first:,} "
                        f"does not match. {self._remedy}"
                    )
                self._checked[block] = True
        if len(todo):  # counted anew, since another thread may have checked the same blocks
            self.unchecked = int(np.count_nonzero(~self._checked))


class Checksums:
    """The checksums of bytes that come in pieces."""

    def __init__(self) -> None:
        self._sums, self._filled = [0], 0

    def add(self, piece: memoryview | bytes) -> None:
        rest = memoryview(piece).cast("B")
        while rest:
            if self._filled == BLOCK_BYTES:
                self._sums.append(0)
                self._filled = 0
            head, rest = rest[: BLOCK_BYTES - self._filled], rest[BLOCK_BYTES - self._filled :]
            self._sums[-1] = zlib.crc32(head, self._sums[-1])
            self._filled += len(head)

    def as_bytes(self) -> bytes:
        return np.array(self._sums, CHECKSUM).tobytes() if self._filled else b""


def blocks_in(length: int) -> int:
    return -(-length // BLOCK_BYTES)


def mapping_of(array: NDArray[Any]) -> Any:
    """What holds an array's memory in the end."""
    base: Any = array
    while isinstance(base, (np.ndarray, memoryview)):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return base


def verify(array: NDArray[Any], at: NDArray[Any] | slice = slice(None)) -> None:
    """Raise `PlanError` if the flat `array` lies in a checked file, which is damaged `at` these."""
    mapped = mapping_of(array)
    if not isinstance(mapped, CheckedMap) or not mapped.unchecked:
        return
    if not isinstance(at, slice):
        mapped.check(mapped.block_of(array.ctypes.data + at.astype(np.int64) * array.strides[0]))
    elif len(some := array[at]):
        ends = (some.ctypes.data, some.ctypes.data + (len(some) - 1) * some.strides[0])
        mapped.check(np.arange(mapped.block_of(min(ends)), mapped.block_of(max(ends)) + 1))
