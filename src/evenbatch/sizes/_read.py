"""`read_sizes`: sizes from files."""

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

Source = str | os.PathLike[str]


def read_sizes(
    source: Source | Sequence[Source],
    measure: str | Sequence[str] | None = None,
    cutoff: float | None = None,
    *,
    max_neighbors: int | None = None,
    column: str | Sequence[str] | None = None,
    table: str | Sequence[str] | None = None,
    truth_table: str | None = None,
    format: str | None = None,
    order: str | None = None,
    index: bool | Source = False,
    workers: int | None = None,
    ray: str | None = None,
) -> Any:
    """One size a sample, in the order in which the format's own dataset class indexes them.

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
    given = dict(locals())
    return described_sizes(**given, lazily=True, dtype=np.int64)[0]


def described_sizes(source: Any, dtype: Any = None, **options: Any) -> tuple[Any, str]:
    """`read_sizes`, and a line that says what was read. Options are those of `scanned`."""
    scans = {
        name: scanned(source, **options | {"column": name})
        for name in columns_in(options.get("column"), options.get("index"))
    }
    sizes = {name: joined(found.pieces, dtype) for name, found in scans.items()}
    words = describe(
        shown(source), [note for found in scans.values() for note in found.notes.values()]
    )
    if (found := next(iter(scans.values()))).names:
        return by_name(joined(found.pieces, dtype), found.names), words
    several = not (options.get("column") is None or isinstance(options["column"], str))
    return sizes if several else next(iter(sizes.values())), words


def by_name(sizes: Ints, names: tuple[str, ...]) -> dict[str, Ints]:
    """Part an array in which the sizes of these names take turns."""
    verify(sizes)
    return {name: sizes[first :: len(names)].copy() for first, name in enumerate(names)}


def columns_in(column: Any, index: Any = None) -> list[Any]:
    """The names in the argument `column`, or else None alone."""
    if column is None or isinstance(column, str):
        return [column]
    if (
        not isinstance(column, (list, tuple))
        or not column
        or not all(isinstance(n, str) for n in column)
    ):
        raise PlanError(f"column must be a name or a list of names, not {column!r:.60}.")
    if len(column) > 1 and index not in (None, True, False):
        raise PlanError("A named index holds one column. Pass index=True, or read them one by one.")
    return list(column)


def shown(source: Any) -> str:
    first, *others = names_in(source)
    return first + f" and {len(others):,} more" * bool(others)


def scanned(source: Any, **options: Any) -> Scanned:
    """`read_sizes`, with what the command reports. Options that are left out are None.

    An index is checked in full, unless `lazily`. With `renew`, one of an older format is not used.
    """
    try:
        found = _scanned(source, options)
    except AlreadyOpen:
        found = _workers.in_new_interpreter(functools.partial(_scanned, source, options))
    if not any(piece[start : start + 4096].any() for piece, start in _stretches(found.pieces)):
        warn_all_zero(source)
    warn_of_doubts(found.notes.items())
    return found


def joined(pieces: list[Ints], dtype: Any = None) -> Ints:
    if len(pieces) == 1:
        return np.asarray(pieces[0], dtype)
    for piece in pieces:  # a copy could not be checked later
        verify(piece)
    return np.concatenate(pieces, dtype=dtype)


def warn_all_zero(source: object) -> None:
    warnings.warn(
        f"Every size of {source} is 0, so batches cannot be bounded or balanced by it. "
        "Check that the sizes were filled in.",
        stacklevel=4,
    )


def _stretches(pieces: list[Ints]) -> Any:
    return ((piece, start) for piece in pieces for start in range(0, len(piece), 4096))


def _scanned(source: Any, options: dict[str, Any]) -> Scanned:
    get = options.get
    asked = ("measure", "cutoff", "max_neighbors", "column", "table", "truth_table")
    query = Query.checked(*map(get, asked))
    workers = cores() if get("workers") is None else whole("workers", get("workers"), 1)
    named = query.counted if query.is_named else ()
    names = names_in(source)
    paths = [Path(name) for name in names]
    with _registry.explained(source, "a source of sizes"):
        if all(_is_index(path) for path in paths):
            opened = [_open_index(path, query, not get("lazily")) for path in paths]
            notes = {
                name: note for index in opened for name, note in notes_in(index.content).items()
            }
            held = {counted_in(index.content["query"]) for index in opened}
            if len(held) > 1:
                raise PlanError("The indexes hold different sizes. Make them with one measure.")
            pieces = [index.arrays[PLAIN] for index in opened]
            return Scanned(pieces, paths[0], 0, notes, named or held.pop())
    items = items_in(names, get("format"), get("order"))
    for form, path in {item.format: item.path for item in items}.items():
        _check_fits(path, form, query, query.counted[-1] if query.edges else get("measure"))
    scan, target = Scan(paths, items, query, get("format")), get("index") or None
    in_full, newest = not get("lazily"), bool(get("renew"))
    if target in (None, True) and (found := scan.current_index(in_full, newest)):
        return found._replace(names=named)
    if target is True:
        target = scan.default_index()
    elif target is not None:
        target = Path(target)
        writing.check_replaceable(target, "index", _index.is_index)
    return scan.run(target, workers, get("ray"))._replace(names=named)


def _is_index(path: Path) -> bool:
    return path.is_file() and (path.suffix == _index.SUFFIX or _stored.is_stored(path))


def _open_index(path: Path, query: Query, in_full: bool) -> _stored.Stored:
    """An index given by name. Its files need not be there, but those that are must be the same."""
    index = _index.read(path, in_full)
    content = index.content
    stored = content["query"]
    if query != Query() and _index.name_of(stored) != _index.name_of(query.as_data()):
        raise PlanError(f"{path} was made for {stored}. Read the data itself for anything else.")
    for name, form, then, _ in content["files"]:
        file = Path(name)
        if file.exists() and identity(_files_of(file, form.partition("/")[0])) != then:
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
    """How the files that are there now differ from those that the index lists."""
    then = [name for name, *_ in index.content["files"]]
    now = [name for name in then if os.path.exists(name)]
    with contextlib.suppress(PlanError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if paths := index.content.get("paths"):
            now = [str(item.path.resolve()) for item in items_in(paths, index.content["format"])]
    if not now:  # the index was copied to a machine without the data
        return None
    for change, names in (("gone", set(then) - set(now)), ("new", set(now) - set(then))):
        if names:
            return f"{len(names):,} of its source's files are {change}, such as {min(names)}"
    return None


def _files_of(path: Path, format_name: str) -> list[Path]:
    try:
        return _registry.named(format_name).files(path)
    except PlanError:  # a user's format, which this process has not registered
        return [path]


def _check_fits(path: Path, form: Format, query: Query, measure: Any) -> None:
    allowed = (
        [form.unit, "edges", "neighbors"]
        if form.unit == "atoms"
        else [form.unit]
        if form.unit
        else []
    )
    if measure is not None and measure not in allowed:
        choices = f"Choose from {allowed}." if allowed else "Remove it."
        hint = " To pick a column, use column=." * ("column" in form.options)
        raise PlanError(
            f"measure={measure!r} does not apply to {path} ({form.name}). {choices}{hint}"
        )
    for option in ("column", "table", "truth_table"):
        if getattr(query, option) is not None and option not in form.options:
            raise PlanError(f"{option} does not apply to {path} ({form.name}). Remove it.")
