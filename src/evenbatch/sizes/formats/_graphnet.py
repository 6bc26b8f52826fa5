"""GraphNeT's SQLite and Parquet datasets: a sample is an event, and its size is its pulses.

The truth table has one row for each event, and a table of pulses has one for each pulse.
`_protocols` counts a dataset object's pulses with the same functions.

Words used here:
- pulse: one reading of a sensor during an event.
- chunk: one of a Parquet table's numbered files. Chunks of one number hold the same events.
- span: a range of chunks that one process reads, as (start, end). None is all of them.
- query: the user's options, of which `table` and `truth_table` name the tables to read.
"""

import itertools
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...planning import Ints
from ...support import PlanError, need
from .._format import Format, Query, Span, each_record, only_one, record_spans, within
from ._sqlite import SqliteFormat, connect, quoted, tables_with

EVENT = "event_no"  # the column that says which event a row belongs to
_TRIED_ROWS = 10_000  # of each table, to see whether events repeat in it
_CHUNKS_PER_SPAN = 16  # at least


class _ParquetLayout(NamedTuple):
    """The tables to read in a Parquet dataset, and how many files each has."""

    pulse_tables: Sequence[str]
    truth_table: str
    chunks: int


class GraphnetSqlite(SqliteFormat):
    """GraphNeT's tables in one SQLite database."""

    name = "graphnet-sqlite"
    unit = "pulses"
    options = ("table", "truth_table")

    def claims_database(self, database: sqlite3.Connection) -> bool:
        """Return whether any table has GraphNeT's column of event numbers."""
        return bool(tables_with(database, EVENT))

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the pulses of each event, in the order of the truth table."""
        with connect(path) as database:

            def events(table: str, limit: int = -1) -> Ints:
                """Return the event of each row of a table. SQLite takes -1 for no limit."""
                rows = database.execute(f"SELECT {EVENT} FROM {quoted(table)} LIMIT {limit}")
                return np.fromiter((event for (event,) in rows), np.int64)

            names = tables_with(database, EVENT)
            pulse_tables, truth = _tables(
                path, names, lambda table: events(table, _TRIED_ROWS), query
            )
            return pulses_in_database(path, pulse_tables, events(truth))


class GraphnetParquet(Format):
    """A folder with a subfolder for each table, which holds numbered files, or chunks."""

    name = "graphnet-parquet"
    unit = "pulses"
    options = ("table", "truth_table")

    def claims(self, path: Path) -> bool:
        """Return whether the folder has such a subfolder, with a column of event numbers."""
        names = _folders(path)
        return bool(names) and EVENT in _parquet().read_schema(_chunk(path, names[0], 0)).names

    def files(self, path: Path) -> list[Path]:
        """Return the Parquet files of all tables."""
        return sorted(file for name in _folders(path) for file in (path / name).glob("*.parquet"))

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the chunks into spans."""
        return record_spans(self._layout(path, query).chunks, query, least=_CHUNKS_PER_SPAN)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the pulses of each event in a span of chunks."""
        pulse_tables, truth, chunks = self._layout(path, query)
        return pulses_in_chunks(path, pulse_tables, truth, range(chunks)[within(span)])

    def _layout(self, path: Path, query: Query) -> _ParquetLayout:
        """Choose the tables to read, going by their first chunks, and count the chunks."""
        names = _folders(path)
        pulse_tables, truth = _tables(path, names, lambda table: _events(path, table, 0), query)
        chunks = max(
            len(list((path / table).glob("*.parquet"))) for table in (*pulse_tables, truth)
        )
        return _ParquetLayout(pulse_tables, truth, chunks)


def pulses_in_database(path: Path, tables: Sequence[str], events: Ints, key: str = EVENT) -> Ints:
    """Count each event's rows in these SQLite tables together. `key` is the events' column."""
    total = np.zeros(len(events), np.int64)
    with connect(path) as database:
        for table in tables:
            select = f"SELECT {quoted(key)}, count(*) FROM {quoted(table)} GROUP BY 1 ORDER BY 1"
            # The rows are read into one flat array: event, count, event, count, and so on.
            flat = np.fromiter(itertools.chain.from_iterable(database.execute(select)), np.int64)
            total += _looked_up(events, ascending=flat[::2], counts=flat[1::2])
    return total


def pulses_in_chunks(
    path: Path, tables: Sequence[str], truth: str, chunks: Sequence[int], key: str = EVENT
) -> Ints:
    """Count the pulses of the events in these Parquet chunks. Within a chunk, events ascend."""

    def read(chunk: int) -> Any:
        """Return the pulses of each event of one chunk."""
        events = np.sort(_events(path, truth, chunk, key))
        counted = (
            np.unique(_events(path, table, chunk, key), return_counts=True) for table in tables
        )
        return sum(_looked_up(events, *pair) for pair in counted)

    return np.concatenate(list(each_record(path, chunks, read)))


def _looked_up(events: Ints, ascending: Ints, counts: Ints) -> Ints:
    """Return the count of each of `events`, and 0 for one that has no pulses.

    `ascending` has the sorted events that have pulses, and `counts` how many each of those has.
    """
    place = np.searchsorted(ascending, events)
    # An event past the last has the place after the end, so both arrays get an entry there.
    is_listed = np.append(ascending, 0)[place] == events
    return np.where(is_listed, np.append(counts, 0)[place], 0)


def _tables(
    path: Path, names: list[str], some_events: Callable[[str], Ints], query: Query
) -> tuple[Sequence[str], str]:
    """Choose the tables of pulses and the truth table among `names`, unless the user has.

    Events repeat in a table of pulses, and not in a truth table. `some_events` takes a table's
    name, and gives the events of its first rows.
    """
    asked = list(query.table or ())
    if query.truth_table:
        asked.append(query.truth_table)
    for name in asked:
        if name not in names:
            raise PlanError(f"{path} has no table {name!r}. Choose from {names}.")
    repeating = [name for name in names if _has_repeats(some_events(name))]
    pulse_tables = query.table or [only_one(path, repeating, "table", "table of pulses")]
    if query.truth_table:
        return pulse_tables, query.truth_table
    # Of the other tables, prefer one called "truth", and then one with that in its name.
    candidates = [name for name in names if name not in (*repeating, *pulse_tables)]
    named_truth = [name for name in candidates if "truth" in name.lower()]
    if "truth" in candidates:
        return pulse_tables, "truth"
    return pulse_tables, only_one(path, named_truth or candidates, "truth_table", "truth table")


def _has_repeats(events: Ints) -> bool:
    """Return whether any event occurs more than once."""
    return len(np.unique(events)) < len(events)


def _folders(path: Path) -> list[str]:
    """Return the names of a Parquet dataset's tables: the subfolders that have a first chunk."""
    return sorted(entry.name for entry in path.iterdir() if _chunk(path, entry.name, 0).is_file())


def _chunk(path: Path, table: str, number: int) -> Path:
    """Return the path of a table's Parquet file of this number."""
    return path / table / f"{table}_{number}.parquet"


def _events(path: Path, table: str, number: int, key: str = EVENT) -> Ints:
    """Return the event of each row in one chunk of a table."""
    with _parquet().ParquetFile(_chunk(path, table, number)) as file:
        events: Ints = file.read([key], use_threads=False)[key].to_numpy()
    return events


def _parquet() -> Any:
    """Import `pyarrow.parquet`, or raise an error that says how to install it."""
    return need("pyarrow.parquet", "Reading Parquet", "arrow")
