"""What SQLite formats share."""

import contextlib
import sqlite3
from pathlib import Path

from .._format import Format, starts_with


class SqliteFormat(Format):
    suffixes = (".db", ".sqlite", ".sqlite3")

    def claims(self, path: Path) -> bool:
        if not starts_with(path, b"SQLite format 3\0"):
            return False
        with connect(path) as database:
            return self.claims_database(database)

    def claims_database(self, database: sqlite3.Connection) -> bool:
        raise NotImplementedError

    def files(self, path: Path) -> list[Path]:
        return [path, _log(path)] if _has_log(path) else [path]


def connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """Read-only. Unless a write-ahead log holds rows, not even a lock file is made."""
    mode = "mode=ro" if _has_log(path) else "immutable=1"
    return contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True))


def tables_with(database: sqlite3.Connection, column: str) -> list[str]:
    names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    has = "SELECT 1 FROM pragma_table_info(?) WHERE name = ?"
    return [name for (name,) in names if database.execute(has, (name, column)).fetchone()]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _log(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def _has_log(path: Path) -> bool:
    return _log(path).is_file() and _log(path).stat().st_size > 0
