"""JSON and JSON Lines: audio manifests, a column of records, numbers, or ASE's JSON database."""

import itertools
import json
import math
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._errors import PlanError
from ...planning._columns import MAX_SIZE
from .._columns import agreed, columns_to_read, pick
from .._format import Format, Query, Span
from .._text import lines
from ._aselmdb import json_array

MAX_HISTOGRAM = 1 << 32
_LOOKAHEAD = 100  # records that decide which columns fit
_MANIFEST_KEYS = {"audio_filepath", "audio_file", "sampling_rate", "supervisions", "recording_id"}


class Json(Format):
    name, suffixes, options = "json", (".json", ".jsonl", ".ndjson"), ("column",)

    def sizes(self, path: Path, query: Query, span: Span) -> Any:
        records = _records(path)
        head = list(itertools.islice(records, _LOOKAHEAD))
        if len(head) == 1 and ".json" in map(str.lower, path.suffixes):
            whole = head[0][1]
            if isinstance(whole, dict) and (found := _document(path, whole, query)) is not None:
                return found
        if len(head) == 1 and isinstance(head[0][1], list):
            head = [(f"record {number:,}", record) for number, record in enumerate(head[0][1])]
        first = head[0][1] if head else None
        names: list[Any] = [None]
        manifest = (
            isinstance(first, dict) and query.column in (None, "duration") and _is_audio(first)
        )
        if isinstance(first, dict) and not manifest:
            some = [record for _, record in head[:_LOOKAHEAD] if isinstance(record, dict)]
            fit = [name for name in first if _mostly_sizes([r.get(name) for r in some])]
            names = columns_to_read(path, list(first), fit, query.column)
        elif query.column is not None and not manifest:
            raise PlanError(
                f"{path} holds no records with columns. Remove column={query.column!r}."
            )

        found_in = {name: array("q") for name in names}
        for place, record in itertools.chain(head, records):
            for name, sizes in found_in.items():
                value = record.get(name) if name and isinstance(record, dict) else record
                size = _frames(record) if manifest else _size(value)
                if size is None or (name and not isinstance(record, dict)):
                    wanted = "a duration in seconds" if manifest else "a whole number or a list"
                    raise PlanError(
                        f"{path}, {place}: expected {wanted}{f' in {name!r}' if name else ''}, but "
                        f"found {value!r:.80}. Correct it, or choose with column=NAME (--column)."
                    )
                sizes.append(size)
        return agreed(path, names, found_in.__getitem__)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """The value on each line, or the one value that spans the lines."""
    numbered = ((number, line) for number, line in enumerate(lines(path), 1) if line.strip())
    for order, (number, line) in enumerate(numbered):
        try:
            try:
                yield f"line {number:,}", json.loads(line)
            except json.JSONDecodeError:
                if order:
                    raise
                number = 1
                yield "line 1", json.loads("".join(lines(path)))
                return
        except json.JSONDecodeError as error:
            raise PlanError(
                f"{path}, line {number if order else error.lineno:,}: cut off, or not JSON "
                f"({error.msg}). Correct it, or copy the file again."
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
    if not lists or _is_audio(whole):
        return None
    fit = [name for name in lists if _mostly_sizes(whole[name][:_LOOKAHEAD])]
    return pick(path, lists, fit, query.column, lambda name: [*map(_size, whole[name])])


def _size(value: Any) -> int | None:
    if isinstance(value, list):
        return len(value)
    valid = type(value) in (int, float) and 0 <= value < MAX_SIZE and value == int(value)
    return int(value) if valid else None


def _mostly_sizes(values: list[Any]) -> bool:
    return 2 * sum(_size(value) is not None for value in values) >= max(len(values), 1)


def _is_audio(record: dict[str, Any]) -> bool:
    return "tracks" in record or not _MANIFEST_KEYS.isdisjoint(record)


def _frames(record: Any) -> int | None:
    """10 ms frames, rounded up. Rounding first keeps 1.1 s from becoming 111."""
    try:
        seconds = _seconds(record)
        return _size(math.ceil(round(seconds * 100, 6))) if seconds >= 0 else None
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _seconds(record: Any) -> float:
    if "duration" not in record:  # lhotse's mixed cut ends with its last track
        return float(max(t.get("offset", 0) + _seconds(t["cut"]) for t in record["tracks"]))
    return float(record["duration"])
