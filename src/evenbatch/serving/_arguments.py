"""From what a sampler is given to the arguments of its `Plan`."""

import contextlib
import dataclasses
import difflib
import glob
import inspect
import numbers
import os
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..calibration import Calibration, calibrated_arguments
from ..planning import Chunks, Plan
from ..sizes import (
    COUNTED_EDGES,
    STRUCTURE_SIZES,
    NoSizes,
    chunk_sizes,
    described_sizes,
    described_sizes_of,
    is_concatenation,
    is_sizes,
    measure_for,
    measure_for_caps,
    random_state_kept,
    read_sizes,
    usual_cost,
)
from ..support import PlanError

MEASURING = {"sizes", "measure", "column"}
"""The options of a trainer that say what a sample's size is."""

_FOR_PLANS = set(inspect.signature(Plan).parameters) - {"sizes"}
_FOR_FILES = tuple(set(inspect.signature(read_sizes).parameters) - {"source", "measure"})
_FOR_DATASETS = ("column", "cache", "workers", "cutoff", "max_neighbors")
SAMPLER_OPTIONS = {*_FOR_PLANS, *_FOR_FILES, *_FOR_DATASETS}
SAMPLER_OPTIONS |= {"measure", "calibration", "rank", "process_group"}


class Arguments(NamedTuple):
    """A plan's sizes and options, and a line that says where the sizes come from."""

    sizes: Any
    options: dict[str, Any]
    source: str | None


class DatasetSizes(NamedTuple):
    """Sizes with the name of their dataset, such as "the validation set", for the log."""

    sizes: Any
    dataset: str


def plan_arguments(
    given: Any, measure: Any, options: dict[str, Any], calibration: Calibration | None, ranks: int
) -> Arguments:
    """Turn a sampler's arguments into those of its plan, for a job of this many `ranks`."""
    refuse_unknown_options(options, SAMPLER_OPTIONS)
    sizes, options, source = _with_sizes(given, measure, options)
    if calibration is not None:
        sizes, options = calibrated_arguments(calibration, sizes, options, ranks)
    elif source and isinstance(sizes, dict) and set(sizes) == {"nodes", "edges"}:
        options |= _on_nodes(options)
    elif (
        source and isinstance(sizes, dict) and "atoms" in sizes and set(sizes) <= {*STRUCTURE_SIZES}
    ):
        options |= _on_atoms(options, sizes) if COUNTED_EDGES in source else {}
    return Arguments(sizes, options, source)


def refuse_unknown_options(given: Iterable[str], known: Collection[str]) -> None:
    """Raise `PlanError` for an option that is not known, and name the nearest that is."""
    for name in given:
        if name not in known:
            (nearest,) = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0)
            raise PlanError(f"There is no option {name!r}. The nearest is {nearest!r}.")


def _with_sizes(given: Any, measure: Any, options: dict[str, Any]) -> Arguments:
    """Read the sizes. The options lose those for reading, and gain the dataset's chunks."""
    if isinstance(given, DatasetSizes):
        return Arguments(given.sizes, options, given.dataset)
    reading = {name: value for name, value in options.items() if name in _FOR_FILES + _FOR_DATASETS}
    options = {name: value for name, value in options.items() if name not in reading}
    reading = {name: value for name, value in reading.items() if value is not None}
    caps, padded_per = options.get("max_total"), options.get("padded_per")
    measure = measure_for_caps(measure, reading.get("cutoff"), caps, padded_per)
    if _is_path(given) or (_is_list_of_paths(given) and not callable(measure)):
        _refuse_others(reading, _FOR_FILES, "files")
        sizes, source = described_sizes(given, measure=measure, **reading)
        return Arguments(sizes, options, source)
    if measure is None and is_sizes(given) and "column" not in reading:
        _refuse_others(reading, (), "sizes that are given")
        return Arguments(given, options, None)
    _refuse_others(reading, _FOR_DATASETS, "a dataset")
    try:
        sizes, source = described_sizes_of(given, measure, **reading)
    except NoSizes as error:
        if error.reason:
            raise
        raise NoSizes(given, measure=_suitable_measure(given)) from None
    return Arguments(sizes, options | _grouping(given, options), source)


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _is_list_of_paths(value: Any) -> bool:
    """Return whether this lists files. A list of texts is a dataset, unless its first is one."""
    if not isinstance(value, (list, tuple)) or not value or not _is_path(value[0]):
        return False
    return os.path.exists(value[0]) or any(glob.iglob(os.fspath(value[0])))


def _refuse_others(reading: dict[str, Any], allowed: tuple[str, ...], what: str) -> None:
    for name in reading.keys() - set(allowed):
        raise PlanError(f"{name} does not apply to {what}. Remove it.")


def _suitable_measure(dataset: Any) -> str | None:
    with contextlib.suppress(Exception), random_state_kept(dataset):
        return measure_for(dataset[0])
    return None


def _grouping(dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the dataset's own files and parts, where the options need them and give none."""
    found, chunks = {}, options.get("chunks", Chunks())
    unsized = isinstance(chunks, Chunks) and chunks.samples_per_chunk is None
    if unsized and (counts := chunk_sizes(dataset)) is not None:
        found["chunks"] = dataclasses.replace(chunks, samples_per_chunk=counts)
    if is_concatenation(dataset) and options.get("sources") is None:
        sources, weights = np.diff(dataset.cumulative_sizes, prepend=0), options.get("weights")
        if options.get("one_source_per_batch") or np.asarray(weights).shape == sources.shape:
            found["sources"] = sources
    return found


def _on_nodes(options: dict[str, Any]) -> dict[str, Any]:
    """Return options that make a graph's size its nodes, unless they name another."""
    cap = options.get("max_total")
    if isinstance(cap, numbers.Real):
        return {"max_total": {"nodes": cap}}
    return {"cost": "nodes"} if cap is None and options.get("cost") is None else {}


def _on_atoms(options: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    """Return options that put a plain cap on atoms, and balance on the pairs, where the work is."""
    cap, cost = options.get("max_total"), options.get("cost")
    caps = {"max_total": {"atoms": cap}} if isinstance(cap, numbers.Real) else {}
    return caps | {"cost": usual_cost(sizes, options.get("padded_per")) if cost is None else cost}
