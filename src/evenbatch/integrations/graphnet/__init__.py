"""Drop-ins for GraphNeT's samplers: change the import.

A sample is one event in a detector, and its size is its number of pulses. A chunk is one of the
dataset's files, of which a loader worker holds only a few in memory.

An algorithm is a numbered version of the planner, and a stored run goes on with its own. A pass is
one loop over a sampler. Each drop-in hands its work to a `Lenient`, which is our ordinary sampler.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Sampler, SequentialSampler

from ..._migrations import with_added_attributes
from ...planning import ALGORITHM, Chunks, features_of, known_algorithm, view_of, whole
from ...sizes import NoSizes, chunk_sizes, sizes_of
from ...support import PlanError
from .._cache_names import cache_name_for
from .._drop_ins import Lenient, atoms_in, remainders_for, single_size
from ._empty_batches import LEAST_PULSES, traded_batches

__all__ = ["LenMatchBatchSampler", "RandomChunkSampler"]


class RandomChunkSampler(DistributedSampler[int]):
    """This rank's indices, chunk by chunk, with chunks and samples in random order.

    It is a `DistributedSampler` so that Lightning does not share it out a second time. The seed
    is the generator's initial one, or 0, and must be the same on all ranks.
    """

    def __init__(
        self,
        data_source: Any,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        algorithm: int = 1,
    ) -> None:
        self.dataset = self.data_source = data_source  # torch's name for it, and GraphNeT's
        self.chunks = chunk_sizes(data_source) or [len(data_source)]
        self._draws = None if num_samples is None else whole("num_samples", num_samples, 1)
        self.num_samples = self._draws or len(data_source)
        self.seed = generator.initial_seed() if generator else 0
        self.epoch = 0
        self.shuffle = True
        self.drop_last = False
        self._advances = True  # each pass takes the next epoch, since nobody has set one
        self._algorithm = known_algorithm(algorithm)
        self._single: Lenient | None = None  # made by `_indices`

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("RandomChunkSampler", state))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Until this is first called, each pass takes the next one by itself."""
        self.epoch = epoch
        self._advances = False

    def __len__(self) -> int:
        return len(self._indices())

    def __iter__(self) -> Iterator[int]:
        batches = self._indices()
        batches.set_epoch(self.epoch)
        if self._advances:
            self.epoch += 1
        for (index,) in batches:
            yield index

    def _indices(self) -> Lenient:
        """Return the sampler behind this one, whose batches are single indices. Plan it once."""
        if self._single is None:
            sizes = np.ones(len(self.data_source), np.uint8)  # only the order matters here
            options = _shared_options(self, self.dataset, Chunks(self.chunks))
            # "fill": if the ranks cannot get equal shares, repeat an index and lose none.
            self._single = Lenient(
                sizes, ("fill",), batch_size=1, algorithm=self._algorithm, **options
            )
        return self._single


class _BatchSize(int):
    """A batch size that also carries the other arguments of a `LenMatchBatchSampler`.

    Lightning rebuilds a batch sampler from its `batch_size` and `drop_last`, and a sampler of its
    choice. Any other argument would be lost.
    """

    sampler: Any
    options: dict[str, Any]


