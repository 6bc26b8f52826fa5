"""Drop-ins for GraphNeT's samplers: change the import."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Sampler, SequentialSampler

from ..._migrations import with_added_attributes
from ...planning import ALGORITHM, Chunks, known_algorithm, view_of, whole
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
        self.dataset = self.data_source = data_source
        self.chunks = chunk_sizes(data_source) or [len(data_source)]
        self._draws = None if num_samples is None else whole("num_samples", num_samples, 1)
        self.num_samples = self._draws or len(data_source)
        self.seed = generator.initial_seed() if generator else 0
        self.epoch, self.shuffle, self.drop_last = 0, True, False
        self._advances, self._algorithm = True, known_algorithm(algorithm)
        self._single: Lenient | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("RandomChunkSampler", state))

    def set_epoch(self, epoch: int) -> None:
        """Until this is called, each pass takes the next epoch by itself."""
        self.epoch, self._advances = epoch, False

    def __len__(self) -> int:
        return len(self._indices())

    def __iter__(self) -> Iterator[int]:
        batches = self._indices()
        batches.set_epoch(self.epoch)
        self.epoch += self._advances
        for (index,) in batches:
            yield index

    def _indices(self) -> Lenient:
        """Return a sampler of single indices, which is planned at its first use."""
        if self._single is None:
            sizes = np.ones(len(self.data_source), np.uint8)
            options = _shared_options(self, self.dataset, Chunks(self.chunks))
            self._single = Lenient(
                sizes, ("fill",), batch_size=1, algorithm=self._algorithm, **options
            )
        return self._single


class _BatchSize(int):
    """Lightning rebuilds a batch sampler from its `batch_size`, so the rest travels with that."""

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
    _batches: Lenient
    _kept: Any = None  # which events the collate function keeps, if it drops any
    _arguments: Any = ()  # to plan again under a state's algorithm, if none was named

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
        workers_in_algorithm_1 = loader_workers  # where Lightning's rebuilding loses them
        if isinstance(batch_size, _BatchSize):
            algorithm = batch_size.options["algorithm"]
            loader_workers = batch_size.options["loader_workers"]
            if isinstance(sampler, SequentialSampler):  # the loader's unused one, in `predict`
                sampler, workers_in_algorithm_1 = batch_size.sampler, loader_workers
        # Lightning rebuilds this around its own DistributedSampler, which has `dataset`.
        dataset = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
        if dataset is None or _wraps_a_sampler(dataset):
            raise PlanError(
                f"A {type(sampler).__name__} has no data_source. Pass RandomChunkSampler(dataset); "
                "under Lightning, set use_distributed_sampler=False."
            )
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = _BatchSize(batch_size := whole("batch_size", batch_size, 1))
        self.batch_size.sampler = sampler
        self.batch_size.options = {"algorithm": algorithm, "loader_workers": loader_workers}
        try:
            sizes = sizes_of(dataset)
        except NoSizes:
            sizes = sizes_of(dataset, atoms_in, cache=cache_name_for(dataset, "nodes"), workers=1)
        workers = workers_in_algorithm_1, loader_workers
        arguments = sampler, dataset, single_size(sizes), batch_size, drop_last, workers
        self._batches = _planned(
            *arguments, ALGORITHM if algorithm is None else known_algorithm(algorithm)
        )
        self._arguments = arguments if algorithm is None else ()
        kept = np.asarray(single_size(sizes)) >= LEAST_PULSES
        self._kept = kept if kept.any() and not kept.all() else None
        self._follows = isinstance(sampler, DistributedSampler)

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)
        if self._follows:
            self.sampler.set_epoch(epoch)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        self._follow()
        return self._batches.state_dict(steps_done)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._follow()
        batches = self._batches
        # Algorithms differ in an option here, so the inner sampler cannot change by itself.
        stored: Any = state.get("algorithm") if isinstance(state, Mapping) else None
        is_other = stored in range(1, ALGORITHM + 1) and stored != batches.plan.algorithm
        if self._arguments and is_other:
            arguments: Any = *self._arguments, stored
            batches = _planned(*arguments)
            batches.set_epoch(self._batches.epoch)
        batches.load_state_dict(state)
        self._batches = batches
        self.set_epoch(self._batches.epoch)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self._batches)

        def served() -> Iterator[list[int]]:
            self._follow()
            if self._kept is None:
                yield from batches
                return
            rank, position = self._batches.rank, self._batches.next_pass()
            plan = view_of(self._batches.plan)
            traded = traded_batches(plan, position.epoch_plan, rank, self._kept)
            rest = traded[position.start - position.epoch_plan.first_step :]
            for _, batch in zip(batches, rest, strict=True):
                yield batch

        return served()

    def _follow(self) -> None:
        """Take the inner sampler's epoch, since Lightning tells only that one."""
        if self._follows and (
            self.sampler.epoch != self._batches.epoch
            or not getattr(self.sampler, "_advances", True)
        ):
            self._batches.set_epoch(self.sampler.epoch)


def _planned(
    sampler: Any,
    dataset: Any,
    sizes: Any,
    batch_size: int,
    drop_last: bool | None,
    workers: tuple[int, int],
    algorithm: int,
) -> Lenient:
    """Plan the batches. `workers` are the loader's in algorithm 1, and in later ones."""
    chunks = None
    if counts := chunk_sizes(dataset):
        held, is_later = getattr(dataset, "_cache_size", 1), algorithm > 1
        chunks = Chunks(counts, held, workers[is_later], is_later and not drop_last)
    options = _shared_options(sampler, dataset, chunks) | {"algorithm": algorithm}
    return Lenient(sizes, remainders_for(drop_last), batch_size=batch_size, padded=True, **options)


def _shared_options(sampler: Any, dataset: Any, chunks: Chunks | None) -> dict[str, Any]:
    """Return the plan's options that GraphNeT's sampler of indices stands for."""
    draws = getattr(sampler, "_draws", None)
    return {
        "chunks": chunks,
        "seed": getattr(sampler, "seed", 0),
        "num_samples": None if draws == len(dataset) else draws,
    }


def _wraps_a_sampler(dataset: Any) -> bool:
    """Return whether this is a sampler that Lightning presents as a dataset, to share it out."""
    return any(
        isinstance(part, Sampler) for part in getattr(dataset, "__dict__", {}).values()
    ) and hasattr(dataset, "reset")
