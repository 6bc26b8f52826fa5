"""Count a structure's pairs of neighbours, which are the edges of its graph.

`_scan` counts them for structures in files, and `StructureMeasure` for samples in memory. The
search itself is done by the library vesin.

Words used here:
- structure: one molecule or crystal: its positions, its cell, and which axes are periodic (`pbc`).
- periodic image: a copy of an atom in a neighbouring cell of a crystal.
- query: what to count. It has the names of the sizes (`counted`), the `cutoff` distance below which
  atoms are neighbours, and `max_neighbors`, the most that count for one atom.
"""

import dataclasses
import threading
from typing import Any

import numpy as np

from ..support import PlanError, need
from ._format import ATOMS, EDGES, NEIGHBORS, Query, Structure

ROUNDING = 1 + 1e-5
"""A model works in 32 bits, so it may keep a pair that is this many times as far as a limit."""

_LEAST_VOLUME = 1e-9
_finders = threading.local()  # each keeps its buffers between calls, so threads cannot share one


def counts_of(structure: Structure, query: Query, tie_tolerance: float | None = None) -> list[int]:
    """Count a structure's atoms, edges or neighbours: one number for each of `query.counted`.

    Edges are the directed pairs closer than the cutoff, periodic images included. Neighbours are
    the most of those that any one atom has. `tie_tolerance` is that of `StructureMeasure`.
    """
    positions = np.asarray(structure.positions, np.float64).reshape(-1, 3)
    cell = np.array(structure.cell, np.float64).reshape(3, 3)
    periodic = np.ravel(structure.pbc).astype(bool).tolist()
    if len(periodic) == 1:  # one value for all three axes
        periodic = periodic * 3
    if not np.isfinite(positions.sum() + cell.sum()):
        raise ValueError("a position or the cell is not finite")
    sizes = {ATOMS: len(positions), EDGES: 0, NEIGHBORS: 0}
    if len(positions):
        box = _completed(cell, periodic)
        sizes[EDGES], sizes[NEIGHBORS] = _pair_counts(
            positions, box, periodic, query, tie_tolerance
        )
    return [sizes[name] for name in query.counted]


def _pair_counts(
    positions: np.ndarray,
    box: np.ndarray,
    periodic: list[bool],
    query: Query,
    tie_tolerance: float | None,
) -> tuple[int, int]:
    """Return the number of edges, and the most neighbours of an atom (or 0 if not needed).

    `box` is the cell. With `query.max_neighbors`, no atom counts more neighbours than that, unless
    a `tie_tolerance` is given: see `_with_ties`.
    """
    quantities = "P"  # what vesin's `NeighborList.compute` returns: P for pairs, d for distances
    cutoff = query.cutoff
    if tie_tolerance is not None and cutoff:
        quantities = "Pd"
        # Search a little farther, to include pairs that the model may round to within the cutoff.
        cutoff *= ROUNDING
    pairs, *distances = _finder(cutoff).compute(positions, box, periodic, quantities, copy=False)
    # Without a limit for each atom or a need for the most neighbours, the total is enough.
    if not len(pairs) or not (query.max_neighbors or NEIGHBORS in query.counted):
        return 2 * len(pairs), 0  # vesin lists each pair once, and it is an edge both ways
    neighbours_by_atom = np.bincount(pairs.ravel().astype(np.int64))
    if query.max_neighbors and tie_tolerance is not None:
        neighbours_by_atom = _with_ties(pairs, distances[0], query.max_neighbors, tie_tolerance)
    elif query.max_neighbors:
        neighbours_by_atom = np.minimum(neighbours_by_atom, query.max_neighbors)
    return int(neighbours_by_atom.sum()), int(neighbours_by_atom.max())


def _with_ties(pairs: np.ndarray, distances: np.ndarray, most: int, tolerance: float) -> np.ndarray:
    """Count each atom's neighbours under a limit of `most` that does not separate ties.

    An atom keeps its nearest `most` + 1 neighbours, and all whose squared distance is within
    `tolerance` of the last of those.
    """
    atoms = pairs.ravel().astype(np.int64)  # each pair counts for both of its atoms
    squares = np.repeat(distances**2, 2)
    counts = np.bincount(atoms)
    sorted_squares = squares[np.lexsort((squares, atoms))]  # by atom, and then nearest first
    first_of_atom = np.cumsum(counts) - counts
    # The position of each atom's neighbour number `most` + 1, or of its last if it has fewer.
    last_kept = first_of_atom + np.minimum(most, counts - 1)
    limits = (sorted_squares[last_kept] + tolerance) * ROUNDING
    return np.bincount(atoms[squares <= limits[atoms]])


