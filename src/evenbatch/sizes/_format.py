"""The interface behind which every file format sits, and helpers for the formats' readers.

A `Query` says what the user wants. A `Format` reads that from a file, one `Span` at a time, and
gives a `Reading`: the sizes, and a `Note` of how they were found.

Words used here:
- scan: one reading of the sizes of some files.
- index: a file of ours that keeps sizes between runs.
- structure: one molecule or crystal: its positions, its cell, and which axes are periodic (`pbc`).
- edges: the directed pairs of atoms in a structure that are closer than a cutoff distance.
- "neighbors", as a size: the most neighbours that any one atom of a structure has.
- doubt: the text of a warning about something that was only guessed.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..planning import ceil_div, whole
from ..support import PlanError

_T = TypeVar("_T")

Span = tuple[int, int] | None
"""The start and end of a part of a file, in records or bytes by its format. None is the whole."""

MAX_SPANS = 256  # of one file
_EDGE_SLOWDOWN = 16  # spans are this many times shorter where edges are counted, which is slow
ATOMS, EDGES, NEIGHBORS = STRUCTURE_SIZES = ("atoms", "edges", "neighbors")
ATOMS_AND_EDGES = (ATOMS, EDGES)
COUNTED_EDGES = "atoms, and "  # how a note's unit begins where atoms and their pairs were counted


@dataclasses.dataclass(frozen=True)
class Query:
    """What to read. An index is only ever used for the very same query.

    Attributes:
        counted: the sizes that need a neighbour search, in the order of `STRUCTURE_SIZES`. Each
            structure gives an entry for each of them in turn.
        is_named: the user gave `measure` as a list, and so gets a dict of sizes.

    The other attributes are the arguments of `read_sizes`.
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
        """Return the query as JSON data for an index. `counted_in` reads `counted` back from it."""
        fields = ("cutoff", "max_neighbors", "column", "table", "truth_table")
        data: dict[str, Any] = {"edges": self.edges}
        for name in fields:
            data[name] = getattr(self, name)
        # Stored indexes are found by a hash of this data, so these keys must stay as they are.
        # Edges alone need neither of them.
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
        truth_table: Any = None,
    ) -> "Query":
        """Make a query of what a user gave, or raise `PlanError`.

        The arguments are those of `read_sizes`. A single measure that needs no neighbour search,
        such as "atoms", is not kept in the query: the caller checks it.
        """
        is_list = isinstance(measure, (list, tuple))
        names = [*measure] if is_list else [measure]
        counted = tuple(name for name in STRUCTURE_SIZES if name in names)
        needs_search = EDGES in counted or NEIGHBORS in counted
        # The lengths differ if the list has an unknown name, or a name twice.
        if is_list and not (needs_search and len(counted) == len(names)):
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
        tables: tuple[str, ...] | None = None
        if isinstance(table, str):
            tables = (table,)
        elif table:
            tables = tuple(table) or None
        if not needs_search:
            counted = ()
        return cls(counted, cutoff, max_neighbors, column, tables, truth_table, is_list)

    @property
    def unit(self) -> str:
        """What was counted, in words, such as "atoms, and edges under 5"."""
        searched = " and ".join(name for name in self.counted if name != ATOMS)
        prefix = COUNTED_EDGES if ATOMS in self.counted else ""
        return f"{prefix}{searched} under {self.cutoff:g}"


def counted_in(stored_query: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of the sizes that an index has for each sample, or () if it has just one."""
    if stored_query.get("with_atoms"):
        return ATOMS_AND_EDGES
    counted = tuple(stored_query.get("counted", ()))
    return counted if len(counted) > 1 else ()


def usual_cost(names: Collection[str], padded_per: str | None) -> str:
    """Choose which of the measured sizes to balance on, as a model's time follows it best.

    That is the edges, unless they were not counted or the model pads each atom's neighbours.

    `padded_per` is "atoms" for a model that pads so, and else None.
    """
    if NEIGHBORS in names and (padded_per or EDGES not in names):
        return NEIGHBORS
    return EDGES


def measure_for_caps(measure: Any, cutoff: Any, caps: Any, padded_per: Any = None) -> Any:
    """Choose what to count for a user who gave a cutoff but no `measure`.

    `caps` is the user's `max_total`. If it is a dict, such as {"edges": 9000}, each size that it
    limits must be counted. `measure` is returned as it is if it was given, if there is no cutoff,
    or if `caps` names a size that structures do not have.
    """
    capped = set(caps) if isinstance(caps, Mapping) else set()
    if measure is not None or cutoff is None or not capped <= set(STRUCTURE_SIZES):
        return measure
    # A model that pads each atom to the most neighbours in the batch needs that number too.
    if padded_per == ATOMS or NEIGHBORS in capped:
        return STRUCTURE_SIZES if EDGES in capped else (ATOMS, NEIGHBORS)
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
    """The geometry of some atoms: positions, three cell vectors, and which axes are periodic."""

    positions: Any
    cell: Any
    pbc: Any


class Format:
    """The reader of one file format. Each module in `formats/` has a subclass.

    A scan calls `split`, and then `sizes` for each span, or `structures` if it counts edges.

    Attributes:
        suffixes: lower-case endings of its files; none if it is a folder.
        unit: what a size counts, if that is known.
        options: the fields of `Query` that it reads, besides those for edges.
        sorts_lists: its own dataset class sorts a list of files.
        is_table: its libraries read a folder with all of its subfolders.
        guesses_spans: `split` only guesses where records start. So a span may fail though the
            file is sound, and does not know its records' numbers.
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
        """Return whether the content is of this format. A file's suffix is known to fit."""
        return True

    def files(self, path: Path) -> list[Path]:
        """Return the files whose change would change the sizes."""
        return [path]

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split a file into spans that can be read side by side, in the order of their samples.

        The spans must depend on the file and the query alone, since processes share them.
        """
        return [None]

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return one size for each sample in a span: a sequence, or a `Reading` with a note."""
        raise NotImplementedError

    def doubts(self, path: Path, span: Span) -> tuple[str, ...]:
        """Return the warnings that `sizes` would note, for a scan that calls `structures`."""
        return ()

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each sample in a span. Only formats of atoms have this."""
        raise NotImplementedError


def record_spans(count: int, query: Query, least: int = 4096) -> list[Span]:
    """Split `count` records into at most `MAX_SPANS` spans, of `least` records or more each.

    The last may be shorter. `least` is lowered for a query that counts edges, which is slow. If one
    span would hold everything, the result is `[None]`: the whole file.
    """
    if query.edges:
        least //= _EDGE_SLOWDOWN
    stride = max(least, ceil_div(count, MAX_SPANS), 1)
    if count <= stride:
        return [None]
    return [(start, min(start + stride, count)) for start in range(0, count, stride)]


def within(span: Span) -> slice:
    """Return the slice that selects a span's records."""
    return slice(*span) if span else slice(None)


def each_record(path: Path, records: Iterable[Any], read: Callable[[Any], _T]) -> Iterator[_T]:
    """Yield `read(record)` for each record. Any error becomes one that names the record."""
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
    """Return whether a file begins with these bytes."""
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def only_one(path: object, candidates: list[str], option: str, wanted: str) -> str:
    """Return the single candidate, or raise a `PlanError` that says to choose with `option`.

    `wanted` is what the candidates could be, in words, such as "truth table".
    """
    if len(candidates) != 1:
        problem = f"several: {candidates}" if candidates else "none"
        raise PlanError(
            f"{path} needs one {wanted}, and has {problem}. "
            f"Choose with {option}=NAME (--{option.replace('_', '-')})."
        )
    return candidates[0]
