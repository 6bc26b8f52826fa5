"""A column of CSV as spreadsheets and people write it, or a plain list of numbers.

Between the header and the last row, every row is a sample, as it is for pandas.
"""

import csv
import itertools
import re
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...planning import MAX_SIZE
from ...support import PlanError
from .._columns import UNNAMED, Choice, Kind
from .._format import Format, Note, Query, Reading, Span
from .._text import lines
from ._csv_layout import LOOKAHEAD, Layout, Row, is_number, layout_of, mostly

_GROUPED = re.compile(r"\d{1,3}([' \xa0\u202f]\d{3})+|\d{1,3}(,\d{3}){2,}|\d{1,3}(\.\d{3}){2,}")
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.I)
_SHAPE = re.compile(r"[^\s,]+ (\d+)((?:,\d+)+)\s*")  # ESPnet's "utterance frames,features"


class Csv(Format):
    name, options, version = "csv", ("column",), "2"
    suffixes, is_table = (".csv", ".tsv", ".txt", ".dat", "_shape"), True

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        limit = csv.field_size_limit(min(sys.maxsize, 2**31 - 1))  # lines have their own limit
        try:
            return (query.column is None and _shapes(path)) or _read(path, query.column)
        finally:
            csv.field_size_limit(limit)


def _shapes(path: Path) -> Reading | None:
    """The first dimension in one of ESPnet's shape files, whose other dimensions never change."""
    sizes = array("q")
    others: set[str] = set()
    for line in filter(str.strip, lines(path)):
        if not (found := _SHAPE.fullmatch(line)) or len(others := others | {found[2]}) > 1:
            return None
        sizes.append(int(found[1]))
    return Reading(sizes, Note(unit="frames")) if sizes else None


def _read(path: Path, asked: str | None) -> Reading:
    layout = layout_of(path)
    head = list(itertools.islice(layout.rows, LOOKAHEAD))
    if not any(map(is_number, (cell for row in head for cell in row.cells))):
        raise PlanError(f"{path} has no row with a number. Give one size a sample.")
    if len(head) == 1 and not layout.header and asked is None:  # a list on one line
        return Reading([_size(path, head[0].line, cell, layout) for cell in head[0].cells if cell])
    width = (
        max(layout.width, *(len(row.cells) for row in head)) if not layout.header else layout.width
    )
    names = [*layout.header, *map(str, range(len(layout.header), width))]
    kinds = {name: _kind(head, index) for index, name in enumerate(names)}
    if asked is None and names in (
        ["0"],
        [UNNAMED, "0"],
    ):  # a plain list, or pandas' unnamed Series
        names = ["", UNNAMED][-len(names) :]
        kinds = {UNNAMED: Kind.NUMBERS}
        columns = {UNNAMED: len(names) - 1}
    else:
        columns = {name: index for index, name in enumerate(names)}
    choice = Choice(path, kinds, asked)
    if twice := [name for name in choice.names if name and names.count(name) > 1]:
        raise PlanError(f"{path} has two columns named {twice[0]!r}. Rename one.")

    parse = _seconds if choice.in_seconds else _size
    found = {name: array("d" if choice.in_seconds else "q") for name in choice.names}
    doubts = [] if asked is not None else list(layout.doubts)
    first, last = columns[choice.names[0]], None
    for row in _samples(
        path, layout, itertools.chain(head, layout.rows), len(names), first, doubts
    ):
        for name, values in found.items():
            cell = row.cells[columns[name]] if columns[name] < len(row.cells) else ""
            values.append(parse(path, row.line, cell, layout))
        last = row
    if last and len(last.cells) < len(head[0].cells):
        raise PlanError(
            f"{path}, line {last.line:,}: the last row is cut off. Complete or remove it."
        )
    values = found[choice.names[0]]
    if (
        last
        and _TOTAL.fullmatch(last.cells[0])
        and len(values) > 2
        and abs(sum(values) - 2 * values[-1]) < 1e-6
    ):
        for values in found.values():
            values.pop()
    sizes, note = choice.reading(found.__getitem__)
    return Reading(sizes, note._replace(doubts=(*note.doubts, *doubts)))


def _samples(
    path: Path, layout: Layout, rows: Iterator[Row], width: int, column: int, doubts: list[str]
) -> Iterator[Row]:
    """The rows that are samples: all but comments, and headers of files that were joined."""
    previous, gaps = layout.header_line, 0
    for row in rows:
        line, cells = row.line, row.cells
        if width == 1 and previous and line > previous + 1:
            raise PlanError(f"{path}, line {previous + 1:,}: no size. Fill in or remove the line.")
        previous, gaps = line, gaps + row.empty_before
        is_comment = cells[0].startswith("# ") and not (
            column < len(cells) and is_number(cells[column])
        )
        if (is_comment and (width == 1 or len(cells) != width)) or (
            cells == layout.header and not is_number(cells[column])
        ):
            continue
        if len(cells) > width and any(cells[width:]):
            raise PlanError(f"{path}, line {line:,}: more cells than columns. Correct the row.")
        if layout.separator == "\t" and _swallowed_rows(row, width, column):
            raise PlanError(
                f"{path}, line {line - len(row.text) + 1:,}: a quote opens here and closes in line "
                f"{line:,}, but each line between looks like a row. Save the file with its text "
                "quoted, as pandas and spreadsheets do, or remove the quote."
            )
        yield row
    if gaps:
        doubts.append(
            f"{gaps:,} rows of empty cells between the samples are skipped, but pandas counts "
            "them. Remove them."
        )


def _swallowed_rows(row: Row, width: int, column: int) -> bool:
    """Whether a stray quote seems to have joined rows of a table that was written unquoted."""
    split = [line.rstrip("\r\n").split("\t") for line in row.text]
    return len(split) > 1 and all(
        len(cells) == width and is_number(cells[column]) for cells in split
    )


def _kind(rows: list[Row], index: int) -> Kind:
    cells = [row.cells[index] for row in rows if index < len(row.cells)]
    if mostly(lambda cell: _whole(cell) is not None, rows, index):
        written_whole = all(cell.isdecimal() or not is_number(cell) for cell in cells)
        return Kind.NUMBERS if written_whole else Kind.WHOLE_FLOATS
    return Kind.FRACTIONS if mostly(is_number, rows, index) else Kind.OTHER


def _whole(cell: str) -> int | None:
    if cell.isdecimal() and len(cell) < 13:
        return int(cell)
    value = _value(cell)
    return int(value) if value is not None and value.is_integer() else None


def _value(cell: str) -> float | None:
    try:
        value = float(
            re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", ".")
        )
    except ValueError:
        return None
    return value if 0 <= value < MAX_SIZE else None


def _seconds(path: Path, line: int, cell: str, layout: Layout) -> Any:
    if (value := _value(cell)) is None:
        raise PlanError(
            f"{path}, line {line:,}: expected seconds, but found {cell[:60]!r}. Correct it."
        )
    return value


def _size(path: Path, line: int, cell: str, layout: Layout) -> Any:
    size = _whole(cell)
    ambiguous = len(cell) > 4 and cell[-4] in (".," if layout.separator == ";" else ",")
    if ambiguous and re.fullmatch(r"\d{1,3}[.,]\d{3}", cell):
        raise PlanError(
            f"{path}, line {line:,}: {cell!r} could be thousands or a fraction. "
            "Save the file without thousands separators."
        )
    if size is None:
        raise PlanError(
            f"{path}, line {line:,}: expected a whole number from 0 up, but found {cell[:60]!r}. "
            "Correct it, or scale fractions to a finer unit."
        )
    return size
