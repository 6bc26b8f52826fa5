"""JSON and JSON Lines: audio manifests, a column of records, numbers, or ASE's JSON database."""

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
from .._columns import FRAMES, UNNAMED, Choice, Kind, extent, frames, holds_tokens, is_sequence_name
from .._format import Format, Note, Query, Reading, Span
from .._text import BLANK, blocks, lines
from ._aselmdb import json_array

MAX_HISTOGRAM = 1 << 32
_LOOKAHEAD = 100  # records that decide which columns fit
_MANIFEST_KEYS = {"audio_filepath", "audio_file", "sampling_rate", "supervisions", "recording_id"}


class _Records(NamedTuple):
    """Some records of a file, and where each is: "line" or "record", and its number or key."""

    values: list[Any]
    kind: str
    places: Sequence[Any]

    def parsed(self, path: Path, wanted: str, values: list[Any], parse: Any) -> "array[float]":
        """Return `parse` of one value from each record, or raise `PlanError` where that is None."""
        numbers = [*map(parse, values)]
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
    name, suffixes, options = "json", (".json", ".jsonl", ".ndjson"), ("column",)
    is_table, version = True, "5"

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        rest = _records(path)
        head = [next(rest, _Records([], "line", []))]
        while sum(len(part.values) for part in head) < _LOOKAHEAD and (part := next(rest, None)):
            head.append(part)
        values = [value for part in head for value in part.values[:_LOOKAHEAD]]
        whole = values[0] if len(values) == 1 else None
        if isinstance(whole, dict) and (rows := _rows_of_pandas(path, whole)) is not None:
            head = [_Records(rows, "record", range(len(rows)))]
        elif isinstance(whole, dict) and ".json" in map(str.lower, path.suffixes):
            if (found := _document(path, whole, query)) is not None:
                return found
            if whole and all(isinstance(record, dict) for record in whole.values()):
                whole = _by_row(whole)
                head = [_Records([*whole.values()], "record", [*whole])]  # SpeechBrain's
        elif isinstance(whole, list):
            if _is_matrix(whole):
                whole = _numbered_columns(path, whole, query.column)
            head = [_Records(whole, "record", range(len(whole)))]
        return _column(path, head, rest, query.column)


def _rows_of_pandas(path: Path, whole: dict[str, Any]) -> list[Any] | None:
    """Return the records of pandas' `orient="table"` or `"split"`, or None for any other object."""
    rows, names = whole.get("data"), whole.get("columns")
    if not isinstance(rows, list):
        return None
    if whole.keys() == {"schema", "data"} and all(isinstance(row, dict) for row in rows):
        return rows
    if whole.keys() - {"index"} != {"columns", "data"} or not isinstance(names, list):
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
    """Whether these are several lists of one length, as pandas' `orient="values"` writes."""
    are_lists = len(rows) > 1 and all(isinstance(row, list) for row in rows)
    return are_lists and len(set(map(len, rows))) == 1


def _numbered_columns(path: Path, rows: list[list[Any]], asked: str | None) -> list[Any]:
    """Return a matrix as records with the columns '0', '1' and so on, if the user chose one."""
    if asked is None:
        raise PlanError(
            f"{path} holds {len(rows):,} lists of {len(rows[0]):,} entries each. If they are a "
            "table's rows, as from pandas' orient='values', choose a column by its number, such as "
            "column='0' (--column). If each is a sample, store a list of their sizes."
        )
    return [{str(number): cell for number, cell in enumerate(row)} for row in rows]


