"""Serve a stream to a `WeightedLoader`, through the workers of a loader like the user's.

Under a cap, each worker reads, packs and collates its share. Under a fixed count only the main
process can make the batches. So the workers hand it pickled samples, and a second set of workers
collates its batches.

Words used here:

- A *fixed count* is `global_batch_size`: each step has that many samples over all ranks.
- Ranks *communicate* if there are several, each reads its own part, and they must take equally many
  steps (`remainder` is not "uneven"). They then *exchange* messages to agree on the steps.
- A *reader* is a loader worker, or this process if there are none.
- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- An *item* is `(batch, turns, number)`: the batch is described by row `number` of its `Turns`.
- A batch's *units* are what a loss may be divided by: its count of samples, and each size's total.
- A *filler* is a batch of loss weight 0, for a rank that has no *real* one. It repeats the *spare*,
  a small sample that is kept for this.
- A *pass* is one iteration over the stream. A *look* is one that only peeks, as
  `next(iter(loader))`.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..planning import Options
from ..serving import (
    BatchInfo,
    Coverage,
    Place,
    Ranks,
    loader_for_a_look,
    loader_like,
    step_with_details,
)
from ..support import PlanError, packages_behind
from ._packing import BufferPacker, EndOfWorker, PackedBatch, WorkerPosition
from ._progress import Loading
from ._reading import StandsForSource, worker_info
from ._recipe import Recipe
from ._steps import StreamStep
from ._stream import Stream, copy_for_a_look, progress_of

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_KNOWN_LOADERS = {"torch", "torchdata", "accelerate", "lightning", "lightning_fabric"}  # packages


def stream_in(loader: Any) -> Stream | None:
    """Return the stream that `loader` is or loads, or None.

    It raises `PlanError` for a stream's loader that has a `batch_size`, or iterates in its own way.
    """
    if isinstance(loader, Stream):
        return loader
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, Stream):
        return None
    if loader.batch_size is not None:
        raise PlanError(
            "A Stream makes the batches itself. Pass batch_size=None to the DataLoader."
        )
    _refuse_own_iteration(loader)
    return dataset


def _refuse_own_iteration(loader: "DataLoader[Any]") -> None:
    """Raise `PlanError` for a loader whose own code would not run, since we build another."""
    for name in ("__iter__", "_get_iterator"):
        if not packages_behind(getattr(type(loader), name, None)) <= _KNOWN_LOADERS:
            raise PlanError(
                f"{type(loader).__name__} has its own {name}, which would not run: a stream is "
                "read by a plain DataLoader with the same settings. Pass a plain one, and do that "
                "work in its collate_fn, or in your loop."
            )


class StreamedSource:
    """Gives a `WeightedLoader` a stream's batches. `serving.Source` explains the methods.

    Args:
        loader: a DataLoader of `stream`, or `stream` itself.
        across_ranks: each batch is weighted by the mean of all ranks' units in its turn.
        move: puts a batch on its device, for a wrapper around `loader` that would have.
        compares_ranks: whether a pass checks that the ranks agree, where they exchange nothing.
    """

    over = "step"
    steps = None

    def __init__(
        self,
        stream: Stream,
        loader: Any,
        across_ranks: bool,
        move: Callable[[Any], Any] | None,
        compares_ranks: bool = True,
    ) -> None:
        self._move = move
        self._compares_ranks = compares_ranks
        self._stream = stream
        self._progress = progress_of(stream)
        self._across_ranks = across_ranks
        self._loader = None if loader is stream else loader

    @property
    def ranks(self) -> Ranks:
        return self._progress.ranks

    @property
    def options(self) -> Options:
        return self._progress.recipe.options()

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @property
    def is_resumed(self) -> bool:
        """Whether the next pass goes on from a loaded state."""
        return self._progress.is_loaded

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass. A stream can begin only at its first step."""
        if start_step:
            raise PlanError("A stream cannot seek. Go on from a state_dict() instead.")
        self._stream.set_epoch(epoch)

    def length(self) -> int:
        raise TypeError("A stream has no length.")

    def pairs(self) -> Iterator[tuple[Any, BatchInfo]]:
        """Yield the next pass's batches, each with its `BatchInfo`."""
        stream, progress = self._stream, self._progress
        has_shapes = bool(stream.shapes)
        weighted_step = None
        # All the pass's `BatchInfo`s share this record of which samples it serves.
        starts_within_epoch = progress.start.batches + progress.start.served > 0
        coverage = Coverage(is_resumed=starts_within_epoch)
        coverage.team = progress.ranks.stated_team()
        loading = loading_of(self._loader)._replace(compares_ranks=self._compares_ranks)
        for item, step, place in progress.serve(_noting_ends(loading, coverage)):
            if step is not weighted_step:  # the weights are worked out once for each step
                weighted_step = step
                weights_by_place = _weights(step, self._across_ranks)
            # Describe the batch: its weight for each unit, its samples' sizes, and its shape.
            batch, turns, number = item
            span = turns.span_of(number)  # its samples in `turns.indices` and `turns.sizes`
            weights = dict(zip(("samples", *turns.names), weights_by_place[place], strict=True))
            sizes = dict(zip(turns.names, turns.sizes[:, span].tolist(), strict=True))
            shape = stream.shape_of(sizes) if has_shapes else None
            is_filler = not weights["samples"]  # any real batch has a sample, and so a weight
            ends_step = place == len(step.items) - 1
            info = BatchInfo(
                turns.indices[span].tolist(),
                weights,
                is_filler,
                progress.epoch,
                step_with_details(step.number, sizes, shape, coverage),
                ends_step,
            )
            if self._move:
                batch = self._move(batch)
            yield batch, info
        coverage.is_finished = True

    def look(self, **loading: Any) -> Iterator[tuple[Any, BatchInfo]]:
        """Return this epoch's batches from a copy of the stream, so that no position moves."""
        stream = loader = copy_for_a_look(self._stream)
        if self._loader is not None:
            loader = loader_for_a_look(self._loader, stream, batch_size=None, **loading)
        return StreamedSource(stream, loader, self._across_ranks, self._move).pairs()

    def place(self) -> Place:
        """Return the epoch and the step at which the next pass begins."""
        return Place(self.epoch, self._progress.start.step, None)

    def compare_ranks(self) -> None:
        """Raise `PlanError` on all ranks unless they are at one place. All must call this."""
        self._progress.compare_ranks()

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        """Return the position after the batches handed out, but for the last `behind` of them."""
        return self._progress.state_dict(behind)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, or raise `PlanError` if it cannot."""
        self._progress.load_state_dict(state, loading_of(self._loader).workers)


def _noting_ends(loading: Loading, coverage: Coverage) -> Loading:
    """Return the same loading, which also fills in `coverage` as the workers end.

    It gets the number of indices read. Once all workers have ended, it also gets the number of
    samples skipped, if those are the only ones that the pass leaves out.
    """

    def read(
        recipe: Recipe, positions: tuple[WorkerPosition, ...]
    ) -> Iterator[PackedBatch | EndOfWorker]:
        ends: list[EndOfWorker] = []
        for item in loading.read(recipe, positions):
            if isinstance(item, EndOfWorker):
                ends.append(item)
                coverage.length = max(end.length for end in ends)
                # What was skipped before a restart is not known.
                is_counted = not (coverage.is_resumed and recipe.packing["oversize"] == "skip")
                workers = len(positions)
                if is_counted and len(ends) == workers and recipe.serves_every_index(workers):
                    coverage.skipped = sum(end.skipped for end in ends)
            yield item

    return loading._replace(read=read)


def _weights(step: StreamStep, across_ranks: bool) -> Any:
    """Return a row for each of the step's batches: its weight for each unit, as a plan has it.

    A weight is the batch's share of the step's real units over all ranks, times the number of
    ranks. A filler's is 0. With `across_ranks`, the mean of all ranks' batches in a turn counts in
    place of this rank's own.
    """
    units, real = step.units_and_real()  # by turn and rank; `units` also by unit
    if real.size == 1:  # the batch is the whole step
        return [[float(count > 0 and real[0, 0]) for count in units[0, 0].tolist()]]
    # What counts for each of this rank's batches, by turn and unit.
    in_batch = units.mean(axis=1) if across_ranks else units[:, step.own_column]
    in_step = np.maximum(units[real].sum(axis=0), 1)  # by unit, and never 0 to divide by
    ranks = real.shape[1]  # their gradients are averaged, which the factor undoes
    is_own_batch_real = real[:, step.own_column, None]  # a column, with a flag for each turn
    return (in_batch * is_own_batch_real * ranks / in_step).tolist()


def loading_of(loader: "DataLoader[Any] | None") -> Loading:
    """Return how to load as this DataLoader does, or without one if it is None."""
    if loader is None:
        return Loading(_read_without_loader, readers=1, workers="1")
    readers = int(loader.num_workers) or 1
    return Loading(
        read=functools.partial(_read, loader),
        readers=readers,
        workers=str(readers),
        collate=functools.partial(_collated, loader),
    )


def _read_without_loader(
    recipe: Recipe, positions: tuple[WorkerPosition, ...]
) -> Iterator[PackedBatch | EndOfWorker]:
    """Start the one reader in this process. Its batches are lists of samples."""
    return BufferPacker(recipe, worker=0, workers=1).items(positions[0])


def _started(loader: "DataLoader[Any]", dataset: Any, **changes: Any) -> Iterator[Any]:
    """Start a DataLoader with the settings of `loader`, which yields a dataset's items as is."""
    options = {"batch_size": None, "collate_fn": _unchanged, "generator": loader.generator}
    new_loader: Iterable[Any] = loader_like(
        loader, dataset, persistent_workers=False, **options, **changes
    )
    return iter(new_loader)


