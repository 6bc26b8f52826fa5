"""Sizes from loading samples: a cached scan of all of them, or a spot check of a few."""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..planning import PLAIN, as_columns, ceil_div, derive, permuted
from ..support import PlanError, stored
from . import _index, _workers
from ._digest import Undigestible, digests_of
from ._protocols import Columns
from ._random_state import is_generator, random_state_kept
from ._recognising import measure_for
from ._sharing import FinishedElsewhere, Part, SharedScan

Measure = Callable[[Any], Any]
SPOTS = 8
_log = logging.getLogger("evenbatch")
_MAX_PARTS, _LEAST_PART = 512, 32
_GPU_AFTER_FORK = ("in forked subprocess", "initialization error")  # as torch and CUDA put it


def measured(dataset: Any, measure: Measure, cache: bool | str, workers: int) -> Columns:
    """Return every sample's sizes. Processes that share a cache folder share the scan."""
    if not len(dataset):
        raise PlanError("There are no samples: the dataset is empty.")
    with random_state_kept(dataset):
        first = functools.cache(lambda: dataset[0])
        name = _cache_name(dataset, measure, cache, first)
        # A warm cache is only read, so that ranks need not take turns, and it may be read-only.
        found = name and _cached(stored.cache_folder() / name, dataset, measure)
        columns = found or _scanned(dataset, measure, _target(name), workers, found is None)
        _warn_if_all_equal(columns, measure, first)
    return columns


def _cache_name(
    dataset: Any, measure: Measure, cache: bool | str, first: Callable[[], Any]
) -> str | None:
    try:
        key = cache and (cache if isinstance(cache, str) else _key(dataset, measure, first))
    except (Undigestible, RecursionError) as error:
        _log.info(
            f"evenbatch: the scan is not cached, since the dataset or measure holds {error}. "
            "To cache it, pass cache='a-name', and change the name when the data changes."
        )
        return None
    return f"scan-{_index.name_of(key, len(dataset))}{_index.SUFFIX}" if key else None


def _target(name: str | None) -> Path | None:
    try:
        return _index.first_writable([stored.cache_folder()]) / name if name else None
    except PlanError as error:
        warnings.warn(f"{error} Until then, or with cache=False, every run scans.", stacklevel=4)
        return None


def _cached(path: Path, dataset: Any, measure: Measure) -> Columns | None:
    """None if there is no such scan, and nothing if it is stale."""
    if not (found := _index.read_if_sound(path)):
        return None
    return {} if first_mismatch(dataset, found.arrays, measure, SPOTS) else found.arrays


def _scanned(
    dataset: Any, measure: Measure, target: Path | None, workers: int, may_appear: bool
) -> Columns:
    shared = SharedScan(target)
    if target and may_appear and (found := _index.read_if_sound(target)):
        return found.arrays  # another process has just scanned and checked it
    try:
        columns = _scan(dataset, measure, shared, workers)
    except FinishedElsewhere:
        return _scanned(dataset, measure, target, workers, may_appear=True)
    if mismatch := first_mismatch(dataset, columns, measure, SPOTS):
        shared.discard()
        raise PlanError(
            f"The scan cannot be repeated: {mismatch}. Measure the samples before any random "
            "transform, or give an upper bound for each."
        )
    shared.finish({"query": None, "files": []}, {name: [sizes] for name, sizes in columns.items()})
    return columns


def _warn_if_all_equal(columns: Columns, measure: Measure, first: Callable[[], Any]) -> None:
    """As when `len` counts the keys of a dict, or the attributes of a graph."""
    varies = any(sizes.min() < sizes.max() for sizes in columns.values())
    if len(next(iter(columns.values()))) < 2 or (varies and measure is not len):
        return
    sample = first()
    counts_keys = measure is len and (isinstance(sample, Mapping) or hasattr(sample, "num_nodes"))
    if counts_keys or not varies:
        fact = (
            "counts each sample's fields"
            if varies
            else f"gives every sample the size {next(iter(columns.values()))[0]}"
        )
        better = measure_for(sample)
        advice = (
            f"Try measure={better}." if better not in (None, "len") else "Check what it counts."
        )
        warnings.warn(
            f"measure {fact}. {advice} If that is right, pass the sizes as an array instead.",
            stacklevel=4,
        )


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


