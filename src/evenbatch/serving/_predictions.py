"""Collect a model's outputs from all ranks, sample by sample."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..support import PlanError, gathered, is_tensor
from ._batch_info import BatchInfo

# An output is cut in one of these ways, or by the sizes of some name.
_ROWS, _FIELDS = "one entry a sample", "a tuple of outputs"
Place = tuple[Any, ...]  # the keys that lead to an output among all of a batch's


class _Batch(NamedTuple):
    indices: list[int]
    sizes: dict[str, list[int]]
    mask: Any
    outputs: Any


class Predictions:
    """Collects outputs on each rank, and gives all of them back by sample, in dataset order.

    A metric of the result is the same on any number of ranks.
    """

    def __init__(self) -> None:
        self._batches: list[_Batch] = []
        # One batch may fit several ways of cutting by chance. Those that fit all are kept.
        self._ways: dict[Place, list[str]] = {}

    def add(
        self,
        info: BatchInfo,
        outputs: Any,
        *,
        order: Sequence[int] | None = None,
        sizes: Sequence[int] | None = None,
        mask: Any = None,
    ) -> None:
        """Keep a copy of a batch's outputs on the CPU. Those of a filler are ignored.

        Args:
            info: that came with the batch.
            outputs: a tensor, array or list with an entry for each sample, or for each atom or
                token of all samples end to end; or a dict or tuple of such.
            order: the samples' indices in the order of `outputs`, if the collate function sorts.
            sizes: the entries of each sample, in that order, if they are not the plan's sizes.
            mask: for padded outputs: true at the positions to keep, such as `attention_mask`.
        """
        indices = list(info.indices) if order is None else [int(index) for index in order]
        if sorted(indices) != sorted(info.indices):
            raise PlanError("order must hold the dataset indices of info.indices, rearranged.")
        at = {index: position for position, index in enumerate(info.indices)}
        by_name = {name: [own[at[i]] for i in indices] for name, own in info.sizes.items()}
        if sizes is not None:
            by_name = {"sizes": [int(size) for size in sizes]}
        batch = _Batch(
            indices,
            by_name,
            _copied(mask),
            _copied([*outputs] if isinstance(outputs, Iterator) else outputs),
        )
        found = dict(_ways_in(batch, batch.outputs, ()))
        if not info.filler:
            self._batches.append(batch)
            _narrow(self._ways, found)

    def gather(self, process_group: Any = None) -> list[Any]:
        """Entry `i` is sample `i`'s output, or None if it was left out. Call it on every rank."""
        ways: dict[Place, list[str]] = {}
        for theirs in gathered(self._ways, process_group):
            _narrow(ways, theirs)
        mine: dict[int, Any] = {}
        for batch in self._batches:
            mine.update(zip(batch.indices, _cut(batch, batch.outputs, (), ways), strict=True))
        merged = {
            i: output for outputs in gathered(mine, process_group) for i, output in outputs.items()
        }
        return [merged.get(index) for index in range(max(merged, default=-1) + 1)]


def _narrow(ways: dict[Place, list[str]], found: dict[Place, list[str]]) -> None:
    for place, fitting in found.items():
        ways[place] = [way for way in ways.get(place, fitting) if way in fitting]


def _ways_in(batch: _Batch, value: Any, place: Place) -> Iterator[tuple[Place, list[str]]]:
    """The ways in which each output can be cut into samples, the likeliest first."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _ways_in(batch, part, (*place, key))
        return
    if value is None:
        return
    ways = _ways_of(batch, value)
    if not ways:
        length = f"{len(value):,} outputs" if _has_entries(value) else "no entries"
        totals = "".join(f", or {sum(own):,} in all ({name})" for name, own in batch.sizes.items())
        raise PlanError(
            f"There are {length}{f' in {place[-1]!r}' if place else ''} for {len(batch.indices):,} "
            f"samples{totals}. Leave out what is not by sample, such as the loss, or pass sizes=."
        )
    yield place, ways
    if _FIELDS in ways:
        for key, part in enumerate(value):
            yield from _ways_in(batch, part, (*place, key))


def _ways_of(batch: _Batch, value: Any) -> list[str]:
    if not _has_entries(value):
        return []
    ways = [_ROWS] if len(value) == len(batch.indices) and not hasattr(value, "_fields") else []
    if not isinstance(value, tuple):
        return ways + [name for name, own in batch.sizes.items() if sum(own) == len(value)]
    is_fields = all(p is None or isinstance(p, Mapping) or _ways_of(batch, p) for p in value)
    return [*ways, _FIELDS] if is_fields and value else ways


def _has_entries(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _cut(batch: _Batch, value: Any, place: Place, agreed: dict[Place, list[str]]) -> list[Any]:
    """An entry for each sample."""
    if value is None:
        return [None] * len(batch.indices)
    if isinstance(value, Mapping):
        parts = {key: _cut(batch, part, (*place, key), agreed) for key, part in value.items()}
        return [{key: own[n] for key, own in parts.items()} for n in range(len(batch.indices))]
    way = (agreed.get(place) or _ways_of(batch, value))[0]
    if way == _FIELDS:
        fields = [_cut(batch, part, (*place, key), agreed) for key, part in enumerate(value)]
        return [_like(value, own) for own in zip(*fields, strict=True)]
    if way != _ROWS:
        ends = np.cumsum(batch.sizes[way]).tolist()
        return [_copied(value[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    if batch.mask is not None and tuple(getattr(value, "shape", ())[:2]) == tuple(batch.mask.shape):
        return [row[np.asarray(keep) != 0] for row, keep in zip(value, batch.mask, strict=True)]
    # A row of a tensor would be pickled with all of its storage.
    return [_copied(entry) for entry in value]


def _copied(value: Any) -> Any:
    if is_tensor(value):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    return _like(value, [*map(_copied, value)]) if isinstance(value, (list, tuple)) else value


def _like(original: Any, parts: Sequence[Any]) -> Any:
    if hasattr(original, "_fields"):
        return type(original)(*parts)
    return tuple(parts) if isinstance(original, tuple) else list(parts)
