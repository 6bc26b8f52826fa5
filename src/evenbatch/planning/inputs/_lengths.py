"""Which samples count as alike in length, where batches are padded."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..base import Ints, owners_of, pinned, stable_order
from ._bands import band_starts
from ._curve import curve_rank

if TYPE_CHECKING:
    from ._problem import Problem


class Bands(NamedTuple):
    """The classes in order, where bands start among those, and each class's band."""

    ascending: Ints
    starts: Ints
    band: Ints


class LengthOrder:
    """The order of a problem's classes (see `_curve`), and its bands (see `_bands`)."""

    def __init__(self, problem: "Problem") -> None:
        self._problem = problem

    @functools.cached_property
    def rank(self) -> Ints:
        problem, rows = self._problem, self._padded_rows
        if not (problem.options.padded and problem.has_several_lengths):
            return problem.size_rank
        return curve_rank(problem.lengths[rows], problem.means[rows])

    @functools.cached_property
    def bands(self) -> Bands | None:
        problem, options, rows = self._problem, self._problem.options, self._padded_rows
        budget = options.extra_padding
        if budget is None:
            budget = pinned.EXTRA_PADDING if len(rows) == 1 and options.algorithm > 1 else 0
        if not budget:
            return None
        ascending, samples = stable_order(self.rank), int(problem.counts.sum())
        count = options.step_samples // options.step_batches or options.max_samples or samples
        batch = np.full(len(ascending), min(count, samples), np.int64)
        for name, cap in (options.max_total or {}).items():
            lengths = problem.lengths[problem.samples.names.index(name), ascending]
            batch = np.minimum(batch, min(cap, 1 << 62) // np.maximum(lengths, 1)).clip(1)
        over = problem.over[ascending]
        starts = band_starts(
            problem.lengths[rows][:, ascending],
            problem.counts[ascending],
            batch,
            over | np.roll(over, 1),
            budget,
            self._pool / samples,
        )
        if starts is None:
            return None
        band = np.empty_like(ascending)
        band[ascending] = owners_of(np.diff(starts, append=len(band)))
        return Bands(ascending, starts, band)

    @property
    def _padded_rows(self) -> list[int]:
        """The sizes whose padding counts: the capped ones, or all."""
        names, caps = self._problem.samples.names, self._problem.options.max_total
        return [row for row, name in enumerate(names) if not caps or name in caps]

    @property
    def _pool(self) -> int:
        """About how many samples are sorted by length together."""
        options, chunks = self._problem.options, self._problem.grouping.chunks
        pool = int(self._problem.counts.sum())
        if chunks is not None:
            pool = min(pool, int(chunks.max()) * (options.in_memory or 1))
        if window := 1 if options.cuts_steps else options.window:
            return min(pool, window * options.step_samples)
        return min(pool, pinned.WIDE_SAMPLES) if options.step_samples else pool
