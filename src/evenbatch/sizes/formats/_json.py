"""JSON and JSON Lines: audio manifests, a column of records, numbers, or ASE's JSON database.

`Json.sizes` turns each way to lay out a table into records, and `_column` reads their sizes.

Words used here:
- record: one sample's JSON value: a dict of columns, a list or a number.
- part: a `_Records`, which is the records of one block of the file. `head` has the first parts, and
  `rest` yields the others.
- document: the file's only value, if it has just one.
- manifest: a list of audio files with their durations. Those become frames of 10 ms.
- asked: the column that the user named, if any.
- kind: what a column holds, such as whole numbers or lists.
"""

import collections
import functools
import itertools
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...planning import MAX_SIZE
from ...support import PlanError
from .._columns import (
    FRAMES,
    UNNAMED,
    ColumnChoice,
    Kind,
    extent,
    frames,
    holds_tokens,
    is_sequence_name,
)
from .._format import Format, Note, Query, Reading, Span
from .._text import BLANK, blocks, lines
from ._aselmdb import json_array

MAX_HISTOGRAM = 1 << 32  # samples
_LOOKAHEAD = 100  # records that decide which columns fit
# Keys that mark a record as part of an audio manifest, such as NeMo's or lhotse's.
_MANIFEST_KEYS = {"audio_filepath", "audio_file", "sampling_rate", "supervisions", "recording_id"}


class _Records(NamedTuple):
    """Some records of a file, and where each is: "line" or "record", and its number or key."""

    values: list[Any]
    kind: str
    places: Sequence[Any]

    def parsed(
        self, path: Path, wanted: str, values: list[Any], parse: Callable[[Any], float | None]
    ) -> "array[float]":
        """Parse `values`, one from each of these records, into numbers.

        Where `parse` gives None, raise a `PlanError` that names the record and what was `wanted`.
        """
        numbers: list[Any] = list(map(parse, values))
        if None in numbers:
            at = numbers.index(None)
            place = self.places[at]
            where = f"{place:,}" if isinstance(place, int) else repr(place)
            raise PlanError(
                f"{path}, {self.kind} {where}: expected {wanted}, but found {values[at]!r:.80}. "
                "Correct it, or choose with column=NAME (--column)."
            )
        return array("d", numbers)


class Json(Format):
    """A file of JSON or JSON Lines."""

    name = "json"
    suffixes = (".json", ".jsonl", ".ndjson")
    options = ("column",)
    is_table = True
    version = "5"

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        """Read the whole file: a record on each line, or a single value that holds all samples."""
        rest = _records(path)
        head = _first_records(rest)
        values = [value for part in head for value in part.values[:_LOOKAHEAD]]
        # A file with a single value may hold all samples in it. Unpack those into records.
        document = values[0] if len(values) == 1 else None
        if isinstance(document, list):
            if _is_matrix(document):
                document = _numbered_columns(path, document, query.column)
            head = [_Records(document, "record", range(len(document)))]
        elif isinstance(document, dict):
            rows = _rows_of_pandas(path, document)
            if rows is not None:
                head = [_Records(rows, "record", range(len(rows)))]
            elif ".json" in map(str.lower, path.suffixes):  # in JSON Lines, it is the only record
                sizes = _document_sizes(path, document, query)
                if sizes is not None:
                    return sizes
                if document and all(isinstance(record, dict) for record in document.values()):
                    by_key = _by_row(document)  # records by their ids, as SpeechBrain has them
                    head = [_Records(list(by_key.values()), "record", list(by_key))]
        return _column(path, head, rest, query.column)


def _first_records(parts: Iterator[_Records]) -> list[_Records]:
    """Take parts from the iterator until they hold `_LOOKAHEAD` records, or the file ends."""
    head = []
    count = 0
    for part in parts:
        head.append(part)
        count += len(part.values)
        if count >= _LOOKAHEAD:
            break
    return head


