"""Turn what a sampler is given into the arguments of its `Plan`.

A sampler takes sizes, a dataset or files, and options both for reading those and for planning.
`plan_arguments` reads the sizes, and returns them with the options that `Plan` takes.
"""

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

# The names of the options for planning, for reading files, and for measuring a dataset.
_FOR_PLANS = set(inspect.signature(Plan).parameters) - {"sizes"}
_FOR_FILES = tuple(set(inspect.signature(read_sizes).parameters) - {"source", "measure"})
_FOR_DATASETS = ("column", "cache", "workers", "cutoff", "max_neighbors")
SAMPLER_OPTIONS = {*_FOR_PLANS, *_FOR_FILES, *_FOR_DATASETS}
SAMPLER_OPTIONS |= {"measure", "calibration", "rank", "process_group"}
"""The names of all options that a sampler takes."""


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
    data: Any, measure: Any, options: dict[str, Any], calibration: Calibration | None, ranks: int
) -> Arguments:
    """Turn a sampler's arguments into those of its plan, for a job of this many `ranks`.

    `data` is the sampler's first argument: sizes, a dataset or paths.
    """
    refuse_unknown_options(options, SAMPLER_OPTIONS)
    sizes, options, source = _with_sizes(data, measure, options)
    if calibration is not None:
        sizes, options = calibrated_arguments(calibration, sizes, options, ranks)
    elif source and isinstance(sizes, dict):
        # Sizes with a `source` were read or measured by us. If they have our names for graphs or
        # structures, we know which of them a cap that is a plain number is meant for.
        names = set(sizes)
        if names == {"nodes", "edges"}:
            options |= _options_for_graphs(options)
        elif "atoms" in names and names <= set(STRUCTURE_SIZES) and COUNTED_EDGES in source:
            options |= _options_for_structures(options, sizes)
    return Arguments(sizes, options, source)


def refuse_unknown_options(given: Iterable[str], known: Collection[str]) -> None:
    """Raise `PlanError` for an option that is not known, and name the nearest that is."""
    for name in given:
        if name not in known:
            (nearest,) = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0)
            raise PlanError(f"There is no option {name!r}. The nearest is {nearest!r}.")


def _with_sizes(data: Any, measure: Any, options: dict[str, Any]) -> Arguments:
    """Read the sizes of `data`, and return them with the options that are left for the plan.

    `data` may be files, ready sizes or a dataset, and each takes its own options for reading. For a
    dataset, the plan's options gain the `chunks` and `sources` that its layout shows.
    """
    if isinstance(data, DatasetSizes):
        return Arguments(data.sizes, options, data.dataset)
    reading, planning = {}, {}
    for name, value in options.items():
        if name not in _FOR_FILES + _FOR_DATASETS:
            planning[name] = value
        elif value is not None:
            reading[name] = value
    measure = measure_for_caps(
        measure, reading.get("cutoff"), planning.get("max_total"), planning.get("padded_per")
    )
    if _is_path(data) or (_is_list_of_paths(data) and not callable(measure)):
        _refuse_others(reading, _FOR_FILES, "files")
        sizes, source = described_sizes(data, measure=measure, **reading)
        return Arguments(sizes, planning, source)
    if measure is None and is_sizes(data) and "column" not in reading:
        _refuse_others(reading, (), "sizes that are given")
        return Arguments(data, planning, None)
    _refuse_others(reading, _FOR_DATASETS, "a dataset")
    try:
        sizes, source = described_sizes_of(data, measure, **reading)
    except NoSizes as error:
        # An error without a reason of its own is raised anew, with a `measure` to suggest.
        if error.reason:
            raise
        raise NoSizes(data, measure=_suitable_measure(data)) from None
    return Arguments(sizes, planning | _grouping(data, planning), source)


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _is_list_of_paths(value: Any) -> bool:
    """Return whether this is a list of paths, not of texts: its first entry matches a file."""
    if not isinstance(value, (list, tuple)) or not value or not _is_path(value[0]):
        return False
    return os.path.exists(value[0]) or any(glob.iglob(os.fspath(value[0])))


def _refuse_others(reading: dict[str, Any], allowed: tuple[str, ...], kind_of_data: str) -> None:
    """Raise `PlanError` for an option of reading that is not `allowed` for this kind of data."""
    for name in reading:
        if name not in allowed:
            raise PlanError(f"{name} does not apply to {kind_of_data}. Remove it.")


def _suitable_measure(dataset: Any) -> str | None:
    """Return a `measure` that suits the first sample, for an error to suggest, if there is one."""
    with contextlib.suppress(Exception), random_state_kept(dataset):
        return measure_for(dataset[0])
    return None


def _grouping(dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return `chunks` and `sources` from the dataset's files and parts, where options lack them.

    `chunks` says how many samples lie together in storage. `sources` gives the lengths of the parts
    of a concatenated dataset, and is set only if another option refers to those parts.
    """
    grouping = {}
    chunks = options.get("chunks", Chunks())
    if isinstance(chunks, Chunks) and chunks.samples_per_chunk is None:
        samples_per_chunk = chunk_sizes(dataset)
        if samples_per_chunk is not None:
            grouping["chunks"] = dataclasses.replace(chunks, samples_per_chunk=samples_per_chunk)
    if is_concatenation(dataset) and options.get("sources") is None:
        part_lengths = np.diff(dataset.cumulative_sizes, prepend=0)
        weights = options.get("weights")
        # The weights refer to the parts if there is one for each part.
        if options.get("one_source_per_batch") or np.asarray(weights).shape == part_lengths.shape:
            grouping["sources"] = part_lengths
    return grouping


def _options_for_graphs(options: dict[str, Any]) -> dict[str, Any]:
    """Return options that make a graph's size its nodes, unless the user's name another size."""
    cap = options.get("max_total")
    if isinstance(cap, numbers.Real):
        return {"max_total": {"nodes": cap}}
    if cap is None and options.get("cost") is None:
        return {"cost": "nodes"}
    return {}


def _options_for_structures(options: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    """Return the options to change for atomic structures.

    Structures are molecules or crystals. A cap that is a plain number is put on their atoms. Unless
    the user gave a cost, ranks are balanced on the pairs of atoms, where the work is.
    """
    changes: dict[str, Any] = {}
    cap = options.get("max_total")
    if isinstance(cap, numbers.Real):
        changes["max_total"] = {"atoms": cap}
    if options.get("cost") is None:
        changes["cost"] = usual_cost(sizes, options.get("padded_per"))
    return changes
