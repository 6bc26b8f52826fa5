"""Read the sizes of files, taking from indexes whatever has not changed."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..planning import PLAIN, Ints, as_column
from ..support import PlanError
from . import _index, _workers
from ._digest import identity, let_settle
from ._edges import count_edges
from ._format import COUNTED_EDGES, Note, Query, Reading, Span
from ._registry import explained
from ._sources import Item

_WORTH_WORKERS = 8 << 20  # bytes


class Scanned(NamedTuple):
    """The sizes in pieces, the index that holds them if any does, and how many files were read.

    `notes` say how each file was read. If `paired`, atoms and edges take turns in the pieces.
    """

    pieces: list[Ints]
    stored: Path | None
    read: int
    notes: dict[str, Note]
    paired: bool = False


class Scan:
    """The sizes of `items`, which `paths` stand for."""

    def __init__(
        self, paths: list[Path], items: list[Item], query: Query, format_name: str | None
    ) -> None:
        self._items = [item._replace(path=item.path.absolute()) for item in items]
        self._query = query
        self._source = {"paths": [str(path.absolute()) for path in paths], "format": format_name}
        self._folders = _index.folders_for(self._items[0].path)
        self._prefix = _index.name_of(query.as_data())
        self._name = f"{self._prefix}-{_index.name_of([str(p.resolve()) for p in paths])}"

    def default_index(self) -> Path:
        return _index.first_writable(self._folders) / (self._name + _index.SUFFIX)

    def current_index(self, in_full: bool, newest: bool) -> Scanned | None:
        """The index of exactly these files as they are now. If `newest`, of today's format."""
        keys = self._keys()
        for path, entries, sizes, notes in self._indexes(None, in_full, newest):
            if [entry[:3] for entry in entries] == keys:
                return Scanned([sizes], path, 0, notes)
        return None

    def run(self, target: Path | None, workers: int, ray: str | None) -> Scanned:
        """Scan what no index has, and store it all in `target` if that is given."""
        with _index.sole_writer(target):
            if target:
                let_settle(file for path, form in self._items for file in form.files(path))
            keys, known = self._keys(), {}
            for path, entries, sizes, notes in self._indexes(target, True, target is not None):
                if path == target and [entry[:3] for entry in entries] == keys:
                    return Scanned([sizes], path, 0, notes)
                ends = np.cumsum([entry[3] for entry in entries]).tolist()
                for entry, end in zip(entries, ends, strict=True):
                    known[tuple(entry[:3])] = [
                        Reading(sizes[end - entry[3] : end], notes[entry[0]])
                    ]
            wanted = dict(zip(map(tuple, keys), self._items, strict=True))
            missing = {key: item for key, item in wanted.items() if key not in known}
            journal = _index.Journal(target)
            known |= self._read(missing, journal, workers, ray)
            for key, now in zip(keys, self._keys(), strict=True):
                if key != now:
                    raise PlanError(
                        f"{key[0]} changed while it was read. Try again once it is whole."
                    )
            pieces = [piece for key in keys for piece, _ in known[tuple(key)]]
            notes = {key[0]: known[tuple(key)][0].note for key in keys}
            if not sum(map(len, pieces)):
                raise PlanError(f"{self._items[0].path} holds no samples. Check the path.")
            if target:
                files = [[*key, sum(len(piece) for piece, _ in known[tuple(key)])] for key in keys]
                content: dict[str, Any] = {
                    "query": self._query.as_data(),
                    "files": files,
                    **self._source,
                }
                content["notes"] = [notes[key[0]] for key in keys]
                _index.write(target, content, {PLAIN: pieces})
                journal.discard()
                pieces = [_index.read(target).arrays[PLAIN]]
            return Scanned(pieces, target, len(missing), notes)

    def _keys(self) -> list[list[str]]:
        return [
            [str(path.resolve()), f"{form.name}/{form.version}", identity(form.files(path))]
            for path, form in self._items
        ]

    def _indexes(
        self, target: Path | None, in_full: bool, newest: bool
    ) -> Iterator[tuple[Path, list[Any], Ints, dict[str, Note]]]:
        """Every index for this query near the data or in the cache, the likeliest first."""
        paths = [p for folder in self._folders for p in folder.glob(f"{self._prefix}-*")]
        paths.sort(key=lambda path: path.stem != self._name)
        for path in dict.fromkeys([target, *paths] if target else paths):
            found = _index.read_if_sound(path, in_full)
            if found and newest and found.version < _index.VERSION:
                continue
            if found and found[0] and _index.name_of(found[0].get("query")) == self._prefix:
                yield path, found[0]["files"], found[1][PLAIN], notes_in(found[0])

    def _read(
        self, items: dict[Any, Item], journal: _index.Journal, workers: int, ray: str | None
    ) -> dict[Any, list[Reading]]:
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
        journaled = {part: journal.get_noted(name) for part, name in names.items()}
        done = {
            part: Reading(found[0][PLAIN], _note(found[1]))
            for part, found in journaled.items()
            if found
        }
        todo = [part for part in names if part not in done]
        size = sum(
            file.stat().st_size for path, form in items.values() for file in form.files(path)
        )
        if len(names) == len(items) and size < _WORTH_WORKERS and not self._query.edges:
            workers = 1
        tasks = [functools.partial(_attempt, items[key], self._query, span) for key, span in todo]
        with _workers.progress(len(todo), "part", always=False) as advance:
            for number, reading in _workers.run(tasks, workers, ray):
                if reading is not None:
                    done[todo[number]] = reading
                    if len(names) > 1:
                        journal.put(names[todo[number]], {PLAIN: reading.sizes}, reading.note)
                advance(1)
        return {
            key: [done[key, span] for span in spans[key]]
            if all((key, span) in done for span in spans[key])
            else [_read_part(item, self._query, None)]
            for key, item in items.items()
        }


def notes_in(content: dict[str, Any]) -> dict[str, Note]:
    """Those that an index has kept, so that reading it warns as reading the files would."""
    notes = content.get("notes") or [None] * len(content["files"])
    return {entry[0]: _note(note) for entry, note in zip(content["files"], notes, strict=True)}


def _note(stored: Any) -> Note:
    return Note(stored[0], stored[1], tuple(stored[2])) if stored else Note()


def _attempt(item: Item, query: Query, span: Span) -> Reading | None:
    """None if a span fails: only a read from the start can tell the line, or that it was sound."""
    try:
        return _read_part(item, query, span)
    except PlanError:
        if span is None or not item.format.guesses_spans:
            raise
        return None


def _read_part(item: Item, query: Query, span: Span) -> Reading:
    path, form = item
    first = span[0] if span and not form.guesses_spans else 0
    with explained(path, form.name):
        if not query.edges:
            found = form.sizes(path, query, span)
            sizes, note = found if isinstance(found, Reading) else Reading(found)
            return Reading(as_column(sizes, f"{path}"), note._replace(unit=note.unit or form.unit))
        counts: list[int] = []
        try:
            for edges in count_edges(form.structures(path, span), query):
                counts.append(edges)
        except PlanError:
            raise
        except (ValueError, RuntimeError, OSError, KeyError) as error:
            record = first + len(counts) // (1 + query.with_atoms)
            raise PlanError(
                f"{path}, record {record:,}: its edges cannot be counted: {error}. "
                "Correct or remove that structure."
            ) from error
        # Whatever makes the count of structures doubtful holds for their edges too.
        doubts = form.doubts(path, span)
        unit = f"{COUNTED_EDGES if query.with_atoms else 'edges'} under {query.cutoff:g}"
        return Reading(as_column(counts, f"{path}"), Note(None, unit, doubts))
