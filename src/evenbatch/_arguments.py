"""From what a sampler is given to the arguments of its `Plan`."""

import dataclasses
import numbers
import os
from typing import Any

import numpy as np

from ._errors import PlanError
from .calibration._result import Calibration
from .planning._grouping import Chunks
from .sizes._dataset import sizes_of
from .sizes._protocols import chunk_sizes, is_concatenation, is_sizes
from .sizes._read import joined, scanned


def plan_arguments(
    given: Any, measure: Any, options: dict[str, Any], calibration: Calibration | None
) -> tuple[Any, dict[str, Any]]:
    """The sizes, and the options with what they leave to the dataset or calibration filled in."""
    sizes: Any
    if isinstance(given, (str, os.PathLike)):
        sizes = joined(scanned(given).pieces)
    elif measure is None and is_sizes(given):
        sizes = given
    else:
        sizes, options = sizes_of(given, measure), options | _grouping(given, options)
        if calibration is None and isinstance(sizes, dict) and set(sizes) == {"nodes", "edges"}:
            options |= _on_nodes(options)
    if calibration is None:
        return sizes, options
    if not isinstance(calibration, Calibration):
        raise PlanError("calibration must be what calibrate() or Calibration.load(path) returns.")
    return calibration._arguments(sizes, options)


def _grouping(dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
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
    """A graph's size is its nodes, unless the options name something else."""
    cap = options.get("max_total")
    if isinstance(cap, numbers.Real):
        return {"max_total": {"nodes": cap}}
    return {"cost": "nodes"} if cap is None and options.get("cost") is None else {}
