"""What the formats share that keep structures in one LMDB file: ASE's, NequIP's and OCP's.

Words used here:
- structure: one sample, a molecule or a crystal.
- span: a range of records that one process reads, as (start, end). None is all of them.
- environment, transaction: lmdb's words for an open file, and for a view of it to read from.
"""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...support import PlanError, need
from .._format import Format, Query, Span, Structure, each_record, record_spans, within

if TYPE_CHECKING:
    from lmdb import Transaction


class AlreadyOpen(Exception):
    """The lmdb library lets a process open a file only once, and the user's dataset has."""


class LmdbFormat(Format):
    """An LMDB file with a structure under each numbered key. A subclass decodes the records."""

    suffixes = (".aselmdb", ".lmdb")
    unit = "atoms"

    def keys(self, path: Path, transaction: "Transaction") -> Sequence[int]:
        """Return the numbers of the samples' records, in the dataset's order."""
        raise NotImplementedError

    def atoms_in(self, value: bytes) -> int:
        """Return the number of atoms in one stored record."""
        raise NotImplementedError

    def structure_in(self, value: bytes) -> Structure:
        """Return the geometry in one stored record."""
        raise NotImplementedError

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the records into spans, by their position among `keys`."""
        with reading(path) as transaction:
            return record_spans(len(self.keys(path, transaction)), query)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the atoms of each record in a span."""
        return list(self._each(path, span, self.atoms_in))

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each record in a span."""
        return self._each(path, span, self.structure_in)

    def _each(self, path: Path, span: Span, parse: Callable[[bytes], Any]) -> Iterator[Any]:
        """Yield `parse` of the bytes of each record in a span."""
        with reading(path) as transaction:

            def read(key: int) -> Any:
                """Look up the record of this number, and parse it."""
                value = transaction.get(b"%d" % key)
                if value is None:
                    raise KeyError(key)
                return parse(bytes(value))

            yield from each_record(path, self.keys(path, transaction)[within(span)], read)


def check_count(path: Path, declared: Any, transaction: "Transaction") -> int:
    """Return the number of records that a file declares, or raise `PlanError` if it has fewer."""
    entries = transaction.stat()["entries"]
    if not isinstance(declared, int) or not 0 <= declared <= entries:
        raise PlanError(
            f"{path} declares {declared!r:.40} records, but has {entries:,} entries. "
            "Restore the file from its source."
        )
    return declared


@contextlib.contextmanager
def reading(path: Path) -> Iterator["Transaction"]:
    """Open an LMDB file without a lock, check that it is whole, and yield a transaction to read.

    Raise `AlreadyOpen` if this process has it open, and `PlanError` if it is cut off.
    """
    lmdb = need("lmdb", "Reading LMDB")
    try:
        environment = lmdb.open(str(path), subdir=False, readonly=True, lock=False)
    except lmdb.Error as error:
        if "already open" in str(error):
            raise AlreadyOpen(path) from error
        raise
    with environment:
        # Touching a mapped page past the end of the file would kill the process.
        page_size = environment.stat()["psize"]
        needed = (environment.info()["last_pgno"] + 1) * page_size
        status = path.stat()
        size = status.st_size
        ends_within_page = size % page_size != 0
        # A short file may only lack free pages at its end. It is cut off if it ends within a page,
        # or if a record cannot be read.
        if size < needed and (
            ends_within_page or not _can_be_walked(path, size, status.st_ctime_ns)
        ):
            raise PlanError(
                f"{path} is cut off at byte {size:,} of {needed:,}. Copy or download it again."
            )
        with environment.begin() as transaction:
            yield transaction


@functools.cache
def _can_be_walked(path: Path, *identity: int) -> bool:
    """Return whether every record can be read from a file that is shorter than its header says.

    LMDB does not write free pages at the end, so such a file may be whole. Another process reads
    every record, and dies if one lies past the end. `identity` only keys the cache of this result.
    """
    code = (
        "import lmdb, sys\n"
        "with lmdb.open(sys.argv[1], subdir=False, readonly=True, lock=False).begin() as reading:\n"
        "    for _ in reading.cursor(): pass"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, str(path)]
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0
