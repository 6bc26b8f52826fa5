"""metatrain's zip and memory-mapped datasets.

Words used here:
- system: metatrain's word for one sample, a molecule or a crystal.
- span: a range of systems that one process reads, as (start, end). None is all of them.
- `query.edges`: the user wants neighbours counted, which needs the geometry and is slow.
"""

import functools
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._format import Format, Query, Span, Structure, each_record, record_spans, within

_NPY_PREFIX = 12  # bytes of a .npy file. The first line feed after them ends its header.
_COUNTS = "metadata/atom_counts.npy"
# Each span reads a zip archive's whole directory, so spans are few and long.
_USUAL_SPANS = 32
_SIZES_PER_SPAN = 4096
_STRUCTURES_PER_SPAN = 256


class MetatrainZip(Format):
    """The zip file of metatrain's `DiskDataset`, with a member `<number>/system.mta` a sample."""

    name = "metatrain-zip"
    suffixes = (".zip",)
    unit = "atoms"

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the systems into spans, unless the archive stores all that is asked for."""
        with zipfile.ZipFile(path) as archive:
            count = _count(archive)
            if not query.edges and _stored_counts(archive, count) is not None:
                return [None]
        least = _STRUCTURES_PER_SPAN if query.edges else _SIZES_PER_SPAN
        # `least` allows for edges already. An empty `Query()` keeps it from being lowered again.
        return record_spans(count, Query(), least=max(least, count // _USUAL_SPANS))

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the atoms of each system in a span: as stored, or else by opening each."""
        with zipfile.ZipFile(path) as archive:
            count = _count(archive)
            stored = _stored_counts(archive, count)
            if stored is not None:
                return stored[within(span)]
            numbers = range(count)[within(span)]
            return list(_each(path, archive, numbers, _atoms_of))

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each system in a span."""
        with zipfile.ZipFile(path) as archive:
            numbers = range(_count(archive))[within(span)]
            yield from _each(path, archive, numbers, _structure_of)


class MetatrainMemmap(Format):
    """The folder of metatrain's `MemmapDataset`.

    ns.npy has the number of systems, na.npy where the atoms of each begin, x.bin all positions, and
    c.bin the cells, if there are any.
    """

    name = "metatrain-memmap"
    unit = "atoms"

    def claims(self, path: Path) -> bool:
        """Return whether the folder has metatrain's two files of counts."""
        return (path / "na.npy").is_file() and (path / "ns.npy").is_file()

    def files(self, path: Path) -> list[Path]:
        """Return those of the folder's files that hold counts or geometry."""
        files = [path / name for name in ("na.npy", "ns.npy", "x.bin", "c.bin")]
        return [file for file in files if file.exists()]

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the systems into spans for counting edges. Atoms are read at once."""
        return record_spans(len(_offsets(path)) - 1, query) if query.edges else [None]

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the atoms of each system in a span."""
        return np.diff(_offsets(path))[within(span)]

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each system in a span."""
        offsets = _offsets(path)
        count = len(offsets) - 1
        positions = np.memmap(path / "x.bin", "<f4", "r", shape=(int(offsets[-1]), 3))
        cells: Any = np.broadcast_to(0.0, (count, 3, 3))
        if (path / "c.bin").exists():
            cells = np.memmap(path / "c.bin", "<f4", "r", shape=(count, 3, 3))
        for i in range(count)[within(span)]:
            periodic = cells[i].any(axis=1)  # an axis is open if its vector is zero
            yield Structure(positions[offsets[i] : offsets[i + 1]], cells[i], periodic)


def _count(archive: zipfile.ZipFile) -> int:
    """Return the number of systems in an archive, and check that none is missing."""
    matches = (re.fullmatch(r"(\d{1,18})/system\.mta", name) for name in archive.namelist())
    numbers = {int(match[1]) for match in matches if match}
    if not numbers or max(numbers) != len(numbers) - 1:
        missing = min(set(range(len(numbers) + 1)) - numbers)
        raise ValueError(f"record {missing} is missing: there is no {missing}/system.mta")
    return len(numbers)


def _stored_counts(archive: zipfile.ZipFile, count: int) -> Any:
    """Return the atoms of `count` systems as the archive stores them, or None if it has too few.

    Appending to the dataset adds a second member of the same name, and `read` takes the last.
    """
    if _COUNTS not in archive.namelist():
        return None
    stored = np.load(io.BytesIO(archive.read(_COUNTS)))
    return stored[:count] if len(stored) >= count else None


def _each(
    path: Path, archive: zipfile.ZipFile, numbers: range, read: Callable[[zipfile.ZipFile], Any]
) -> Iterator[Any]:
    """Yield `read` of each of these systems. A system is itself a zip file, of .npy files."""

    def read_system(number: int) -> Any:
        """Open the system of this number, and return `read` of it."""
        return read(zipfile.ZipFile(io.BytesIO(archive.read(f"{number}/system.mta"))))

    return each_record(path, numbers, read_system)


def _atoms_of(system: zipfile.ZipFile) -> int:
    """Return the number of atoms in an opened system."""
    return len(_array_in(system.read("types.npy")))


def _structure_of(system: zipfile.ZipFile) -> Structure:
    """Return the geometry of an opened system."""
    files = "positions.npy", "cell.npy", "pbc.npy"
    return Structure(*(_array_in(system.read(name)) for name in files))


def _array_in(content: bytes) -> Any:
    """Read a .npy file. `np.load` would parse each header anew, which takes most of its time."""
    start = content.index(b"\n", _NPY_PREFIX) + 1
    shape, is_by_column, dtype = _parsed_header(content[:start])
    values = np.frombuffer(content, dtype, offset=start)
    return values.reshape(shape, order="F" if is_by_column else "C")


@functools.lru_cache(1024)
def _parsed_header(header: bytes) -> Any:
    """Return the shape, whether the order is Fortran's, and the dtype from a .npy header."""
    file = io.BytesIO(header)
    npy: Any = np.lib.format
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _offsets(path: Path) -> Any:
    """Return the offsets of the systems' atoms in a memory-mapped dataset, from 0 to the total."""
    offsets = np.load(path / "na.npy", mmap_mode="r")
    count = np.load(path / "ns.npy").item()
    if offsets.shape != (count + 1,) or offsets[0] != 0:
        raise ValueError(f"na.npy must start at 0 and have {count + 1:,} entries, as ns.npy says")
    return offsets