def _read(
    loader: "DataLoader[Any]", recipe: Recipe, positions: tuple[WorkerPosition, ...]
) -> Iterator[PackedBatch | EndOfWorker]:
    """Start the readers at their positions, in workers like those of `loader`."""
    if not (recipe.step_samples or loader.num_workers or loader.pin_memory):
        # A DataLoader would then do nothing but draw its seed, and take time.
        _started(loader, ())
        return iter(_PackingDataset(recipe, positions, loader.collate_fn, loader))
    if not recipe.step_samples:
        return _started(loader, _PackingDataset(recipe, positions, loader.collate_fn, loader))
    # Under a fixed count the readers hand on plain samples. `_collated` makes batches of them
    # later, and pins those.
    pack = _pickled if loader.num_workers else _unchanged
    return _started(loader, _PackingDataset(recipe, positions, pack, loader), pin_memory=False)


class _PackingDataset(StandsForSource):
    """The dataset of the readers: each reads, packs and collates its own share."""

    def __init__(
        self,
        recipe: Recipe,
        positions: tuple[WorkerPosition, ...],
        collate: Callable[[Any], Any],
        loader: "DataLoader[Any]",
    ) -> None:
        self._recipe, self._positions, self._collate = recipe, positions, collate
        self._was_to_persist = loader.persistent_workers

    def _users_source(self) -> Any:
        return self._recipe.source.users_source

    def __iter__(self) -> Iterator[PackedBatch | EndOfWorker]:
        """Yield this worker's collated batches, then its `EndOfWorker`.

        If the user asked for persistent workers, the source may count on keeping an epoch or a
        generator between passes, which ours would lose. So this raises `PlanError` if reading has
        changed such a value, by the first item or the last.
        """
        recipe = self._recipe
        info = worker_info()
        worker = info.id if info else 0
        carried = recipe.source.carried_between_passes() if self._was_to_persist else []
        items = BufferPacker(recipe, worker, len(self._positions)).items(self._positions[worker])
        for count, item in enumerate(items):
            is_start_or_end = count == 0 or isinstance(item, EndOfWorker)
            if carried and is_start_or_end and carried != recipe.source.carried_between_passes():
                raise PlanError(
                    "The source keeps a count of epochs or a random generator from pass to pass, "
                    "but WeightedLoader starts its workers anew in each, so every epoch would be "
                    "read as the first. Give the source a method set_epoch(epoch), and seed it "
                    "there. If all epochs may be alike, pass persistent_workers=False."
                )
            if not isinstance(item, EndOfWorker):
                yield self._collated(item)
            else:
                # Only in these cases are fillers made after the batches have left the worker.
                needs_spare = recipe.communicates or recipe.options().accumulation_steps > 1
                spare = self._collated(item.spare) if item.spare and needs_spare else None
                yield dataclasses.replace(item, spare=spare)

    def _collated(self, item: PackedBatch) -> PackedBatch:
        """Return an item with its samples collated, and ready to leave a worker."""
        samples, turns, number = item
        if not worker_info():
            return self._collate(samples), turns, number
        # The item is pickled, so it takes only its own row of `turns`, which is then row 0.
        return self._collate(samples), turns.only(number), 0


