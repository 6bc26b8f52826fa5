"""GraphNeT's LMDB: a folder, with a dict of tables under each event's number."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...planning import Ints
from ...support import PlanError, need
from .._format import Format, Query, Span, each_record, only_one, record_spans, within
from ._lmdb import reading
from ._pickles import fields_in

_FILE = "data.mdb"
_SERIALISATION = b"__meta_serialization__"
_GRAPHS = "data_representations"  # an event's entry that is no table
_TRIED_EVENTS = 200  # to find the tables with several rows for an event


class GraphnetLmdb(Format):
    name, unit, options = "graphnet-lmdb", "pulses", ("table",)

    def claims(self, path: Path) -> bool:
        if not (path / _FILE).is_file():
            return False
        with reading(path / _FILE) as transaction:
            return transaction.get(_SERIALISATION) is not None

    def files(self, path: Path) -> list[Path]:
        return [path / _FILE]

    def split(self, path: Path, query: Query) -> list[Span]:
        with reading(path / _FILE) as transaction:
            return record_spans(len(_events(transaction)), query)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        with reading(path / _FILE) as transaction:
            events = _events(transaction)
            tried = list(_rows(path, transaction, events[:_TRIED_EVENTS]))
            names = sorted({name for rows in tried for name in rows})
            for name in set(query.table or ()) - set(names):
                raise PlanError(f"{path} has no table {name!r}. Choose from {names}.")
            repeating = [name for name in names if any(rows.get(name, 0) > 1 for rows in tried)]
            tables = query.table or [only_one(path, repeating, "table", "table of pulses")]
            return _pulses(path, transaction, tables, events[within(span)])


def pulses_in_lmdb(path: Path, tables: Sequence[str], events: Ints, opened: Any) -> Ints:
    """`opened` is the dataset's own environment, if it has one: a process can have only one."""
    with opened.begin() if opened else reading(path / _FILE) as transaction:
        return _pulses(path, transaction, tables, events.tolist())


def _pulses(path: Path, transaction: Any, tables: Sequence[str], events: list[int]) -> Ints:
    each = _rows(path, transaction, events)
    return np.array([sum(rows.get(table, 0) for table in tables) for rows in each], np.int64)


def _events(transaction: Any) -> list[int]:
    events = []
    for key in transaction.cursor().iternext(values=False):
        with contextlib.suppress(ValueError):  # its own notes have names
            events.append(int(key))
    return sorted(events)


def _rows(path: Path, transaction: Any, events: list[int]) -> Iterator[dict[str, int]]:
    """The number of rows in each table, event by event."""
    parse = _parser(path, bytes(transaction.get(_SERIALISATION, b"pickle")).decode())

    def read(event: int) -> dict[str, int]:
        if (value := transaction.get(b"%d" % event)) is None:
            raise KeyError(event)
        tables = {name: table for name, table in parse(value).items() if name != _GRAPHS}
        return {name: len(next(iter(table.values()), ())) for name, table in tables.items()}

    return each_record(path, events, read)


def _parser(path: Path, method: str) -> Callable[[bytes], Any]:
    if method == "msgpack":
        return need("msgpack", f"Reading {path}", extra="").unpackb  # type: ignore[no-any-return]
    if method not in ("pickle", "dill", "json"):
        raise PlanError(
            f"{path} was written by a function of your own, which it does not hold. Measure the "
            "dataset instead: sizes_of(dataset, lambda graph: graph.num_nodes)."
        )
    return json.loads if method == "json" else fields_in
