"""Count neighbour pairs."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..support import need
from ._format import ATOMS_AND_EDGES, Query, Structure


def count_edges(structures: Iterable[Structure], query: Query) -> Iterator[int]:
    """Directed pairs closer than the cutoff in each structure, periodic images included.

    With `query.with_atoms`, the structure's atoms come before each count.
    """
    vesin = need("vesin", "measure='edges'", "edges")
    # The scan's processes fill the cores already. Half a list is half the work.
    finder = vesin.NeighborList(cutoff=query.cutoff, full_list=False, n_threads=1)
    for structure in structures:
        positions = np.array(structure.positions, np.float64).reshape(-1, 3)
        cell = np.array(structure.cell, np.float64).reshape(3, 3)
        periodic = np.broadcast_to(np.asarray(structure.pbc, bool).ravel(), 3)
        if not (np.isfinite(positions).all() and np.isfinite(cell).all()):
            raise ValueError("a position or the cell is not finite")
        if query.with_atoms:
            yield len(positions)
        if not len(positions):
            yield 0
            continue
        box = _completed(cell, periodic)
        (pairs,) = finder.compute(positions, box, periodic.tolist(), "P", copy=False)
        if query.max_neighbors is None:
            yield 2 * len(pairs)
        else:
            neighbours = np.bincount(pairs.ravel().astype(np.int64))
            yield int(np.minimum(neighbours, query.max_neighbors).sum())


def atoms_and_edges(
    positions: Any, cell: Any, pbc: Any, cutoff: float, max_neighbors: int | None = None
) -> dict[str, int]:
    """The sizes of one structure."""
    query = Query.checked(ATOMS_AND_EDGES, cutoff, max_neighbors, None, None, None)
    counts = count_edges([Structure(positions, cell, pbc)], query)
    return dict(zip(ATOMS_AND_EDGES, counts, strict=True))


def _completed(cell: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """The cell with unit vectors across its open directions, which files often leave zero."""
    if periodic.any() and not periodic.all():
        cell[~periodic] = np.linalg.svd(cell[periodic])[2][periodic.sum() :]
    if periodic.any() and abs(np.linalg.det(cell)) < 1e-9:
        raise ValueError("it is periodic, but its cell has no volume")
    return cell
