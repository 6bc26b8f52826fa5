"""How samples are grouped beyond their sizes: into chunks on disk, and into weighted sources."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...support import PlanError
from ..base import Ints, arange
from ._checks import whole
from ._columns import as_column
from ._cost import quantised
from ._options import Options

_MAX_WORKERS = 1 << 12


@dataclasses.dataclass(frozen=True, eq=False)
class Chunks:
    """Samples lie in consecutive files, and a loader worker holds only so many at a time.

    Args:
        samples_per_chunk: one count for each file, or one for all but the last. A sampler
            takes None from its dataset's `chunk_sizes`.
        in_memory: the files that each worker's cache holds.
        loader_workers: the DataLoader's `num_workers`.
    """

    samples_per_chunk: int | Sequence[int] | Ints | None = None
    in_memory: int = 1
    loader_workers: int = 0

    def __post_init__(self) -> None:
        whole("in_memory", self.in_memory, 1)
        whole("loader_workers", self.loader_workers, 0, _MAX_WORKERS)


class Grouping(NamedTuple):
    """The samples in each chunk and each source, and the weight of each source or sample."""

    chunks: Ints | None = None
    sources: Ints | None = None
    weights: Ints | None = None

    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in self:
            digest.update(b"/" if array is None else b"%d/" % len(array))
            digest.update(b"" if array is None else np.ascontiguousarray(array, "<i8").data)
        return digest.hexdigest()[:32]

    def subset(self, ascending: Ints) -> "Grouping":
        if self.chunks is None:
            return Grouping()
        return Grouping(np.diff(np.searchsorted(ascending, np.cumsum(self.chunks)), prepend=0))


def check_grouping(
    samples: int, options: Options, chunks: Chunks | None, sources: Any, weights: Any
) -> Grouping:
    counts = None
    if chunks is not None:
        given = chunks.samples_per_chunk
        if given is None:
            raise PlanError("Chunks needs samples_per_chunk, or a dataset that has chunk_sizes.")
        if np.ndim(given) == 0:
            each = min(whole("samples_per_chunk", given, 1), samples)
            given = np.diff(arange(0, samples, each), append=samples)
        counts = _counts("samples_per_chunk", given, samples)
    if sources is not None:
        sources = _counts("sources", sources, samples)
        if weights is None and options.num_samples is None and not options.one_source_per_batch:
            raise PlanError("sources needs weights, num_samples or one_source_per_batch. Add one.")
    elif options.one_source_per_batch:
        raise PlanError("one_source_per_batch needs sources: the number of samples in each.")
    if weights is not None:
        expected = samples if sources is None else len(sources)
        if np.ndim(weights) == 1 and len(weights) != expected:
            raise PlanError(
                f"weights has {len(weights):,} entries. Give one for each of the {samples:,} "
                "samples, or give sources (the number of samples in each) and one for each source."
            )
        weights = quantised(weights, "weights", expected, expected)
        if not weights.any():
            raise PlanError("Every weight is 0, so nothing can be drawn. Raise one.")
    return Grouping(counts, sources, weights)


def _counts(name: str, given: Any, samples: int) -> Ints:
    counts = as_column(given, name).astype(np.int64)
    if counts.sum() != samples:
        raise PlanError(
            f"{name} adds up to {counts.sum():,}, but there are {samples:,} samples. "
            "Give the number of samples in each, in the dataset's order."
        )
    return counts
