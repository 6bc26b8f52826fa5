"""Serve a stream through a DataLoader's workers, each batch with its `BatchInfo`."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..serving import BatchInfo
from ..support import PlanError
from ._reader import Reader
from ._recipe import Recipe
from ._source import TorchIterable, worker_info
from ._steps import Step
from ._stream import Stream, progress_of
from ._turns import End, Item, Mark

_KEPT = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
)


def stream_in(loader: Any) -> Stream | None:
    """The stream that `loader` is, or loads."""
    dataset = loader if isinstance(loader, Stream) else getattr(loader, "dataset", None)
    if not isinstance(dataset, Stream):
        return None
    if dataset is not loader and loader.batch_size is not None:
        raise PlanError(
            "A Stream makes the batches itself. Pass batch_size=None to the DataLoader."
        )
    return dataset


def workers_of(loader: Any) -> int:
    return int(getattr(loader, "num_workers", 0))


def weighted_batches(
    stream: Stream, loader: Any, across_ranks: bool = False
) -> Iterator[tuple[Any, BatchInfo]]:
    """The next pass. `loader` is a DataLoader of `stream`, or `stream` itself."""
    progress, workers = progress_of(stream), workers_of(loader)
    read = functools.partial(_read, None if loader is stream else loader)
    weights: Any = None
    for (batch, turns, number), step, place in progress.serve(
        read, workers or 1, str(workers or 1)
    ):
        if weights is None or weights[0] is not step:
            weights = step, _weights(step, across_ranks).tolist()
        own, names = slice(*turns.offsets[number : number + 2]), ("samples", *turns.names)
        by_unit = dict(zip(names, weights[1][place], strict=True))
        ends_step = place == len(step.items) - 1
        indices = turns.indices[own].tolist()
        info = BatchInfo(
            indices, by_unit, not by_unit["samples"], progress.epoch, step.number, ends_step
        )
        info.sizes = dict(zip(turns.names, turns.sizes[:, own].tolist(), strict=True))
        info.shape = stream.shape_of(info.sizes) if stream.shapes else None
        yield batch, info


def _weights(step: Step, across_ranks: bool) -> Any:
    """For each of the step's batches and each unit, as `Plan.loss_weights` has them."""
    units, real = step.units_and_real()
    own = units.mean(axis=1) if across_ranks else units[:, step.seat]
    whole_step = np.maximum(units[real].sum(axis=0), 1)
    return own * real[:, step.seat, None] * real.shape[1] / whole_step


def _read(loader: Any, recipe: Recipe, marks: tuple[Mark, ...]) -> Iterator[Item | End]:
    """A loader like the user's. Its batches come with their turns, and it starts at `marks`."""
    if loader is None:
        return Reader(recipe, 0, 1).items(marks[0])
    from torch.utils.data import DataLoader

    options = {name: getattr(loader, name) for name in _KEPT}
    readers: Any = _Readers(recipe, marks, loader.collate_fn)
    return iter(DataLoader(readers, batch_size=None, collate_fn=_unchanged, **options))


class _Readers(TorchIterable):
    def __init__(self, recipe: Recipe, marks: tuple[Mark, ...], collate: Any) -> None:
        self._recipe, self._marks, self._collate = recipe, marks, collate

    def __iter__(self) -> Iterator[Item | End]:
        worker = info.id if (info := worker_info()) else 0
        for item in Reader(self._recipe, worker, len(self._marks)).items(self._marks[worker]):
            if not isinstance(item, End):
                yield self._collated(item)
            else:
                needed = self._recipe.communicates or self._recipe.options().accumulation_steps > 1
                yield End(worker, self._collated(item.spare) if item.spare and needed else None)

    def _collated(self, item: Item) -> Item:
        samples, turns, number = item
        return self._collate(samples), turns.only(number), 0


def _unchanged(item: Any) -> Any:
    return item