class LenMatchBatchSampler(Sampler[list[int]]):
    """This rank's batches of events of like length, from the chunks in memory.

    `sampler` gives the dataset, the seed, `num_samples` and the epoch; its order is not used.
    Events are sorted exactly and with no process pool, so `num_workers`, `bucket_width`,
    `chunks_per_segment` and `multiprocessing_context` have no effect. Set `loader_workers` to the
    DataLoader's `num_workers`, so that each worker gets its own files. Without `drop_last`, the
    longest events in memory may form a short batch, which pads much less; `algorithm=1` has none.
    Unless an algorithm is named, a loaded state brings its own.
    """

    sampler: Any
    _batches: Lenient  # the sampler that plans and serves the batches
    _kept: Any = None  # which events the collate function keeps, if it drops any
    _arguments: Any = ()  # those of `_planned`, to plan again if no algorithm was named

    def __init__(
        self,
        sampler: Any,
        batch_size: int = 1,
        num_workers: int = 1,
        bucket_width: int = 16,
        chunks_per_segment: int = 4,
        multiprocessing_context: str = "spawn",
        drop_last: bool | None = False,
        *,
        loader_workers: int = 0,
        algorithm: int | None = None,
    ) -> None:
        # When algorithm 1 was released, a sampler that Lightning rebuilt lost `loader_workers`. Its
        # batches must never change, so it still plans with the value that this call is given.
        workers_in_algorithm_1 = loader_workers
        if isinstance(batch_size, _BatchSize):  # Lightning is rebuilding one of these
            algorithm = batch_size.options["algorithm"]
            loader_workers = batch_size.options["loader_workers"]
            # In `predict`, Lightning passes the DataLoader's unused sampler, and not ours.
            if isinstance(sampler, SequentialSampler):
                sampler = batch_size.sampler
                workers_in_algorithm_1 = loader_workers
        # Lightning rebuilds this around its own DistributedSampler, which has `dataset`.
        dataset = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
        if dataset is None or _wraps_a_sampler(dataset):
            raise PlanError(
                f"A {type(sampler).__name__} has no data_source. Pass RandomChunkSampler(dataset); "
                "under Lightning, set use_distributed_sampler=False."
            )
        self.sampler = sampler
        self.drop_last = drop_last
        batch_size = whole("batch_size", batch_size, 1)
        self.batch_size = _BatchSize(batch_size)
        self.batch_size.sampler = sampler
        self.batch_size.options = {"algorithm": algorithm, "loader_workers": loader_workers}
        pulses = _pulses_in(dataset)
        workers = workers_in_algorithm_1, loader_workers
        arguments = sampler, dataset, pulses, batch_size, drop_last, workers
        if algorithm is None:  # keep the arguments, since a loaded state may bring another one
            self._batches = _planned(*arguments, ALGORITHM)
            self._arguments = arguments
        else:
            self._batches = _planned(*arguments, known_algorithm(algorithm))
            self._arguments = ()
        # GraphNeT's collate function drops the shortest events. `__iter__` sees to it that this
        # leaves no batch empty, which is needless if it drops none, and hopeless if all.
        kept = np.asarray(pulses) >= LEAST_PULSES
        self._kept = kept if kept.any() and not kept.all() else None
        self._follows = isinstance(sampler, DistributedSampler)  # so it has an epoch to follow

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, here and in `sampler`."""
        self._batches.set_epoch(epoch)
        if self._follows:
            self.sampler.set_epoch(epoch)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """Return the position, as `DistributedBatchSampler.state_dict` does."""
        self._follow_epoch()
        return self._batches.state_dict(steps_done)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a stored position, under its algorithm unless one was named."""
        self._follow_epoch()
        batches = self._batches
        stored_algorithm: Any = state.get("algorithm") if isinstance(state, Mapping) else None
        is_known = stored_algorithm in range(1, ALGORITHM + 1)
        may_change = bool(self._arguments)  # they are kept only if no algorithm was named
        if may_change and is_known and stored_algorithm != batches.plan.algorithm:
            # `_planned` gives each algorithm other `Chunks`, so `batches` cannot change by itself.
            arguments: Any = *self._arguments, stored_algorithm
            batches = _planned(*arguments)
            batches.set_epoch(self._batches.epoch)
        batches.load_state_dict(state)
        self._batches = batches
        self.set_epoch(self._batches.epoch)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the batches, with events traded among them so that none is empty once collated."""
        batches = iter(self._batches)

        def served() -> Iterator[list[int]]:
            self._follow_epoch()
            if self._kept is None:
                yield from batches
                return
            rank = self._batches.rank
            position = self._batches.next_pass()
            plan = view_of(self._batches.plan)
            traded = traded_batches(plan, position.epoch_plan, rank, self._kept)
            # A resumed pass leaves out those that were served before it.
            rest = traded[position.start - position.epoch_plan.first_step :]
            # The planned batches are taken too, since that is what moves the stored position.
            for _, batch in zip(batches, rest, strict=True):
                yield batch

        return served()

    def _follow_epoch(self) -> None:
        """Take the epoch of `self.sampler`, since Lightning calls `set_epoch` only on that."""
        if not self._follows:
            return
        has_other_epoch = self.sampler.epoch != self._batches.epoch
        epoch_was_set = not getattr(self.sampler, "_advances", True)  # of a `RandomChunkSampler`
        # Even an equal epoch is handed on if it was set, so that `_batches` knows that it was.
        if has_other_epoch or epoch_was_set:
            self._batches.set_epoch(self.sampler.epoch)


def _pulses_in(dataset: Any) -> Any:
    """Return each event's pulses or nodes: those that the dataset stores, or else by a scan."""
    try:
        sizes = sizes_of(dataset)
    except NoSizes:
        sizes = sizes_of(dataset, atoms_in, cache=cache_name_for(dataset, "nodes"), workers=1)
    return single_size(sizes)


def _planned(
    sampler: Any,
    dataset: Any,
    sizes: Any,
    batch_size: int,
    drop_last: bool | None,
    workers: tuple[int, int],
    algorithm: int,
) -> Lenient:
    """Return the sampler behind a `LenMatchBatchSampler`.

    Args:
        sampler: the one that it was given, for its seed and its `num_samples`.
        sizes: each event's pulses.
        workers: the loader's workers to plan for under algorithm 1, and under any later one.
    """
    workers_in_algorithm_1, loader_workers = workers
    samples_per_chunk = chunk_sizes(dataset)
    chunks = None
    if samples_per_chunk:
        in_memory = getattr(dataset, "_cache_size", 1)  # of GraphNeT's `ParquetDataset`
        if features_of(algorithm).graphnet_short_batches:
            chunks = Chunks(
                samples_per_chunk, in_memory, loader_workers, short_batches=not drop_last
            )
        else:  # algorithm 1
            chunks = Chunks(samples_per_chunk, in_memory, workers_in_algorithm_1)
    options = _shared_options(sampler, dataset, chunks)
    options["algorithm"] = algorithm
    return Lenient(sizes, remainders_for(drop_last), batch_size=batch_size, padded=True, **options)


def _shared_options(sampler: Any, dataset: Any, chunks: Chunks | None) -> dict[str, Any]:
    """Return a plan's options for these chunks, with the seed and `num_samples` of `sampler`."""
    draws = getattr(sampler, "_draws", None)  # a `RandomChunkSampler`'s `num_samples`, if given
    return {
        "chunks": chunks,
        "seed": getattr(sampler, "seed", 0),
        "num_samples": None if draws == len(dataset) else draws,
    }


def _wraps_a_sampler(dataset: Any) -> bool:
    """Return whether this is a sampler that Lightning presents as a dataset, to share it out."""
    attributes = getattr(dataset, "__dict__", {})
    holds_a_sampler = any(isinstance(value, Sampler) for value in attributes.values())
    return holds_a_sampler and hasattr(dataset, "reset")
