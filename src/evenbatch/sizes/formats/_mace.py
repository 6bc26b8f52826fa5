"""MACE's HDF5: a group `config_batch_<i>/config_<j>` for each sample.

h5py's `Group` and `Dataset` objects take several times as long to make as to read. So this module
uses its low-level handles, from `h5g` and `h5d`.

Words used here:
- config: MACE's word for one sample, a molecule or a crystal.
- batch: a group of configs in the file. It is no batch of training.
- dataset: HDF5's word for one array.
- span: a range that one process reads, as (start, end): of batches, or of configs if there is only
  one batch. None is the whole file.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...support import need
from .._format import Format, Query, Span, Structure, each_record, record_spans, within

_CONFIGS_PER_SPAN = 4096  # at least


class MaceHdf5(Format):
    """A file of MACE's `HDF5Dataset`."""

    name = "mace-hdf5"
    suffixes = (".h5", ".hdf5")
    unit = "atoms"

    def split(self, path: Path, query: Query) -> list[Span]:
        """Split the file's batches into spans, or its configs if it has a single batch."""
        with _open(path) as file:
            batch_size = max(len(file.get("config_batch_0", ())), 1)
            if len(file) == 1:
                return record_spans(batch_size, query)
            return record_spans(len(file), query, least=max(_CONFIGS_PER_SPAN // batch_size, 1))

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Return the atoms of each config in a span."""
        return list(_each(path, span, lambda config: _dataset(config, b"atomic_numbers").shape[0]))

    def structures(self, path: Path, span: Span) -> Iterator[Structure]:
        """Yield the geometry of each config in a span."""

        def read(config: Any) -> Structure:
            """Return the geometry in one config's group."""
            positions = _values(_dataset(config, b"positions"), np.float64)
            cell, pbc = _dataset(config, b"cell"), _dataset(config, b"pbc")
            try:
                return Structure(
                    positions, _values(cell, np.float64, (3, 3)), _values(pbc, np.bool_, (3,))
                )
            except (OSError, TypeError, ValueError):  # they have unusual shapes or types
                if cell.dtype.kind in "OS" or pbc.dtype.kind in "OS":  # MACE writes None as text
                    return Structure(positions, np.zeros((3, 3)), False)
                return Structure(positions, _values(cell, np.float64), _values(pbc, pbc.dtype))

        return _each(path, span, read)


def _dataset(config: Any, name: bytes) -> Any:
    """Open the array of this name in a config, as a low-level `DatasetID`."""
    return _h5py().h5d.open(config, name)


def _values(dataset: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Read an HDF5 array into a new NumPy array.

    Giving the expected `shape` saves asking the file for it. HDF5 raises an error if it does not
    fit.
    """
    everything = _h5py().h5s.ALL
    if shape is None:
        values = np.empty(dataset.shape, dtype)
        memory_space = everything
    else:
        values = np.empty(shape, dtype)
        memory_space = _space_of(shape)
    dataset.read(memory_space, everything, values, _type_of(values.dtype))
    return values


@functools.cache
def _space_of(shape: tuple[int, ...]) -> Any:
    """Return HDF5's description of an array of this shape."""
    return _h5py().h5s.create_simple(shape)


@functools.cache
def _type_of(dtype: Any) -> Any:
    """Return HDF5's description of a NumPy type."""
    return _h5py().h5t.py_create(dtype)


@functools.cache
def _h5py() -> Any:
    """Import h5py, or raise an error that says how to install it."""
    return need("h5py", "Reading HDF5", "hdf5")


def _open(path: Path) -> Any:
    """Open an HDF5 file to read, without a lock if that is possible.

    If this process has the file open already, HDF5 wants the same setting, so each is tried.
    """
    h5py = need("h5py", "Reading HDF5", "hdf5")
    for locking in (False, None):
        with contextlib.suppress(OSError):
            return h5py.File(path, "r", locking=locking)
    return h5py.File(path, "r", locking=True)


def _each(path: Path, span: Span, read: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield `read` of the group of each config in a span.

    A span counts batches, or the configs of a file that has a single batch.
    """
    with _open(path) as file:
        if "config_batch_0" not in file:
            raise ValueError(f"it has no group 'config_batch_0', but {list(file)[:5]}")
        batch_span, config_span = span, None
        if len(file) == 1:
            batch_span, config_span = None, span
        names = [f"config_batch_{i}" for i in range(len(file))[within(batch_span)]]
        root = file.id
        open_group = _h5py().h5g.open
        counts = each_record(path, names, lambda name: len(open_group(root, name.encode())))
        for name, configs in zip(names, counts, strict=True):
            records = (f"{name}/config_{j}" for j in range(configs)[within(config_span)])
            yield from each_record(
                path, records, lambda record: read(open_group(root, record.encode()))
            )
