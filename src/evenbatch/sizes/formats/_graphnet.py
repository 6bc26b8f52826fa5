"""GraphNeT's SQLite and Parquet datasets: the pulses of each event of the truth table."""

import itertools
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...planning import Ints
from ...support import PlanError, need
from .._format import Format, Query, Span, each_record, only_one, record_spans, within
from ._sqlite import SqliteFormat, connect, quoted, tables_with

EVENT = "event_no"


class GraphnetSqlite(SqliteFormat):
    name, unit, options = "graphnet-sqlite", "pulses", ("table", "truth_table")

    def claims_database(self, database: sqlite3.Connection) -> bool:
        return bool(tables_with(database, EVENT))

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        with connect(path) as database:

            def events(table: str, limit: int = -1) -> Ints:
                rows = database.execute(f"SELECT {EVENT} FROM {quoted(table)} LIMIT {limit}")
                return np.fromiter((event for (event,) in rows), np.int64)

            names = tables_with(database, EVENT)
            pulses, truth = _tables(path, names, lambda table: events(table, 10_000), query)
            return pulses_in_database(path, pulses, events(truth))


class GraphnetParquet(Format):
    name, unit, options = "graphnet-parquet", "pulses", ("table", "truth_table")

    def claims(self, path: Path) -> bool:
        names = _folders(path)
        return bool(names) and EVENT in _parquet().read_schema(_chunk(path, names[0], 0)).names

    def files(self, path: Path) -> list[Path]:
        return sorted(file for name in _folders(path) for file in (path / name).glob("*.parquet"))

    def split(self, path: Path, query: Query) -> list[Span]:
        return record_spans(self._layout(path, query)[2], query, 16)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        pulses, truth, chunks = self._layout(path, query)
        return pulses_in_chunks(path, pulses, truth, range(chunks)[within(span)])

    def _layout(self, path: Path, query: Query) -> tuple[Sequence[str], str, int]:
        names = _folders(path)
        pulses, truth = _tables(path, names, lambda table: _events(path, table, 0), query)
        chunks = max(len(list((path / table).glob("*.parquet"))) for table in (*pulses, truth))
        return pulses, truth, chunks


def pulses_in_database(path: Path, tables: Sequence[str], events: Ints, key: str = EVENT) -> Ints:
    total = np.zeros(len(events), np.int64)
    with connect(path) as database:
        for table in tables:
            select = f"SELECT {quoted(key)}, count(*) FROM {quoted(table)} GROUP BY 1 ORDER BY 1"
            flat = np.fromiter(itertools.chain.from_iterable(database.execute(select)), np.int64)
            total += _looked_up(events, flat[::2], flat[1::2])
    return total


def pulses_in_chunks(
    path: Path, tables: Sequence[str], truth: str, chunks: Sequence[int], key: str = EVENT
) -> Ints:
    def read(chunk: int) -> Any:
        events = np.sort(_events(path, truth, chunk, key))
        counted = (np.unique(_events(path, t, chunk, key), return_counts=True) for t in tables)
        return sum(_looked_up(events, *pair) for pair in counted)

    return np.concatenate(list(each_record(path, chunks, read)))


def _looked_up(events: Ints, ascending: Ints, counts: Ints) -> Ints:
    """The count of each event, and 0 for one that has no pulses."""
    place = np.searchsorted(ascending, events)
    found: Ints = np.append(counts, 0)[place] * (np.append(ascending, 0)[place] == events)
    return found


def _tables(
    path: Path, names: list[str], some_events: Callable[[str], Ints], query: Query
) -> tuple[Sequence[str], str]:
    """The tables of pulses, where events repeat, and the truth table, where they do not."""
    for name in (*(query.table or ()), *filter(None, [query.truth_table])):
        if name not in names:
            raise PlanError(f"{path} has no table {name!r}. Choose from {names}.")
    repeating = [n for n in names if len(np.unique(events := some_events(n))) < len(events)]
    pulses = query.table or [only_one(path, repeating, "table", "table of pulses")]
    single = [name for name in names if name not in (*repeating, *pulses)]
    likely = [n for n in single if n == "truth"] or [n for n in single if "truth" in n.lower()]
    return pulses, query.truth_table or only_one(
        path, likely or single, "truth_table", "truth table"
    )


def _folders(path: Path) -> list[str]:
    return sorted(entry.name for entry in path.iterdir() if _chunk(path, entry.name, 0).is_file())


def _chunk(path: Path, table: str, number: int) -> Path:
    return path / table / f"{table}_{number}.parquet"


def _events(path: Path, table: str, number: int, key: str = EVENT) -> Ints:
    with _parquet().ParquetFile(_chunk(path, table, number)) as file:
        events: Ints = file.read([key], use_threads=False)[key].to_numpy()
    return events


def _parquet() -> Any:
    return need("pyarrow.parquet", "Reading Parquet", "arrow")
