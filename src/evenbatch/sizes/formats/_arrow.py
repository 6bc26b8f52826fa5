"""A column of Parquet or Arrow: whole numbers, or the lengths of lists."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...support import PlanError, need
from .._columns import Choice, Kind, holds_tokens
from .._format import Format, Query, Reading, Span, starts_with

_END_OF_STREAM = b"\xff" * 4 + bytes(4)
_LOOKAHEAD = 100  # records whose inner lists are compared


class Parquet(Format):
    name, suffixes, options = "parquet", (".parquet", ".pq"), ("column",)
    is_table, version = True, "4"

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        with need("pyarrow.parquet", "Reading Parquet", "arrow").ParquetFile(path) as file:

            def pieces(name: str) -> Iterable[Any]:
                batches = file.iter_batches(8192, columns=[name], use_threads=False)
                return (batch.column(0) for batch in batches)

            return column_sizes(path, file.schema_arrow, query.column, pieces)


class Arrow(Format):
    name, suffixes, options = "arrow", (".arrow", ".feather", ".ipc", ".arrows"), ("column",)
    is_table, version = True, "4"

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        pyarrow = need("pyarrow", "Reading Arrow", "arrow")
        stream = not starts_with(path, b"ARROW1")
        with pyarrow.memory_map(str(path)) as mapped:
            table = (pyarrow.ipc.open_stream if stream else pyarrow.ipc.open_file)(
                mapped
            ).read_all()
            # A stream that is cut between two batches reads without complaint.
            if stream and mapped.read_at(8, mapped.size() - 8) != _END_OF_STREAM:
                raise ValueError(f"it is cut off after record {len(table):,}")
            return column_sizes(path, table.schema, query.column, lambda name: table[name].chunks)


def column_sizes(
    source: object,
    schema: Any,
    asked: str | None,
    pieces: Callable[[str], Iterable[Any]],
    rows: Any = None,
) -> Reading:
    """The sizes in a table whose columns come piece by piece: in all rows, or in `rows`."""
    compute, types = (need(f"pyarrow.{part}", "Reading Arrow") for part in ("compute", "types"))

    def is_list(kind: Any) -> bool:
        tests = types.is_list, types.is_large_list, types.is_fixed_size_list
        return any(test(kind) for test in tests)

    def extents(lists: Any) -> Any:
        """`extent` of each entry."""
        lengths = compute.list_value_length(lists).to_numpy(zero_copy_only=False)
        if not is_list(lists.type.value_type):
            return lengths
        counts, longest = np.nan_to_num(lengths).astype(np.int64), np.zeros(len(lists), np.int64)
        inner = np.nan_to_num(extents(lists.flatten())).astype(np.int64)
        np.maximum.at(longest, np.repeat(np.arange(len(lists)), counts), inner)
        return lengths * longest

    def first_extents(name: str) -> Any:
        piece = next(piece for piece in pieces(name) if len(piece))
        return extents(getattr(piece, "storage", piece)[:_LOOKAHEAD])

    def read(name: str) -> Any:
        parts = []
        for piece in pieces(name):
            piece = getattr(piece, "storage", piece)  # inside an extension type
            if is_list(piece.type) and holds_tokens(name):
                parts.append(extents(piece))
                continue
            values = compute.list_value_length(piece) if is_list(piece.type) else piece
            parts.append(values.to_numpy(zero_copy_only=False))
        sizes = np.concatenate(parts) if parts else np.empty(0, np.int64)
        if rows is not None:
            sizes = sizes[rows]
        if sizes.dtype.kind == "f" and np.isnan(sizes).any():
            row = np.isnan(sizes).argmax()
            raise PlanError(f"{source}, record {row:,}: {name!r} is null. Fill or remove it.")
        return sizes

    def is_record(kind: Any) -> bool:
        named = "json" in getattr(kind, "extension_name", "")
        return bool(named or types.is_struct(kind) or types.is_map(kind))

    def kind_of(name: str, kind: Any) -> Kind:
        kind = getattr(kind, "storage_type", kind)
        if is_list(kind):
            return Kind.RECORDS if is_record(kind.value_type) else Kind.LISTS
        if not types.is_floating(kind):
            return Kind.NUMBERS if types.is_integer(kind) else Kind.OTHER
        first = next(iter(pieces(name)), None)
        values = np.empty(0) if first is None else first.to_numpy(zero_copy_only=False)
        return Kind.FRACTIONS if (values % 1 > 0).any() else Kind.WHOLE_FLOATS

    kinds = {field.name: kind_of(field.name, field.type) for field in schema}
    return Choice(source, kinds, asked).reading(read, first_extents)
