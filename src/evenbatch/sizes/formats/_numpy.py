"""NumPy files, and fairchem's `metadata.npz`."""

from pathlib import Path
from typing import Any

import numpy as np

from .._columns import pick
from .._format import Format, Query, Span


class Npy(Format):
    name, suffixes = "npy", (".npy",)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return flat(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call,unused-ignore]


class Npz(Format):
    name, suffixes, options = "npz", (".npz",), ("column",)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            names = list(stored)
            asked = query.column or ("natoms" if "natoms" in names else None)
            fit = [] if asked else [name for name in names if _holds_sizes(stored, name)]
            return pick(path, names, fit, asked, lambda name: flat(stored[name]))


class FairchemMetadata(Npz):
    name, sorts_lists = "fairchem-metadata", True

    def claims(self, path: Path) -> bool:
        return path.name.lower() == "metadata.npz"


def flat(array: Any) -> Any:
    """A single column stored as a matrix is still a column."""
    return array[:, 0] if array.shape[1:] == (1,) else array


def _holds_sizes(stored: Any, name: str) -> bool:
    try:
        array = flat(stored[name])
    except ValueError:  # pickled objects, which are never loaded
        return False
    return bool(array.ndim == 1 and array.dtype.kind in "iuf" and (array % 1 == 0).all())
