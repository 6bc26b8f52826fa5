"""The interface behind which every file format sits."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..planning import whole
from ..support import PlanError

_T = TypeVar("_T")

Span = tuple[int, int] | None
"""A part of a file, in records or bytes as its format likes. None is the whole."""

MAX_SPANS = 256
ATOMS, EDGES, NEIGHBORS = STRUCTURE_SIZES = ("atoms", "edges", "neighbors")
ATOMS_AND_EDGES = (ATOMS, EDGES)
COUNTED_EDGES = "atoms, and "  # how a note's unit begins where atoms and their pairs were counted


@dataclasses.dataclass(frozen=True)
class Query:
    """What to read. An index is only ever used for the very same query.

    Attributes:
        counted: the sizes that need a neighbour search, in the order of `STRUCTURE_SIZES`. Each
            structure gives an entry for each of them in turn.
        is_named: the user has listed them, and so gets a dict.
    """

    counted: tuple[str, ...] = ()
    cutoff: float | None = None
    max_neighbors: int | None = None
    column: str | None = None
    table: tuple[str, ...] | None = None
    truth_table: str | None = None
    is_named: bool = dataclasses.field(default=False, compare=False)

    @property
    def edges(self) -> bool:
        """Whether the structures' geometry must be read."""
        return bool(self.counted)

    def as_data(self) -> dict[str, Any]:
        """Return it as an index stores it. `counted_in` reads the counted sizes back."""
        fields = ("cutoff", "max_neighbors", "column", "table", "truth_table")
        data = {"edges": self.edges} | {name: getattr(self, name) for name in fields}
        if self.counted == ATOMS_AND_EDGES:
            data["with_atoms"] = True
        elif NEIGHBORS in self.counted:
            data["counted"] = self.counted
        return data

    @classmethod
    def checked(
        cls,
        measure: Any,
        cutoff: Any,
        max_neighbors: Any,
        column: Any = None,
        table: Any = None,
        truth: Any = None,
    ) -> "Query":
        """Make a query of what a user gave, or raise `PlanError`."""
        is_named = isinstance(measure, (list, tuple))
        names = [*measure] if is_named else [measure]
        counted = tuple(name for name in STRUCTURE_SIZES if name in names)
        needs_search = EDGES in counted or NEIGHBORS in counted
        if is_named and not (needs_search and len(counted) == len(names)):
            raise PlanError(
                f"A list for measure holds 'edges' or 'neighbors', and any others of "
                f"{list(STRUCTURE_SIZES)}, once each. This one is {measure!r:.60}."
            )
        if needs_search:
            if isinstance(cutoff, bool) or not isinstance(cutoff, numbers.Real):
                raise PlanError(f"measure={counted[-1]!r} needs a cutoff, such as cutoff=5.0.")
            cutoff = float(cutoff)
            if not 0 < cutoff < math.inf:
                raise PlanError(f"cutoff must be a positive distance, not {cutoff}.")
        elif cutoff is not None or max_neighbors is not None:
            raise PlanError(
                "cutoff and max_neighbors apply only with measure='edges' or 'neighbors'. Add that."
            )
        if max_neighbors is not None:
            max_neighbors = whole("max_neighbors", max_neighbors, 1)
        tables = (table,) if isinstance(table, str) else tuple(table or ()) or None
        counted = counted if needs_search else ()
        return cls(counted, cutoff, max_neighbors, column, tables, truth, is_named)

    @property
    def unit(self) -> str:
        """What was counted, in words, such as "atoms, and edges under 5"."""
        searched = " and ".join(name for name in self.counted if name != ATOMS)
        return f"{COUNTED_EDGES if ATOMS in self.counted else ''}{searched} under {self.cutoff:g}"


def counted_in(stored_query: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the sizes that take turns in an index, or none if it holds a single size."""
    if stored_query.get("with_atoms"):
        return ATOMS_AND_EDGES
    counted = tuple(stored_query.get("counted", ()))
    return counted if len(counted) > 1 else ()


def usual_cost(names: Collection[str], padded_per: str | None) -> str:
    """Return the size of structures that a model's time follows best."""
    return NEIGHBORS if NEIGHBORS in names and (padded_per or EDGES not in names) else EDGES


def measure_for_caps(measure: Any, cutoff: Any, caps: Any, padded_per: Any = None) -> Any:
    """Return the sizes that a cutoff asks for, going by the options, unless `measure` is given."""
    capped = set(caps) if isinstance(caps, Mapping) else set()
    if measure is not None or cutoff is None or not capped <= set(STRUCTURE_SIZES):
        return measure
    if padded_per == ATOMS or NEIGHBORS in capped:
        return tuple(name for name in STRUCTURE_SIZES if name != EDGES or EDGES in capped)
    return ATOMS_AND_EDGES if capped else None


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
