"""Sizes from loading samples: a scan of all of them, or a spot check of a few.

A scan is kept only under a name that the caller gives. Nothing else tells whether a dataset or a
`measure` is still the same. `sizes_of` and `check_sizes` call this module.

Words used here:
- measure: a function from a sample to its size, or to a dict of sizes.
- columns: arrays of sizes by name, such as "atoms". A single array without a name goes under
  `PLAIN`.
- part, span: a run of consecutive samples, which one process measures.
- index, target: the file in the cache that keeps a scan, and its path.
"""

import functools
import logging
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..planning import PLAIN, ceil_div, derive, permuted
from ..support import PlanError, is_a, stored
from . import _index, _workers
from ._edges import StructureMeasure
from ._measurer import Measurer
from ._protocols import Columns
from ._random_state import random_state_kept
from ._recognising import measure_for
from ._sharing import FinishedElsewhere, Part, SharedScan

Measure = Callable[[Any], Any]
SPOTS = 8  # how many samples a spot check loads
_log = logging.getLogger("evenbatch")
_MAX_PARTS = 512
_LEAST_PART = 32  # samples
_WORTH_PROCESSES = 0.25  # seconds. A shorter scan is over before they have started.
_WORTH_KEEPING = 10  # seconds


def measured(dataset: Any, measure: Measure, cache: bool | str, workers: int | None) -> Columns:
    """Return every sample's sizes, from the cache or by loading and measuring them all.

    If `cache` is a name, the result is kept under it, and processes that give the same name share
    the work. A kept result is used only if a few samples still match it. If `cache` is True,
    nothing is kept, and a slow scan logs the advice to give a name.
    """
    if not len(dataset):
        raise PlanError("There are no samples: the dataset is empty.")
    file_name = None
    if cache and isinstance(cache, str):
        file_name = f"scan-{_index.name_of(cache, len(dataset))}{_index.SUFFIX}"
    start = time.perf_counter()
    with random_state_kept(dataset):
        # Look for a kept scan without a lock: ranks need not wait, and the cache may be read-only.
        cached = _index.read_if_sound(stored.cache_folder() / file_name) if file_name else None
        if cached is not None and not first_mismatch(dataset, cached.arrays, measure, SPOTS):
            columns = cached.arrays
        else:
            columns = _scanned(
                dataset, measure, _target(file_name), workers, may_appear=cached is None
            )
        # Our own measure is known to count rightly, even where all sizes are equal.
        if not isinstance(measure, StructureMeasure):
            _check_what_is_counted(columns, measure, lambda: dataset[0])
    seconds = time.perf_counter() - start
    if cache is True and seconds > _WORTH_KEEPING:
        _log.warning(
            f"evenbatch: measuring {len(dataset):,} samples took {seconds:.0f} s, and will again "
            "in every run. To keep the result, pass cache='a-name', and change that name whenever "
            "the data or the measure changes."
        )
    return columns


def _target(name: str | None) -> Path | None:
    """Return the path in the cache for a scan of this name, or None if it cannot be kept."""
    if name is None:
        return None
    try:
        return _index.first_writable([stored.cache_folder()]) / name
    except PlanError as error:
        warnings.warn(f"{error} Until then, or with cache=False, every run scans.", stacklevel=4)
        return None


def _scanned(
    dataset: Any, measure: Measure, target: Path | None, workers: int | None, may_appear: bool
) -> Columns:
    """Measure all samples, check that a few give the same sizes again, and write `target`.

    With `may_appear`, a scan that is in `target` by now is returned instead: it is another
    process's fresh result. It is False if the caller has found a stale one there. A failure to
    write is only a warning.
    """
    shared = SharedScan(target)
    if target and may_appear and (index := _index.read_if_sound(target)):
        return index.arrays  # another process has just scanned and checked it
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
    try:
        pieces = {name: [sizes] for name, sizes in columns.items()}
        # The index describes no query and no files, since it comes from a dataset object.
        shared.finish({"query": None, "files": []}, pieces)
    except PlanError as error:
        warnings.warn(f"{error} Until then, or with cache=False, every run scans.", stacklevel=4)
    return columns


