"""NumPy files, and fairchem's `metadata.npz`.

A `ColumnChoice` picks the array of sizes, from the names and from each one's `Kind`: what it holds,
such as whole numbers. Its `reading` takes a function that loads an array by name.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...support import PlanError
from .._columns import UNNAMED, ColumnChoice, Kind, NoColumn, holds_tokens
from .._format import Format, Query, Span


class Npy(Format):
    """A .npy file that holds one array of sizes."""

    name = "npy"
    suffixes = (".npy",)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the array, mapped read-only."""
        return flat(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call,unused-ignore]


class Npz(Format):
    """A .npz file, whose arrays are taken as the columns of a table."""

    name = "npz"
    suffixes = (".npz",)
    options = ("column",)
    version = "3"

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Read the array that the user named, or else "natoms", or else that chosen by name."""
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            names = list(stored)
            asked = query.column or None
            if asked is None and "natoms" in names:
                asked = "natoms"
            if asked is None and names == ["arr_0"]:  # as np.savez names an array without a name
                choice = ColumnChoice(path, {UNNAMED: Kind.NUMBERS}, asked=None)
                return choice.reading(lambda _: flat(stored["arr_0"]))
            # Telling an array's kind loads it, so that is done only for those that may be chosen.
            kinds = {
                name: _kind(stored, name) if asked in (None, name) else Kind.OTHER for name in names
            }
            try:
                choice = ColumnChoice(path, kinds, asked)
            except NoColumn:
                _refuse_padded(path, stored, names)
                raise
            # The user has named an array that is no vector of numbers.
            if kinds[choice.names[0]] is Kind.OTHER:
                _refuse_padded(path, stored, choice.names)
            return choice.reading(lambda name: flat(stored[name]))


class FairchemMetadata(Npz):
    """fairchem's `metadata.npz`. It is read as any .npz, but a list of them is sorted."""

    name = "fairchem-metadata"
    sorts_lists = True

    def claims(self, path: Path) -> bool:
        """Return whether the file has the name that fairchem gives it."""
        return path.name.lower() == "metadata.npz"


def flat(array: Any) -> Any:
    """Return a matrix of one column as a vector, and any other array as it is."""
    return array[:, 0] if array.shape[1:] == (1,) else array


def _refuse_padded(path: Path, stored: Mapping[str, Any], names: list[str]) -> None:
    """Raise `PlanError` if one of these arrays is a matrix of tokens.

    Callers use it when no sizes were found, to give the likely cause in place of a vaguer error.
    """
    for name in names:
        if holds_tokens(name) and _dimensions(stored, name) == 2:
            raise PlanError(
                f"{path}: the rows of {name!r} are all {stored[name].shape[1]:,} wide, which does "
                "not say how much of each is padding. Save the sizes too, and name no column: "
                "np.savez(..., length=attention_mask.sum(axis=1)), or without a mask "
                f"length=({name} != pad_id).sum(axis=1)."
            ) from None


def _dimensions(stored: Mapping[str, Any], name: str) -> int:
    """Return how many dimensions an array of a .npz file has, or 0 if it holds objects."""
    try:
        return int(stored[name].ndim)
    except ValueError:  # pickled objects, which are never loaded
        return 0


def _kind(stored: Mapping[str, Any], name: str) -> Kind:
    """Return what an array of a .npz file holds, as a column."""
    try:
        array = flat(stored[name])
    except ValueError:  # pickled objects, which are never loaded
        return Kind.OTHER
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        return Kind.OTHER
    if array.dtype.kind == "f":
        return Kind.WHOLE_FLOATS if (array % 1 == 0).all() else Kind.FRACTIONS
    return Kind.NUMBERS
