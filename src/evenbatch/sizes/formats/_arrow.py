"""A column of Parquet or Arrow: whole numbers, or the lengths of lists.

Both formats, and Hugging Face datasets in memory, are read by `column_sizes`.

Words used here:
- piece: some consecutive values of one column, as an Arrow array.
- extent: the number of entries in a nested list, with its inner lists padded to the longest.
- kind: what a column holds, such as whole numbers or lists.
- reading: the sizes, with a note of their column, their unit and any warnings.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...support import PlanError, need
from .._columns import ColumnChoice, Kind, holds_tokens
from .._format import Format, Query, Reading, Span, starts_with

if TYPE_CHECKING:
    import pyarrow

_END_OF_STREAM = b"\xff" * 4 + bytes(4)  # the last 8 bytes of a whole Arrow stream
_ROWS_PER_PIECE = 8192  # of Parquet, which are decoded at a time
_LOOKAHEAD = 100  # records whose inner lists are compared


class Parquet(Format):
    """A Parquet file with one row a sample."""

    name = "parquet"
    suffixes = (".parquet", ".pq")
    options = ("column",)
    is_table = True
    version = "4"

    def sizes(self, path: Path, query: Query, span: Span) -> Reading:
        """Read the column of sizes, a piece at a time so that its lists need not fit in memory."""
        with need("pyarrow.parquet", "Reading Parquet", "arrow").ParquetFile(path) as file:

            def pieces(name: str) -> Iterable[Any]:
                """Decode one column, a piece at a time."""
                batches = file.iter_batches(_ROWS_PER_PIECE, columns=[name], use_threads=False)
                return (batch.column(0) for batch in batches)

            return column_sizes(path, file.schema_arrow, query.column, pieces)


class Arrow(Format):
    """An Arrow file or stream with one row a sample, such as `datasets` saves."""

    name = "arrow"
    suffixes = (".arrow", ".feather", ".ipc", ".arrows")
    options = ("column",)
    is_table = True
    version = "4"

    def sizes(self, path: Path, query: Query, span: Span) -> Reading:
        """Map the file, check that it is whole, and read its column of sizes."""
        arrow = need("pyarrow", "Reading Arrow", "arrow")
        is_stream = not starts_with(path, b"ARROW1")
        with arrow.memory_map(str(path)) as mapped:
            open_reader = arrow.ipc.open_stream if is_stream else arrow.ipc.open_file
            table = open_reader(mapped).read_all()
            # A stream that is cut between two batches reads without complaint.
            if is_stream and mapped.read_at(8, mapped.size() - 8) != _END_OF_STREAM:
                raise ValueError(f"it is cut off after record {len(table):,}")
            return column_sizes(path, table.schema, query.column, lambda name: table[name].chunks)


def column_sizes(
    source: object,
    schema: "pyarrow.Schema",
    asked: str | None,
    pieces: Callable[[str], Iterable["pyarrow.Array"]],
    rows: np.ndarray | None = None,
) -> Reading:
    """Choose the column of sizes in an Arrow table, and read it.

    Args:
        source: what messages call the table.
        schema: the names and types of its columns.
        asked: the column that the user named, if any.
        pieces: takes a column's name, and gives its values piece by piece.
        rows: the rows to return, by default all.
    """

    def read(name: str) -> np.ndarray:
        """Return a column's sizes, or raise `PlanError` if one of `rows` is null."""
        parts = [_sizes_in(_storage_of(piece), name) for piece in pieces(name)]
        sizes = np.concatenate(parts) if parts else np.empty(0, np.int64)
        if rows is not None:
            sizes = sizes[rows]
        if sizes.dtype.kind == "f" and np.isnan(sizes).any():
            row = np.isnan(sizes).argmax()
            raise PlanError(f"{source}, record {row:,}: {name!r} is null. Fill or remove it.")
        return sizes

    def first_extents(name: str) -> Any:
        """Return the extents of the first few lists in a column."""
        piece = next(piece for piece in pieces(name) if len(piece))
        return _extents(_storage_of(piece)[:_LOOKAHEAD])

    kinds = {field.name: _kind_of(field, pieces) for field in schema}
    # `first_extents` serves only to warn of lists that are equally long, but differ within.
    return ColumnChoice(source, kinds, asked).reading(read, first_extents)


def _sizes_in(piece: "pyarrow.Array", name: str) -> Any:
    """Return the numbers, or the lists' sizes, in a piece of the column `name`. A null is NaN."""
    if not _is_list(piece.type):
        return piece.to_numpy(zero_copy_only=False)
    return _extents(piece) if holds_tokens(name) else _lengths(piece)


def _lengths(lists: "pyarrow.Array") -> Any:
    """Return the length of each list."""
    return _pyarrow("compute").list_value_length(lists).to_numpy(zero_copy_only=False)


def _extents(lists: "pyarrow.Array") -> Any:
    """Count the entries of each nested list, as if its inner lists were padded to the longest."""
    lengths = _lengths(lists)
    if not _is_list(lists.type.value_type):
        return lengths
    # Find each list's longest inner list. A null has the length NaN, which counts as 0 here.
    inner_extents = np.nan_to_num(_extents(lists.flatten())).astype(np.int64)
    outer_of_inner = np.repeat(np.arange(len(lists)), np.nan_to_num(lengths).astype(np.int64))
    longest = np.zeros(len(lists), np.int64)
    np.maximum.at(longest, outer_of_inner, inner_extents)
    return lengths * longest


def _kind_of(field: "pyarrow.Field", pieces: Callable[[str], Iterable["pyarrow.Array"]]) -> Kind:
    """Return what a column holds, going by its type, and for floats by its first piece."""
    types = _pyarrow("types")
    data_type = getattr(field.type, "storage_type", field.type)  # inside an extension type
    if _is_list(data_type):
        return Kind.RECORDS if _is_record(data_type.value_type) else Kind.LISTS
    if not types.is_floating(data_type):
        return Kind.NUMBERS if types.is_integer(data_type) else Kind.OTHER
    first = next(iter(pieces(field.name)), None)
    values = np.empty(0) if first is None else first.to_numpy(zero_copy_only=False)
    return Kind.FRACTIONS if (values % 1 > 0).any() else Kind.WHOLE_FLOATS


def _is_list(data_type: "pyarrow.DataType") -> bool:
    """Return whether this is one of Arrow's types of lists."""
    types = _pyarrow("types")
    tests = types.is_list, types.is_large_list, types.is_fixed_size_list
    return any(test(data_type) for test in tests)


def _is_record(data_type: "pyarrow.DataType") -> bool:
    """Return whether values of this type have named fields: structs, maps or JSON."""
    types = _pyarrow("types")
    is_json = "json" in getattr(data_type, "extension_name", "")
    return bool(is_json or types.is_struct(data_type) or types.is_map(data_type))


def _storage_of(piece: "pyarrow.Array") -> "pyarrow.Array":
    """Return the plain array inside one of an extension type, and any other as it is."""
    return getattr(piece, "storage", piece)


@functools.cache
def _pyarrow(module: str) -> Any:
    """Import a module of pyarrow, or raise an error that says how to install it."""
    return need(f"pyarrow.{module}", "Reading Arrow")
