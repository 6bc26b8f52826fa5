"""Compare the first collated batches with what the plan assumed of them.

A collate function may pad more than the plan allows for, so that batches exceed the cap. Loaders
show their batches to a `PaddingWatch`, which then warns and names the option that is missing.
"""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..planning import Options, ceil_div

_CHECKED_BATCHES = 16
_USUAL_MULTIPLES = (8, 16, 32, 64, 128, 256, 512)  # that collators round a width up to


class PaddingWatch:
    """Warns once if a collate function makes larger tensors than the cap allows for."""

    def __init__(self) -> None:
        self._left = _CHECKED_BATCHES  # the batches still to check

    def check(self, options: Options, sizes: Mapping[str, Sequence[int]], batch: Any) -> None:
        """Warn if this collated batch, whose samples have `sizes`, is larger than planned.

        Only the first few batches are checked, and none under options that shape a batch
        themselves.
        """
        caps = options.max_total or {}
        name = _padded_size_name(caps)
        if not self._left or name is None or name not in sizes:
            return
        if options.shapes or options.rows or options.padded_per or _is_packed(batch):
            return  # its shape is meant to be larger than its samples
        self._left -= 1
        count, longest = len(sizes[name]), max(sizes[name])
        padded = options.padded
        shape = _padded_shape(batch, count, longest, padded)
        if shape is None:
            return
        rows, width = shape
        if padded:
            assumed = count * _rounded_up(longest, options.pad_to_multiple_of)
        else:
            assumed = sum(sizes[name])
        exceeds_cap = rows * width > caps[name]
        is_rounded_up = width in _usual_widths(longest)
        # Short of the cap, a few special tokens do no harm. Rounding up may exceed it later.
        if rows * width > assumed and (exceeds_cap or is_rounded_up):
            self._left = 0  # so this is the only warning
            warnings.warn(
                f"A collated batch holds {rows:,} × {width:,} = {rows * width:,} values, but the "
                f"plan assumed {assumed:,}, under a cap of {caps[name]:,}. "
                f"{padding_advice(count, longest, rows, width, padded)} If that much fits in "
                "memory, pass spot_check=False.",
                stacklevel=3,
            )


def _padded_size_name(caps: Mapping[str, int]) -> str | None:
    """Return the capped size that a collator would pad, or None if we cannot tell which."""
    if "input_ids" in caps:
        return "input_ids"
    return next(iter(caps)) if len(caps) == 1 else None


def _is_packed(batch: Any) -> bool:
    """Return whether the samples lie end to end in one row, as for FlashAttention."""
    return isinstance(batch, Mapping) and "cu_seq_lens_q" in batch


def _padded_shape(batch: Any, count: int, longest: int, padded: bool) -> tuple[int, int] | None:
    """Return the rows and width of the tensor that has the samples side by side, if any does.

    The batch has `count` samples, of which the largest has the size `longest`. `padded` is
    the plan's option.
    """
    if isinstance(batch, Mapping) and "input_ids" in batch:
        # Multiple choice has an axis of choices between those of samples and tokens.
        shape = _shape(batch["input_ids"])
        is_rows = len(shape) > 1 and shape[0] >= count and math.prod(shape[1:]) >= longest
        return (math.prod(shape[:-1]), shape[-1]) if is_rows else None
    for shape in map(_shape, _parts(batch)):
        if shape[:1] != (count,):
            continue
        # Only the second axis may be a rounded-up width: a later one, such as one of features,
        # could have such a length by chance.
        if padded and shape[1:2] and shape[1] in _usual_widths(longest):
            return count, shape[1]
        # An axis of exactly the longest size may be chance too. Unless the plan is padded, a 2-D
        # tensor of only one or two samples is too little evidence.
        if longest in shape[1:] and (padded or len(shape) > 2 or count > 2):
            return count, longest
    return None


def _parts(batch: Any) -> Iterable[Any]:
    """Return the entries of a batch that is a dict, list or tuple, or else the batch alone."""
    if isinstance(batch, Mapping):
        return batch.values()
    return batch if isinstance(batch, (list, tuple)) else [batch]


def _shape(part: Any) -> tuple[int, ...]:
    """Return a tensor's or array's shape, and () for anything else."""
    return tuple(getattr(part, "shape", ()))


def _rounded_up(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple


def _usual_widths(length: int) -> list[int]:
    """Return the widths that a collator with one of the usual multiples would pad `length` to."""
    return [_rounded_up(length, multiple) for multiple in _USUAL_MULTIPLES]


def padding_advice(count: int, longest: int, rows: int, width: int, padded: bool) -> str:
    """Say how to plan for a collator that has made `rows` × `width` values of `count` samples.

    `longest` is the largest of their sizes, and `padded` says whether the plan has that option.
    """
    if rows > count:
        return (
            f"Each sample makes {rows / count:g} rows, so its size is that many times its longest "
            "row. Give such sizes, and plan with padded=True."
        )
    options = [] if padded else ["padded=True"]
    if width in _usual_widths(longest) and width > longest:
        # The largest that explains the width is safe for every smaller one.
        multiple = max(m for m in _USUAL_MULTIPLES if _rounded_up(longest, m) == width)
        options.append(f"pad_to_multiple_of={multiple}")
    elif width > longest:
        return (
            f"The longest size is {longest:,}: count in the sizes what the collator adds, and "
            "plan with padded=True."
        )
    return f"Plan with {' and '.join(options)}."
