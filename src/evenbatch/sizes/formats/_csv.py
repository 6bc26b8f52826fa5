"""A column of CSV as spreadsheets and people write it, or a plain list of numbers."""

import collections
import csv
import itertools
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..._errors import PlanError
from ...planning._columns import MAX_SIZE
from .._columns import agreed, columns_to_read
from .._format import Format, Query, Span
from .._text import lines

_LOOKAHEAD = 200  # rows that decide the separator, the header and which columns fit
_NUMBER = re.compile(r"[+-]?(\d[\d.,' \xa0\u202f]*|[.,]\d+)(e[+-]?\d+)?|nan|inf", re.I)
_GROUPED = re.compile(r"\d{1,3}([' \xa0\u202f]\d{3})+|\d{1,3}(,\d{3}){2,}|\d{1,3}(\.\d{3}){2,}")
_BAD_VALUE = re.compile(
    r"n/?a|null|none|missing|unknown|\?|#[A-Z/0]+[!?]?|[^\s\d]*\s*\b\d+|\d+ \S+", re.I
)
_UNIT = re.compile(r"|[-=:]+|\[.*\]|\(.*\)")  # a row of units or a rule, under the header
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.I)

Row = tuple[int, list[str]]


class Csv(Format):
    name, suffixes, options = "csv", (".csv", ".tsv", ".txt", ".dat"), ("column",)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        limit = csv.field_size_limit(min(sys.maxsize, 2**31 - 1))  # lines have their own limit
        try:
            return _read(path, query.column)
        finally:
            csv.field_size_limit(limit)


def _read(path: Path, asked: str | None) -> Any:
    separator = _separator(path)
    rows = _rows(path, lines(path), separator)
    head = list(itertools.islice(rows, _LOOKAHEAD))
    header, data = _header_and_data(head)
    if not data:
        raise PlanError(f"{path} has no row with a number. Give one size a sample.")
    if len(head) == 1 and asked is None:  # a list on one line
        return [_size(path, data[0][0], cell, separator) for cell in data[0][1] if cell]
    width = max(len(cells) for _, cells in data)
    previous = max((n for n, _ in head if header and n < data[0][0]), default=data[0][0] - 1)
    names = [*header, *(str(i) for i in range(len(header), width))]
    fit = [
        name for i, name in enumerate(names) if _mostly(lambda c: _whole(c) is not None, data, i)
    ]
    chosen = columns_to_read(path, names, fit if len(names) > 1 else names, asked)
    if twice := [name for name in chosen if names.count(name) > 1]:
        raise PlanError(f"{path} has two columns named {twice[0]!r}. Rename one.")

    found = {name: (names.index(name), array("q")) for name in chosen}
    short = None
    for number, cells in itertools.chain(data, rows):
        if len(names) == 1 and number > previous + 1:
            raise PlanError(f"{path}, line {previous + 1:,}: no size. Fill in or remove the line.")
        previous = number
        if cells == header or cells[0].startswith("# "):  # files were joined, or a comment
            continue
        short = number if len(cells) < len(data[0][1]) else None
        if len(cells) > len(names) and any(cells[len(names) :]):
            raise PlanError(f"{path}, line {number:,}: more cells than columns. Correct the row.")
        for index, sizes in found.values():
            size = _size(path, number, cells[index] if index < len(cells) else "", separator)
            if not (_TOTAL.fullmatch(cells[0]) and size == sum(sizes)):
                sizes.append(size)
    if short:
        raise PlanError(f"{path}, line {short:,}: the last row is cut off. Complete or remove it.")
    return agreed(path, chosen, lambda name: found[name][1])


def _rows(path: Path, text: Iterable[str], separator: str) -> Iterator[Row]:
    """Rows that hold anything with their line numbers."""
    if separator == " ":
        text = (" ".join(line.split()) + "\n" for line in text)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=separator != "\t")
    try:
        for cells in reader:
            cells = [cell.strip().removeprefix("\ufeff") for cell in cells]
            if any(cells) and not (reader.line_num == 1 and cells[0].startswith("sep=")):
                yield reader.line_num, cells
    except csv.Error as error:
        raise PlanError(f"{path}, line {reader.line_num:,}: not a table ({error}).") from error


def _separator(path: Path) -> str:
    """The one that cuts the most rows into the same number of cells, with a number among them."""
    sample = list(itertools.islice(lines(path), _LOOKAHEAD))

    def score(separator: str) -> float:
        rows = list(_rows(path, sample, separator))
        data = _header_and_data(rows)[1]
        width = _usual_width(data)
        even = [cells for _, cells in data if len(cells) == width and any(map(_is_number, cells))]
        return len(even) * (width > 1) / max(len(rows), 1)

    # Semicolons come before commas, which may be decimal marks between them.
    scores = {separator: score(separator) for separator in "\t;|, "}
    best = max(scores.values())
    if best > 0.3:
        return next(separator for separator, value in scores.items() if value >= 0.6 * best)
    return "\t" if not best else max(scores, key=scores.__getitem__)


def _header_and_data(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Skip titles, but never a first row whose size is merely bad: all later sizes would shift."""
    width = _usual_width(rows)
    numeric = [i for i in range(width) if _mostly(_is_number, rows[len(rows) // 2 :], i)]
    full = [at for at, (_, cells) in enumerate(rows) if len(cells) >= width and numeric]
    start = next((at for at in full if _is_data(rows[at][1], numeric, width)), len(rows))
    above = [
        at
        for at in full
        if at < start and (width == 1 or all(rows[at][1][i] for i in {1, *numeric} - {0}))
    ]
    if not above or start == len(rows):
        return [], rows[start:]
    # A title fills one cell, which shows only if there are several, and has several words.
    at = above[0] if width > 1 else next((a for a in above if " " not in rows[a][1][0]), above[-1])
    between = [row for row in rows[at + 1 : start] if not all(map(_UNIT.fullmatch, row[1]))]
    header = rows[at][1]
    header[0] = header[0].removeprefix("# ")  # as numpy.savetxt writes it
    return header, between + rows[start:]


def _is_data(cells: list[str], numeric: list[int], width: int) -> bool:
    values = [cells[i] for i in numeric]
    if width > 1 and not any(cells[1:]) and not _is_number(cells[0]):  # a title, padded
        return False
    return any(_is_number(v) or _BAD_VALUE.fullmatch(v) for v in values) and not all(
        map(_UNIT.fullmatch, cells)
    )


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(len(cells) for _, cells in reversed(rows))
    return widths.most_common(1)[0][0] if rows else 0


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _mostly(test: Callable[[str], bool], rows: list[Row], index: int) -> bool:
    """A column with a few bad cells still fits: its errors are wanted, not another column."""
    cells = [cells[index] for _, cells in rows if index < len(cells)]
    return bool(cells) and 2 * sum(map(test, cells)) >= len(cells)


def _whole(cell: str) -> int | None:
    if cell.isdecimal() and len(cell) < 13:
        return int(cell)
    if _GROUPED.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return None
    return int(value) if 0 <= value < MAX_SIZE and value.is_integer() else None


def _size(path: Path, line: int, cell: str, separator: str) -> int:
    size = _whole(cell)
    ambiguous = len(cell) > 4 and cell[-4] in (".," if separator == ";" else ",")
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
