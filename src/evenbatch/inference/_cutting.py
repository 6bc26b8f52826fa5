"""Cut a batch's outputs into one for each sample, for `predict` and `Predictions`.

A **way** says what an output has an entry for: each sample, or each unit of a size (each atom, each
token). A tuple may also be several outputs. One batch may fit several ways by chance. So a `Cutter`
first sees all the batches that there are, and then cuts each output in a way that fitted them all.

Throughout, `by` is the user's statement of the way, as in `Predictions.add`, or None.

An output's **place** is the keys that lead to it in nested dicts and tuples. Besides a size's name,
a way is `_SAMPLES` (one entry for each sample), `_MASKED` (the same, less the padding that a mask
marks) or `_FIELDS` (the entries are separate outputs, each to be cut in turn).
"""

import copy
import dataclasses
import itertools
import sys
import types
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..support import PlanError, attributes_of, is_a, is_tensor

# A way is the name of a size, or one of these three.
_SAMPLES = "samples"
_MASKED = "by sample, less its padding"
_FIELDS = "a tuple of outputs"
# The keys that lead to one output inside nested dicts and tuples, such as ("heads", 0).
Place = tuple[Any, ...]


class BatchOutputs(NamedTuple):
    """What the model gave for one batch. `mask` and `by` are as for `Predictions.add`."""

    indices: list[int]
    sizes: dict[str, list[int]]
    mask: Any
    outputs: Any
    by: Any = None


def checked_copy(batch: BatchOutputs, samples: Sequence[Any] = ()) -> BatchOutputs:
    """Return a copy of a batch's outputs on the CPU, or raise `PlanError` if they cannot be cut.

    Args:
        samples: the batch's samples. If the model returns one of them as an output, it is not
            copied, since no later batch will write over it.
    """
    outputs = [*batch.outputs] if isinstance(batch.outputs, Iterator) else batch.outputs
    Cutter().see(batch._replace(outputs=outputs))  # only to raise now if no way fits
    sample_ids = set(map(id, samples))
    return batch._replace(
        mask=_copied(batch.mask, sample_ids), outputs=_copied(outputs, sample_ids)
    )


class Cutter:
    """Knows the ways in which each output could be cut, in all batches that it has seen."""

    def __init__(self) -> None:
        self._ways: dict[Place, list[str]] = {}
        self._warned: set[Place] = set()

    def see(self, batch: BatchOutputs) -> None:
        """Rule out, for each output, the ways of cutting that do not fit this batch."""
        for place, fitting in _ways_by_place(batch, batch.outputs, batch.by, ()):
            self._ways[place] = [way for way in self._ways.get(place, fitting) if way in fitting]

    def cut(self, batch: BatchOutputs) -> list[Any]:
        """Return an output for each sample of a batch that was seen."""
        return self._cut(batch, batch.outputs, batch.by, ())

    def _cut(self, batch: BatchOutputs, value: Any, by: Any, place: Place) -> list[Any]:
        """Return each sample's part of `value`, which is the batch's output at `place`.

        A dict is cut entry by entry. Anything else is cut in the likeliest way that still fits.
        """
        if value is None:
            return [None] * len(batch.indices)
        if isinstance(value, Mapping):
            parts = self._cut_parts(batch, value, by, place)
            if not parts:
                return [{} for _ in batch.indices]
            by_sample = zip(*parts, strict=True)
            return [dict(zip(value, of_sample, strict=True)) for of_sample in by_sample]
        # If no way fits all batches, each batch is cut in a way that fits it.
        ways = self._ways[place] or _ways_that_fit(batch, value, by)
        self._check_unambiguous(batch, value, ways, place)
        if ways[0] == _FIELDS:
            fields = self._cut_parts(batch, value, by, place)
            return [_same_container(value, of_sample) for of_sample in zip(*fields, strict=True)]
        if ways[0] == _MASKED and batch.mask is not None:
            return [row[np.asarray(keep) != 0] for row, keep in zip(value, batch.mask, strict=True)]
        if ways[0] in (_MASKED, _SAMPLES):
            return _pieces(value, lengths=None)
        return _pieces(value, lengths=batch.sizes[ways[0]])

    def _cut_parts(self, batch: BatchOutputs, value: Any, by: Any, place: Place) -> list[list[Any]]:
        """Cut each part of a dict or tuple, and return a list by sample for each part."""
        parts = _parts_of(value, by)
        return [self._cut(batch, part, part_by, (*place, key)) for key, part, part_by in parts]

    def _check_unambiguous(
        self, batch: BatchOutputs, value: Any, ways: list[str], place: Place
    ) -> None:
        """Raise `PlanError` if the `ways` that still fit an output would cut it differently.

        Where they differ but one is clearly likelier, warn once, and let the first be used.
        """
        # A mask that the user passed, and that fits, settles the way.
        if len(ways) == 1 or (ways[0] == _MASKED and batch.mask is not None):
            return
        first, *others = (way for way in ways if way != _MASKED)
        lengths = batch.sizes | {_SAMPLES: [1] * len(batch.indices)}  # of each sample, by way
        for other in others:
            if other == _FIELDS:
                # A list is taken to have an entry for each sample. A tuple could mean either.
                is_ambiguous = isinstance(value, tuple)
            elif first == _SAMPLES:
                # Where all sizes are 1, the ways differ only by an axis of length 1.
                is_ambiguous = lengths[first] != lengths[other]
            elif lengths[first] == lengths[other]:
                continue
            else:
                is_ambiguous = True
            if is_ambiguous:
                raise PlanError(_ambiguity_message(place, first, other))
            if place not in self._warned:
                self._warned.add(place)
                message = (
                    f"{_ambiguity_message(place, first, other)} Until then, it is cut by {first!r}."
                )
                warnings.warn(message, stacklevel=2)


