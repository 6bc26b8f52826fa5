"""What one-file LMDB formats share."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...support import PlanError, need
from .._format import Format, Query, Span, Structure, each_record, record_spans, within


class AlreadyOpen(Exception):
    """The lmdb library lets a process open a file only once, and the user's dataset has."""


class LmdbFormat(Format):
    suffixes, unit = (".aselmdb", ".lmdb"), "atoms"

    def keys(self, path: Path, transaction: Any) -> Sequence[int]:
        raise NotImplementedError

    def atoms_in(self, value: bytes) -> int:
        raise NotImplementedError

    def structure_in(self, value: bytes) -> Structure:
        raise NotImplementedError

    def split(self, path: Path, query: Query) -> list[Span]:
        with reading(path) as transaction:
            return record_spans(len(self.keys(path, transaction)), query)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return list(self._each(path, span, self.atoms_in))

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        return self._each(path, span, self.structure_in)

    def _each(self, path: Path, span: Span, parse: Callable[[bytes], Any]) -> Iterator[Any]:
        with reading(path) as transaction:

            def read(key: int) -> Any:
                if (value := transaction.get(b"%d" % key)) is None:
                    raise KeyError(key)
                return parse(value)

            yield from each_record(path, self.keys(path, transaction)[within(span)], read)


def check_count(path: Path, declared: Any, transaction: Any) -> int:
    entries = transaction.stat()["entries"]
    if not isinstance(declared, int) or not 0 <= declared <= entries:
        raise PlanError(
            f"{path} declares {declared!r:.40} records, but has {entries:,} entries. "
            "Restore the file from its source."
        )
    return declared


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    lmdb = need("lmdb", "Reading LMDB")
    try:
        environment = lmdb.open(str(path), subdir=False, readonly=True, lock=False)
    except lmdb.Error as error:
        if "already open" in str(error):
            raise AlreadyOpen(path) from error
        raise
    with environment:
        # Touching a mapped page past the end of the file would kill the process.
        page, status = environment.stat()["psize"], path.stat()
        needed, size = (environment.info()["last_pgno"] + 1) * page, status.st_size
        if size < needed and (size % page or not _can_be_walked(path, size, status.st_ctime_ns)):
            raise PlanError(
                f"{path} is cut off at byte {size:,} of {needed:,}. Copy or download it again."
            )
        with environment.begin() as transaction:
            yield transaction


@functools.cache
def _can_be_walked(path: Path, *identity: int) -> bool:
    """LMDB does not write free pages at the end, so a short file may be whole.

    Another process reads every record, and dies if one lies past the end.
    """
    code = (
        "import lmdb, sys\n"
        "with lmdb.open(sys.argv[1], subdir=False, readonly=True, lock=False).begin() as reading:\n"
        "    for _ in reading.cursor(): pass"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, str(path)]
    return not subprocess.run(command, env=environment, capture_output=True).returncode
