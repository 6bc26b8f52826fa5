"""Which samples count as alike in length, where batches are padded."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..base import Ints, owners_of, pinned, stable_order
from ._bands import band_starts
from ._curve import curve_rank
from ._entries import lengths_of_entry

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
        problem = self._problem
        if problem.entries is not None:
            lengths = problem.padded_lengths
            means = lengths @ problem.samples.counts // len(problem.samples) + 1
            return lengths[0] if len(lengths) == 1 else curve_rank(lengths, means)
        rows = self._padded_rows
        if not (problem.options.padded and problem.has_several_lengths):
            return problem.size_rank
        return curve_rank(problem.lengths[rows], problem.means[rows])

    @functools.cached_property
    def bands(self) -> Bands | None:
        problem, options = self._problem, self._problem.options
        padded, budget = problem.padded_lengths, options.extra_padding
        if budget is None:
            spends = options.features.spends_padding_by_default or problem.entries is not None
            budget = pinned.EXTRA_PADDING if len(padded) == 1 and spends else 0
        if not budget:
            return None
        ascending, samples = stable_order(self.rank), int(problem.counts.sum())
        count = options.step_samples // options.step_batches or options.max_samples or samples
        batch = np.full(len(ascending), min(count, samples), np.int64)
        names = problem.samples.names
        amounts = problem.counts if problem.entries is None else problem.counts * problem.entries
        mean_entries = max(int(amounts.sum()) // samples, 1)
        of_sample = lengths_of_entry(problem.lengths, names, options) * mean_entries
        for name, cap in (options.max_total or {}).items():
            lengths = of_sample[names.index(name), ascending]
            batch = np.minimum(batch, min(cap, 1 << 62) // np.maximum(lengths, 1)).clip(1)
        over = problem.over[ascending]
        starts = band_starts(
            padded[:, ascending],
            problem.counts[ascending],
            amounts[ascending],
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
        if window := 1 if options.cuts_steps else options.steps_in_window:
            return min(pool, window * options.step_samples)
        return min(pool, pinned.WIDE_SAMPLES) if options.step_samples else pool
