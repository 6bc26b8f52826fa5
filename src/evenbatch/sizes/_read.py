"""`read_sizes`: sizes from files."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._errors import PlanError
from ..planning._columns import as_column
from . import _xyz


def read_sizes(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
) -> NDArray[np.int64]:
    """One size a sample, from a `.npy`, XYZ or extended XYZ file, or from a list of them."""
    paths = [source] if isinstance(source, (str, os.PathLike)) else source
    return np.concatenate([_read(Path(path)) for path in paths], dtype=np.int64)


def _read(path: Path) -> NDArray[np.int64]:
    if not path.is_file():
        raise PlanError(f"{path} is not a file. Check the path.")
    if path.suffix.lower() == ".npy":
        try:
            stored = np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise PlanError(f"{path} is no whole array of numbers: {error}") from error
        return as_column(stored, str(path))
    if {".xyz", ".extxyz"} & {suffix.lower() for suffix in path.suffixes}:
        return _xyz.read(path)
    raise PlanError(f"{path} has no known format. Give a .npy, .xyz or .extxyz file.")
