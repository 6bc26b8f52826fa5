"""`read_sizes`: sizes from files.

It checks the arguments, lets `_sources` list the files, and has `_scan` read them or find their
index. The command line and the samplers use the variants that also say what was read.

Words used here:
- source: what the user gave: a path, a folder, a glob, an index, or a list of those.
- index: a file of ours that keeps sizes between runs. Its "content" is JSON data that says what
  they were read from. A large one is mapped into memory, and not read at once.
- query: what the user wants read, such as a column, or edges within a cutoff.
- format (`form`): the reader of one kind of file.
- note: how sizes were found: their column, their unit, and "doubts", the texts of warnings.
- `Scanned`: the sizes as a list of `pieces` still to be joined, with a note for each file.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..planning import PLAIN, Ints, cores, whole
from ..support import PlanError, verify, writing
from ..support import stored as _stored
from . import _index, _registry, _workers
from ._file_identity import identity
from ._format import Format, Query, counted_in
from ._notes import describe, warn_of_doubts
from ._scan import Scan, Scanned, notes_in
from ._sources import items_in, names_in
from .formats._lmdb import AlreadyOpen

FilePath = str | os.PathLike[str]
_ZERO_CHECK_STEP = 4096  # sizes at a time, so that a large index is not read through


def read_sizes(
    source: FilePath | Sequence[FilePath],
    measure: str | Sequence[str] | None = None,
    cutoff: float | None = None,
    *,
    max_neighbors: int | None = None,
    column: str | Sequence[str] | None = None,
    table: str | Sequence[str] | None = None,
    truth_table: str | None = None,
    format: str | None = None,
    order: str | None = None,
    index: bool | FilePath = False,
    workers: int | None = None,
    ray: str | None = None,
) -> Any:
    """Read one size a sample from files, in the order of the format's own dataset class.

    The result is an int64 array, or for several columns or measures a dict of them by name.
    Files are only read. Whatever an index holds for files that have not changed is taken from
    there, and if it holds everything, the result is a read-only map of it.

    Args:
        source: a file, a folder, a glob, a list of those, or an index.
        measure: "edges" counts directed neighbour pairs in the stored geometry, and "neighbors"
            the most that any one atom has. A list such as `["atoms", "edges"]` gives several in
            one pass. By default, the format's own unit.
        cutoff: with those, the distance below which atoms are neighbours.
        max_neighbors: with those, the most that count for one atom.
        column: of a table, or a list of several. By default, one with a known name.
        table: GraphNeT's pulse table, or several to add up, where several fit.
        truth_table: GraphNeT's truth table, where several fit.
        format: the name of the format, where the suffix does not tell.
        order: of several files: "given" keeps a list's order and sorts a folder's names as text,
            "natural" sorts those by their numbers, and "fairchem" sorts the list too. By default,
            as the format's own library does, with a warning where libraries differ.
        index: store the result: True for the usual place, or a path.
        workers: processes to scan with. By default, this process's share of the cores.
        ray: the address of a Ray cluster to scan on.

    Raises:
        PlanError: if a file is missing, cut off, ambiguous or of no known format.
    """
    sizes, _ = described_sizes(
        source,
        dtype=np.int64,
        measure=measure,
        cutoff=cutoff,
        max_neighbors=max_neighbors,
        column=column,
        table=table,
        truth_table=truth_table,
        format=format,
        order=order,
        index=index,
        workers=workers,
        ray=ray,
        lazily=True,
    )
    return sizes


def described_sizes(source: Any, dtype: Any = None, **options: Any) -> tuple[Any, str]:
    """Return what `read_sizes` does, and a line of text that says what was read.

    The options are those of `scanned`, but `column` may be a list.
    """
    column = options.pop("column", None)
    scans = {
        name: scanned(source, column=name, **options)
        for name in columns_in(column, options.get("index"))
    }
    sizes = {name: joined(scan.pieces, dtype) for name, scan in scans.items()}
    notes = [note for scan in scans.values() for note in scan.notes.values()]
    description = describe(shown(source), notes)
    # Measures apply to structures and columns to tables, so several measures mean a single scan.
    first_column, first_scan = next(iter(scans.items()))
    if first_scan.names:  # several measures, such as atoms and edges
        return by_name(sizes[first_column], first_scan.names), description
    if column is None or isinstance(column, str):
        return sizes[first_column], description
    return sizes, description


def by_name(sizes: Ints, names: tuple[str, ...]) -> dict[str, Ints]:
    """Split an array that has, for each sample, one entry for each of `names` in turn."""
    # A mapped index's checksums are checked only as it is used, which a copy would escape.
    verify(sizes)
    return {name: sizes[first :: len(names)].copy() for first, name in enumerate(names)}


def columns_in(column: Any, index: Any = None) -> list[Any]:
    """Check the argument `column`, and return it as a list of names. None becomes `[None]`.

    `index` is the argument of `read_sizes`. A path there is refused together with several columns.
    """
    if column is None or isinstance(column, str):
        return [column]
    is_list = isinstance(column, (list, tuple))
    if not (is_list and column and all(isinstance(name, str) for name in column)):
        raise PlanError(f"column must be a name or a list of names, not {column!r:.60}.")
    if len(column) > 1 and index not in (None, True, False):
        raise PlanError("A named index holds one column. Pass index=True, or read them one by one.")
    return list(column)


def shown(source: Any) -> str:
    """Return a source as messages name it, such as "a.xyz and 2 more"."""
    first, *others = names_in(source)
    return f"{first} and {len(others):,} more" if others else first


def scanned(source: Any, **options: Any) -> Scanned:
    """Read one column's sizes, warn of any doubts, and say which index and files they came from.

    The options are those of `read_sizes`, and two more. With `lazily`, a large index's checksums
    are checked only as its sizes are used. With `renew`, an index that has no checksums is not
    used.
    """
    try:
        result = _scanned(source, options)
    except AlreadyOpen:  # an LMDB file, which this process cannot open a second time
        result = _workers.in_new_interpreter(functools.partial(_scanned, source, options))
    if _are_all_zero(result.pieces):
        warn_all_zero(source)
    warn_of_doubts(result.notes.items())
    return result


def joined(pieces: list[Ints], dtype: Any = None) -> Ints:
    """Join arrays of sizes. A single one is not copied, so a mapped index stays mapped."""
    if len(pieces) == 1:
        return np.asarray(pieces[0], dtype)
    # A mapped index's checksums are checked only as it is used, which a copy would escape.
    for piece in pieces:
        verify(piece)
    return np.concatenate(pieces, dtype=dtype)


def warn_all_zero(source: object) -> None:
    """Warn that every size of a file or dataset is 0."""
    warnings.warn(
        f"Every size of {source} is 0, so batches cannot be bounded or balanced by it. "
        "Check that the sizes were filled in.",
        stacklevel=4,
    )


def _are_all_zero(pieces: list[Ints]) -> bool:
    """Return whether every size is 0. Stop reading at the first stretch that has another."""
    for piece in pieces:
        for start in range(0, len(piece), _ZERO_CHECK_STEP):
            if piece[start : start + _ZERO_CHECK_STEP].any():
                return False
    return True


def _scanned(source: Any, options: dict[str, Any]) -> Scanned:
    """Do the work of `scanned`: open the given indexes, or find an index, or read the files."""
    query = Query.checked(
        options.get("measure"),
        options.get("cutoff"),
        options.get("max_neighbors"),
        options.get("column"),
        options.get("table"),
        options.get("truth_table"),
    )
    workers = options.get("workers")
    workers = cores() if workers is None else whole("workers", workers, 1)
    in_full = not options.get("lazily")
    # Only a user who gave a list of measures gets the sizes by name.
    size_names = query.counted if query.is_named else ()
    names = names_in(source)
    paths = [Path(name) for name in names]
    with _registry.explained(source, "a source of sizes"):
        if all(_is_index(path) for path in paths):
            return _from_indexes(paths, query, in_full, size_names)

    items = items_in(names, options.get("format"), options.get("order"))
    # Check once for each format that it has what is asked for. Of several measures, the last will
    # do: it is "edges" or "neighbors", which only formats of atoms have.
    measure = query.counted[-1] if query.edges else options.get("measure")
    example_paths = {item.format: item.path for item in items}
    for file_format, path in example_paths.items():
        _check_fits(path, file_format, query, measure)

    scan = Scan(paths, items, query, options.get("format"))
    target = options.get("index") or None  # True for the usual place, or a path
    # An index at a path that the user named must be written there, so no other will do.
    if target in (None, True):
        indexed = scan.current_index(in_full, newest=bool(options.get("renew")))
        if indexed is not None:
            return indexed._replace(names=size_names)
    if target is True:
        target = scan.default_index()
    elif target is not None:
        target = Path(target)
        writing.check_replaceable(target, "index", _index.is_index)
    return scan.run(target, workers, options.get("ray"))._replace(names=size_names)


def _from_indexes(
    paths: list[Path], query: Query, in_full: bool, size_names: tuple[str, ...]
) -> Scanned:
    """Return the sizes in the indexes that the user gave as the source, one after another.

    `in_full` checks all checksums now. `size_names` are the measures that the user listed, if any.
    Without those, the names are taken from the indexes.
    """
    indexes = [_open_index(path, query, in_full) for path in paths]
    notes = {}
    for index in indexes:
        notes.update(notes_in(index.content))
    stored_names = {counted_in(index.content["query"]) for index in indexes}
    if len(stored_names) > 1:
        raise PlanError("The indexes hold different sizes. Make them with one measure.")
    pieces = [index.arrays[PLAIN] for index in indexes]
    return Scanned(pieces, paths[0], 0, notes, size_names or stored_names.pop())


def _is_index(path: Path) -> bool:
    """Return whether a path that was given as a source is a file of ours, and not data."""
    return path.is_file() and (path.suffix == _index.SUFFIX or _stored.is_stored(path))


def _open_index(path: Path, query: Query, in_full: bool) -> _stored.Stored:
    """Open an index that the user named, and check that it is current and fits the query.

    Its data files need not be there, but those that are must be unchanged.
    """
    index = _index.read(path, in_full)
    content = index.content
    stored_query = content["query"]
    # `Query()` is that of a user who asked for nothing in particular. Any index suits that.
    if query != Query() and _index.name_of(stored_query) != _index.name_of(query.as_data()):
        raise PlanError(
            f"{path} was made for {stored_query}. Read the data itself for anything else."
        )
    for name, reader, stored_identity, _ in content["files"]:
        file = Path(name)
        format_name, _, _ = reader.partition("/")  # as in "csv/4"
        if file.exists() and identity(_files_of(file, format_name)) != stored_identity:
            raise PlanError(f"{path} is stale: {name} has changed. Run `evenbatch index` again.")
    if change := _change_of_files(index):
        raise PlanError(
            f"{path} is stale: {change}. Run `evenbatch index` again, on the folder or the list of "
            "files that your dataset reads."
        )
    if _index.may_be_torn(index):  # or else its last sample is empty
        warnings.warn(
            f"{path} may be wrong: it ends in zeros, and its format has no checksum. Run "
            "`evenbatch index` again.",
            stacklevel=2,
        )
    return index


def _change_of_files(index: _stored.Stored) -> str | None:
    """Return words for the files that are gone or new since an index was made, or None."""
    listed = [name for name, *_ in index.content["files"]]
    present = [name for name in listed if os.path.exists(name)]
    # Expand the index's folders and globs again, to see files that were added.
    with contextlib.suppress(PlanError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if paths := index.content.get("paths"):
            present = [
                str(item.path.resolve()) for item in items_in(paths, index.content["format"])
            ]
    if not present:  # the index was copied to a machine without the data
        return None
    for change, names in (
        ("gone", set(listed) - set(present)),
        ("new", set(present) - set(listed)),
    ):
        if names:
            return f"{len(names):,} of its source's files are {change}, such as {min(names)}"
    return None


def _files_of(path: Path, format_name: str) -> list[Path]:
    """Return the files that make up the dataset at `path`, as its format lists them."""
    try:
        return _registry.named(format_name).files(path)
    except PlanError:  # a user's format, which this process has not registered
        return [path]


def _check_fits(path: Path, form: Format, query: Query, measure: Any) -> None:
    """Raise `PlanError` if the measure or an option does not apply to a file's format.

    `measure` is a single name, such as "edges", or None.
    """
    allowed = [form.unit] if form.unit else []
    if form.unit == "atoms":
        allowed += ["edges", "neighbors"]
    if measure is not None and measure not in allowed:
        choices = f"Choose from {allowed}." if allowed else "Remove it."
        hint = " To pick a column, use column=." if "column" in form.options else ""
        raise PlanError(
            f"measure={measure!r} does not apply to {path} ({form.name}). {choices}{hint}"
        )
    for option in ("column", "table", "truth_table"):
        if getattr(query, option) is not None and option not in form.options:
            raise PlanError(f"{option} does not apply to {path} ({form.name}). Remove it.")
