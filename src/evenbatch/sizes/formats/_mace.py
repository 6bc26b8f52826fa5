"""MACE's HDF5: `config_batch_<i>/config_<j>`, with the labels beside the atoms or below them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...support import need
from .._format import Format, Query, Span, Structure, each_record, record_spans, within


class MaceHdf5(Format):
    name, suffixes, unit = "mace-hdf5", (".h5", ".hdf5"), "atoms"

    def split(self, path: Path, query: Query) -> list[Span]:
        with _open(path) as file:
            batch = max(len(file.get("config_batch_0", ())), 1)
            if len(file) == 1:
                return record_spans(batch, query)
            return record_spans(len(file), query, max(4096 // batch, 1))

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        return list(_each(path, span, lambda config: len(config["atomic_numbers"])))

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        def read(config: Any) -> Structure:
            cell, pbc = (config[name][()] for name in ("cell", "pbc"))
            if isinstance(cell, bytes) or isinstance(pbc, bytes):  # MACE writes None as text
                cell, pbc = np.zeros((3, 3)), False
            return Structure(config["positions"][()], cell, pbc)

        return _each(path, span, read)


def _open(path: Path) -> Any:
    """Without a lock, unless this process has the file open: HDF5 then wants the same setting."""
    h5py = need("h5py", "Reading HDF5", "hdf5")
    for locking in (False, None):
        with contextlib.suppress(OSError):
            return h5py.File(path, "r", locking=locking)
    return h5py.File(path, "r", locking=True)


def _each(path: Path, span: Span, read: Callable[[Any], Any]) -> Iterator[Any]:
    """A span counts batches, or the configurations of a file that has a single batch."""
    with _open(path) as file:
        if "config_batch_0" not in file:
            raise ValueError(f"it has no group 'config_batch_0', but {list(file)[:5]}")
        outer, inner = (None, span) if len(file) == 1 else (span, None)
        names = [f"config_batch_{i}" for i in range(len(file))[within(outer)]]
        for name, configs in zip(
            names, each_record(path, names, lambda n: len(file[n])), strict=True
        ):
            records = (f"{name}/config_{j}" for j in range(configs)[within(inner)])
            yield from each_record(path, records, lambda record: read(file[record]))