def _ambiguity_message(place: Place, first: str, second: str) -> str:
    """Return the message for an output that could be cut in either of two ways."""
    if second == _FIELDS:
        other = "a tuple of several outputs"
        remedy = "Return a list with by='samples' for the first meaning, or a dict for the second"
    else:
        other = f"cut by {second!r}"
        remedy = f"Pass by={_by_argument(place, first)}, or by={_by_argument(place, second)}"
    return (
        f"In every batch so far, the output{_where(place)} could be cut by {first!r}, but could "
        f"also be {other}. {remedy}."
    )


def _by_argument(place: Place, way: str) -> str:
    """Return the `by` to advise for cutting one output this way, such as "{'forces': 'atoms'}"."""
    by: Any = way
    for key in reversed(place):
        by = {key: by}
    return repr(by)


def _where(place: Place) -> str:
    """Return the words that name an output in a message, such as " in 'forces'"."""
    return f" in {place[-1]!r}" if place else ""


class _Part(NamedTuple):
    """One entry of a dict or tuple of outputs, and what the user's `by` says of it."""

    key: Any
    value: Any
    by: Any


def _parts_of(value: Any, by: Any) -> list[_Part]:
    """Return the parts of a dict or tuple of outputs. A single name in `by` holds for them all."""
    parts = dict(value if isinstance(value, Mapping) else enumerate(value))
    if by is None or isinstance(by, str):
        return [_Part(key, part, by) for key, part in parts.items()]
    by_of_part = dict(by if isinstance(by, Mapping) else enumerate(by))
    if unknown := [key for key in by_of_part if key not in parts]:
        raise PlanError(f"by names the output {unknown[0]!r}, but there are only {list(parts)}.")
    return [_Part(key, part, by_of_part.get(key)) for key, part in parts.items()]


def _ways_by_place(
    batch: BatchOutputs, value: Any, by: Any, place: Place
) -> Iterator[tuple[Place, list[str]]]:
    """Yield the place of each output in `value`, and the ways in which it can be cut.

    Raise `PlanError` for an output that fits no way. The entries of a dict, and of what may be a
    tuple of outputs, are outputs with places of their own.
    """
    if value is None:
        return
    if not isinstance(value, Mapping):
        ways = _ways_that_fit(batch, value, by)
        if not ways:
            raise _uncuttable_error(batch, value, by, place)
        yield place, ways
        if _FIELDS not in ways:
            return
    for key, part, part_by in _parts_of(value, by):
        yield from _ways_by_place(batch, part, part_by, (*place, key))


def _ways_that_fit(batch: BatchOutputs, value: Any, by: Any) -> list[str]:
    """Return the ways in which one output of this batch could be cut, the likeliest first.

    A way fits if the output has as many entries as that way needs, and `by` does not name another.
    """
    if not _has_entries(value):
        return []
    entries_by_way = {}  # how many the output would have
    if not hasattr(value, "_fields"):  # a named tuple is always several outputs
        entries_by_way[_SAMPLES] = len(batch.indices)
        if not isinstance(value, tuple):
            entries_by_way.update({name: sum(sizes) for name, sizes in batch.sizes.items()})
    ways = [
        way for way, count in entries_by_way.items() if count == len(value) and by in (None, way)
    ]
    # A batch without a mask allows this way too, so as not to rule it out for those with one.
    if _SAMPLES in ways and by is None and _fits_mask(value, batch.mask):
        ways.insert(0, _MASKED)
    # Could the entries be separate outputs, and not the parts of one?
    if isinstance(value, tuple) and value:
        if all(_may_be_output(batch, part) for part in _parts_of(value, by)):
            ways.append(_FIELDS)
    elif _SAMPLES in ways and by is None and _is_square(value):
        ways.append(_FIELDS)
    return ways


def _may_be_output(batch: BatchOutputs, part: _Part) -> bool:
    """Return whether an entry of a tuple could be a whole output of the batch."""
    if part.value is None or isinstance(part.value, Mapping):
        return True
    return bool(_ways_that_fit(batch, part.value, part.by))


def _is_square(value: Any) -> bool:
    """Return whether this is a list of n arrays of n rows each, which may be n heads of a model."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    return all(tuple(getattr(part, "shape", ()))[:1] == (len(value),) for part in value)


def _fits_mask(value: Any, mask: Any) -> bool:
    """Return whether an output's first two axes are those of the mask, or there is no mask."""
    return mask is None or tuple(getattr(value, "shape", ())[:2]) == tuple(mask.shape)