def _key(dataset: Any, measure: Measure, first: Callable[[], Any]) -> list[str]:
    """Of the code and the data, less the counters, caches and handles that a load changes."""
    state = getattr(dataset, "__dict__", None) or {}
    has_slots = any(getattr(kind, "__slots__", None) for kind in type(dataset).__mro__)
    if (
        isinstance(dataset, (list, tuple, dict))
        or "_fingerprint" in state
        or has_slots
        or not state
    ):
        state = {"": dataset}
    code = [type(dataset), type(dataset).__getitem__]
    before = digests_of({**state, "the measure": measure, "the class": code})
    scratch = [name for name, value in state.items() if _may_be_scratch(value)]
    with contextlib.suppress(Exception):  # the scan will name what fails
        measure(first())
    for name in scratch:
        try:
            if digests_of({name: state.get(name)})[name] != before[name]:
                del before[name]
        except Undigestible:
            del before[name]
    return sorted(f"{name}={digest}" for name, digest in before.items())


def _may_be_scratch(value: Any) -> bool:
    """Whether it holds too little to be data that a later edit could change."""
    empty = isinstance(value, (list, dict, set)) and not value
    return value is None or empty or isinstance(value, (int, float)) or is_generator(value)


def _scan(dataset: Any, measure: Measure, shared: SharedScan, workers: int) -> Columns:
    """Measure all samples, part by part."""
    count = len(dataset)
    stride = max(ceil_div(count, _MAX_PARTS), _LEAST_PART)
    spans = {
        str(start): range(start, min(start + stride, count)) for start in range(0, count, stride)
    }
    tasks = {
        name: functools.partial(_measure_span, dataset, measure, spans[name]) for name in spans
    }
    parts = {}
    with _workers.progress(count, "sample") as advance:
        for name, part in shared.parts(tasks, workers):
            assert part is not None
            parts[name] = part.columns
            advance(len(spans[name]))
    _same_names([(span.start, parts[name]) for name, span in spans.items()])
    return {size: np.concatenate([parts[name][size] for name in spans]) for size in parts["0"]}


def _measure_span(dataset: Any, measure: Measure, span: range) -> Part:
    rows = [(index, _measure_one(dataset, measure, index)) for index in span]
    _same_names(rows)
    names = sorted(rows[0][1])
    return Part({name: np.array([row[name] for _, row in rows], np.int64) for name in names})


def _measure_one(dataset: Any, measure: Measure, index: int) -> dict[str, int]:
    try:
        result = measure(dataset[index])
    except Exception as error:
        fix = "Correct the sample, or pass a measure that returns its size."
        if any(words in str(error) for words in _GPU_AFTER_FORK):
            fix = "The scan's processes are forked, and so cannot use a GPU. Pass workers=1."
        raise PlanError(
            f"Sample {index} could not be loaded and measured: {type(error).__name__}: {error}. "
            + fix
        ) from error
    if _is_plain_size(result):
        return {PLAIN: result}
    is_plain_dict = type(result) is dict and all(type(name) is str for name in result)
    if is_plain_dict and result and all(map(_is_plain_size, result.values())):
        return dict(result)
    named = result if isinstance(result, Mapping) else {PLAIN: result}
    plain = {
        name: [v.item() if hasattr(v, "shape") and math.prod(v.shape) == 1 else v]
        for name, v in named.items()
    }
    return {name: int(c[0]) for name, c in as_columns(plain, f"measure(sample {index})").items()}


def _is_plain_size(value: Any) -> bool:
    """Return whether a value is a size as it stands, and so needs no slow conversion."""
    return type(value) is int and 0 <= value < 1 << 32


def _same_names(rows: list[tuple[int, Any]]) -> None:
    for index, row in rows:
        if row.keys() != rows[0][1].keys():
            raise PlanError(
                f"measure gave {list(row)} for sample {index}, but {list(rows[0][1])} before. "
                "Return the same names for every sample."
            )
