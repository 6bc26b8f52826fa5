"""Read the sizes of files, taking from indexes whatever has not changed."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..planning import PLAIN, Ints, as_column
from ..support import PlanError
from . import _index, _workers
from ._edges import counts_of
from ._file_identity import identity, let_settle
from ._format import Note, Query, Reading, Span
from ._registry import explained
from ._sharing import FinishedElsewhere, Part, SharedScan
from ._sources import Item

_WORTH_WORKERS = 8 << 20  # bytes


class Scanned(NamedTuple):
    """The sizes in pieces, the index that holds them if any does, and how many files were read.

    `notes` say how each file was read. If there are `names`, those sizes take turns in the pieces.
    """

    pieces: list[Ints]
    stored: Path | None
    read: int
    notes: dict[str, Note]
    names: tuple[str, ...] = ()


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
        if target:
            let_settle(file for path, form in self._items for file in form.files(path))
        while True:
            with contextlib.suppress(FinishedElsewhere):  # the next round finds it in the index
                return self._run(target, workers, ray)

    def _run(self, target: Path | None, workers: int, ray: str | None) -> Scanned:
        shared, keys, known = SharedScan(target), self._keys(), {}
        for path, entries, sizes, notes in self._indexes(target, True, target is not None):
            if path == target and [entry[:3] for entry in entries] == keys:
                return Scanned([sizes], path, 0, notes)
            ends = np.cumsum([entry[3] for entry in entries]).tolist()
            for entry, end in zip(entries, ends, strict=True):
                known[tuple(entry[:3])] = [Reading(sizes[end - entry[3] : end], notes[entry[0]])]
        wanted = dict(zip(map(tuple, keys), self._items, strict=True))
        missing = {key: item for key, item in wanted.items() if key not in known}
        known |= self._read(missing, shared, workers, ray)
        for key, now in zip(keys, self._keys(), strict=True):
            if key != now:
                raise PlanError(f"{key[0]} changed while it was read. Try again once it is whole.")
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
            shared.finish(content, {PLAIN: pieces})
            index = _index.read(target)
            # A named index may have been written meanwhile by a scan of something else.
            if _index.name_of(index.content) != _index.name_of(content):
                raise FinishedElsewhere
            pieces = [index.arrays[PLAIN]]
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
            if found and newest and found.version < _index.CHECKED_VERSION:
                continue
            if found and found[0] and _index.name_of(found[0].get("query")) == self._prefix:
                yield path, found[0]["files"], found[1][PLAIN], notes_in(found[0])

    def _read(
        self, items: dict[Any, Item], shared: SharedScan, workers: int, ray: str | None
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
        size = sum(
            file.stat().st_size for path, form in items.values() for file in form.files(path)
        )
        if len(names) == len(items) and size < _WORTH_WORKERS and not self._query.edges:
            workers = 1
        tasks = {
            name: functools.partial(_attempt, items[key], self._query, span)
            for (key, span), name in names.items()
        }
        by_name = {}
        with _workers.progress(len(tasks), "part") as advance:
            for name, part in shared.parts(tasks, workers, ray):
                if part is not None:
                    by_name[name] = Reading(part.columns[PLAIN], _note(part.note))
                advance(1)
        done = {part: by_name[name] for part, name in names.items() if name in by_name}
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


def _attempt(item: Item, query: Query, span: Span) -> Part | None:
    """None if a span fails: only a read from the start can tell the line, or that it was sound."""
    try:
        sizes, note = _read_part(item, query, span)
        return Part({PLAIN: sizes}, note)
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
            for structure in form.structures(path, span):
                counts += counts_of(structure, query)
        except PlanError:
            raise
        except (ValueError, RuntimeError, OSError, KeyError) as error:
            record = first + len(counts) // len(query.counted)
            raise PlanError(
                f"{path}, record {record:,}: its edges cannot be counted: {error}. "
                "Correct or remove that structure."
            ) from error
        # Whatever makes the count of structures doubtful holds for their edges too.
        doubts = form.doubts(path, span)
        return Reading(as_column(counts, f"{path}"), Note(None, query.unit, doubts))
