"""`pad_sequences` and `pad_arrays`: pad tensors or NumPy arrays to a plan's fixed shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..support import PlanError, is_tensor

IGNORED = -100  # the label that losses skip


def pad_sequences(batch: Any, shape: Any, value: float = 0) -> tuple[Any, Any]:
    """Pad a batch to `shape`, which is `(rows, width)`. Return it with a mask of its real entries.

    >>> padded, mask = pad_sequences([[5, 6], [7]], (3, 2))
    >>> padded.tolist(), mask.sum().item()
    ([[5, 6], [7, 0], [0, 0]], 3)

    Args:
        batch: sequences, as tensors, arrays or lists whose first axis is the length. Or a collated
            dict with `input_ids`, as for transformers: its `labels` are padded with -100, and an
            empty row attends to its first position, so that no softmax is over nothing.
        shape: from `info.shape` or `plan.shape_of`.
        value: what sequences, or `input_ids`, are padded with.
    """
    if not isinstance(shape, (tuple, list)) or len(shape) != 2:
        raise PlanError(f"shape must be (rows, width), not {shape!r}. Plan with padded and shapes.")
    if isinstance(batch, Mapping):
        return _pad_collated(batch, tuple(shape), value)
    rows = [row if is_tensor(row) else np.asarray(row) for row in batch]
    _check_fits((len(rows), max(map(len, rows))), shape, "The sequences")
    longest = max(rows, key=len)  # it gives the dtype, since an empty list's would be float
    padded = _full(longest, (*shape, *longest.shape[1:]), value)
    mask = falses(longest, shape)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
        mask[number, : len(row)] = True
    return padded, mask


def pad_arrays(
    arrays: Mapping[str, Mapping[str, Any]],
    shape: Any,
    *,
    points_to: Mapping[str, str] | None = None,
    values: Mapping[str, float] | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Pad each array to its size in `shape`. Return the arrays by name, and a mask for each size.

    >>> arrays = {"atoms": {"graph": np.array([0, 0, 1])}, "samples": {"energy": np.ones(2)}}
    >>> shape = {"atoms": 5, "samples": 3}
    >>> padded, masks = pad_arrays(arrays, shape, points_to={"graph": "samples"})
    >>> padded["graph"].tolist(), masks["samples"].tolist()
    ([0, 0, 1, 2, 2], [True, True, False])

    Args:
        arrays: for each size of the shape, the collated arrays that have an entry for each unit.
        shape: from `info.shape` or `plan.shape_of`.
        points_to: for each array of indices, the size that it indexes. Its padding points to that
            size's last entry, which is padding too.
        values: what other arrays are padded with, if not 0. Give edge vectors another value, since
            the length of a zero vector has no gradient.
    """
    points_to = points_to or {}
    padded, masks = {}, {}
    lengths = {size: {len(array) for array in of_size.values()} for size, of_size in arrays.items()}
    check_names([*arrays, *points_to.values()], shape, "The shape has no size")
    names = {name for of_size in arrays.values() for name in of_size}
    check_names([*points_to, *(values or ())], names, "There is no array")
    for size, of_size in arrays.items():
        if len(lengths[size]) != 1:
            raise PlanError(f"The arrays of {size!r} must have one length, not {lengths[size]}.")
        (count,) = lengths[size]
        _check_fits((count,), (shape[size],), f"The {size}")
        for name, unpadded in of_size.items():
            array = unpadded if is_tensor(unpadded) else np.asarray(unpadded)
            value = (values or {}).get(name, 0)
            if target := points_to.get(name):
                value = shape[target] - 1
                is_target_full = shape[target] in lengths.get(target, ())
                if count < shape[size] and is_target_full:
                    raise PlanError(
                        f"{name!r} has no padding entry of {target!r} to point to. Name the nodes' "
                        "size 'atoms' or 'nodes', so that the plan leaves room."
                    )
            padded[name] = _extended(array, (shape[size],), value)
        masks[size] = falses(array, (shape[size],))
        masks[size][:count] = True
    return padded, masks


def _pad_collated(
    batch: Mapping[str, Any], shape: tuple[int, ...], value: float
) -> tuple[Any, Any]:
    """Pad a dict of a transformers collator to `shape`. Return it with a mask of real tokens."""
    if "input_ids" not in batch:
        raise PlanError(f"A collated batch needs input_ids, and this has {list(batch)}.")
    ids = batch["input_ids"]
    _check_fits(tuple(ids.shape), shape, "The input_ids")
    padded = {"attention_mask": _full(ids, tuple(ids.shape), 1), **batch}
    for name, part in padded.items():
        if getattr(part, "ndim", 0) and len(part) == len(ids):
            by_token = tuple(part.shape[:2]) == tuple(ids.shape)
            fill: float = 0
            if name.endswith("labels"):
                fill = IGNORED
            elif name == "input_ids":
                fill = value
            padded[name] = _extended(part, shape if by_token else shape[:1], fill)
    mask = padded["attention_mask"] != 0
    padded["attention_mask"][len(ids) :, 0] = 1  # or an empty row's softmax is over nothing
    return padded, mask


def _extended(array: Any, leading: tuple[int, ...], value: float) -> Any:
    """Return a copy of `array`, with its first axes padded by `value` to the lengths `leading`."""
    result = _full(array, (*leading, *array.shape[len(leading) :]), value)
    result[tuple(map(slice, array.shape))] = array
    return result


def _full(like: Any, shape: tuple[int, ...], value: float) -> Any:
    """Return an array full of `value`, of the same library, dtype and device as `like`."""
    return like.new_full(shape, value) if is_tensor(like) else np.full(shape, value, like.dtype)


def falses(like: Any, shape: Any) -> Any:
    """Return a mask that is false everywhere, of the same library and device as `like`."""
    return like.new_zeros(tuple(shape)).bool() if is_tensor(like) else np.zeros(shape, np.bool_)


def _check_fits(lengths: tuple[int, ...], shape: Any, what: str) -> None:
    """Raise `PlanError` if any of the `lengths` exceeds that axis of `shape`."""
    if any(length > room for length, room in zip(lengths, shape, strict=False)):
        raise PlanError(
            f"{what} take {lengths}, more than the shape's {tuple(shape)}. Plan with their true "
            "sizes, and let the collate function pad to the longest at most."
        )


def check_names(names: Sequence[str], known: Any, problem: str) -> None:
    """Raise `PlanError` for the first name that is not `known`. `problem` begins the message."""
    for name in names:
        if name not in known:
            raise PlanError(f"{problem} {name!r}. Name one of {sorted(known)}.")
