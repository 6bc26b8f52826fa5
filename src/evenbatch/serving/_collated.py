"""Compare the first collated batches with what the plan assumed of them."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..planning import Options, ceil_div

_BATCHES = 16  # that are looked at
_MULTIPLES = (8, 16, 32, 64, 128, 256, 512)


class PaddingWatch:
    """Warns once if a collate function makes larger tensors than the cap allows for."""

    def __init__(self) -> None:
        self._left = _BATCHES

    def check(self, options: Options, sizes: Mapping[str, Sequence[int]], batch: Any) -> None:
        """Look at one batch, whose samples have these sizes."""
        caps = options.max_total or {}
        name = "input_ids" if "input_ids" in caps else next(iter(caps), "")
        if not self._left or name not in sizes or (len(caps) > 1 and name != "input_ids"):
            return
        if options.shapes or options.rows or options.padded_per or _is_packed(batch):
            return  # its shape is meant to be larger than its samples
        self._left -= 1
        count, longest, padded = len(sizes[name]), max(sizes[name]), options.padded
        if not (shape := _padded_shape(batch, count, longest, padded)):
            return
        rows, width = shape
        multiple = options.pad_to_multiple_of
        assumed = count * ceil_div(longest, multiple) * multiple if padded else sum(sizes[name])
        # Short of the cap, a few special tokens do no harm.
        if rows * width > assumed and (rows * width > caps[name] or width in _rounded(longest)):
            self._left = 0
            warnings.warn(
                f"A collated batch holds {rows:,} × {width:,} = {rows * width:,} values, but the "
                f"plan assumed {assumed:,}, under a cap of {caps[name]:,}. "
                f"{padding_advice(count, longest, rows, width, padded)} If that much fits in "
                "memory, pass spot_check=False.",
                stacklevel=3,
            )


def _is_packed(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "cu_seq_lens_q" in batch


def _padded_shape(batch: Any, count: int, longest: int, padded: bool) -> tuple[int, int] | None:
    """The rows and width of the tensor that holds the samples side by side, if there is one."""
    if isinstance(batch, Mapping) and "input_ids" in batch:
        # Multiple choice has an axis of choices between those of samples and tokens.
        shape = _shape(batch["input_ids"])
        is_rows = len(shape) > 1 and shape[0] >= count and math.prod(shape[1:]) >= longest
        return (math.prod(shape[:-1]), shape[-1]) if is_rows else None
    for shape in map(_shape, _parts(batch)):
        if shape[:1] != (count,):
            continue
        # Another axis, such as one of features, could have any length by chance.
        if padded and shape[1:2] and shape[1] in _rounded(longest):
            return count, shape[1]
        if longest in shape[1:] and (padded or len(shape) > 2 or count > 2):
            return count, longest
    return None


def _parts(batch: Any) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return batch.values()
    return batch if isinstance(batch, (list, tuple)) else [batch]


def _shape(part: Any) -> tuple[int, ...]:
    return tuple(getattr(part, "shape", ()))


def _rounded(length: int) -> list[int]:
    return [-(-length // multiple) * multiple for multiple in _MULTIPLES]


def padding_advice(count: int, longest: int, rows: int, width: int, padded: bool) -> str:
    """Say how to plan for a collator that has made `rows` × `width` values of `count` samples."""
    if rows > count:
        return (
            f"Each sample makes {rows / count:g} rows, so its size is that many times its longest "
            "row. Give such sizes, and plan with padded=True."
        )
    options = [] if padded else ["padded=True"]
    if width in _rounded(longest) and width > longest:
        # The largest that explains the width is safe for every smaller one.
        multiple = max(
            m for m, up in zip(_MULTIPLES, _rounded(longest), strict=True) if up == width
        )
        options.append(f"pad_to_multiple_of={multiple}")
    elif width > longest:
        return (
            f"The longest size is {longest:,}: count in the sizes what the collator adds, and "
            "plan with padded=True."
        )
    return f"Plan with {' and '.join(options)}."
