"""GraphNeT's LMDB: a folder, with a dict of tables under each event's number.

Words used here:
- event, pulse: a sample, and one reading of a sensor within it. A table of pulses has a row for
  each.
- span: a range of events that one process reads, as (start, end). None is all of them.
- environment, transaction: lmdb's words for an open file, and for a view of it to read from.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...planning import Ints
from ...support import PlanError, need
from .._format import Format, Query, Span, each_record, only_one, record_spans, within
from ._lmdb import reading
from ._pickles import fields_in

if TYPE_CHECKING:
    from lmdb import Environment, Transaction

_FILE = "data.mdb"
_SERIALISATION = b"__meta_serialization__"
_GRAPHS = "data_representations"  # an event's entry that is no table
_TRIED_EVENTS = 200  # to find the tables with several rows for an event


class GraphnetLmdb(Format):
    """The folder of GraphNeT's `LMDBDataset`. A sample's size is its event's pulses."""

    name = "graphnet-lmdb"
    unit = "pulses"
    options = ("table",)

    def claims(self, path: Path) -> bool:
        """Return whether the folder has an LMDB file that says how GraphNeT serialised it."""
        if not (path / _FILE).is_file():
            return False
        with reading(path / _FILE) as transaction:
            return transaction.get(_SERIALISATION) is not None

    def files(self, path: Path) -> list[Path]:
        """Return the folder's one file of data."""
        return [path / _FILE]

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the events into spans."""
        with reading(path / _FILE) as transaction:
            return record_spans(len(_events(transaction)), query)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the pulses of each event in a span.

        Unless the user names it, the table of pulses is that with several rows for an event.
        """
        with reading(path / _FILE) as transaction:
            events = _events(transaction)
            first_row_counts = list(_row_counts(path, transaction, events[:_TRIED_EVENTS]))
            names = sorted({name for rows in first_row_counts for name in rows})
            for name in query.table or ():
                if name not in names:
                    raise PlanError(f"{path} has no table {name!r}. Choose from {names}.")
            repeating = [
                name for name in names if any(rows.get(name, 0) > 1 for rows in first_row_counts)
            ]
            tables = query.table or [only_one(path, repeating, "table", "table of pulses")]
            return _pulses(path, transaction, tables, events[within(span)])


def pulses_in_lmdb(
    path: Path, tables: Sequence[str], events: Ints, opened: "Environment | None"
) -> Ints:
    """Count the pulses of these events, for a dataset object.

    `opened` is the dataset's own environment, if it has one: a process can open the file only once.
    """
    with opened.begin() if opened else reading(path / _FILE) as transaction:
        return _pulses(path, transaction, tables, events.tolist())


def _pulses(
    path: Path, transaction: "Transaction", tables: Sequence[str], events: list[int]
) -> Ints:
    """Count each event's rows in these tables together."""
    by_event = _row_counts(path, transaction, events)
    return np.array([sum(rows.get(table, 0) for table in tables) for rows in by_event], np.int64)


def _events(transaction: "Transaction") -> list[int]:
    """Return the numbers of all events in the file, in ascending order."""
    events = []
    for key in transaction.cursor().iternext(values=False):
        with contextlib.suppress(ValueError):  # GraphNeT's metadata has keys that are no numbers
            events.append(int(key))
    return sorted(events)


def _row_counts(
    path: Path, transaction: "Transaction", events: list[int]
) -> Iterator[dict[str, int]]:
    """Yield, for each event, its number of rows in each table."""
    method = bytes(transaction.get(_SERIALISATION, b"pickle")).decode()
    parse = _parser(path, method)

    def read(event: int) -> dict[str, int]:
        """Return one event's number of rows in each table."""
        value = transaction.get(b"%d" % event)
        if value is None:
            raise KeyError(event)
        entries = parse(bytes(value))
        tables = {name: table for name, table in entries.items() if name != _GRAPHS}
        # A table is a dict of columns, and any one of them tells its length.
        return {name: len(next(iter(table.values()), ())) for name, table in tables.items()}

    return each_record(path, events, read)


def _parser(path: Path, method: str) -> Callable[[bytes], Any]:
    """Return the function that decodes an event, for the `method` by which GraphNeT wrote it."""
    if method == "msgpack":
        return need("msgpack", f"Reading {path}", extra="").unpackb  # type: ignore[no-any-return]
    if method not in ("pickle", "dill", "json"):
        raise PlanError(
            f"{path} was written by a function of your own, which it does not hold. Measure the "
            "dataset instead: sizes_of(dataset, lambda graph: graph.num_nodes)."
        )
    # `fields_in` reads a pickle without running anything that it names.
    return json.loads if method == "json" else fields_in
