"""Find how a text table is written: its separator, any title, and its header.

`_csv` calls `layout_of` before it reads the rows. Only the file's first rows are looked at.

Words used here:
- title: any line above the header, or above the samples, that is not part of the table.
- width: the number of cells that most rows have. A "full" row is not short of that.
- head: the first rows of the file, or in a `Layout` the first rows of samples.
"""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...support import PlanError
from .._columns import is_number_name
from .._text import BLANK, lines

LOOKAHEAD = 200  # rows that decide the separator, the header and what each column holds
_SEPARATORS = ",\t;| "
# Whatever is written as a number, in any country, even if it is no valid size.
_NUMBER = re.compile(r"[+-]?(\d[\d.,' \xa0\u202f\ufffd]*|[.,]\d+)(e[+-]?\d+)?|nan|inf", re.I)
# What people write in place of a plain number: "n/a", "#REF!", "~12" or "12 kB". No header has it.
_BAD_VALUE = re.compile(
    r"n/?a|null|none|missing|unknown|\?|#[A-Z/0]+[!?]?|[^\s\d]*\s*\b\d+|\d+ \S+", re.I
)
_UNIT = re.compile(r"|[-=:]+|\[.*\]|\(.*\)")  # a row of units or a rule, under the header


class Row(NamedTuple):
    """A row's cells, and its first and last line in the file."""

    first_line: int
    line: int
    cells: list[str]


class Layout(NamedTuple):
    """How a table is written.

    Attributes:
        width: how many columns it has.
        header: their names, or an empty list.
        header_line: the last line above the samples, or 0 if there is no header.
        head: the first rows of samples.
        doubts: warnings of what was only guessed.
    """

    separator: str
    width: int
    header: list[str]
    header_line: int
    head: list[Row]
    doubts: tuple[str, ...]


def layout_of(path: Path, asked: str | None) -> Layout:
    """Find a table's separator and header, from its first rows. `asked` is the user's column."""
    separator = _separator(path)
    rows = _rows(path, lines(path), separator)
    head = list(itertools.islice(rows, LOOKAHEAD))
    width = _usual_width(head)
    doubts = []
    header_at, start = _header_and_start(head, width)
    # Two kinds of header escape that search: pandas' looks like a sample, and R's like a title.
    if header_at is None and _is_pandas_header(path, head):
        header_at, start = 0, 1
        # An empty first cell marks pandas' index. Without it, "0,1,2" could also be a sample.
        if head[0].cells[0]:
            doubts.append(
                f"its first line, {','.join(head[0].cells)!r}, is taken as the header that pandas "
                f"writes. Pass column={head[0].cells[-1]!r} (--column) if it is one. If it is a "
                "sample, add a header above it."
            )
    if header_at is None and start == 1 and _is_r_header(head, width, asked):
        header_at = 0
        # Add the missing cell above the rows' names.
        head[0] = head[0]._replace(cells=["", *head[0].cells])
    header = [] if header_at is None else list(head[header_at].cells)
    if header:
        header[0] = header[0].removeprefix("# ")  # as numpy.savetxt writes it
    header_line = head[start - 1].line if header else 0
    # Read as many more rows as lay above the first sample, to have `LOOKAHEAD` again.
    samples = [*head[start:], *itertools.islice(rows, start)]
    return Layout(separator, max(width, len(header)), header, header_line, samples, tuple(doubts))


def reader_of(text: Iterable[str], separator: str) -> Any:
    """Return the csv module's reader of these lines."""
    if separator == " ":  # then any white space separates
        text = (" ".join(line.split()) + "\n" for line in text)
    return csv.reader(text, delimiter=separator, skipinitialspace=separator != "\t")


def cleaned(cells: list[str]) -> list[str]:
    """Return cells without the white space around them, or the BOM of a file that was appended."""
    return [cell.strip().strip(BLANK).removeprefix("\ufeff") for cell in cells]


def not_a_table(path: Path, line: int, error: csv.Error) -> PlanError:
    """Return the error for a line that the csv module cannot read."""
    return PlanError(f"{path}, line {line:,}: not a table ({error}).")


def is_number(cell: str) -> bool:
    """Return whether a cell is written as a number, valid as a size or not."""
    return _NUMBER.fullmatch(cell) is not None


def mostly(test: Callable[[str], bool], rows: list[Row], index: int) -> bool:
    """Return whether at least half of the cells in the column at `index` pass `test`.

    So a column with a few bad cells is still chosen, and gives an error for those.
    """
    cells = [row.cells[index] for row in rows if index < len(row.cells)]
    return bool(cells) and 2 * sum(map(test, cells)) >= len(cells)


def _rows(path: Path, text: Iterable[str], separator: str) -> Iterator[Row]:
    """Yield the rows that hold anything, without the line "sep=" that Excel may write."""
    reader = reader_of(text, separator)
    previous = 0  # the last line of the row before
    try:
        for cells in map(cleaned, reader):
            if any(cells) and not (reader.line_num == 1 and cells[0].startswith("sep=")):
                yield Row(previous + 1, reader.line_num, cells)
            previous = reader.line_num
    except csv.Error as error:
        raise not_a_table(path, reader.line_num, error) from error


class _Rating(NamedTuple):
    """How well a separator makes a table. Higher is better, and the first field counts most."""

    is_no_space: bool  # text is full of spaces, so they come last
    earliness: int  # minus the line at which the table starts, which most often is its header
    share_of_numbers: float  # among the columns
    fits_suffix: bool


