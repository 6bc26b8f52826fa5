"""A column of CSV as spreadsheets and people write it, or a plain list of numbers.

Between the header and the last row, every row is a sample, as it is for pandas.
`_csv_layout` first finds the separator and the header. This module then chooses the column, and
reads the rows.

Words used here:
- layout: how the table is written: its separator, its header, and its `head`, which is the first
  rows of samples.
- asked: the column that the user named, if any.
- kind: what a column holds, such as whole numbers or fractions.
- reading: the sizes, with a note of their column, their unit and "doubts", the texts of warnings.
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
from .._columns import UNNAMED, ColumnChoice, Kind, NoColumn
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

# A number with thousands separators that cannot be a fraction: 1'234, 1 234 or 1,234,567.
_GROUPED = re.compile(
    r"\d{1,3}([' \xa0\u202f\ufffd]\d{3})+|\d{1,3}(,\d{3}){2,}|\d{1,3}(\.\d{3}){2,}"
)
# The label of a last row that adds up the others.
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.I)
# The start of a cell that holds a list, as pandas writes it.
_LIST = re.compile(r"""(^|[,;\t|])"?\[ *(\d|\[|'|np\.)""")
_SAFE_DIGITS = 12  # a whole number with no more is converted without a check of its range
_MOST_REMEMBERED = 1 << 17  # distinct cells
_SHAPE = re.compile(r"[^\s,]+ (\d+)((?:,\d+)+)\s*")  # ESPnet's "utterance frames,features"


class Csv(Format):
    """A text table with one row a sample, or a plain list of sizes."""

    name = "csv"
    options = ("column",)
    version = "4"
    suffixes = (".csv", ".tsv", ".txt", ".dat", "_shape")
    is_table = True

    def sizes(self, path: Path, query: Query, span: Span) -> Reading:
        """Read the whole file, as one of ESPnet's shape files if it is one, or else as a table."""
        # Lift the csv module's limit on a cell. It holds for the whole process, so put it back
        # after.
        old_limit = csv.field_size_limit(min(sys.maxsize, 2**31 - 1))  # lines have their own limit
        try:
            shapes = _shapes(path) if query.column is None else None
            if shapes is not None:
                return shapes
            return _read(path, query.column)
        finally:
            csv.field_size_limit(old_limit)


def _shapes(path: Path) -> Reading | None:
    """Read the first dimension from one of ESPnet's shape files. Return None for any other file.

    Its lines look like "utterance 512,80", and all dimensions but the first never change.
    """
    sizes = array("q")
    other_dimensions = None
    for line in lines(path):
        text = line.strip(BLANK)
        if not text:
            continue
        match = _SHAPE.fullmatch(text)
        if match is None or other_dimensions not in (None, match[2]):
            return None
        other_dimensions = match[2]
        sizes.append(int(match[1]))
    return Reading(sizes, Note(unit="frames")) if sizes else None


def _read(path: Path, asked: str | None) -> Reading:
    """Read the sizes in a table or a plain list. `asked` is the user's column, if any.

    Raise `PlanError` if the last row has fewer cells than the first. Leave out a last row that is
    the total of the others.
    """
    layout = layout_of(path, asked)
    head = layout.head
    if not any(is_number(cell) for row in head for cell in row.cells):
        _refuse_lists(path)
        raise PlanError(f"{path} has no row with a number. Give one size a sample.")
    if len(head) == 1 and not layout.header and asked is None:  # a list on one line
        return Reading([_size(path, head[0].line, cell, layout) for cell in head[0].cells if cell])

    names = _column_names(layout)
    choice, positions = _choose_columns(path, head, names, asked)
    parse = _seconds if choice.in_seconds else _size
    body = _Body(path, layout, len(names), positions, parse)
    values = dict(zip(choice.names, body.read(), strict=True))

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
    if _ends_in_total(values[choice.names[0]], body.last_cells):
        logging.getLogger("evenbatch").warning(
            f"evenbatch: {path}, line {body.last_line:,}: taken for a total, and not for a sample"
        )
        values = {name: column[:-1] for name, column in values.items()}
    sizes, note = choice.reading(values.__getitem__)
    return Reading(sizes, note._replace(doubts=(*note.doubts, *doubts)))


def _column_names(layout: Layout) -> list[str]:
    """Return a name for each column: the header's, or else its number from 0."""
    width = layout.width
    if not layout.header:
        width = max(width, *(len(row.cells) for row in layout.head))
    return [*layout.header, *map(str, range(len(layout.header), width))]


def _choose_columns(
    path: Path, head: list[Row], names: list[str], asked: str | None
) -> tuple[ColumnChoice, list[int]]:
    """Choose the columns of sizes from the first rows. Also return their positions in a row."""
    # A plain list has the one column "0". pandas writes a Series so too, behind its index.
    is_plain_list = asked is None and names in (["0"], [UNNAMED, "0"])
    if is_plain_list:
        kinds = {UNNAMED: Kind.NUMBERS}
        position_of = {UNNAMED: len(names) - 1}
    else:
        kinds = {name: _kind(head, position) for position, name in enumerate(names)}
        position_of = {name: position for position, name in enumerate(names)}
    try:
        choice = ColumnChoice(path, kinds, asked)
    except NoColumn:
        _refuse_lists(path)
        raise
    for name in choice.names:
        if name and names.count(name) > 1:
            raise PlanError(f"{path} has two columns named {name!r}. Rename one.")
    return choice, [position_of[name] for name in choice.names]


