"""metatrain's zip and memory-mapped datasets."""

import functools
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._format import Format, Query, Span, Structure, each_record, record_spans, within

_NPY_PREFIX = 12  # bytes, after which only the end of its header is a line feed
_COUNTS = "metadata/atom_counts.npy"


class MetatrainZip(Format):
    name, suffixes, unit = "metatrain-zip", (".zip",), "atoms"

    def split(self, path: Path, query: Query) -> list[Span]:
        with zipfile.ZipFile(path) as archive:
            count = _count(archive)
            if not query.edges and _stored_counts(archive, count) is not None:
                return [None]
        # Each span reads the archive's whole directory, so there are few.
        return record_spans(count, Query(), max(256 if query.edges else 4096, count // 32))

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        with zipfile.ZipFile(path) as archive:
            count = _count(archive)
            if (stored := _stored_counts(archive, count)) is not None:
                return stored[within(span)]
            numbers = range(count)[within(span)]
            return list(_each(path, archive, numbers, _atoms_of))

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        with zipfile.ZipFile(path) as archive:
            numbers = range(_count(archive))[within(span)]
            yield from _each(path, archive, numbers, _structure_of)


class MetatrainMemmap(Format):
    name, unit = "metatrain-memmap", "atoms"

    def claims(self, path: Path) -> bool:
        return (path / "na.npy").is_file() and (path / "ns.npy").is_file()

    def files(self, path: Path) -> list[Path]:
        return [f for name in ("na.npy", "ns.npy", "x.bin", "c.bin") if (f := path / name).exists()]

    def split(self, path: Path, query: Query) -> list[Span]:
        return record_spans(len(_offsets(path)) - 1, query) if query.edges else [None]

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return np.diff(_offsets(path))[within(span)]

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        offsets = _offsets(path)
        count = len(offsets) - 1
        positions = np.memmap(path / "x.bin", "<f4", "r", shape=(int(offsets[-1]), 3))
        cells: Any = np.broadcast_to(0.0, (count, 3, 3))
        if (path / "c.bin").exists():
            cells = np.memmap(path / "c.bin", "<f4", "r", shape=(count, 3, 3))
        for i in range(count)[within(span)]:
            yield Structure(positions[offsets[i] : offsets[i + 1]], cells[i], cells[i].any(axis=1))


def _count(archive: zipfile.ZipFile) -> int:
    found = (re.fullmatch(r"(\d{1,18})/system\.mta", name) for name in archive.namelist())
    numbers = {int(match[1]) for match in found if match}
    if not numbers or max(numbers) != len(numbers) - 1:
        missing = min(set(range(len(numbers) + 1)) - numbers)
        raise ValueError(f"record {missing} is missing: there is no {missing}/system.mta")
    return len(numbers)


def _stored_counts(archive: zipfile.ZipFile, count: int) -> Any:
    """Appending adds a member of the same name, and `read` takes the last. Too few are stale."""
    if _COUNTS not in archive.namelist():
        return None
    stored = np.load(io.BytesIO(archive.read(_COUNTS)))
    return stored[:count] if len(stored) >= count else None


def _each(
    path: Path, archive: zipfile.ZipFile, numbers: range, read: Callable[[zipfile.ZipFile], Any]
) -> Iterator[Any]:
    """Yield `read` of each of these systems. A system is itself a zip file, of .npy files."""

    def read_system(number: int) -> Any:
        return read(zipfile.ZipFile(io.BytesIO(archive.read(f"{number}/system.mta"))))

    return each_record(path, numbers, read_system)


def _atoms_of(system: zipfile.ZipFile) -> int:
    return len(_array_in(system.read("types.npy")))


def _structure_of(system: zipfile.ZipFile) -> Structure:
    files = "positions.npy", "cell.npy", "pbc.npy"
    return Structure(*(_array_in(system.read(name)) for name in files))


def _array_in(content: bytes) -> Any:
    """Read a .npy file. `np.load` would parse each header anew, which takes most of its time."""
    start = content.index(b"\n", _NPY_PREFIX) + 1
    shape, is_by_column, dtype = _parsed_header(content[:start])
    return np.frombuffer(content, dtype, offset=start).reshape(
        shape, order="F" if is_by_column else "C"
    )


@functools.lru_cache(1024)
def _parsed_header(header: bytes) -> Any:
    file, npy = io.BytesIO(header), np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    return read(file)


def _offsets(path: Path) -> Any:
    offsets, count = np.load(path / "na.npy", mmap_mode="r"), np.load(path / "ns.npy").item()
    if offsets.shape != (count + 1,) or offsets[0] != 0:
        raise ValueError(f"na.npy must start at 0 and have {count + 1:,} entries, as ns.npy says")
    return offsets
