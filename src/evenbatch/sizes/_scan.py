"""Read the sizes of files, taking from indexes whatever has not changed.

`read_sizes` makes a `Scan` once it knows the files and their formats. Each file is split into
spans, which `_sharing` and `_workers` spread over processes.

Words used here:
- index: a file of ours that keeps sizes between runs. Its "content" is JSON data that says what
  they were read from.
- target: the path at which to write the index, or None to write none.
- query: what the user wants read, such as a column, or edges within a cutoff.
- item: a file, or a folder that is one dataset, with the `Format` that reads it.
- span: a part of a file that can be read by itself, as (start, end). None is the whole file.
- part, reading: the sizes of a span or a file, with their note.
- note: how sizes were found: their column, their unit, and "doubts", the texts of warnings.
- `PLAIN`: the name under which the one array of sizes is stored.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..planning import PLAIN, Ints, as_column
from ..support import PlanError
from . import _index, _workers
from ._edges import counts_of
from ._file_identity import identity, let_settle
from ._format import Note, Query, Reading, Span
from ._registry import explained
from ._sharing import FinishedElsewhere, Part, SharedScan
from ._sources import Item

_WORTH_WORKERS = 8 << 20  # bytes. Less is read before worker processes have started.


class _FileKey(NamedTuple):
    """Identifies a file as it is now, and its reader. Stored sizes hold while this is the same.

    An index lists each of its files as these three values, followed by its number of sizes.
    """

    path: str
    reader: str  # the format's name and version, as in "csv/4"
    identity: str


class _FoundIndex(NamedTuple):
    """An index on disk that was made for the same query, of these files or of others."""

    path: Path
    keys: list[_FileKey]
    counts: list[int]  # how many of the sizes belong to each file
    sizes: Ints
    notes: dict[str, Note]

    def as_result(self) -> "Scanned":
        """Return the index as the result of a scan that had no file to read."""
        return Scanned([self.sizes], self.path, 0, self.notes)

    def by_file(self) -> dict[_FileKey, list[Reading]]:
        """Split the sizes by the file that they came from."""
        readings = {}
        start = 0
        for key, count in zip(self.keys, self.counts, strict=True):
            readings[key] = [Reading(self.sizes[start : start + count], self.notes[key.path])]
            start += count
        return readings


class Scanned(NamedTuple):
    """The result of reading some files.

    Attributes:
        pieces: arrays that give the sizes once they are joined.
        stored: the index that holds them, if any does.
        read: how many files had to be read, since no index had them.
        notes: how each file was read, by its path.
        names: of the sizes, if several were measured. Each sample then has one entry for each name
            in turn, such as atoms, edges, atoms, edges.
    """

    pieces: list[Ints]
    stored: Path | None
    read: int
    notes: dict[str, Note]
    names: tuple[str, ...] = ()


class Scan:
    """Reads the sizes of some files.

    Args:
        paths: the files, folders or globs as the user gave them, which the index records.
        items: the files that those stand for, in order.
        query: what to read from each.
        format_name: the format that the user named, if any.
    """

    def __init__(
        self, paths: list[Path], items: list[Item], query: Query, format_name: str | None
    ) -> None:
        self._items = [item._replace(path=item.path.absolute()) for item in items]
        self._query = query
        self._source = {"paths": [str(path.absolute()) for path in paths], "format": format_name}
        self._folders = _index.folders_for(self._items[0].path)
        # An index's name is a hash of the query, and then a hash of the paths.
        self._prefix = _index.name_of(query.as_data())
        self._name = f"{self._prefix}-{_index.name_of([str(p.resolve()) for p in paths])}"

    def default_index(self) -> Path:
        """Return where the index goes if the user names no place."""
        return _index.first_writable(self._folders) / (self._name + _index.SUFFIX)

    def current_index(self, in_full: bool, newest: bool) -> Scanned | None:
        """Return the sizes from an index of exactly these files as they are now, if there is one.

        With `in_full`, all of its checksums are checked now, and not as its sizes are used. With
        `newest`, an index of the old format, which has no checksums, is passed over.
        """
        keys = self._keys()
        for index in self._indexes(target=None, in_full=in_full, newest=newest):
            if index.keys == keys:
                return index.as_result()
        return None

    def run(self, target: Path | None, workers: int, ray: str | None) -> Scanned:
        """Read the files that no index has, and store all sizes in `target` if that is given.

        `workers` is the number of local processes to use, and `ray` the address of a Ray cluster to
        use instead.
        """
        if target:
            # Wait until any further write would change the files' times, so that it outdates the
            # index.
            let_settle(
                file for path, file_format in self._items for file in file_format.files(path)
            )
        while True:
            with contextlib.suppress(FinishedElsewhere):  # the next round finds it in the index
                return self._run_once(target, workers, ray)

    def _run_once(self, target: Path | None, workers: int, ray: str | None) -> Scanned:
        """Do the work of `run`, or raise `FinishedElsewhere` if another process writes `target`.

        Return at once if `target` is up to date. Otherwise take what any index has of each file,
        read the other files, check that none changed meanwhile, and write `target`.
        """
        shared = SharedScan(target)
        keys = self._keys()
        readings: dict[_FileKey, list[Reading]] = {}
        # Sizes without checksums must not be copied into a new index, where they would look
        # checked.
        for index in self._indexes(target, in_full=True, newest=target is not None):
            if index.path == target and index.keys == keys:
                return index.as_result()
            readings.update(index.by_file())

        missing = {
            key: item for key, item in zip(keys, self._items, strict=True) if key not in readings
        }
        readings.update(self._read(missing, shared, workers, ray))
        for key, key_now in zip(keys, self._keys(), strict=True):
            if key != key_now:
                raise PlanError(
                    f"{key.path} changed while it was read. Try again once it is whole."
                )

        pieces = [reading.sizes for key in keys for reading in readings[key]]
        notes = {key.path: readings[key][0].note for key in keys}
        if not sum(map(len, pieces)):
            raise PlanError(f"{self._items[0].path} holds no samples. Check the path.")
        if target:
            files = [[*key, sum(len(reading.sizes) for reading in readings[key])] for key in keys]
            content = {
                "query": self._query.as_data(),
                "files": files,
                **self._source,
                "notes": [notes[key.path] for key in keys],
            }
            shared.finish(content, {PLAIN: pieces})
            written = _index.read(target)
            # A named index may have been written meanwhile by a scan of something else.
            if _index.name_of(written.content) != _index.name_of(content):
                raise FinishedElsewhere
            # Return the array of the index in place of the pieces, which saves joining them.
            pieces = [written.arrays[PLAIN]]
        return Scanned(pieces, target, len(missing), notes)

    def _keys(self) -> list[_FileKey]:
        """Return a key for each item, from the state of its files at this moment."""
        return [
            _FileKey(
                str(path.resolve()),
                f"{file_format.name}/{file_format.version}",
                identity(file_format.files(path)),
            )
            for path, file_format in self._items
        ]

    def _indexes(self, target: Path | None, in_full: bool, newest: bool) -> Iterator[_FoundIndex]:
        """Yield each index for this query: `target`, then those near the data or in the cache.

        Damaged ones are skipped. `in_full` and `newest` are as for `current_index`.
        """
        paths = [path for folder in self._folders for path in folder.glob(f"{self._prefix}-*")]
        paths.sort(key=lambda path: path.stem != self._name)  # those of the same paths come first
        if target:
            paths.insert(0, target)
        for path in dict.fromkeys(paths):
            index = _index.read_if_sound(path, in_full)
            if index is None or (newest and index.version < _index.CHECKED_VERSION):
                continue
            # The user may have named a `target` that holds the index of another query.
            if not index.content or _index.name_of(index.content.get("query")) != self._prefix:
                continue
            files = index.content["files"]
            keys = [_FileKey(*key) for *key, _ in files]
            counts = [count for *_, count in files]
            yield _FoundIndex(path, keys, counts, index.arrays[PLAIN], notes_in(index.content))

    def _read(
        self, items: dict[_FileKey, Item], shared: SharedScan, workers: int, ray: str | None
    ) -> dict[_FileKey, list[Reading]]:
        """Read these files, span by span and side by side. Return each file's readings in order."""
        tasks = {}
        task_names: dict[_FileKey, list[str]] = {}
        for key, item in items.items():
            task_names[key] = []
            for span in _spans_of(item, self._query):
                name = _index.name_of(self._prefix, key, span)
                # The name is a hash, so every process that reads this span gives it the same one.
                tasks[name] = functools.partial(_attempt, item, self._query, span)
                task_names[key].append(name)

        total_bytes = sum(
            file.stat().st_size
            for path, file_format in items.values()
            for file in file_format.files(path)
        )
        # Small files that were not split, and need no neighbour search, are not worth workers.
        if len(tasks) == len(items) and total_bytes < _WORTH_WORKERS and not self._query.edges:
            workers = 1
        by_task = {}
        with _workers.progress(len(tasks), "part") as advance:
            for name, part in shared.parts(tasks, workers, ray):
                if part is not None:
                    by_task[name] = Reading(part.columns[PLAIN], _note(part.note))
                advance(1)

        readings = {}
        for key, item in items.items():
            if all(name in by_task for name in task_names[key]):
                readings[key] = [by_task[name] for name in task_names[key]]
            else:  # a span has failed, so the file is read from its start
                readings[key] = [_read_part(item, self._query, None)]
        return readings