def _collated(loader: "DataLoader[Any]", steps: Iterator[StreamStep]) -> Iterator[StreamStep]:
    """Yield the steps with batches in place of their lists of samples.

    Under a fixed count the steps are made in this process. A second DataLoader collates them, so
    that this work is still done in workers. It runs ahead, and keeps the order.
    """
    ahead: collections.deque[StreamStep] = collections.deque()  # whose batches are being collated

    def lists() -> Iterator[list[Any]]:
        """Yield each batch's samples, which the DataLoader takes for the indices of a sampler."""
        for step in steps:
            ahead.append(step)
            yield from (samples for samples, _, _ in step.items)

    batches = _started(loader, _Collator(loader), sampler=lists())
    # The batches come back one by one. Regroup them by step, and put each in place of its samples.
    for first in batches:
        step = ahead.popleft()
        of_step = [first, *itertools.islice(batches, len(step.items) - 1)]
        pairs = zip(of_step, step.items, strict=True)
        items = [(batch, turns, number) for batch, (_, turns, number) in pairs]
        yield step._replace(items=items)


class _Collator:
    """The dataset of the second workers. What they get as an index is a batch's samples."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._collate = loader.collate_fn

    def __getitem__(self, samples: list[Any]) -> Any:
        return self._collate(_unpickled(samples))


class _Pickle(bytes):
    """One pickled sample. As a tensor in shared memory, each sample would keep a file open."""


class _Pickler(pickle.Pickler):
    """Pickles a sample that may hold tensors."""

    def reducer_override(self, value: Any) -> Any:
        """Store a tensor as an array. That is quicker, and leaves out the rest of its storage."""
        torch = sys.modules["torch"]
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such array
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _pickled(samples: list[Any]) -> list[_Pickle]:
    """Return each sample pickled, or raise `PlanError` if one cannot be."""
    try:
        return [*map(_pickle_of, samples)]
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise PlanError(
            "Under global_batch_size, samples leave the workers before they are collated, and one "
            f"cannot be pickled: {error}. Let the source give plain data, or pass num_workers=0."
        ) from error


def _pickle_of(sample: Any) -> _Pickle:
    """Return one sample pickled, with its tensors as arrays."""
    file = io.BytesIO()
    _Pickler(file).dump(sample)
    return _Pickle(file.getvalue())


def _unpickled(samples: Sequence[Any]) -> list[Any]:
    """Return the samples of a step as the source gave them."""
    return [pickle.loads(each) if isinstance(each, _Pickle) else each for each in samples]


def _unchanged(item: Any) -> Any:
    """Return the item. As a `collate_fn`, it keeps torch from converting anything."""
    return item
