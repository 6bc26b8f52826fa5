"""A column of CSV as spreadsheets and people write it, or a plain list of numbers.

Between the header and the last row, every row is a sample, as it is for pandas.
"""

import csv
import itertools
import logging
import operator
import re
import sys
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...planning import MAX_SIZE
from ...support import PlanError
from .._columns import UNNAMED, Choice, Kind, NoColumn
from .._format import Format, Note, Query, Reading, Span
from .._text import BLANK, lines
from ._csv_layout import (
    LOOKAHEAD,
    Layout,
    Row,
    cleaned,
    is_number,
    layout_of,
    mostly,
    not_a_table,
    reader_of,
)

_GROUPED = re.compile(
    r"\d{1,3}([' \xa0\u202f\ufffd]\d{3})+|\d{1,3}(,\d{3}){2,}|\d{1,3}(\.\d{3}){2,}"
)
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.I)
_LIST = re.compile(
    r"""(^|[,;\t|])"?\[ *(\d|\[|'|np\.)"""
)  # the start of a cell, as pandas writes it
_MOST_REMEMBERED = 1 << 17  # distinct cells
_SHAPE = re.compile(r"[^\s,]+ (\d+)((?:,\d+)+)\s*")  # ESPnet's "utterance frames,features"


class Csv(Format):
    name, options, version = "csv", ("column",), "4"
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
    for line in filter(None, (line.strip(BLANK) for line in lines(path))):
        if not (found := _SHAPE.fullmatch(line)) or len(others := others | {found[2]}) > 1:
            return None
        sizes.append(int(found[1]))
    return Reading(sizes, Note(unit="frames")) if sizes else None


def _read(path: Path, asked: str | None) -> Reading:
    layout = layout_of(path, asked)
    head = layout.head
    if not any(map(is_number, (cell for row in head for cell in row.cells))):
        _refuse_lists(path)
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
    try:
        choice = Choice(path, kinds, asked)
    except NoColumn:
        _refuse_lists(path)
        raise
    if twice := [name for name in choice.names if name and names.count(name) > 1]:
        raise PlanError(f"{path} has two columns named {twice[0]!r}. Rename one.")

    parse = _seconds if choice.in_seconds else _size
    body = _Body(path, layout, len(names), [columns[name] for name in choice.names], parse)
    found = dict(zip(choice.names, body.read(), strict=True))
    doubts = [] if asked is not None else list(layout.doubts)
    if body.empty_rows:
        doubts.append(
            f"{body.empty_rows:,} rows of empty cells between the samples are skipped, but pandas "
            "counts them. Remove them."
        )
    if body.last_cells and len(body.last_cells) < len(head[0].cells):
        raise PlanError(
            f"{path}, line {body.last_line:,}: the last row is cut off. Complete or remove it."
        )
    values = found[choice.names[0]]
    labels = cleaned(body.last_cells[:1] + body.last_cells[-1:])  # `wc` writes its own last
    has_total = len(values) > 2 and any(map(_TOTAL.fullmatch, labels))
    if has_total and abs(values.sum() - 2 * values[-1]) < 1e-6:
        logging.getLogger("evenbatch").warning(
            f"evenbatch: {path}, line {body.last_line:,}: taken for a total, and not for a sample"
        )
        found = {name: own[:-1] for name, own in found.items()}
    sizes, note = choice.reading(found.__getitem__)
    return Reading(sizes, note._replace(doubts=(*note.doubts, *doubts)))


def _refuse_lists(path: Path) -> None:
    """Raise `PlanError` if one of the first rows has a list in a cell."""
    for number, line in enumerate(itertools.islice(lines(path), LOOKAHEAD), 1):
        if _LIST.search(line):
            raise _list_in_cell(path, number) from None


def _list_in_cell(path: Path, line: int) -> PlanError:
    return PlanError(
        f"{path}, line {line:,}: a cell holds a list as text, which is not counted, since pandas "
        "cuts long arrays short there. Save the table with to_parquet; or add the sizes before "
        "saving, as in table['length'] = table['input_ids'].map(len), and name no column."
    )