def notes_in(content: dict[str, Any]) -> dict[str, Note]:
    """Return an index's notes by file, so that using it warns as reading the files would."""
    paths = [path for path, *_ in content["files"]]
    notes = content.get("notes") or [None] * len(paths)
    return {path: _note(note) for path, note in zip(paths, notes, strict=True)}


def _note(stored: Sequence[Any] | None) -> Note:
    """Make a `Note` of the list that JSON has turned it into."""
    if not stored:
        return Note()
    column, unit, doubts = stored
    return Note(column, unit, tuple(doubts))


def _spans_of(item: Item, query: Query) -> list[Span]:
    """Return the parts in which a file is read, or raise `PlanError` if it is empty."""
    with explained(item.path, item.format.name):
        if item.path.is_file() and not item.path.stat().st_size:
            raise PlanError(f"{item.path} is empty. Restore or remove it.")
        return item.format.split(item.path, query)


def _attempt(item: Item, query: Query, span: Span) -> Part | None:
    """Read one span of a file. Return None if it fails and its bounds were only guessed.

    Only a read from the file's start can then tell the bad line, or that the file is sound.
    """
    try:
        sizes, note = _read_part(item, query, span)
        return Part({PLAIN: sizes}, note)
    except PlanError:
        if span is None or not item.format.guesses_spans:
            raise
        return None