def _check_what_is_counted(
    columns: Columns, measure: Measure, load_first_sample: Callable[[], Any]
) -> None:
    """Refuse a `len` that counts a sample's fields, and warn of sizes that are all equal.

    Both suggest that `measure` counts the wrong thing: `len` of a dict or a graph is its number of
    fields. `load_first_sample` is called only if there is such a suspicion.
    """
    varies = any(sizes.min() < sizes.max() for sizes in columns.values())
    first_column = next(iter(columns.values()))
    if len(first_column) < 2 or (varies and measure is not len):
        return
    sample = load_first_sample()
    is_len_of_dict = measure is len and isinstance(sample, Mapping)
    is_len_of_graph = measure is len and is_a(sample, "torch_geometric.data.data", "BaseData")
    if varies and not (is_len_of_dict or is_len_of_graph):
        return
    better = measure_for(sample)
    advice = f"Try measure={better}." if better not in (None, "len") else "Check what it counts."
    advice += " If that is right, pass the sizes as an array instead."
    # Dicts that differ in their number of keys may be meant so, as bags of words are.
    if is_len_of_graph or (is_len_of_dict and not varies):
        raise PlanError(f"measure=len counts each sample's fields, and not its size. {advice}")
    if varies:
        problem = "counts each sample's fields"
    else:
        problem = f"gives every sample the size {first_column[0]}"
    warnings.warn(f"measure {problem}. {advice}", stacklevel=4)


def first_mismatch(dataset: Any, columns: Columns, measure: Measure, spots: int) -> str | None:
    """Measure `spots` samples, and describe the first whose size is not that in `columns`.

    The samples are the first, the last, the largest and random ones. None means that all agree.
    """
    count = len(dataset)
    # Distinct indices that look random, but are the same in every run.
    random = permuted(np.arange(min(spots, count)), count, derive("spots")).tolist()
    extremes = [0, count - 1, *(int(sizes.argmax()) for sizes in columns.values())]
    indices = list(dict.fromkeys([*extremes, *random]))[:spots]
    for index in sorted(indices):
        sizes_of_one = _measure_span(dataset, measure, range(index, index + 1)).columns
        actual = {name: int(sizes[0]) for name, sizes in sizes_of_one.items()}
        # A size without a name is compared with the only one stored, or with a graph's nodes.
        if PLAIN in actual and len(columns) == 1:
            actual = dict.fromkeys(columns, actual[PLAIN])
        elif PLAIN in columns and set(actual) == {"nodes", "edges"}:
            actual = {PLAIN: actual["nodes"]}
        if not set(columns) <= set(actual):
            return f"sample {index} has the sizes {list(actual)}, but {list(columns)} are stored"
        for name, sizes in columns.items():
            if actual[name] != sizes[index]:
                return f"sample {index} has {name} {actual[name]}, but {sizes[index]} is stored"
    return None


def _scan(dataset: Any, measure: Measure, shared: SharedScan, workers: int | None) -> Columns:
    """Measure all samples, part by part.

    `shared` spreads the parts over `workers` processes, and over any others that run the same scan.
    Without `workers`, `_is_slow` decides whether to start any.
    """
    count = len(dataset)
    if workers is None:
        workers = _workers.usual_count() if _is_slow(dataset, measure) else 1
    stride = max(ceil_div(count, _MAX_PARTS), _LEAST_PART)
    # Each part is named by the index of its first sample.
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
    size_names = parts["0"].keys()  # those of the first part
    for name, span in spans.items():
        if parts[name].keys() != size_names:
            raise PlanError(
                f"Sample {span.start} has the sizes {list(parts[name])}, but earlier ones had "
                f"{list(size_names)}. Let measure return the same names for every sample."
            )
    return {size: np.concatenate([parts[name][size] for name in spans]) for size in size_names}


def _is_slow(dataset: Any, measure: Measure) -> bool:
    """Return whether a scan is worth more processes, by timing the first few samples.

    Only a list or tuple is timed, and any other dataset counts as slow. It may open a file at its
    first load, which forked processes would then share.
    """
    if not isinstance(dataset, (list, tuple)):
        return True
    tried = range(ceil_div(len(dataset), _MAX_PARTS))
    start = time.perf_counter()
    _measure_span(dataset, measure, tried)
    return (time.perf_counter() - start) * len(dataset) / len(tried) > _WORTH_PROCESSES


def _measure_span(dataset: Any, measure: Measure, span: range) -> Part:
    """Load and measure some consecutive samples."""
    measurer = Measurer(measure, "Sample {}".format)
    table = measurer.table_of(map(dataset.__getitem__, span), span)
    return Part(dict(zip(measurer.names, table, strict=True)))
