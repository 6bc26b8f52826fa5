"""Tables of sizes under `padded_per`, where one size counts each sample's padded entries.

A batch's total of that size is its sum. Its total of any other is that sum × the largest. So all
sizes can be counted alike, if the counting size is taken to have the length 1 in each entry.
"""

import numpy as np

from ...support import PlanError
from ..base import Ints
from ._options import Options

_MOST = 2.0**61  # totals and their sums must fit into 64 bits


def entries_in(sizes: Ints, names: tuple[str, ...], options: Options) -> Ints | None:
    """Return the row of `sizes` that counts the entries, or None if each sample is one."""
    return sizes[names.index(options.padded_per)] if options.padded_per else None


def rounded_lengths(sizes: Ints, names: tuple[str, ...], options: Options) -> Ints:
    """Return the sizes rounded up to `pad_to_multiple_of`. Entries are never rounded."""
    multiple = options.pad_to_multiple_of
    if multiple == 1:
        return sizes
    lengths: Ints = -(-sizes // multiple) * multiple
    if options.padded_per:
        row = names.index(options.padded_per)
        lengths[row] = sizes[row]
    return lengths


def lengths_of_entry(lengths: Ints, names: tuple[str, ...], options: Options) -> Ints:
    """Return what one entry of each sample adds to each total, at the least."""
    if not options.padded_per:
        return lengths
    of_entry = lengths.copy()
    of_entry[names.index(options.padded_per)] = 1
    return of_entry


def totals_alone(lengths: Ints, names: tuple[str, ...], options: Options) -> Ints:
    """Return each total of a batch that holds only this sample."""
    entries = entries_in(lengths, names, options)
    return lengths if entries is None else lengths_of_entry(lengths, names, options) * entries


def padded_lengths(lengths: Ints, cost: Ints, names: tuple[str, ...], options: Options) -> Ints:
    """Return the rows in which a batch's samples should be alike, so that little is padding."""
    caps = options.max_total
    if not options.padded_per:
        return lengths[[row for row, name in enumerate(names) if not caps or name in caps]]
    capped = [name for name in names if name in (caps or ()) and name != options.padded_per]
    return lengths[[names.index(name) for name in capped]] if capped else cost[None]


def check_entries(lengths: Ints, names: tuple[str, ...], options: Options, samples: int) -> None:
    """Raise `PlanError` if padded totals could overflow."""
    if (entries := entries_in(lengths, names, options)) is None:
        return
    most, longest = int(entries.max()), int(lengths_of_entry(lengths, names, options).max())
    if float(np.float64(samples) * most * longest) >= _MOST:
        raise PlanError(
            f"{samples:,} samples of up to {most:,} {options.padded_per} with sizes up to "
            f"{longest:,} could exceed 2**61 in total. Use a coarser unit."
        )