def _has_entries(value: Any) -> bool:
    """Return whether an output is an array or a sequence, which can be cut along its first axis."""
    if is_tensor(value) or isinstance(value, np.ndarray) or _is_jax_array(value):
        return bool(value.ndim > 0)
    is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    return is_sequence or is_a(value, "pandas", "Series")


def _is_jax_array(value: Any) -> bool:
    return is_a(value, "jax", "Array")


def _uncuttable_error(batch: BatchOutputs, value: Any, by: Any, place: Place) -> PlanError:
    """Return the error for an output that fits no way of cutting, with the likely remedy."""
    is_scalar = getattr(value, "ndim", None) == 0
    if hasattr(value, "__len__") and not _has_entries(value) and not is_scalar:
        return PlanError(
            f"The output{_where(place)} is a {type(value).__name__}, and it is not known how to "
            "cut that by sample. Return a tensor, an array or a list, or a dict or tuple of those. "
            "For a DataFrame: frame.to_dict('records')."
        )
    length = f"{len(value):,} outputs" if _has_entries(value) else "no entries"
    totals = "".join(f", or {sum(sizes):,} in all ({name})" for name, sizes in batch.sizes.items())
    remedy = (
        "Leave out what is not by sample, such as the loss. For other lengths, cut it into a list "
        "with an entry for each sample, or pass sizes= to Predictions.add."
    )
    if is_scalar and len(batch.indices) == 1:
        remedy = f"If squeeze() took the batch's axis away, use squeeze(-1). {remedy}"
    if by is not None:
        remedy = f"That does not fit by={by!r}. Name one of {[_SAMPLES, *batch.sizes]} that does."
    return PlanError(
        f"There are {length}{_where(place)} for {len(batch.indices):,} samples{totals}. {remedy}"
    )


def _pieces(value: Any, lengths: list[int] | None) -> list[Any]:
    """Cut an output into stretches of these `lengths`, or without any into single entries.

    The pieces of an array are copies: a view would be pickled with the whole array's storage.
    """
    if is_tensor(value) and value.is_nested:  # torch cannot split it, so cut a list of its rows
        value = [row.clone() for row in value.unbind()]
    elif is_tensor(value) and value.is_sparse and lengths is not None:  # it cannot be sliced
        starts = itertools.accumulate(lengths, initial=0)
        return [value.narrow_copy(0, start, n) for start, n in zip(starts, lengths, strict=False)]
    if is_tensor(value) and not value.is_sparse:
        torch = sys.modules["torch"]
        if lengths is None:
            return list(torch.unbind_copy(value))
        return list(torch.split_with_sizes_copy(value, lengths))
    if lengths is None:
        pieces = list(value)
    else:
        ends = itertools.accumulate(lengths, initial=0)
        pieces = [value[start:end] for start, end in itertools.pairwise(ends)]
    if not isinstance(value, np.ndarray):
        return pieces
    # An entry of a flat array is a number or an object, and no view.
    return [piece.copy() if isinstance(piece, np.ndarray) else piece for piece in pieces]


def _copied(value: Any, not_copied: Collection[int]) -> Any:
    """Return a copy that no later batch can change, with all its tensors on the CPU.

    Args:
        not_copied: the ids of objects that are kept as they are.
    """
    if value is None or isinstance(value, (int, float, str)):  # the commonest entries of a list
        return value
    if is_tensor(value):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    if _is_jax_array(value):
        # It never changes, so it needs no copy. But JAX reports a failed batch only on waiting.
        return value.block_until_ready()
    if isinstance(value, Mapping):
        return {key: _copied(part, not_copied) for key, part in value.items()}
    if isinstance(value, (list, tuple)) or is_a(value, "pandas", "Series"):
        return _same_container(value, [_copied(part, not_copied) for part in value])
    if id(value) in not_copied:
        return value
    if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        return _with_copied_fields(value, not_copied)
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise PlanError(
            f"An output is a {type(value).__name__}, which cannot be copied ({error}), so the next "
            "batch could change it. Return tensors, arrays, or dicts or dataclasses of those."
        ) from error


def _with_copied_fields(record: Any, not_copied: Collection[int]) -> Any:
    """Copy a dataclass, which may be frozen or have slots, or a `SimpleNamespace`."""
    names = set(attributes_of(record))
    if dataclasses.is_dataclass(record):  # fields in slots are not among its attributes
        names |= {field.name for field in dataclasses.fields(record)}
    copied = copy.copy(record)
    for name in names:
        if hasattr(record, name):
            object.__setattr__(copied, name, _copied(getattr(record, name), not_copied))
    return copied


def _same_container(original: Any, parts: Sequence[Any]) -> Any:
    """Return `parts` as a named tuple, a tuple or else a list, whichever `original` is."""
    if hasattr(original, "_fields"):
        return type(original)(*parts)
    return tuple(parts) if isinstance(original, tuple) else list(parts)
