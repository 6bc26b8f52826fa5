"""`sizes_of` and `check_sizes`: sizes from a dataset object.

Sizes that the dataset stores come from `_protocols`. With a `measure`, `_measure` loads every
sample instead. Samplers and loaders call this module when they are given a dataset.

Words used here:
- measure: a function from a sample to its size, or to a dict of sizes.
- scan: loading and measuring every sample.
- columns: arrays of sizes by name, such as "atoms". A single array without a name goes under
  `PLAIN`.
- note: how sizes were found: their column, their unit, and "doubts", the texts of warnings.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..planning import PLAIN, as_columns, whole
from ..support import PlanError, is_a
from ._edges import StructureMeasure, as_measure
from ._format import Note
from ._hugging_face import NotStored
from ._measure import SPOTS, first_mismatch, measured
from ._notes import describe, warn_of_doubts
from ._protocols import Columns, NoSizes, refuse_stream, stored_sizes
from ._random_state import random_state_kept
from ._read import columns_in, warn_all_zero
from ._recognising import length_of, usual_size

Sizes = NDArray[np.int64] | dict[str, NDArray[np.int64]]


def sizes_of(
    dataset: Any,
    measure: Callable[[Any], Any] | str | Sequence[str] | None = None,
    cutoff: float | None = None,
    *,
    max_neighbors: int | None = None,
    column: str | Sequence[str] | None = None,
    cache: bool | str = True,
    workers: int | None = None,
) -> Sizes:
    """Return one size a sample, or a dict of such arrays, in the dataset's order.

    Without `measure`, the dataset must have `data_sizes(indices)`, be of a known framework, or be
    a `Subset` or `ConcatDataset` of such. No sample is then loaded, but for a few that show whether
    a Hugging Face transform keeps the stored sizes.

    >>> from torch.utils.data import Subset
    >>> sizes_of(Subset([1, 9, 5], [1, 2, 0])).tolist()
    [9, 5, 1]

    Args:
        dataset: map-style.
        measure: scan every sample with this function, which returns a size or a dict of sizes.
            For ASE's `Atoms`, it may be what `read_sizes` takes, such as "edges".
        cutoff: as for `read_sizes`, as is `max_neighbors`.
        column: the field that holds the size, or a list of several. Where the dataset does not
            store it, or a transform changes its size, every sample is scanned for it.
        cache: a name to keep the scan under, which you change whenever the dataset or `measure`
            changes. Without one, every call scans; False also leaves out the advice to give one.
        workers: processes to scan with. By default, one for each core.
    """
    sizes, _ = described_sizes_of(
        dataset,
        measure,
        cutoff=cutoff,
        max_neighbors=max_neighbors,
        column=column,
        cache=cache,
        workers=workers,
    )
    return cast(Sizes, sizes)


def described_sizes_of(
    dataset: Any,
    measure: Any = None,
    *,
    cutoff: float | None = None,
    max_neighbors: int | None = None,
    column: Any = None,
    cache: bool | str = True,
    workers: int | None = None,
) -> tuple[Any, str]:
    """Return what `sizes_of` does, and a line of text that says where the sizes come from.

    Without a `measure`, ask the dataset for its stored sizes. With one, or if `column` is not
    stored, load every sample. Warn of sizes that are all 0.
    """
    measure = as_measure(measure, cutoff, max_neighbors)
    if measure is not None and column is not None:
        raise PlanError("Give measure or column, but not both.")
    refuse_stream(dataset)
    notes: list[Note] = []
    if measure is None:
        try:
            columns = _stored_columns(dataset, column, notes)
        except (NoSizes, NotStored):
            if column is None:
                raise
            # The column is not stored, so load each sample and look at its field of that name.
            measure = functools.partial(fields_sizes, column)
    # This is no `else`: the block above may have just set `measure`.
    if measure is not None:
        _check_pandas(dataset)
        processes = None if workers is None else whole("workers", workers, 1)
        columns = measured(dataset, measure, cache, processes)
        searches_neighbours = isinstance(measure, StructureMeasure) and measure.query.counted
        unit = measure.query.unit if searches_neighbours else "measured"
        notes = [Note(name, unit) for name in columns_in(column)]
    for name, sizes in columns.items():
        if len(sizes) and not sizes.any():
            where = "" if name == PLAIN else f" in {name!r}"
            warn_all_zero(type(dataset).__name__ + where)
    by_name = {name: np.asarray(sizes, np.int64) for name, sizes in columns.items()}
    description = describe(type(dataset).__name__, notes)
    # One array without a name is returned bare. A list of columns always gets a dict.
    if list(by_name) == [PLAIN] and not isinstance(column, (list, tuple)):
        return by_name[PLAIN], description
    return by_name, description


def _check_pandas(dataset: Any) -> None:
    """Raise `PlanError` for a pandas object whose `[i]` is not its row at position i."""
    if is_a(dataset, "pandas", "DataFrame"):
        raise PlanError(
            "Indexing a DataFrame gives its columns. Pass its rows, table.to_dict('records'), "
            "here and to the DataLoader."
        )
    if is_a(dataset, "pandas", "Series") and not np.array_equal(dataset.index, range(len(dataset))):
        raise PlanError(
            "The Series' labels are not its positions, as after filtering or shuffling, and a "
            "DataLoader looks samples up by label. Pass series.reset_index(drop=True), here and to "
            "the DataLoader."
        )


def _stored_columns(dataset: Any, column: Any, notes: list[Note]) -> Columns:
    """Return the stored sizes that `column` asks for, and add to `notes` how they were found.

    `column` is None for whatever the dataset stores, one name, or a list of names.
    """
    columns: Columns = {}
    for name in columns_in(column):
        new_notes: list[Note] = []
        stored = stored_sizes(dataset, name, new_notes)
        warn_of_doubts((type(dataset).__name__, note) for note in new_notes if note.column)
        notes += new_notes
        if column is None:
            return stored
        if isinstance(column, str):
            # A single column is returned without its name, so that the user gets a bare array.
            return {PLAIN: stored[name]} if name in stored else stored
        if name in stored:
            columns[name] = stored[name]
        elif list(stored) == [PLAIN]:  # a table gives the column that was asked for without a name
            columns[name] = stored[PLAIN]
        else:
            raise PlanError(f"The dataset has no size {name!r}. Choose from {list(stored)}.")
    return columns


def guessed_column(dataset: Any) -> str | None:
    """Return the column that `sizes_of(dataset)` would take with a warning, or else None.

    It lets a caller refuse a column that is only a guess. No warning of the guess is given here.
    """
    notes: list[Note] = []
    with contextlib.suppress(NoSizes, NotStored):  # then it takes none
        stored_sizes(dataset, column=None, notes=notes)
    return next((note.column for note in notes if note.column and note.doubts), None)


def fields_sizes(column: Any, sample: Any) -> Any:
    """Return the size of a sample's field named `column`, or a dict for a list of names."""

    def size_of(name: str) -> Any:
        """Return the size of one field, which is a dict's entry or an attribute."""
        value = sample[name] if isinstance(sample, Mapping) else getattr(sample, name)
        return length_of(value, name)

    if isinstance(column, str):
        return size_of(column)
    return {name: size_of(name) for name in column}


