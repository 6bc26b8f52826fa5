"""Sizes from loading samples: a cached scan of all of them, or a spot check of a few."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import _stored
from .._errors import PlanError
from ..planning._arrays import ceil_div
from ..planning._columns import as_columns
from ..planning._options import PLAIN
from ..planning._random import derive, permuted
from . import _index, _workers
from ._digest import digest_of
from ._protocols import Columns

Measure = Callable[[Any], Any]
SPOTS = 8
_MAX_PARTS, _LEAST_PART = 512, 32


def measured(dataset: Any, measure: Measure, cache: bool | str, workers: int) -> Columns:
    """Every sample's sizes. One process scans, and those that share its cache folder wait."""
    if not len(dataset):
        raise PlanError("There are no samples: the dataset is empty.")
    target = None
    if cache:
        key = cache if isinstance(cache, str) else _key(dataset, measure)
        name = f"scan-{_index.name_of(key, len(dataset))}{_index.SUFFIX}"
        target = _index.first_writable([_stored.cache_folder()]) / name
    with _index.sole_writer(target):
        found = _index.read_if_sound(target) if target else None
        if found and not first_mismatch(dataset, found[1], measure, SPOTS):
            return found[1]
        columns = _scan(dataset, measure, target, workers)
        _index.Journal(target).discard()
        if mismatch := first_mismatch(dataset, columns, measure, SPOTS):
            raise PlanError(
                f"The scan cannot be repeated: {mismatch}. Measure the samples before any random "
                "transform, or give an upper bound for each."
            )
        if target:
            content: Any = {"query": None, "files": []}
            _index.write(target, content, {name: [sizes] for name, sizes in columns.items()})
        return columns


def first_mismatch(dataset: Any, columns: Columns, measure: Measure, spots: int) -> str | None:
    """Among the first, the last, the largest and some random samples."""
    count = len(dataset)
    random = permuted(np.arange(min(spots, count)), count, derive("spots")).tolist()
    telling = [0, count - 1, *(int(sizes.argmax()) for sizes in columns.values())]
    for index in sorted([*dict.fromkeys([*telling, *random])][:spots]):
        real = _measure_one(dataset, measure, index)
        if PLAIN in real and len(columns) == 1:
            real = dict.fromkeys(columns, real[PLAIN])
        elif PLAIN in columns and set(real) == {"nodes", "edges"}:
            real = {PLAIN: real["nodes"]}
        if not set(columns) <= set(real):
            return f"sample {index} has the sizes {list(real)}, but {list(columns)} are stored"
        for name, sizes in columns.items():
            if real[name] != sizes[index]:
                return f"sample {index} has {name} {real[name]}, but {sizes[index]} is stored"
    return None


def usual_size(sample: Any) -> Any:
    """The size of a sample of PyG, fairchem, metatrain or Hugging Face, or else its length."""
    if getattr(sample, "num_nodes", None) is not None:
        return {"nodes": int(sample.num_nodes), "edges": int(getattr(sample, "num_edges", 0))}
    if hasattr(sample, "natoms"):
        return int(sample.natoms)
    if isinstance(sample, Mapping):
        return len(sample["input_ids"])
    sample = getattr(sample, "system", sample)
    return len(sample[0] if isinstance(sample, tuple) else sample)


def _key(dataset: Any, measure: Measure) -> list[str]:
    """Of the code and the data, less what loading a sample changes, such as counters and caches."""

    def parts() -> dict[str, str]:
        state = getattr(dataset, "__dict__", None) or {}
        if isinstance(dataset, (list, tuple)) or "_fingerprint" in state or not state:
            state = {"": dataset}
        return {name: digest_of(value) for name, value in {**state, "measure": measure}.items()}

    before = parts()
    _measure_one(dataset, measure, 0)
    steady = sorted(f"{name}={digest}" for name, digest in parts().items() & before.items())
    code = [type(dataset), type(dataset).__getitem__, getattr(measure, "__code__", None)]
    return [digest_of(code), *steady]


def _scan(dataset: Any, measure: Measure, target: Path | None, workers: int) -> Columns:
    count, journal = len(dataset), _index.Journal(target)
    stride = max(ceil_div(count, _MAX_PARTS), _LEAST_PART)
    spans = [range(start, min(start + stride, count)) for start in range(0, count, stride)]
    parts = {span: found for span in spans if (found := journal.get(str(span.start)))}
    todo = [span for span in spans if span not in parts]
    tasks = [functools.partial(_measure_span, dataset, measure, span) for span in todo]
    with _workers.progress(sum(map(len, todo)), "sample", always=True) as advance:
        for number, columns in _workers.run(tasks, workers):
            parts[todo[number]] = columns
            journal.put(str(todo[number].start), columns)
            advance(len(todo[number]))
    _same_names([(span.start, parts[span]) for span in spans])
    return {name: np.concatenate([parts[span][name] for span in spans]) for name in parts[spans[0]]}


def _measure_span(dataset: Any, measure: Measure, span: range) -> Columns:
    rows = [(index, _measure_one(dataset, measure, index)) for index in span]
    _same_names(rows)
    return {name: np.array([row[name] for _, row in rows], np.int64) for name in sorted(rows[0][1])}


def _measure_one(dataset: Any, measure: Measure, index: int) -> dict[str, int]:
    try:
        result = measure(dataset[index])
    except Exception as error:
        raise PlanError(
            f"Sample {index} could not be loaded and measured: {type(error).__name__}: {error}. "
            "Correct the sample, or pass a measure that returns its size."
        ) from error
    if type(result) is int and 0 <= result < 1 << 32:
        return {PLAIN: result}
    named = result if isinstance(result, Mapping) else {PLAIN: result}
    plain = {
        name: [v.item() if np.size(v) == 1 and hasattr(v, "item") else v]
        for name, v in named.items()
    }
    return {name: int(c[0]) for name, c in as_columns(plain, f"measure(sample {index})").items()}


def _same_names(rows: list[tuple[int, Any]]) -> None:
    for index, row in rows:
        if row.keys() != rows[0][1].keys():
            raise PlanError(
                f"measure gave {list(row)} for sample {index}, but {list(rows[0][1])} before. "
                "Return the same names for every sample."
            )
