"""The interface behind which every file format sits."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..planning import whole
from ..support import PlanError

_T = TypeVar("_T")

Span = tuple[int, int] | None
"""A part of a file, in records or bytes as its format likes. None is the whole."""

MAX_SPANS = 256
ATOMS_AND_EDGES = ("atoms", "edges")
COUNTED_EDGES = "atoms, and edges"  # how a note's unit begins where both were counted


@dataclasses.dataclass(frozen=True)
class Query:
    """What to read. An index is only ever used for the very same query."""

    edges: bool = False
    cutoff: float | None = None
    max_neighbors: int | None = None
    column: str | None = None
    table: tuple[str, ...] | None = None
    truth_table: str | None = None
    with_atoms: bool = False  # each structure gives two entries: its atoms, then its edges

    def as_data(self) -> dict[str, Any]:
        """Without an unused `with_atoms`, so that indexes from before it are still found."""
        data = dataclasses.asdict(self)
        return data if self.with_atoms else {k: v for k, v in data.items() if k != "with_atoms"}

    @classmethod
    def checked(
        cls, measure: Any, cutoff: Any, max_neighbors: Any, column: Any, table: Any, truth: Any
    ) -> "Query":
        both = isinstance(measure, (list, tuple))
        if both and sorted(map(str, measure)) != list(ATOMS_AND_EDGES):
            raise PlanError(f"A list for measure must be ['atoms', 'edges'], not {measure!r:.60}.")
        measure = "edges" if both else measure
        if measure == "edges":
            if isinstance(cutoff, bool) or not isinstance(cutoff, numbers.Real):
                raise PlanError("measure='edges' needs a cutoff, such as cutoff=5.0.")
            cutoff = float(cutoff)
            if not 0 < cutoff < math.inf:
                raise PlanError(f"cutoff must be a positive distance, not {cutoff}.")
        elif cutoff is not None or max_neighbors is not None:
            raise PlanError("cutoff and max_neighbors apply only with measure='edges'. Add that.")
        if max_neighbors is not None:
            max_neighbors = whole("max_neighbors", max_neighbors, 1)
        tables = (table,) if isinstance(table, str) else tuple(table or ()) or None
        return cls(measure == "edges", cutoff, max_neighbors, column, tables, truth, both)


def measure_for_caps(measure: Any, cutoff: Any, caps: Any) -> Any:
    """A cutoff beside named caps asks for atoms and edges, unless the user named a measure."""
    named = isinstance(caps, Mapping) and bool(caps) and set(caps) <= set(ATOMS_AND_EDGES)
    return ATOMS_AND_EDGES if measure is None and cutoff is not None and named else measure


class Note(NamedTuple):
    """How sizes were read: the column, the unit, and what the user should be warned of."""

    column: str | None = None
    unit: str | None = None
    doubts: tuple[str, ...] = ()


class Reading(NamedTuple):
    """What `Format.sizes` may return in place of the bare sizes."""

    sizes: Any
    note: Note = Note()


class Structure(NamedTuple):
    positions: Any
    cell: Any
    pbc: Any


class Format:
    """One way to store samples.

    Attributes:
        suffixes: lower-case endings of its files; none if it is a folder.
        unit: what a size counts, if that is known.
        options: the fields of `Query` that it reads, besides those for edges.
        sorts_lists: its own dataset class sorts a list of files.
        is_table: its libraries read a folder with all of its subfolders.
        guesses_spans: a span may fail though the file is sound, and cannot number its records.
        version: rises when the same file would give other sizes, which outdates indexes.
    """

    name: str
    suffixes: tuple[str, ...] = ()
    unit: str | None = None
    options: tuple[str, ...] = ()
    sorts_lists = False
    is_table = False
    guesses_spans = False
    version = "1"

    def claims(self, path: Path) -> bool:
        """Whether the content is of this format. Asked of folders, and of files by suffix."""
        return True

    def files(self, path: Path) -> list[Path]:
        """The files whose change would change the sizes."""
        return [path]

    def split(self, path: Path, query: Query) -> list[Span]:
        """Parts that can be read side by side, in order. They depend on the file alone."""
        return [None]

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        raise NotImplementedError

    def doubts(self, path: Path, span: Span) -> tuple[str, ...]:
        """Those of `sizes`, for a read of the structures."""
        return ()

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Only where the unit is atoms."""
        raise NotImplementedError


def record_spans(count: int, query: Query, least: int = 4096) -> list[Span]:
    stride = max(least // 16 if query.edges else least, -(-count // MAX_SPANS), 1)
    if count <= stride:
        return [None]
    return [(start, min(start + stride, count)) for start in range(0, count, stride)]


def within(span: Span) -> slice:
    return slice(*span) if span else slice(None)


def each_record(path: Path, records: Iterable[Any], read: Callable[[Any], _T]) -> Iterator[_T]:
    """`read` of each record, with the record's name added to whatever a library raises."""
    for record in records:
        try:
            yield read(record)
        except Exception as error:
            raise PlanError(
                f"{path}, record {record}: missing or unreadable "
                f"({type(error).__name__}: {error}). If its own library fails there too, restore "
                "the file from its source."
            ) from error


def starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def only_one(path: object, candidates: list[str], option: str, fits: str) -> str:
    if len(candidates) != 1:
        found = f"several: {candidates}" if candidates else "none"
        raise PlanError(
            f"{path} needs one {fits}, and has {found}. "
            f"Choose with {option}=NAME (--{option.replace('_', '-')})."
        )
    return candidates[0]