def _read_part(item: Item, query: Query, span: Span) -> Reading:
    """Read the sizes in one span of a file, and check that they are valid."""
    path, file_format = item
    with explained(path, file_format.name):
        if query.edges:
            return _count_edges(item, query, span)
        result = file_format.sizes(path, query, span)
        sizes, note = result if isinstance(result, Reading) else Reading(result)
        return Reading(
            as_column(sizes, f"{path}"), note._replace(unit=note.unit or file_format.unit)
        )


def _count_edges(item: Item, query: Query, span: Span) -> Reading:
    """Search the structures in one span of a file for neighbours, and return the counts."""
    path, file_format = item
    counts: list[int] = []
    try:
        for structure in file_format.structures(path, span):
            counts += counts_of(structure, query)
    except PlanError:
        raise
    except (ValueError, RuntimeError, OSError, KeyError) as error:
        # Name the structure that failed. A guessed span counts bytes, and so gives no record
        # number; the file is then read again from its start, which does.
        first_record = span[0] if span and not file_format.guesses_spans else 0
        record = first_record + len(counts) // len(query.counted)
        raise PlanError(
            f"{path}, record {record:,}: its edges cannot be counted: {error}. "
            "Correct or remove that structure."
        ) from error
    # Whatever makes the count of structures doubtful holds for their edges too.
    doubts = file_format.doubts(path, span)
    return Reading(as_column(counts, f"{path}"), Note(unit=query.unit, doubts=doubts))
