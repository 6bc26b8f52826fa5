"""NumPy files, and fairchem's `metadata.npz`."""

from pathlib import Path
from typing import Any

import numpy as np

from .._columns import UNNAMED, Choice, Kind
from .._format import Format, Query, Span


class Npy(Format):
    name, suffixes = "npy", (".npy",)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return flat(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call,unused-ignore]


class Npz(Format):
    name, suffixes, options = "npz", (".npz",), ("column",)
    version = "2"

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            names = list(stored)
            asked = query.column or ("natoms" if "natoms" in names else None)
            if asked is None and names == ["arr_0"]:  # as np.savez names it
                return Choice(path, {UNNAMED: Kind.NUMBERS}, None).reading(
                    lambda _: flat(stored["arr_0"])
                )
            kinds = {n: _kind(stored, n) if asked in (None, n) else Kind.OTHER for n in names}
            return Choice(path, kinds, asked).reading(lambda name: flat(stored[name]))


class FairchemMetadata(Npz):
    name, sorts_lists = "fairchem-metadata", True

    def claims(self, path: Path) -> bool:
        return path.name.lower() == "metadata.npz"


def flat(array: Any) -> Any:
    """A single column stored as a matrix is still a column."""
    return array[:, 0] if array.shape[1:] == (1,) else array


def _kind(stored: Any, name: str) -> Kind:
    try:
        array = flat(stored[name])
    except ValueError:  # pickled objects, which are never loaded
        return Kind.OTHER
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        return Kind.OTHER
    if array.dtype.kind == "f":
        return Kind.WHOLE_FLOATS if (array % 1 == 0).all() else Kind.FRACTIONS
    return Kind.NUMBERS