def _rows_of_pandas(path: Path, document: dict[str, Any]) -> list[Any] | None:
    """Return the records of pandas' `orient="table"` or `"split"`, or None for any other object."""
    rows = document.get("data")
    names = document.get("columns")
    if not isinstance(rows, list):
        return None
    if document.keys() == {"schema", "data"} and all(isinstance(row, dict) for row in rows):
        return rows
    if document.keys() - {"index"} != {"columns", "data"} or not isinstance(names, list):
        return None
    names = [*map(str, names)]
    if len(set(names)) < len(names):
        raise PlanError(f"{path} has two columns of one name among {names}. Rename one.")
    for number, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != len(names):
            raise PlanError(
                f"{path}, record {number:,}: expected a cell for each of {names}, but found "
                f"{row!r:.80}. Correct it."
            )
    return [dict(zip(names, row, strict=True)) for row in rows]


def _is_matrix(rows: list[Any]) -> bool:
    """Return whether these are several lists of one length, as in pandas' `orient="values"`."""
    are_lists = len(rows) > 1 and all(isinstance(row, list) for row in rows)
    return are_lists and len(set(map(len, rows))) == 1


def _numbered_columns(path: Path, rows: list[list[Any]], asked: str | None) -> list[Any]:
    """Return a matrix as records with the columns '0', '1' and so on, if the user chose one.

    Without a choice, raise `PlanError`: each list could be a row of a table, or a sample itself.
    """
    if asked is None:
        raise PlanError(
            f"{path} holds {len(rows):,} lists of {len(rows[0]):,} entries each. If they are a "
            "table's rows, as from pandas' orient='values', choose a column by its number, such as "
            "column='0' (--column). If each is a sample, store a list of their sizes."
        )
    return [{str(number): cell for number, cell in enumerate(row)} for row in rows]


