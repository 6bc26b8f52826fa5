"""Check a memory-mapped file block by block, so that opening a large one stays quick.

`_stored` writes a CRC-32 for each block, and opens the file as a `CheckedMap`. Whoever reads from
an array that may lie in such a file calls `verify` first.
"""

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
    """A mapped file whose data is followed by one checksum for each block of it.

    Attributes:
        unchecked: how many blocks have not been checked yet.
    """

    def watch(self, start: int, stop: int, path: Path, remedy: str) -> None:
        """Say that the data lies from byte `start` to `stop`. Call this before any check.

        `path` and `remedy` go into the message for a damaged block.
        """
        self._start, self._stop, self._path, self._remedy = start, stop, path, remedy
        self._address = np.frombuffer(self, np.uint8).ctypes.data
        self._checked = np.zeros(blocks_in(stop - start), np.bool_)
        self.unchecked = len(self._checked)

    def block_of(self, address: Any) -> Any:
        """Return the number of the block at an address in memory, or at each of several."""
        return (address - self._address - self._start) // BLOCK_BYTES

    def check(self, blocks: NDArray[Any] | None = None) -> None:
        """Raise `PlanError` if one of these blocks, by default of all, does not match its checksum.

        A block is checked only once.
        """
        todo = np.flatnonzero(~self._checked) if blocks is None else blocks[~self._checked[blocks]]
        with memoryview(self) as file_bytes:
            for block in dict.fromkeys(todo.tolist()):
                first = self._start + block * BLOCK_BYTES
                computed = zlib.crc32(file_bytes[first : min(first + BLOCK_BYTES, self._stop)])
                stored_at = self._stop + block * CHECKSUM.itemsize
                if computed != int.from_bytes(
                    file_bytes[stored_at : stored_at + CHECKSUM.itemsize], "little"
                ):
                    raise PlanError(
                        f"{self._path} is damaged: the checksum of the block at byte {first:,} "
                        f"does not match. {self._remedy}"
                    )
                self._checked[block] = True
        if len(todo):  # counted anew, since another thread may have checked the same blocks
            self.unchecked = int(np.count_nonzero(~self._checked))


class Checksums:
    """Computes the checksum of each block of a file that is written piece by piece."""

    def __init__(self) -> None:
        self._sums = [0]
        self._filled = 0  # bytes in the last block

    def add(self, piece: memoryview | bytes) -> None:
        """Take in the next bytes, which may end anywhere in a block."""
        rest = memoryview(piece).cast("B")
        while rest:
            if self._filled == BLOCK_BYTES:
                self._sums.append(0)
                self._filled = 0
            room = BLOCK_BYTES - self._filled
            head, rest = rest[:room], rest[room:]
            self._sums[-1] = zlib.crc32(head, self._sums[-1])
            self._filled += len(head)

    def as_bytes(self) -> bytes:
        """Return the checksums as they are stored at the end of the file."""
        return np.array(self._sums, CHECKSUM).tobytes() if self._filled else b""


def blocks_in(length: int) -> int:
    """Return how many blocks hold this many bytes, the last one perhaps in part."""
    return -(-length // BLOCK_BYTES)


def mapping_of(array: NDArray[Any]) -> Any:
    """Return what owns an array's memory, such as an `mmap`, or None if NumPy does."""
    base: Any = array
    while isinstance(base, (np.ndarray, memoryview)):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return base


def verify(array: NDArray[Any], at: NDArray[Any] | slice = slice(None)) -> None:
    """Raise `PlanError` if the entries `array[at]` come from a damaged block of a stored file.

    The array must be flat. For one that does not lie in a `CheckedMap`, this does nothing.
    """
    mapped = mapping_of(array)
    if not isinstance(mapped, CheckedMap) or not mapped.unchecked:
        return
    if not isinstance(at, slice):
        addresses = array.ctypes.data + at.astype(np.int64) * array.strides[0]
        mapped.check(mapped.block_of(addresses))
    elif len(view := array[at]):
        # The addresses of its first and last entry. A slice may run backwards.
        ends = (view.ctypes.data, view.ctypes.data + (len(view) - 1) * view.strides[0])
        mapped.check(np.arange(mapped.block_of(min(ends)), mapped.block_of(max(ends)) + 1))
