"""ASE's SQLite database, by id. ASE's own reader would create tables in a file that lacks them."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._format import Query, Span, Structure, record_spans
from ._sqlite import SqliteFormat, connect, tables_with


class AseDatabase(SqliteFormat):
    name, unit = "ase-db", "atoms"

    def claims_database(self, database: sqlite3.Connection) -> bool:
        # Opening any database with ASE leaves an empty table of systems in it.
        if "systems" not in tables_with(database, "natoms"):
            return False
        used = database.execute("SELECT 1 FROM systems LIMIT 1").fetchone()
        return bool(used) or not tables_with(database, "event_no")

    def split(self, path: Path, query: Query) -> list[Span]:
        with connect(path) as database:
            (last,) = database.execute("SELECT coalesce(max(id), 0) FROM systems").fetchone()
        return record_spans(last + 1, query, 1 << 18 if not query.edges else 4096)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return np.fromiter((atoms for (atoms,) in _rows(path, "natoms", span)), np.int64)

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        for positions, cell, pbc in _rows(path, "positions, cell, pbc", span):
            periodic = [bool(pbc & bit) for bit in (1, 2, 4)]
            yield Structure(np.frombuffer(positions, "<f8"), np.frombuffer(cell, "<f8"), periodic)


def _rows(path: Path, columns: str, span: Span) -> Iterator[Any]:
    with connect(path) as database:
        yield from database.execute(
            f"SELECT {columns} FROM systems WHERE id >= ? AND id < ? ORDER BY id",
            span or (0, 1 << 62),
        )
