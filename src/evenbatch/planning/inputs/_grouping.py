"""How samples are grouped beyond their sizes: into chunks, weighted sources and labelled groups."""

import dataclasses
import enum
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...support import PlanError
from ..base import Ints, arange, in_blocks, narrow
from ._checks import truth, whole
from ._columns import as_column
from ._conflicts import CHUNKS_OFF
from ._cost import quantised
from ._options import Options
from ._sorting import encoded, ranks_of

_MAX_WORKERS = 1 << 12


@dataclasses.dataclass(frozen=True, eq=False)
class Chunks:
    """Samples lie in consecutive files, and a loader worker holds only so many at a time.

    Args:
        samples_per_chunk: one count for each file, or one for all but the last. A sampler
            takes None from its dataset's `chunk_sizes`.
        in_memory: the files that each worker's cache holds.
        loader_workers: the DataLoader's `num_workers`.
        short_batches: under a padded count, the longest samples in memory may form a short batch.
            That takes about one more batch for each pool of files, and pads much less.
    """

    samples_per_chunk: int | Sequence[int] | Ints | None = None
    in_memory: int = 1
    loader_workers: int = 0
    short_batches: bool = False

    def __post_init__(self) -> None:
        whole("in_memory", self.in_memory, 1)
        whole("loader_workers", self.loader_workers, 0, _MAX_WORKERS)
        truth("short_batches", self.short_batches)


class Grouping(NamedTuple):
    """What the user said of the samples beside their sizes.

    Attributes:
        chunks, sources: the number of samples in each.
        weights: of each source, or else of each sample.
        groups: each sample's label, as its number among the sorted labels.
    """

    chunks: Ints | None = None
    sources: Ints | None = None
    weights: Ints | None = None
    groups: Ints | None = None

    def digest(self) -> str:
        """Return a digest of all four arrays, for a plan's fingerprint."""
        digest = hashlib.sha256()
        arrays = [self.chunks, self.sources, self.weights]
        if self.groups is not None:  # so that digests from before that option still hold
            arrays.append(self.groups)
        for array in arrays:
            digest.update(b"/" if array is None else b"%d/" % len(array))
            digest.update(b"" if array is None else np.ascontiguousarray(array, "<i8").data)
        return digest.hexdigest()[:32]

    def subset(self, ascending: Ints) -> "Grouping":
        """Return the grouping of these samples. Only the chunks carry over."""
        if self.chunks is None:
            return Grouping()
        return Grouping(np.diff(np.searchsorted(ascending, np.cumsum(self.chunks)), prepend=0))


def check_grouping(
    samples: int, options: Options, chunks: Chunks | None, sources: Any, weights: Any, groups: Any
) -> Grouping:
    """Check `chunks`, `sources`, `weights` and `groups`, and return them as integer arrays."""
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
    if groups is not None:
        if chunks is not None:
            raise PlanError(
                "groups does not go with chunks: each group would read every file again. "
                f"{CHUNKS_OFF}, or remove groups."
            )
        groups = _numbered(groups, samples)
    return Grouping(counts, sources, weights, groups)


def _numbered(labels: Any, samples: int) -> Ints:
    """Return each sample's label as its number among the sorted labels."""
    if isinstance(labels, range) and len(labels) != samples:  # which may be too long to convert
        raise PlanError(
            f"groups needs a label for each of the {samples:,} samples; got {len(labels):,} "
            "entries."
        )
    labels = labels.detach().cpu() if hasattr(labels, "detach") else labels
    array = np.fromiter(labels, object) if _is_mixed(labels) else np.asarray(labels)
    if array.ndim == 0 or len(array) != samples:
        got = f"{len(array):,} entries" if array.ndim else f"a {type(labels).__name__}"
        raise PlanError(f"groups needs a label for each of the {samples:,} samples; got {got}.")
    if array.dtype.kind == "f" and np.isnan(array).any():
        first = int(np.argwhere(np.isnan(array))[0, 0])
        raise PlanError(f"groups[{first}] is nan. Give every sample a label.")
    if array.dtype.kind == "O":
        array = np.array([_label_text(label, index) for index, label in enumerate(array)])
    if array.ndim == 1 and array.dtype.kind in "iub" and 0 <= array.min() <= array.max() < 1 << 16:
        codes, present, _, _ = encoded(array.astype(np.uint16))  # quicker than sorting
        number = ranks_of(present)
        return in_blocks(samples, len(present) - 1, lambda at: number.take(codes[at]))
    distinct, numbers = np.unique(array, return_inverse=True, axis=0 if array.ndim > 1 else None)
    result: Ints = numbers.ravel().astype(narrow(len(distinct)))
    return result


def _is_mixed(labels: Any) -> bool:
    """Return whether a list's labels differ in type or are tuples, so must stay objects.

    NumPy would turn 1 and "1" into one text, and fail on tuples that differ in length.
    """
    kinds = set(map(type, labels)) if isinstance(labels, (list, tuple)) else set()
    return len(kinds) > 1 or bool(kinds & {tuple, list})


def _label_text(label: Any, index: int) -> str:
    """Return a text that is the same on every rank for equal labels."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, (tuple, list, np.ndarray)):
        return repr([_label_text(part, index) for part in label])
    if not isinstance(label, (str, bytes, int, float, enum.Enum)) or label != label:
        raise PlanError(
            f"groups[{index}] is {label!r:.60}. A label is a number, a text or a tuple of those."
        )
    return repr(int(label) if isinstance(label, float) and label.is_integer() else label)


def _counts(name: str, given: Any, samples: int) -> Ints:
    """Return the samples in each chunk or source, after checking that they add up."""
    counts = as_column(given, name).astype(np.int64)
    if counts.sum() != samples:
        raise PlanError(
            f"{name} adds up to {counts.sum():,}, but there are {samples:,} samples. "
            "Give the number of samples in each, in the dataset's order."
        )
    return counts
