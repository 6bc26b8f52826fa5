"""What the formats share that keep samples in SQLite: ASE's and GraphNeT's."""

import contextlib
import sqlite3
from pathlib import Path

from .._format import Format, starts_with


class SqliteFormat(Format):
    """An SQLite database. A subclass tells from its tables whether it is of that format."""

    suffixes = (".db", ".sqlite", ".sqlite3")

    def claims(self, path: Path) -> bool:
        """Return whether the file is an SQLite database that `claims_database` accepts."""
        if not starts_with(path, b"SQLite format 3\0"):
            return False
        with connect(path) as database:
            return self.claims_database(database)

    def claims_database(self, database: sqlite3.Connection) -> bool:
        """Return whether an open database has this format's tables."""
        raise NotImplementedError

    def files(self, path: Path) -> list[Path]:
        """Return the database, and its write-ahead log if that holds rows."""
        return [path, _log(path)] if _has_log(path) else [path]


def connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """Open a database read-only. Unless a write-ahead log holds rows, no lock file is made."""
    mode = "mode=ro" if _has_log(path) else "immutable=1"
    return contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True))


def tables_with(database: sqlite3.Connection, column: str) -> list[str]:
    """Return the names of the tables that have this column."""
    names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    find_column = "SELECT 1 FROM pragma_table_info(?) WHERE name = ?"
    return [name for (name,) in names if database.execute(find_column, (name, column)).fetchone()]


def quoted(name: str) -> str:
    """Quote the name of a table or column for SQL."""
    return '"' + name.replace('"', '""') + '"'


def _log(path: Path) -> Path:
    """Return the path of a database's write-ahead log, where SQLite keeps its newest rows."""
    return Path(f"{path.resolve()}-wal")


def _has_log(path: Path) -> bool:
    """Return whether a database has a write-ahead log that is not empty."""
    return _log(path).is_file() and _log(path).stat().st_size > 0
