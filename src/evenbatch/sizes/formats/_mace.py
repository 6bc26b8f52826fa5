"""MACE's HDF5: `config_batch_<i>/config_<j>`, with the labels beside the atoms or below them."""

import contextlib
import functools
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
        return list(_each(path, span, lambda config: _dataset(config, b"atomic_numbers").shape[0]))

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        def read(config: Any) -> Structure:
            positions = _values(_dataset(config, b"positions"), np.float64)
            cell, pbc = _dataset(config, b"cell"), _dataset(config, b"pbc")
            try:
                return Structure(
                    positions, _values(cell, np.float64, (3, 3)), _values(pbc, np.bool_, (3,))
                )
            except (OSError, TypeError, ValueError):
                if cell.dtype.kind in "OS" or pbc.dtype.kind in "OS":  # MACE writes None as text
                    return Structure(positions, np.zeros((3, 3)), False)
                return Structure(positions, _values(cell, np.float64), _values(pbc, pbc.dtype))

        return _each(path, span, read)


# h5py's groups and datasets take several times as long to make as to read. These use its handles.
def _dataset(config: Any, name: bytes) -> Any:
    return _h5py().h5d.open(config, name)


def _values(dataset: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Read a dataset. HDF5 raises an error if it does not have the `shape` that is given."""
    values = np.empty(dataset.shape if shape is None else shape, dtype)
    whole = _h5py().h5s.ALL
    dataset.read(
        whole if shape is None else _space_of(shape), whole, values, _type_of(values.dtype)
    )
    return values


@functools.cache
def _space_of(shape: tuple[int, ...]) -> Any:
    return _h5py().h5s.create_simple(shape)


@functools.cache
def _type_of(dtype: Any) -> Any:
    return _h5py().h5t.py_create(dtype)


@functools.cache
def _h5py() -> Any:
    return need("h5py", "Reading HDF5", "hdf5")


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
        root, open_group = file.id, _h5py().h5g.open
        counts = each_record(path, names, lambda name: len(open_group(root, name.encode())))
        for name, configs in zip(names, counts, strict=True):
            records = (f"{name}/config_{j}" for j in range(configs)[within(inner)])
            yield from each_record(path, records, lambda r: read(open_group(root, r.encode())))