@dataclasses.dataclass(frozen=True)
class StructureMeasure:
    """A `measure` for structures in memory, which counts what `read_sizes` counts in files.

    Attributes:
        tie_tolerance: in squared distance. With it, `max_neighbors` keeps neighbours that are
            equally far together, and pairs at the very cutoff count too.
    """

    query: Query
    tie_tolerance: float | None = None

    @classmethod
    def of(cls, measure: Any, cutoff: Any, max_neighbors: Any = None) -> "StructureMeasure":
        """Make one from the arguments of `read_sizes`, or raise `PlanError`."""
        query = Query.checked(measure, cutoff, max_neighbors)
        if not (query.counted or measure == ATOMS):
            raise PlanError(
                "measure must be a function of a sample, such as len; or for structures 'atoms', "
                f"'edges', 'neighbors' or a list of those. This one is {measure!r:.60}."
            )
        return cls(query)

    def __call__(self, sample: Any) -> int | dict[str, int]:
        """Measure ASE's `Atoms`, or a sample of fairchem or metatrain."""
        structure = structure_in(sample)
        # The measure is "atoms" alone, which needs no search.
        if not self.query.counted:
            return len(structure.positions)
        counts = counts_of(structure, self.query, self.tie_tolerance)
        # The user gave a list of measures, and so gets a dict.
        if self.query.is_named:
            return dict(zip(self.query.counted, counts, strict=True))
        return counts[0]


def as_measure(measure: Any, cutoff: Any, max_neighbors: Any) -> Any:
    """Return the function of a sample that these arguments stand for, or None if there is none.

    A function, or None, is returned as it is. A name such as "edges", or any cutoff or
    `max_neighbors`, gives a `StructureMeasure` or an error.
    """
    if cutoff is None and max_neighbors is None and (measure is None or callable(measure)):
        return measure
    return StructureMeasure.of(measure, cutoff, max_neighbors)


def structure_in(sample: Any) -> Structure:
    """Return the geometry of ASE's `Atoms`, or of a sample of fairchem or metatrain."""
    system = getattr(sample, "system", sample)  # metatrain keeps the geometry there
    positions = getattr(system, "positions", None)
    try:
        if positions is None:
            positions = system.pos
        parts = positions, system.cell, system.pbc
    except AttributeError:
        raise TypeError(
            f"a {type(sample).__name__} has no positions, cell and pbc, as ASE's Atoms have"
        ) from None
    return Structure(
        *(part.detach().cpu().numpy() if hasattr(part, "detach") else part for part in parts)
    )


def _finder(cutoff: float | None) -> Any:
    """Return this thread's `vesin.NeighborList` for a cutoff, and make it on first use."""
    finders: dict[float | None, Any] = vars(_finders).setdefault("by_cutoff", {})
    if cutoff not in finders:
        vesin = need("vesin", "Counting edges or neighbours", "edges")
        # The scan's processes fill the cores already. Half a list is half the work.
        finders[cutoff] = vesin.NeighborList(cutoff=cutoff, full_list=False, n_threads=1)
    return finders[cutoff]


def _completed(cell: np.ndarray, periodic: list[bool]) -> np.ndarray:
    """Return the cell with a unit vector for each axis that is not periodic.

    Files often leave those vectors zero, and the cell would then have no volume. `cell` is changed
    in place. Without any periodic axis, it is returned as it is. Raise `ValueError` if the periodic
    vectors themselves leave it no volume.
    """
    if not any(periodic):
        return cell
    if not all(periodic):
        is_periodic = np.array(periodic)
        # The last rows of this basis are at right angles to the periodic vectors.
        _, _, basis = np.linalg.svd(cell[is_periodic])
        cell[~is_periodic] = basis[sum(periodic) :]
    (a, b, c), (d, e, f), (g, h, i) = cell.tolist()  # NumPy's determinant takes ten times as long
    volume = abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
    if volume < _LEAST_VOLUME:
        raise ValueError("it is periodic, but its cell has no volume")
    return cell
