"""Read a stream in the workers of a loader like the user's.

Under a cap, each worker reads, packs and collates its share. Under a fixed count only the main
process can make the batches. So the readers hand it pickled samples, and a second set of workers
collates its batches.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..serving import loader_like
from ..support import PlanError
from ._progress import Loading
from ._reader import Reader
from ._recipe import Recipe
from ._source import TorchIterable, worker_info
from ._steps import Step
from ._turns import End, Item, Mark


def loading_of(loader: Any) -> Loading:
    """Return how to load as this DataLoader does, or without one if it is None."""
    if loader is None:
        return Loading(lambda recipe, marks: Reader(recipe, 0, 1).items(marks[0]), 1, "1")
    readers = int(loader.num_workers) or 1
    read, collate = functools.partial(_read, loader), functools.partial(_collated, loader)
    return Loading(read, readers, str(readers), collate)


def _started(loader: Any, dataset: Any, **changes: Any) -> Iterator[Any]:
    options = {"batch_size": None, "collate_fn": _unchanged, "generator": loader.generator}
    ours: Iterable[Any] = loader_like(
        loader, dataset, persistent_workers=False, **options, **changes
    )
    return iter(ours)


def _read(loader: Any, recipe: Recipe, marks: tuple[Mark, ...]) -> Iterator[Item | End]:
    """Start the readers at `marks`. Their batches come with their turns."""
    if not recipe.step_samples:
        return _started(loader, _Readers(recipe, marks, loader.collate_fn, loader))
    pack = _pickled if loader.num_workers else _unchanged
    return _started(loader, _Readers(recipe, marks, pack, loader), pin_memory=False)


class _Readers(TorchIterable):
    """The dataset of the readers: each reads, packs and collates its own share."""

    def __init__(self, recipe: Recipe, marks: tuple[Mark, ...], collate: Any, loader: Any) -> None:
        self._recipe, self._marks, self._collate = recipe, marks, collate
        self._was_to_persist = loader.persistent_workers

    def __iter__(self) -> Iterator[Item | End]:
        recipe, worker = self._recipe, info.id if (info := worker_info()) else 0
        epochs = recipe.source.own_epochs() if self._was_to_persist and not worker else []
        items = Reader(recipe, worker, len(self._marks)).items(self._marks[worker])
        for count, item in enumerate(items):
            may_have_counted = not count or isinstance(item, End)  # at its start or at its end
            if epochs and may_have_counted and epochs != recipe.source.own_epochs():
                epochs = []
                _warn_of_lost_count()
            if not isinstance(item, End):
                yield self._collated(item)
            else:
                needed = recipe.communicates or recipe.options().accumulation_steps > 1
                spare = self._collated(item.spare) if item.spare and needed else None
                yield dataclasses.replace(item, spare=spare)

    def _collated(self, item: Item) -> Item:
        samples, turns, number = item
        return self._collate(samples), turns.only(number), 0


def _warn_of_lost_count() -> None:
    warnings.warn(
        "The source counts its own epochs, but WeightedLoader starts its workers anew in each, so "
        "every epoch is read as the first. Give the source a method set_epoch(epoch).",
        stacklevel=2,
    )


def _collated(loader: Any, steps: Iterator[Step]) -> Iterator[Step]:
    """Yield the steps with batches in place of their lists of samples."""
    ahead: collections.deque[Step] = collections.deque()

    def lists() -> Iterator[list[Any]]:
        for step in steps:
            ahead.append(step)
            yield from (samples for samples, _, _ in step.items)

    batches = _started(loader, _Collator(loader), sampler=lists())
    for first in batches:
        step = ahead.popleft()
        own = [first, *itertools.islice(batches, len(step.items) - 1)]
        items = [(batch, *item[1:]) for batch, item in zip(own, step.items, strict=True)]
        yield step._replace(items=items)


class _Collator:
    """The dataset of the second workers. What they get as an index is a batch's samples."""

    def __init__(self, loader: Any) -> None:
        self._collate = loader.collate_fn

    def __getitem__(self, samples: list[Any]) -> Any:
        return self._collate(_unpickled(samples))


class _Pickle(bytes):
    """One sample. As a tensor of its own in shared memory, each would keep a file open."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Store a tensor as an array. That is quicker, and leaves out the rest of its storage."""
        torch = sys.modules["torch"]
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such array
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _pickled(samples: list[Any]) -> list[_Pickle]:
    try:
        return [*map(_pickle_of, samples)]
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise PlanError(
            "Under global_batch_size, samples leave the workers before they are collated, and one "
            f"cannot be pickled: {error}. Let the source give plain data, or pass num_workers=0."
        ) from error


def _pickle_of(sample: Any) -> _Pickle:
    _Pickler(file := io.BytesIO()).dump(sample)
    return _Pickle(file.getvalue())


def _unpickled(samples: Sequence[Any]) -> list[Any]:
    """Return the samples of a step as the source gave them."""
    return [pickle.loads(each) if isinstance(each, _Pickle) else each for each in samples]


def _unchanged(item: Any) -> Any:
    return item
