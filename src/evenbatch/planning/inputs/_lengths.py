"""Which samples count as alike in length, where batches are padded."""

import functools
from typing import NamedTuple

import numpy as np

from ..base import Ints, owners_of, pinned, stable_order
from ._bands import band_starts
from ._curve import curve_rank
from ._entries import lengths_of_entry
from ._tables import ClassTables


class Bands(NamedTuple):
    """The classes in order, where bands start among those, and each class's band."""

    ascending: Ints
    starts: Ints
    band: Ints


class LengthOrder:
    """The order of the classes (see `_curve`), and its bands (see `_bands`)."""

    def __init__(self, tables: ClassTables) -> None:
        self._tables = tables

    @functools.cached_property
    def rank(self) -> Ints:
        """A number for each class, by which classes of like lengths sort next to each other."""
        tables = self._tables
        if tables.entries is not None:
            lengths = tables.padded_lengths
            means = lengths @ tables.samples.counts // len(tables.samples) + 1
            return lengths[0] if len(lengths) == 1 else curve_rank(lengths, means)
        rows = self._padded_rows
        if not (tables.options.padded and tables.has_several_lengths):
            return tables.size_rank
        return curve_rank(tables.lengths[rows], tables.means[rows])

    @functools.cached_property
    def bands(self) -> Bands | None:
        """The bands that `extra_padding` pays for, or None if there are none."""
        tables, options = self._tables, self._tables.options
        padded, budget = tables.padded_lengths, options.extra_padding
        if budget is None:
            spends = options.features.spends_padding_by_default or tables.entries is not None
            budget = pinned.EXTRA_PADDING if len(padded) == 1 and spends else 0
        if not budget:
            return None
        ascending = stable_order(self.rank)
        samples = int(tables.counts.sum())
        entries = tables.counts if tables.entries is None else tables.counts * tables.entries
        mean_entries = max(int(entries.sum()) // samples, 1)
        over = tables.over[ascending]
        starts = band_starts(
            padded[:, ascending],
            tables.counts[ascending],
            entries[ascending],
            self._samples_in_batch(mean_entries)[ascending],
            over | np.roll(over, 1),  # an oversize class shares no band
            budget,
            self._pool / samples,
        )
        if starts is None:
            return None
        band = np.empty_like(ascending)
        band[ascending] = owners_of(np.diff(starts, append=len(band)))
        return Bands(ascending, starts, band)

    def _samples_in_batch(self, mean_entries: int) -> Ints:
        """Return, for each class, about how many samples a batch of only that class holds."""
        tables, options = self._tables, self._tables.options
        names = tables.samples.names
        samples = int(tables.counts.sum())
        count = options.step_samples // options.step_batches or options.max_samples or samples
        fitting = np.full(len(tables.counts), min(count, samples), np.int64)
        sample_lengths = lengths_of_entry(tables.lengths, names, options) * mean_entries
        for name, cap in (options.max_total or {}).items():
            lengths = sample_lengths[names.index(name)]
            fitting = np.minimum(fitting, min(cap, 1 << 62) // np.maximum(lengths, 1)).clip(1)
        return fitting

    @property
    def _padded_rows(self) -> list[int]:
        """The sizes whose padding counts: the capped ones, or all."""
        names, caps = self._tables.samples.names, self._tables.options.max_total
        return [row for row, name in enumerate(names) if not caps or name in caps]

    @property
    def _pool(self) -> int:
        """About how many samples are sorted by length together."""
        options, chunks = self._tables.options, self._tables.grouping.chunks
        pool = int(self._tables.counts.sum())
        if chunks is not None:
            pool = min(pool, int(chunks.max()) * (options.in_memory or 1))
        window = 1 if options.cuts_steps else options.steps_in_window
        if window:
            return min(pool, window * options.step_samples)
        return min(pool, pinned.WIDE_SAMPLES) if options.step_samples else pool
