"""Read the sizes that a Hugging Face `Dataset` stores, and check them against its transform.

`_protocols` calls this for such a dataset. The sizes come from its Arrow table, which is quick. But
a transform runs only when a sample is loaded, so a few are loaded to see that it keeps them.

Words used here:
- transform: the function given to `set_transform` or `with_transform`.
- served: as `dataset[i]` gives a sample, after the transform.
- row: a position in the Arrow table. An index is a position in the dataset, which differs after
  `select`, `shuffle` or `filter`.
- note: how sizes were found: their column, their unit, and "doubts", the texts of warnings.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..planning import Ints, as_column, derive, permuted
from ..support import PlanError
from ._columns import NoColumn, holds_tokens, is_sequence_name
from ._format import Note
from ._random_state import random_state_kept
from ._recognising import length_of
from .formats._arrow import column_sizes

if TYPE_CHECKING:
    import pyarrow
    from datasets import Dataset

_CHECKED = 32  # samples. A transform may decode audio, so loading all could take hours.
_AS_STORED = "pass sizes_of(dataset.with_format(None)) as the sizes"


class NotStored(PlanError):
    """The sizes are known only once the transform has run. A scan of the column gives them."""


def hugging_face_sizes(
    dataset: "Dataset", column: str | None, notes: list[Note], indices: Ints
) -> Ints:
    """Return the sizes of the samples at `indices`. `notes` gets how they were found.

    `column` is the one that the user named, if any. If there is a transform, a few samples are
    loaded. Raise `NotStored` or `PlanError` if it changes their sizes.
    """
    table = dataset.data.table
    is_transformed = dataset.format["type"] == "custom"  # after `set_transform`, `with_transform`
    if is_transformed and column is not None and column not in table.column_names:
        raise NotStored(f"The dataset stores no column {column!r}.")
    # `select`, `shuffle` and `filter` leave the table whole, and list its rows in `_indices`.
    rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    try:
        all_sizes, note = column_sizes(
            "The dataset", table.schema, column, lambda name: table[name].chunks, rows
        )
    except NoColumn as error:
        if not is_transformed:
            raise
        raise PlanError(
            f"{error} Or pass column='input_ids' to measure them through the dataset's transform."
        ) from None
    notes.append(note)
    sizes = as_column(all_sizes, "The dataset's sizes")[indices]
    if is_transformed and len(sizes) and note.column:
        checked_positions = _spots_in(sizes)
        size_by_index = dict(
            zip(indices[checked_positions].tolist(), sizes[checked_positions].tolist(), strict=True)
        )
        size_by_row = (
            size_by_index if rows is None else {rows[i]: size for i, size in size_by_index.items()}
        )
        fields = _fields_to_check(table, size_by_row, note.column, is_named=column is not None)
        if fields:
            _check_transform(dataset, size_by_index, fields, column)
    return sizes


def _spots_in(sizes: Ints) -> list[int]:
    """Choose the positions of the samples to check.

    They are the largest and the smallest, which truncation and padding change, and random ones.
    """
    # Distinct positions that look random, but are the same in every run.
    random = permuted(np.arange(min(_CHECKED, len(sizes))), len(sizes), derive("spots")).tolist()
    spots = [int(sizes.argmax()), int(sizes.argmin()), *random]
    return list(dict.fromkeys(spots))[:_CHECKED]


def _fields_to_check(
    table: "pyarrow.Table", size_in_row: dict[int, int], column: str, is_named: bool
) -> list[str]:
    """Return the fields of a served sample that must have its stored size.

    Those are the column itself and, if it holds numbers, the lists that it counts: a 'length' is
    stale once the transform lengthens 'input_ids'.

    `size_in_row` has the stored sizes of a few rows, by row. `is_named` says that the user chose
    the column.
    """
    names = [column]
    first_row = next(iter(size_in_row))
    if isinstance(table[column][first_row].as_py(), (int, float)):
        names += [name for name in table.column_names if is_sequence_name(name) and name != column]
    # Keep those that have the stored size before the transform.
    fields = [
        name
        for name in names
        if all(_has_size(table[name][row].as_py(), name, n) for row, n in size_in_row.items())
    ]
    if not is_named and holds_tokens(column) and "input_ids" not in table.column_names:
        fields.append("input_ids")  # which a transform makes of stored 'tokens'
    return fields


def _has_size(value: Any, name: str, size: int) -> bool:
    """Return whether the value of a sample's field `name` stands for this size."""
    # An array of one row counts as that row, where the stored list of one row counted as 1.
    if size == 1 and not holds_tokens(name) and tuple(getattr(value, "shape", ()))[:1] == (1,):
        return True
    try:
        return bool(length_of(value, name) == size)
    except TypeError:  # a null
        return False


def _check_transform(
    dataset: "Dataset", size_at: dict[int, int], fields: list[str], asked: str | None
) -> None:
    """Raise `PlanError` if the transform gives one of these samples another size.

    `size_at` has the stored size by the sample's index, and `asked` is the user's column, if any.
    """

    def changes() -> list[tuple[int, str, Any]]:
        """Load the samples, and return the index, field and new size wherever one differs."""
        mismatches = []
        for index, size in size_at.items():
            sample = dataset[index]
            for name in fields:
                if name in sample and not _has_size(sample[name], name, size):
                    mismatches.append((index, name, int(length_of(sample[name], name))))
        return mismatches

    try:
        with random_state_kept(dataset):
            changed = changes()
            if not changed:
                return
            # Load them once more. Other sizes this time mean that the transform is random.
            is_random = changed != changes()
    except Exception as error:
        raise PlanError(
            f"The sizes cannot be checked against the dataset's transform: {type(error).__name__}: "
            f"{error}. Correct that or, if the transform keeps the sizes, {_AS_STORED}."
        ) from error
    index, name, served = changed[0]
    change = (
        f"The dataset's transform changes {name!r}: sample {index} is stored with size "
        f"{size_at[index]:,}, and served with {served:,}."
    )
    if is_random:
        raise PlanError(
            f"{change} It does so at random, so give an upper bound for each sample: {_AS_STORED}, "
            "plus the most that the transform adds."
        )
    # A scan of the column that was asked for helps only if that is the one that changes.
    error_class = NotStored if asked in (None, name) else PlanError
    raise error_class(
        f"{change} Pass column={name!r} to measure every sample through the transform. To plan on "
        f"the stored sizes instead, {_AS_STORED}."
    )