def _separator(path: Path) -> str:
    """Find the separator that makes the best table of a file's first lines. A tab if none does."""
    first_lines = list(itertools.islice(lines(path), LOOKAHEAD))
    ratings = {}
    for separator in _SEPARATORS:
        rating = _rate(path, first_lines, separator)
        if rating is not None:
            ratings[separator] = rating
    if not ratings:
        return "\t"
    best = max(ratings, key=ratings.__getitem__)
    # With decimal commas between spaces, commas make a table too, but only below the header.
    if " " in ratings and ratings[" "].earliness > ratings[best].earliness:
        widths = {len(row.cells) for row in _rows(path, first_lines, " ")}
        if len(widths) == 1:
            return " "
    return best


def _rate(path: Path, first_lines: list[str], separator: str) -> _Rating | None:
    """Rate a separator, or return None if it makes no table of these lines.

    A table has several columns, one of them of numbers, in at least half of its rows.
    """
    try:
        rows = list(_rows(path, first_lines, separator))
    except PlanError:
        return None
    width = _usual_width(rows)
    full_rows = [row for row in rows if len(row.cells) == width]
    numeric = _numeric_columns(full_rows, width)
    if width <= 1 or not numeric or 2 * len(full_rows) < len(rows):
        return None
    # The separator that the file's name suggests, which only breaks ties.
    usual = "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
    return _Rating(
        is_no_space=separator != " ",
        earliness=-full_rows[0].first_line,
        share_of_numbers=len(numeric) / width,
        fits_suffix=separator == usual,
    )


def _numeric_columns(rows: list[Row], width: int) -> list[int]:
    """Return the columns that hold numbers in the later half of the rows, below any titles."""
    later_rows = rows[len(rows) // 2 :]
    return [index for index in range(width) if mostly(is_number, later_rows, index)]


def _header_and_start(rows: list[Row], width: int) -> tuple[int | None, int]:
    """Return the positions in `rows` of the header, or None, and of the first sample.

    Titles are skipped, but never a first row whose size is merely bad: all later sizes would shift.
    """
    numeric = _numeric_columns(rows, width)
    if not numeric:
        return None, len(rows)
    full_rows_at = [at for at, row in enumerate(rows) if len(row.cells) >= width]
    start = next((at for at in full_rows_at if _is_data(rows[at].cells, numeric, width)), len(rows))
    # A header lies above the first sample, and has names for the second column and for those of
    # numbers. (The first may be a nameless index.) A title that is padded with empty cells has not.
    named_columns = {1, *numeric} - {0} if width > 1 else set()
    candidates = [
        at
        for at in full_rows_at
        if at < start and all(rows[at].cells[index] for index in named_columns)
    ]
    if not candidates or start == len(rows):
        return None, start

    header_at = candidates[0]
    if width == 1:  # with one column, a title differs from a header only by having several words
        single_words = [at for at in candidates if " " not in rows[at].cells[0]]
        header_at = single_words[0] if single_words else candidates[-1]
    # The samples start right below the header, or below any rows of units or dashes.
    start = header_at + 1
    while start < len(rows) and all(map(_UNIT.fullmatch, rows[start].cells)):
        start += 1
    return header_at, start


def _is_data(cells: list[str], numeric: list[int], width: int) -> bool:
    """Return whether a row is a sample: its `numeric` columns hold numbers, good or bad."""
    if width > 1 and not any(cells[1:]) and not is_number(cells[0]):  # a title, padded
        return False
    values = [cells[i] for i in numeric if cells[i]]
    return bool(values) and all(is_number(v) or _BAD_VALUE.fullmatch(v) for v in values)


def _is_pandas_header(path: Path, rows: list[Row]) -> bool:
    """Return whether the first row is the header that pandas gives to columns without names.

    pandas numbers those from 0, and leaves the name of its index empty.
    """
    if len(rows) < 2 or {".csv", ".tsv"}.isdisjoint(map(str.lower, path.suffixes)):
        return False
    first = rows[0].cells
    names = first if first[0] else first[1:]
    if names != [str(number) for number in range(len(names))]:
        return False
    # A first row "0,1" is a sample if the rows below go on counting: "1,...", "2,...".
    first_cells = [row.cells[0] for row in rows[:3]]
    counts_rows = len(first) > 1 and first_cells == ["0", "1", "2"][: len(rows)]
    return not counts_rows


def _is_r_header(rows: list[Row], width: int, asked: str | None) -> bool:
    """Return whether the first row is a header of R's `write.table`, which is one cell short.

    R writes no name above the rows' names. A title is short too, so the row must also name the
    sizes, above a column of numbers.
    """
    if len(rows[0].cells) != width - 1:
        return False
    # Count from 1, since each name belongs to the column one further to the right.
    for index, name in enumerate(rows[0].cells, 1):
        names_sizes = is_number_name(name) if asked is None else name == asked
        if names_sizes and mostly(is_number, rows[1:], index):
            return True
    return False


def _usual_width(rows: list[Row]) -> int:
    """Return the most common number of cells in a row. In a tie, later rows decide."""
    widths = collections.Counter(len(row.cells) for row in reversed(rows))
    return widths.most_common(1)[0][0] if rows else 0
