"""NumPy files, and fairchem's `metadata.npz`."""

from pathlib import Path
from typing import Any

import numpy as np

from ...support import PlanError
from .._columns import UNNAMED, Choice, Kind, NoColumn, holds_tokens
from .._format import Format, Query, Span


class Npy(Format):
    name, suffixes = "npy", (".npy",)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return flat(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call,unused-ignore]


class Npz(Format):
    name, suffixes, options = "npz", (".npz",), ("column",)
    version = "3"

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            names = list(stored)
            asked = query.column or ("natoms" if "natoms" in names else None)
            if asked is None and names == ["arr_0"]:  # as np.savez names it
                return Choice(path, {UNNAMED: Kind.NUMBERS}, None).reading(
                    lambda _: flat(stored["arr_0"])
                )
            kinds = {n: _kind(stored, n) if asked in (None, n) else Kind.OTHER for n in names}
            try:
                choice = Choice(path, kinds, asked)
            except NoColumn:
                _refuse_padded(path, stored, names)
                raise
            if kinds[choice.names[0]] is Kind.OTHER:
                _refuse_padded(path, stored, choice.names)
            return choice.reading(lambda name: flat(stored[name]))


class FairchemMetadata(Npz):
    name, sorts_lists = "fairchem-metadata", True

    def claims(self, path: Path) -> bool:
        return path.name.lower() == "metadata.npz"


def flat(array: Any) -> Any:
    """A single column stored as a matrix is still a column."""
    return array[:, 0] if array.shape[1:] == (1,) else array


def _refuse_padded(path: Path, stored: Any, names: list[str]) -> None:
    """Raise `PlanError` if one of these arrays is a matrix of tokens."""
    for name in names:
        if holds_tokens(name) and _rank(stored, name) == 2:
            raise PlanError(
                f"{path}: the rows of {name!r} are all {stored[name].shape[1]:,} wide, which does "
                "not say how much of each is padding. Save the sizes too, and name no column: "
                "np.savez(..., length=attention_mask.sum(axis=1)), or without a mask "
                f"length=({name} != pad_id).sum(axis=1)."
            ) from None


def _rank(stored: Any, name: str) -> int:
    try:
        return int(stored[name].ndim)
    except ValueError:  # pickled objects, which are never loaded
        return 0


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
