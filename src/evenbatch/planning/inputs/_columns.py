"""Check what users give as sizes, and name the first bad entry."""

import mmap
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...support import PlanError, mapping_of, verify
from ..base import BLOCK, MAPPED, Ints, narrow
from ._options import MAX_DRAWS, MAX_SIZE, PLAIN


def names_of(sizes: Any) -> tuple[str, ...]:
    """Return the names of the sizes, sorted, so that the order of a mapping never matters."""
    if not isinstance(sizes, Mapping):
        return (PLAIN,)
    if not sizes:
        raise PlanError("sizes is an empty mapping. Give at least one array, one size a sample.")
    for name in sizes:
        if not isinstance(name, str) or name == "samples":
            raise PlanError(
                f"{name!r} cannot name a size: use text other than 'samples', which is a unit."
            )
    return tuple(sorted(sizes))


def as_columns(sizes: Any, label: str = "sizes") -> dict[str, Ints]:
    """Check the sizes, and return them by name as equally long arrays of a narrow type."""
    if not isinstance(sizes, Mapping):
        return {PLAIN: as_column(sizes, label)}
    columns = {name: as_column(sizes[name], f"{label}[{name!r}]") for name in names_of(sizes)}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column):,}" for name, column in columns.items())
        raise PlanError(f"The sizes differ in length: {lengths}. Give one entry a sample in each.")
    return columns


def as_column(values: Any, label: str) -> Ints:
    """Check one array of sizes, and return it as the first of uint16, uint32 and int64 to fit.

    It is a private copy, unless they are very many and mapped read-only from a file.
    """
    array = as_numbers(values, label)
    verify(array)
    copies = not is_mapped(array)
    column: Ints = np.empty(len(array), np.uint16) if copies else array
    for start in range(0, len(array), BLOCK):
        block = array[start : start + BLOCK]
        top = _upper_bound(block)
        if top is None:
            _refuse_first(block, start, label)
        elif copies:
            if top >> (8 * column.itemsize):
                column = column.astype(narrow(top))
            column[start : start + BLOCK] = block
    return column


def is_mapped(array: Ints) -> bool:
    """Return whether this large array lies in a file, where kernels can read it without a copy."""
    usable = (
        array.dtype.isnative and np.can_cast(array.dtype, np.int64) and array.flags.c_contiguous
    )
    return (
        isinstance(mapping_of(array), mmap.mmap)
        and usable
        and not array.flags.writeable
        and len(array) >= MAPPED
    )


def as_numbers(values: Any, label: str) -> Ints:
    """Return `values` as a flat array of real numbers. An error calls them `label`."""
    if isinstance(values, range) and len(values) > MAX_DRAWS:
        raise PlanError(
            f"{label} has {len(values):,} entries, and the limit is {MAX_DRAWS:,}. Give one size a "
            "sample."
        )
    if hasattr(values, "detach"):  # a torch tensor, on any device
        values = values.detach().cpu()
    ma = sys.modules.get("numpy.ma")  # importing it takes as long as planning a million samples
    if ma and isinstance(values, ma.MaskedArray) and ma.getmaskarray(values).any():
        first = np.flatnonzero(ma.getmaskarray(values))[0]
        raise PlanError(f"{label}[{first}] is masked. Give every sample a number.")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):  # ragged
        array = np.fromiter(values, object)
    if array.ndim != 1:
        got = f"shape {array.shape}" if array.ndim else f"a {type(values).__name__}"
        message = f"{label} must be a flat array or list, one number a sample; got {got}."
        if not array.ndim and hasattr(values, "__iter__") and not hasattr(values, "__len__"):
            message += " For a stream of samples, use evenbatch.Stream."
        raise PlanError(message)
    if array.dtype.kind in "iuf":
        return array
    # NumPy turns [1, "a"] into two strings, so look for the culprit in what was given.
    for index, entry in enumerate(values):
        if isinstance(entry, bool) or not isinstance(entry, numbers.Real):
            raise PlanError(f"{label}[{index}] is {entry!r:.60}, not a number. Convert it first.")
    return array.astype(np.float64)


def _upper_bound(block: Ints) -> int | None:
    """Return a number with as many bits as the largest entry, or None if one is no valid size."""
    if block.dtype.kind == "f":
        valid = block.min() >= 0 and float(block.max()) < MAX_SIZE
        return int(block.max()) if valid and (block == np.floor(block)).all() else None
    bits = int(np.bitwise_or.reduce(block))  # shows both sign and width in one pass
    return bits if 0 <= bits < MAX_SIZE else None


def _refuse_first(block: Ints, start: int, label: str) -> None:
    """Raise `PlanError` for the first invalid size in a block that begins at index `start`."""
    for index, value in enumerate(block.tolist(), start):
        entry = f"{label}[{index}] is {value}"
        if not 0 <= value < float("inf"):
            raise PlanError(f"{entry}, but sizes must be finite and not negative. Correct it.")
        if value >= MAX_SIZE:
            raise PlanError(f"{entry}, but sizes must be below 2**40. Use a coarser unit.")
        if value != int(value):
            raise PlanError(
                f"{entry}, but sizes must be whole numbers. Scale them and the cap to a finer "
                "unit, such as np.ceil(seconds * 100) for 10 ms frames."
            )
