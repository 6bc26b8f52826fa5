"""ASE's SQLite database, by id. ASE's own reader would create tables in a file that lacks them.

Words used here:
- span: a range of the rows' ids that one process reads, as (start, end). None is all of them.
- `query.edges`: the user wants neighbours counted, which is slow, so spans are shorter.
"""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._format import Query, Span, Structure, record_spans
from ._sqlite import SqliteFormat, connect, tables_with

_SIZES_PER_SPAN = 1 << 18  # at least. Reading one column of numbers is very quick.
_ALL_IDS = (0, 1 << 62)


class AseDatabase(SqliteFormat):
    """The table "systems" that `ase.db` writes. A span is a range of its ids."""

    name = "ase-db"
    unit = "atoms"

    def claims_database(self, database: sqlite3.Connection) -> bool:
        """Return whether it has ASE's table, unless that is empty and GraphNeT's are there."""
        # Opening any database with ASE leaves an empty table of systems in it.
        if "systems" not in tables_with(database, "natoms"):
            return False
        first_row = database.execute("SELECT 1 FROM systems LIMIT 1").fetchone()
        return bool(first_row) or not tables_with(database, "event_no")

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the ids, up to the highest, into spans."""
        with connect(path) as database:
            (last,) = database.execute("SELECT coalesce(max(id), 0) FROM systems").fetchone()
        if query.edges:
            return record_spans(last + 1, query)
        return record_spans(last + 1, query, least=_SIZES_PER_SPAN)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the stored number of atoms of each row in a span."""
        return np.fromiter((atoms for (atoms,) in _rows(path, "natoms", span)), np.int64)

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each row in a span."""
        for positions, cell, pbc in _rows(path, "positions, cell, pbc", span):
            periodic = [bool(pbc & bit) for bit in (1, 2, 4)]  # ASE stores a bit for each axis
            yield Structure(np.frombuffer(positions, "<f8"), np.frombuffer(cell, "<f8"), periodic)


def _rows(path: Path, columns: str, span: Span) -> Iterator[Any]:
    """Yield these columns of the rows in a span, in the order of their ids."""
    with connect(path) as database:
        yield from database.execute(
            f"SELECT {columns} FROM systems WHERE id >= ? AND id < ? ORDER BY id",
            span or _ALL_IDS,
        )