class _Body:
    """The rows under a table's header. All are samples, but for comments and repeated headers.

    Args:
        columns: the positions of those that are read.
        parse: gives the number in one of their cells.

    Attributes:
        last_cells, last_line: of the latest sample.
        empty_rows: rows of empty cells that lay between samples.
    """

    def __init__(
        self,
        path: Path,
        layout: Layout,
        width: int,
        columns: list[int],
        parse: Callable[..., float],
    ) -> None:
        self._path, self._layout, self._width = path, layout, width
        self._columns, self._parse = columns, parse
        self.last_cells: list[str] = []
        self.last_line = self.empty_rows = self._empty_since_sample = 0
        self._last_row_line = layout.header_line  # of the latest row that held anything

    def read(self) -> Any:
        """Return a row of numbers for each of the columns."""
        reader = reader_of(lines(self._path), self._layout.separator)
        width, cells_to_read = self._width, operator.itemgetter(*self._columns)
        # Sizes repeat, so the numbers in such cells are kept, each under a code.
        code_of: dict[Any, int] = {}
        numbers, codes = array("d"), array("q")
        line, sample_line, sample_cells = 0, -1, self.last_cells
        try:
            for cells in reader:
                first_line, line = line + 1, reader.line_num
                follows_sample = line == sample_line + 1 and len(cells) == width
                if not follows_sample or (code := code_of.get(cells_to_read(cells))) is None:
                    self._last_row_line = max(self._last_row_line, sample_line)
                    row = Row(first_line, line, cleaned(cells))
                    if not self._is_sample(row):
                        continue
                    code = len(numbers) // len(self._columns)
                    numbers.extend(self._numbers_in(row))
                    if len(cells) == width and len(code_of) < _MOST_REMEMBERED:
                        code_of[cells_to_read(cells)] = code
                codes.append(code)
                sample_line, sample_cells = line, cells
        except csv.Error as error:
            raise not_a_table(self._path, reader.line_num, error) from error
        self.last_line, self.last_cells = sample_line, sample_cells
        return np.reshape(numbers, (-1, len(self._columns)))[np.asarray(codes, np.int64)].T

    def _numbers_in(self, row: Row) -> list[float]:
        cells = [*row.cells, *[""] * (self._width - len(row.cells))]
        return [self._parse(self._path, row.line, cells[at], self._layout) for at in self._columns]

    def _is_sample(self, row: Row) -> bool:
        """Return whether a row is a sample, or raise `PlanError` if it is ambiguous."""
        path, layout, width, cells = self._path, self._layout, self._width, row.cells
        if row.line < layout.head[0].line:
            return False
        if not any(cells):
            self._empty_since_sample += len(cells) > 1 and layout.separator != "\t"
            return False
        previous, self._last_row_line = self._last_row_line, row.line
        if width == 1 and previous and row.line > previous + 1:
            raise PlanError(f"{path}, line {previous + 1:,}: no size. Fill in or remove the line.")
        self.empty_rows += self._empty_since_sample
        self._empty_since_sample = 0

        has_size = self._columns[0] < len(cells) and is_number(cells[self._columns[0]])
        is_comment = cells[0].startswith("# ") and (width == 1 or len(cells) != width)
        if not has_size and (is_comment or cells == layout.header):
            return False
        if any(cells[width:]):
            raise PlanError(f"{path}, line {row.line:,}: more cells than columns. Correct the row.")
        if layout.separator == "\t" and self._has_swallowed_rows(row):
            raise PlanError(
                f"{path}, line {row.first_line:,}: a quote opens here and closes in line "
                f"{row.line:,}, but each line between looks like a row. Save the file with its "
                "text quoted, as pandas and spreadsheets do, or remove the quote."
            )
        return True

    def _has_swallowed_rows(self, row: Row) -> bool:
        """Return whether a stray quote seems to have joined rows that were written unquoted."""
        rows = [line.split("\t") for line in "\t".join(row.cells).split("\n")]
        return len(rows) > 1 and all(
            len(cells) == self._width and is_number(cells[self._columns[0]]) for cells in rows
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
    if size is None and _LIST.match(cell):
        raise _list_in_cell(path, line)
    if size is None:
        raise PlanError(
            f"{path}, line {line:,}: expected a whole number from 0 up, but found {cell[:60]!r}. "
            "Correct it, or scale fractions to a finer unit."
        )
    return size