def _by_row(table: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Turn pandas' default layout, `{column: {row: cell}}`, into `{row: {column: cell}}`.

    pandas numbers the rows. A dict with other inner keys has records already, and stays as it is.
    """
    rows = next(iter(table.values())).keys()
    if not (rows and all(map(str.isdecimal, rows))):
        return table
    return {row: {name: cells.get(row) for name, cells in table.items()} for row in rows}


def has_like_records(path: Path, other: Path) -> bool:
    """Return whether a .json file is a shard of the same data as `other`, and not about it.

    It is, if `other` is JSON Lines and their first records are alike. This keeps a file of settings
    in a folder from being read as samples.
    """

    def form_of(file: Path) -> Any:
        """Return the keys of a file's first record, or the record's type if it is no dict."""
        record = next(_records(file)).values[0]
        if isinstance(record, list) and file is path:  # a .json file lists all of its records
            record = record[0]
        return set(record) if isinstance(record, dict) else type(record)

    if path.suffix.lower() != ".json" or {".jsonl", ".ndjson"}.isdisjoint(other.suffixes):
        return False
    try:
        keys, other_keys = form_of(path), form_of(other)
    except (PlanError, StopIteration, IndexError):
        return False
    if isinstance(keys, set) and isinstance(other_keys, set):
        return 2 * len(keys & other_keys) > len(other_keys)  # it has most of the other's keys
    return bool(keys == other_keys)


def _column(
    path: Path, head: list[_Records], rest: Iterator[_Records], asked: str | None
) -> Reading:
    """Read the sizes of all records. The first few, in `head`, decide which column holds them.

    An audio manifest gives its durations. Records that are no dicts are a plain list, whose one
    column is called `UNNAMED`.
    """
    examples = [value for part in head for value in part.values[:_LOOKAHEAD]][:_LOOKAHEAD]
    first = examples[0] if examples else None
    parts = itertools.chain(head, rest)
    if isinstance(first, dict):
        if key := _duration_key(first, asked):
            return _durations(path, parts, key)
        examples = [record for record in examples if isinstance(record, dict)]
        kinds = _column_kinds(examples)
    elif asked is not None:
        raise PlanError(f"{path} holds no records with columns. Remove column={asked!r}.")
    else:
        kinds = {UNNAMED: _kind(examples)}

    choice = ColumnChoice(path, kinds, asked)
    wanted = "seconds" if choice.in_seconds else "a whole number or a list"
    columns = {name: array("d") for name in choice.names}
    for part in parts:
        for name, sizes in columns.items():
            values = [_field(record, name) for record in part.values]
            wanted_here = f"{wanted} in {name!r}" if name else wanted
            sizes.extend(part.parsed(path, wanted_here, values, _parser(choice, name)))
    return choice.reading(
        read=columns.__getitem__,
        # The entries of the first few nested lists, to warn if their outer lengths mislead.
        extents=lambda name: [_tokens(_field(record, name)) or 0 for record in examples],
    )


def _column_kinds(records: list[dict[str, Any]]) -> dict[str, Kind]:
    """Return what each column holds. A column is a key of the first record, or of most records."""
    counts = collections.Counter(name for record in records for name in record)
    names = [
        name for name, count in counts.items() if name in records[0] or 2 * count > len(records)
    ]
    return {name: _kind([record.get(name) for record in records]) for name in names}


def _durations(path: Path, parts: Iterator[_Records], key: str) -> Reading:
    """Read an audio manifest's durations, which lie under `key`, as frames."""
    seconds = array("d")
    seconds_of = functools.partial(_seconds, key)
    for part in parts:
        seconds += part.parsed(path, "a duration in seconds", part.values, seconds_of)
    return Reading(frames(seconds), Note(key, FRAMES))


def _field(record: Any, name: str) -> Any:
    """Return a record's value in a column, or None. A plain list's record is its own value."""
    if name == UNNAMED:
        return record
    return record.get(name) if isinstance(record, dict) else None


def _parser(choice: ColumnChoice, name: str) -> Callable[[Any], float | None]:
    """Return the function that turns a value of this column into a size, or None if it is bad."""
    if choice.in_seconds:
        return _number
    return _tokens if holds_tokens(name) else _size


def _records(path: Path) -> Iterator[_Records]:
    """Yield the values on the lines, a block at a time; or the one value that spans the lines."""
    first_line = 1
    is_first_part = True
    for block in blocks(path):
        texts = block.removesuffix("\n").split("\n")
        line_numbers: Sequence[int] = range(first_line, first_line + len(texts))
        first_line += len(texts)
        try:
            # One call for all lines takes half the time. It fails unless each holds one value.
            values = json.loads(f"[{','.join(texts)}]")
        except json.JSONDecodeError:
            values = []
        if len(values) != len(texts):
            # Go line by line instead, without the blank ones.
            lines_by_number = zip(line_numbers, texts, strict=True)
            filled = {number: text for number, text in lines_by_number if text.strip(BLANK)}
            if not filled:
                continue
            line_numbers = list(filled)
            if is_first_part and not _is_json(
                filled[line_numbers[0]]
            ):  # then one value spans the lines
                yield _Records([_value_in(path, 1, "".join(lines(path)))], "line", [1])
                return
            values = [_value_in(path, number, text) for number, text in filled.items()]
        yield _Records(values, "line", line_numbers)
        is_first_part = False


def _is_json(text: str) -> bool:
    """Return whether a line holds one whole JSON value."""
    try:
        json.loads(text.rstrip(BLANK))
    except json.JSONDecodeError:
        return False
    return True


def _value_in(path: Path, first_line: int, text: str) -> Any:
    """Parse text that begins at `first_line` of a file, or raise `PlanError` with the bad line."""
    try:
        return json.loads(text.rstrip(BLANK))
    except json.JSONDecodeError as error:
        raise PlanError(
            f"{path}, line {first_line + error.lineno - 1:,}: cut off, or not JSON ({error.msg}). "
            "Correct it, or copy the file again."
        ) from error


def _document_sizes(path: Path, document: dict[str, Any], query: Query) -> Any:
    """Read the sizes of a file that is one object: ASE's database, a histogram, or columns.

    Return None if it is none of those, and so is a single record or a dict of records.
    """
    if "nextid" in document and "ids" in document:  # ASE's JSON database
        return [len(json_array(document[str(number)]["numbers"])) for number in document["ids"]]
    lists = [name for name, value in document.items() if isinstance(value, list)]
    if query.column is None and sorted(lists) == ["count", "size"]:  # a histogram
        if sum(document["count"]) > MAX_HISTOGRAM:
            raise ValueError(f"its counts pass the limit of {MAX_HISTOGRAM:,} samples")
        return np.repeat(document["size"], document["count"])
    # A list of tokens is one sample's, as in a shard with a single row.
    of_one_sample = any(
        is_sequence_name(column) and _kind(document[column][:_LOOKAHEAD]) is not Kind.LISTS
        for column in lists
    )
    if not lists or _is_audio(document) or of_one_sample:
        return None
    # What remains is a table by columns: {name: [a value for each sample]}.
    choice = ColumnChoice(
        path, {name: _kind(document[name][:_LOOKAHEAD]) for name in lists}, query.column
    )
    return choice.reading(
        read=lambda name: [*map(_parser(choice, name), document[name])],
        extents=lambda name: [_tokens(value) or 0 for value in document[name][:_LOOKAHEAD]],
    )


def _number(value: Any) -> float | None:
    """Return a JSON value if it is a number from 0 up and below `MAX_SIZE`, or else None."""
    return value if type(value) in (int, float) and 0 <= value < MAX_SIZE else None


def _size(value: Any) -> float | None:
    """Return a list's length or a whole number's value, and None for anything else."""
    if isinstance(value, list):
        return len(value)
    number = _number(value)
    if number is None or number % 1 != 0:
        return None
    return number


def _tokens(value: Any) -> float | None:
    """Return a value's size as `_size` does, but count all entries of nested lists."""
    try:
        return extent(value) if isinstance(value, list) else _size(value)
    except TypeError:  # lists and numbers side by side
        return None


def _kind(values: list[Any]) -> Kind:
    """Return what at least half of a column's values are.

    So a column with a few bad values is still chosen, and gives an error for those.
    """

    def mostly(test: Callable[[Any], bool]) -> bool:
        """Return whether at least half of the values pass `test`, and one at least."""
        return 2 * sum(map(test, values)) >= max(len(values), 1)

    if mostly(lambda value: isinstance(value, list)):
        firsts = (value[0] for value in values if isinstance(value, list) and value)
        return Kind.RECORDS if any(isinstance(first, dict) for first in firsts) else Kind.LISTS
    if not mostly(lambda value: _number(value) is not None):
        return Kind.OTHER
    if not any(type(value) is float for value in values):
        return Kind.NUMBERS
    return Kind.WHOLE_FLOATS if mostly(lambda value: _size(value) is not None) else Kind.FRACTIONS


def _is_audio(record: dict[str, Any]) -> bool:
    """Return whether a record belongs to an audio manifest. lhotse's mixed cuts have "tracks"."""
    return "tracks" in record or not _MANIFEST_KEYS.isdisjoint(record)


def _duration_key(record: dict[str, Any], asked: str | None) -> str | None:
    """Return the key of an audio record's seconds. None if it has none, or another is `asked`.

    The key is "length" in SpeechBrain's manifests, and else "duration". A mixed cut of lhotse,
    which overlays several "tracks", lacks that key, and `_seconds` works its duration out.
    """
    if "wav" in record and "duration" not in record and type(record.get("length")) is float:
        return "length" if asked in (None, "length") else None  # as SpeechBrain calls them
    has_duration = "duration" in record or "tracks" in record
    if has_duration and _is_audio(record) and asked in (None, "duration"):
        return "duration"
    return None


def _seconds(key: str, record: Any) -> float | None:
    """Return the duration under `key` in a record of an audio manifest, if it has one."""
    try:
        if key in record:
            seconds = float(record[key])
            return seconds if 0 <= seconds < MAX_SIZE else None
        # lhotse's mixed cut ends with its last track.
        ends = [
            track.get("offset", 0) + _seconds("duration", track["cut"])
            for track in record["tracks"]
        ]
        return float(max(ends))
    except (KeyError, TypeError, ValueError):
        return None
