"""Read the sizes of files, taking from indexes whatever has not changed."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._errors import PlanError
from ..planning._arrays import Ints
from ..planning._columns import as_column
from ..planning._options import PLAIN
from . import _index, _workers
from ._digest import identity, let_settle
from ._edges import count_edges
from ._format import Query, Span
from ._registry import explained
from ._sources import Item

_WORTH_WORKERS = 8 << 20  # bytes


class Scanned(NamedTuple):
    """The sizes in pieces, the index that holds them if any does, and how many files were read."""

    pieces: list[Ints]
    stored: Path | None
    read: int


class Scan:
    """The sizes of `items`, which `paths` stand for."""

    def __init__(
        self, paths: list[Path], items: list[Item], query: Query, format_name: str | None
    ) -> None:
        self._items = [item._replace(path=item.path.absolute()) for item in items]
        self._query = query
        self._source = {"paths": [str(path.absolute()) for path in paths], "format": format_name}
        self._folders = _index.folders_for(self._items[0].path)
        self._prefix = _index.name_of(dataclasses.asdict(query))
        self._name = f"{self._prefix}-{_index.name_of([str(p.resolve()) for p in paths])}"

    def default_index(self) -> Path:
        return _index.first_writable(self._folders) / (self._name + _index.SUFFIX)

    def current_index(self, in_full: bool, newest: bool) -> Scanned | None:
        """The index of exactly these files as they are now. If `newest`, of today's format."""
        keys = self._keys()
        for path, entries, sizes in self._indexes(None, in_full, newest):
            if [entry[:3] for entry in entries] == keys:
                return Scanned([sizes], path, 0)
        return None

    def run(self, target: Path | None, workers: int, ray: str | None) -> Scanned:
        """Scan what no index has, and store it all in `target` if that is given."""
        with _index.sole_writer(target):
            if target:
                let_settle(file for path, form in self._items for file in form.files(path))
            keys, known = self._keys(), {}
            for path, entries, sizes in self._indexes(target, True, target is not None):
                if path == target and [entry[:3] for entry in entries] == keys:
                    return Scanned([sizes], path, 0)
                ends = np.cumsum([entry[3] for entry in entries]).tolist()
                for entry, end in zip(entries, ends, strict=True):
                    known[tuple(entry[:3])] = [sizes[end - entry[3] : end]]
            wanted = dict(zip(map(tuple, keys), self._items, strict=True))
            missing = {key: item for key, item in wanted.items() if key not in known}
            journal = _index.Journal(target)
            known |= self._read(missing, journal, workers, ray)
            for key, now in zip(keys, self._keys(), strict=True):
                if key != now:
                    raise PlanError(
                        f"{key[0]} changed while it was read. Try again once it is whole."
                    )
            pieces = [piece for key in keys for piece in known[tuple(key)]]
            if not sum(map(len, pieces)):
                raise PlanError(f"{self._items[0].path} holds no samples. Check the path.")
            if target:
                files = [[*key, sum(map(len, known[tuple(key)]))] for key in keys]
                content = {"query": dataclasses.asdict(self._query), "files": files, **self._source}
                _index.write(target, content, {PLAIN: pieces})
                journal.discard()
                pieces = [_index.read(target).arrays[PLAIN]]
            return Scanned(pieces, target, len(missing))

    def _keys(self) -> list[list[str]]:
        return [
            [str(path.resolve()), f"{form.name}/{form.version}", identity(form.files(path))]
            for path, form in self._items
        ]

    def _indexes(
        self, target: Path | None, in_full: bool, newest: bool
    ) -> Iterator[tuple[Path, list[Any], Ints]]:
        """Every index for this query near the data or in the cache, the likeliest first."""
        paths = [p for folder in self._folders for p in folder.glob(f"{self._prefix}-*")]
        paths.sort(key=lambda path: path.stem != self._name)
        for path in dict.fromkeys([target, *paths] if target else paths):
            found = _index.read_if_sound(path, in_full)
            if found and newest and found.version < _index.VERSION:
                continue
            if found and found[0] and _index.name_of(found[0].get("query")) == self._prefix:
                yield path, found[0]["files"], found[1][PLAIN]

    def _read(
        self, items: dict[Any, Item], journal: _index.Journal, workers: int, ray: str | None
    ) -> dict[Any, list[Ints]]:
        spans = {}
        for key, (path, form) in items.items():
            with explained(path, form.name):
                if path.is_file() and not path.stat().st_size:
                    raise PlanError(f"{path} is empty. Restore or remove it.")
                spans[key] = form.split(path, self._query)
        names = {
            (key, span): _index.name_of(self._prefix, key, span)
            for key in items
            for span in spans[key]
        }
        done = {part: found[PLAIN] for part, name in names.items() if (found := journal.get(name))}
        todo = [part for part in names if part not in done]
        size = sum(
            file.stat().st_size for path, form in items.values() for file in form.files(path)
        )
        if len(names) == len(items) and size < _WORTH_WORKERS and not self._query.edges:
            workers = 1
        tasks = [functools.partial(_attempt, items[key], self._query, span) for key, span in todo]
        with _workers.progress(len(todo), "part", always=False) as advance:
            for number, sizes in _workers.run(tasks, workers, ray):
                if sizes is not None:
                    done[todo[number]] = sizes
                    if len(names) > 1:
                        journal.put(names[todo[number]], {PLAIN: sizes})
                advance(1)
        return {
            key: [done[key, span] for span in spans[key]]
            if all((key, span) in done for span in spans[key])
            else [_read_part(item, self._query, None)]
            for key, item in items.items()
        }


def _attempt(item: Item, query: Query, span: Span) -> Ints | None:
    """None if a span fails: only a read from the start can tell the line, or that it was sound."""
    try:
        return _read_part(item, query, span)
    except PlanError:
        if span is None or not item.format.guesses_spans:
            raise
        return None


def _read_part(item: Item, query: Query, span: Span) -> Ints:
    path, form = item
    first = span[0] if span and not form.guesses_spans else 0
    with explained(path, form.name):
        if not query.edges:
            return as_column(form.sizes(path, query, span), f"{path}")
        counts: list[int] = []
        try:
            for edges in count_edges(form.structures(path, span), query):
                counts.append(edges)
        except PlanError:
            raise
        except (ValueError, RuntimeError, OSError, KeyError) as error:
            raise PlanError(
                f"{path}, record {first + len(counts):,}: its edges cannot be counted: {error}. "
                "Correct or remove that structure."
            ) from error
        return as_column(counts, f"{path}")