def check_sizes(
    dataset: Any,
    sizes: ArrayLike | Mapping[str, ArrayLike] | None = None,
    *,
    measure: Callable[[Any], Any] | None = None,
    samples: int = SPOTS,
) -> None:
    """Load a few samples, and raise `PlanError` at the first whose stored size is wrong.

    Args:
        dataset: map-style.
        sizes: by default, `sizes_of(dataset)`.
        measure: a sample's true size. By default its nodes and edges, atoms, tokens or length.
        samples: how many to load: the first, the last, the largest and random ones.
    """
    refuse_stream(dataset)
    _check_pandas(dataset)
    columns = (
        stored_sizes(dataset, column=None, notes=[])
        if sizes is None
        else as_columns(sizes, "sizes")
    )
    mismatch = None
    for stored in columns.values():
        if len(stored) != len(dataset):
            mismatch = f"there are {len(stored):,} sizes for {len(dataset):,} samples"
    if len(dataset) and not mismatch:
        sample_count = whole("samples", samples, 1)
        with random_state_kept(dataset):
            mismatch = first_mismatch(dataset, columns, measure or usual_size, sample_count)
    if mismatch:
        raise PlanError(
            f"The sizes do not match the dataset: {mismatch}. They are stale, in another order or "
            "in another unit. Make them again, or pass the measure that they were made with."
        )