def _by_row(table: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Turn pandas' default layout, `{column: {row's number: cell}}`, round. Keep any other."""
    rows = next(iter(table.values())).keys()
    if not (rows and all(map(str.isdecimal, rows))):
        return table
    return {row: {name: cells.get(row) for name, cells in table.items()} for row in rows}


def has_like_records(path: Path, other: Path) -> bool:
    """Whether a .json file is a shard of the same data as `other`, and not about it."""

    def first_of(file: Path) -> Any:
        record = next(_records(file)).values[0]
        record = record[0] if isinstance(record, list) and file is path else record
        return set(record) if isinstance(record, dict) else type(record)

    if path.suffix.lower() != ".json" or {".jsonl", ".ndjson"}.isdisjoint(other.suffixes):
        return False
    try:
        mine, theirs = first_of(path), first_of(other)
    except (PlanError, StopIteration, IndexError):
        return False
    return (
        2 * len(mine & theirs) > len(theirs)
        if type(mine) is type(theirs) is set
        else bool(mine == theirs)
    )


def _column(
    path: Path, head: list[_Records], rest: Iterator[_Records], asked: str | None
) -> Reading:
    """Read the sizes of all records. The first few decide which column holds them."""
    some = [value for part in head for value in part.values[:_LOOKAHEAD]][:_LOOKAHEAD]
    first, parts = some[0] if some else None, itertools.chain(head, rest)
    if isinstance(first, dict) and (key := _duration_key(first, asked)):
        seconds, seconds_of = array("d"), functools.partial(_seconds, key)
        for part in parts:
            seconds += part.parsed(path, "a duration in seconds", part.values, seconds_of)
        return Reading(frames(seconds), Note(key, FRAMES))
    if not isinstance(first, dict):
        if asked is not None:
            raise PlanError(f"{path} holds no records with columns. Remove column={asked!r}.")
        kinds = {UNNAMED: _kind(some)}
    else:
        some = [record for record in some if isinstance(record, dict)]
        counts = collections.Counter(name for record in some for name in record)
        names = [name for name, count in counts.items() if name in first or 2 * count > len(some)]
        kinds = {name: _kind([record.get(name) for record in some]) for name in names}
    choice = Choice(path, kinds, asked)
    wanted = "seconds" if choice.in_seconds else "a whole number or a list"
    found = {name: array("d") for name in choice.names}
    for part in parts:
        for name, sizes in found.items():
            values = [_field(record, name) for record in part.values]
            words = f"{wanted} in {name!r}" if name else wanted
            sizes.extend(part.parsed(path, words, values, _parser(choice, name)))
    return choice.reading(
        found.__getitem__, lambda name: [_tokens(_field(record, name)) or 0 for record in some]
    )


def _field(record: Any, name: str) -> Any:
    if name == UNNAMED:
        return record
    return record.get(name) if isinstance(record, dict) else None


def _parser(choice: Choice, name: str) -> Callable[[Any], float | None]:
    """From a value of this column to its size, or to None if it has none."""
    if choice.in_seconds:
        return _number
    return _tokens if holds_tokens(name) else _size


def _records(path: Path) -> Iterator[_Records]:
    """Yield the values on the lines, a block at a time; or the one value that spans the lines."""
    first_line, is_first = 1, True
    for block in blocks(path):
        texts = block.removesuffix("\n").split("\n")
        numbers: Sequence[int] = range(first_line, first_line + len(texts))
        first_line += len(texts)
        try:
            # One call for all lines takes half the time. It fails unless each holds one value.
            values = json.loads(f"[{','.join(texts)}]")
        except json.JSONDecodeError:
            values = []
        if len(values) != len(texts):
            filled = [pair for pair in zip(numbers, texts, strict=True) if pair[1].strip(BLANK)]
            if not filled:
                continue
            if is_first and not _is_json(filled[0][1]):
                yield _Records([_value_in(path, 1, "".join(lines(path)))], "line", [1])
                return
            numbers = [number for number, _ in filled]
            values = [_value_in(path, number, text) for number, text in filled]
        yield _Records(values, "line", numbers)
        is_first = False


def _is_json(text: str) -> bool:
    try:
        json.loads(text.rstrip(BLANK))
    except json.JSONDecodeError:
        return False
    return True


def _value_in(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text.rstrip(BLANK))
    except json.JSONDecodeError as error:
        raise PlanError(
            f"{path}, line {first_line + error.lineno - 1:,}: cut off, or not JSON ({error.msg}). "
            "Correct it, or copy the file again."
        ) from error


def _document(path: Path, whole: dict[str, Any], query: Query) -> Any:
    """Sizes from a file that is one object, unless that is a single record."""
    if "nextid" in whole and "ids" in whole:
        return [len(json_array(whole[str(number)]["numbers"])) for number in whole["ids"]]
    lists = [name for name, value in whole.items() if isinstance(value, list)]
    if query.column is None and sorted(lists) == ["count", "size"]:
        if sum(whole["count"]) > MAX_HISTOGRAM:
            raise ValueError(f"its counts pass the limit of {MAX_HISTOGRAM:,} samples")
        return np.repeat(whole["size"], whole["count"])
    # A list of tokens is one sample's, as in a shard with a single row.
    of_one_sample = any(
        is_sequence_name(n) and _kind(whole[n][:_LOOKAHEAD]) is not Kind.LISTS for n in lists
    )
    if not lists or _is_audio(whole) or of_one_sample:
        return None
    choice = Choice(path, {name: _kind(whole[name][:_LOOKAHEAD]) for name in lists}, query.column)
    return choice.reading(
        lambda name: [*map(_parser(choice, name), whole[name])],
        lambda name: [_tokens(value) or 0 for value in whole[name][:_LOOKAHEAD]],
    )


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 <= value < MAX_SIZE else None


def _size(value: Any) -> float | None:
    if isinstance(value, list):
        return len(value)
    number = _number(value)
    return None if number is None or number % 1 else number


def _tokens(value: Any) -> float | None:
    try:
        return extent(value) if isinstance(value, list) else _size(value)
    except TypeError:  # lists and numbers side by side
        return None


def _kind(values: list[Any]) -> Kind:
    """That of half of the values or more. A few bad ones then give errors, not another column."""

    def mostly(test: Callable[[Any], bool]) -> bool:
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
    return "tracks" in record or not _MANIFEST_KEYS.isdisjoint(record)


def _duration_key(record: dict[str, Any], asked: str | None) -> str | None:
    """Where an audio manifest has its seconds, if this is one and they are wanted."""
    if "wav" in record and "duration" not in record and type(record.get("length")) is float:
        return "length" if asked in (None, "length") else None  # as SpeechBrain calls them
    timed = "duration" in record or "tracks" in record
    return "duration" if timed and _is_audio(record) and asked in (None, "duration") else None


def _seconds(key: str, record: Any) -> float | None:
    """Return the duration under `key` in a record of an audio manifest, if it has one."""
    try:
        if key in record:
            seconds = float(record[key])
            return seconds if 0 <= seconds < MAX_SIZE else None
        # lhotse's mixed cut ends with its last track.
        tracks = record["tracks"]
        return float(max(t.get("offset", 0) + _seconds("duration", t["cut"]) for t in tracks))
    except (KeyError, TypeError, ValueError):
        return None