def _ends_in_total(values: np.ndarray, last_cells: list[str]) -> bool:
    """Return whether the last row is labelled as a total, and is the sum of the rows above it."""
    labels = cleaned(last_cells[:1] + last_cells[-1:])  # `wc` writes its label last
    if len(values) <= 2 or not any(map(_TOTAL.fullmatch, labels)):
        return False
    # If the last is the sum of the others, then all together are twice the last.
    return bool(abs(values.sum() - 2 * values[-1]) < 1e-6)


def _refuse_lists(path: Path) -> None:
    """Raise `PlanError` if one of the first rows has a list in a cell.

    Callers use it when no sizes were found, to give the likely cause in place of a vaguer error.
    """
    for number, line in enumerate(itertools.islice(lines(path), LOOKAHEAD), 1):
        if _LIST.search(line):
            raise _list_in_cell(path, number) from None


def _list_in_cell(path: Path, line: int) -> PlanError:
    """Return the error for a cell that holds a list, such as "[1, 2, 3]"."""
    return PlanError(
        f"{path}, line {line:,}: a cell holds a list as text, which is not counted, since pandas "
        "cuts long arrays short there. Save the table with to_parquet; or add the sizes before "
        "saving, as in table['length'] = table['input_ids'].map(len), and name no column."
    )


class _Body:
    """The rows under a table's header. All are samples, but for comments and repeated headers.

    Args:
        width: how many columns the table has.
        columns: the positions of those that are read.
        parse: `_size` or `_seconds`, which gives the number in one of their cells.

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
        self._path = path
        self._layout = layout
        self._width = width
        self._columns = columns
        self._parse = parse
        self.last_cells: list[str] = []
        self.last_line = 0
        self.empty_rows = 0
        self._empty_since_sample = 0
        self._last_row_line = layout.header_line  # of the latest row that held anything

    def read(self) -> Any:
        """Read the whole file, and return a matrix of shape [len(columns), samples]."""
        reader = reader_of(lines(self._path), self._layout.separator)
        width = self._width
        cells_to_read = operator.itemgetter(*self._columns)
        # Parsing and checking a row is slow, but sizes repeat. So the numbers of each distinct
        # cell are kept in `numbers`, and a sample is noted as a code: their position there.
        code_of: dict[Any, int] = {}
        numbers = array("d")
        codes = array("q")
        line = 0
        sample_line, sample_cells = -1, self.last_cells  # of the latest sample
        try:
            for cells in reader:
                first_line = line + 1
                line = reader.line_num
                # A full row right below a sample, with cells that were seen before, is a sample.
                follows_sample = line == sample_line + 1 and len(cells) == width
                code = code_of.get(cells_to_read(cells)) if follows_sample else None
                if code is None:
                    # The shortcut above skips `_is_sample`, so bring its record of lines up to
                    # date.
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
        numbers_by_code = np.reshape(numbers, (-1, len(self._columns)))
        return numbers_by_code[np.asarray(codes, np.int64)].T

    def _numbers_in(self, row: Row) -> list[float]:
        """Parse the cells of a sample's row that hold its sizes."""
        cells = row.cells + [""] * (self._width - len(row.cells))
        return [self._parse(self._path, row.line, cells[at], self._layout) for at in self._columns]

    def _is_sample(self, row: Row) -> bool:
        """Return whether a row is a sample, or raise `PlanError` if it is ambiguous.

        Titles, headers, comments and empty rows are no samples. It also counts `empty_rows`. Those
        count only once a row with content follows them, so that any at the end do not.
        """
        path, layout, width = self._path, self._layout, self._width
        cells = row.cells
        if row.line < layout.head[0].line:  # a title, or the header
            return False
        if not any(cells):
            # pandas skips a blank line, also one of tabs, but counts a row such as ",,".
            if len(cells) > 1 and layout.separator != "\t":
                self._empty_since_sample += 1
            return False
        previous = self._last_row_line
        self._last_row_line = row.line
        # In a single column, a blank line may be a sample whose size is missing.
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
    """Return what most cells hold in the column at `index` of these rows."""
    cells = [row.cells[index] for row in rows if index < len(row.cells)]
    if mostly(lambda cell: _whole(cell) is not None, rows, index):
        written_whole = all(cell.isdecimal() or not is_number(cell) for cell in cells)
        return Kind.NUMBERS if written_whole else Kind.WHOLE_FLOATS
    return Kind.FRACTIONS if mostly(is_number, rows, index) else Kind.OTHER


def _whole(cell: str) -> int | None:
    """Return the size in a cell, or None unless that is a whole number."""
    if cell.isdecimal() and len(cell) <= _SAFE_DIGITS:
        return int(cell)
    value = _value(cell)
    return int(value) if value is not None and value.is_integer() else None


def _value(cell: str) -> float | None:
    """Return the number in a cell, or None unless it is from 0 up and below `MAX_SIZE`."""
    text = cell.replace(",", ".")  # a decimal comma
    if _GROUPED.fullmatch(cell):
        text = re.sub(r"\D", "", cell)
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < MAX_SIZE else None


def _seconds(path: Path, line: int, cell: str, layout: Layout) -> float:
    """Return the duration in a cell, or raise `PlanError`. It takes the arguments of `_size`."""
    value = _value(cell)
    if value is None:
        raise PlanError(
            f"{path}, line {line:,}: expected seconds, but found {cell[:60]!r}. Correct it."
        )
    return value


def _size(path: Path, line: int, cell: str, layout: Layout) -> int:
    """Return the size in a cell, or raise a `PlanError` that names the line."""
    size = _whole(cell)
    # Where ";" separates cells, as in much of Europe, a point may mark thousands too.
    thousands_marks = ".," if layout.separator == ";" else ","
    # A mark before the last three digits, as in "1,234". This quick test saves most matches.
    ambiguous = len(cell) > 4 and cell[-4] in thousands_marks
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
