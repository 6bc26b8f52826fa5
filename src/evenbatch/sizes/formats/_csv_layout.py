"""The start of a text table: its separator, any title, and its header."""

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
_NUMBER = re.compile(r"[+-]?(\d[\d.,' \xa0\u202f\ufffd]*|[.,]\d+)(e[+-]?\d+)?|nan|inf", re.I)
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
        header_line: the last line above the samples, or 0 if there is no header.
        head: the first rows of samples.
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
    width, doubts = _usual_width(head), []
    header_at, start = _header_and_start(head, width)
    if header_at is None and _is_pandas_header(path, head):
        header_at, start = 0, 1
        if head[0].cells[0]:
            doubts.append(
                f"its first line, {','.join(head[0].cells)!r}, is taken as the header that pandas "
                f"writes. Pass column={head[0].cells[-1]!r} (--column) if it is one. If it is a "
                "sample, add a header above it."
            )
    if header_at is None and start == 1 and _is_r_header(head, width, asked):
        header_at, head[0] = 0, head[0]._replace(cells=["", *head[0].cells])
    header = [] if header_at is None else list(head[header_at].cells)
    if header:
        header[0] = header[0].removeprefix("# ")  # as numpy.savetxt writes it
    above = head[start - 1].line if header else 0
    samples = [*head[start:], *itertools.islice(rows, start)]
    return Layout(separator, max(width, len(header)), header, above, samples, tuple(doubts))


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
    return _NUMBER.fullmatch(cell) is not None


def mostly(test: Callable[[str], bool], rows: list[Row], index: int) -> bool:
    """A column with a few bad cells still fits: its errors are wanted, not another column."""
    cells = [row.cells[index] for row in rows if index < len(row.cells)]
    return bool(cells) and 2 * sum(map(test, cells)) >= len(cells)


def _rows(path: Path, text: Iterable[str], separator: str) -> Iterator[Row]:
    """Yield the rows that hold anything, without the line "sep=" that Excel may write."""
    reader, previous = reader_of(text, separator), 0
    try:
        for cells in map(cleaned, reader):
            if any(cells) and not (reader.line_num == 1 and cells[0].startswith("sep=")):
                yield Row(previous + 1, reader.line_num, cells)
            previous = reader.line_num
    except csv.Error as error:
        raise not_a_table(path, reader.line_num, error) from error


def _separator(path: Path) -> str:
    """The one that makes a table from the earliest line on. Most often that is the header."""
    sample = list(itertools.islice(lines(path), LOOKAHEAD))
    usual = "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
    ratings = {}
    for separator in _SEPARATORS:
        try:
            rows = list(_rows(path, sample, separator))
        except PlanError:
            continue
        width = _usual_width(rows)
        even = [row for row in rows if len(row.cells) == width]
        numeric = sum(mostly(is_number, even[len(even) // 2 :], index) for index in range(width))
        if width > 1 and numeric and 2 * len(even) >= len(rows):
            start = even[0].first_line
            # Text is full of spaces, so they come last unless nothing else makes a table.
            ratings[separator] = separator != " ", -start, numeric / width, separator == usual
    if " " in ratings and len(ratings) > 1 and ratings[" "][1] > max(ratings.values())[1]:
        words = list(_rows(path, sample, " "))
        if len({len(row.cells) for row in words}) == 1:  # decimal commas between spaces
            return " "
    return max(ratings, key=ratings.__getitem__, default="\t")


def _header_and_start(rows: list[Row], width: int) -> tuple[int | None, int]:
    """Skip titles, but never a first row whose size is merely bad: all later sizes would shift."""
    numeric = [i for i in range(width) if mostly(is_number, rows[len(rows) // 2 :], i)]
    full = [at for at, row in enumerate(rows) if len(row.cells) >= width and numeric]
    start = next((at for at in full if _is_data(rows[at].cells, numeric, width)), len(rows))
    above = [
        at
        for at in full
        if at < start and (width == 1 or all(rows[at].cells[i] for i in {1, *numeric} - {0}))
    ]
    if not above or start == len(rows):
        return None, start
    # A title fills one cell, which shows only if there are several, and has several words.
    at = (
        above[0]
        if width > 1
        else next((a for a in above if " " not in rows[a].cells[0]), above[-1])
    )
    start = at + 1
    while start < len(rows) and all(map(_UNIT.fullmatch, rows[start].cells)):
        start += 1
    return at, start


def _is_data(cells: list[str], numeric: list[int], width: int) -> bool:
    if width > 1 and not any(cells[1:]) and not is_number(cells[0]):  # a title, padded
        return False
    values = [cells[i] for i in numeric if cells[i]]
    return bool(values) and all(is_number(v) or _BAD_VALUE.fullmatch(v) for v in values)


def _is_pandas_header(path: Path, rows: list[Row]) -> bool:
    """pandas numbers the columns that have no names, and leaves the index's name empty."""
    if len(rows) < 2 or {".csv", ".tsv"}.isdisjoint(map(str.lower, path.suffixes)):
        return False
    first = rows[0].cells
    names = first if first[0] else first[1:]
    counts_rows = (
        len(first) > 1 and [row.cells[0] for row in rows[:3]] == ["0", "1", "2"][: len(rows)]
    )
    return names == [*map(str, range(len(names)))] and not counts_rows


def _is_r_header(rows: list[Row], width: int, asked: str | None) -> bool:
    """Whether the first row is a header of R's `write.table`, with no name above the rows' names.

    A title is short too, so the row must name the sizes, above a column of numbers.
    """
    return len(rows[0].cells) == width - 1 and any(
        (is_number_name(name) if asked is None else name == asked)
        and mostly(is_number, rows[1:], index)
        for index, name in enumerate(rows[0].cells, 1)
    )


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(len(row.cells) for row in reversed(rows))
    return widths.most_common(1)[0][0] if rows else 0
