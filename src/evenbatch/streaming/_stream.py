"""`Stream`: batches from an iterable of unknown length.

The class checks its arguments into a `Recipe`, and leaves the passes and the position to a
`Progress`. A `WeightedLoader` does not call its `__iter__`, but goes through `_loader`.

Words used here:

- A *pass* is one iteration over the stream. A *look* is one that only peeks, as
  `next(iter(loader))`.
- A *filler* is a batch that repeats a sample, for a rank that has no real one. Only a
  `WeightedLoader` can give it the loss weight 0.
- A *plain* DataLoader is one that no `WeightedLoader` wraps. Its workers each run `__iter__` on a
  copy of the stream.
"""

import copy
import dataclasses
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from .._migrations import with_added_attributes
from ..calibration import Calibration, as_calibration, warn_of_bad_time_fit
from ..planning import (
    NEWEST_ALGORITHM,
    PLAIN,
    as_columns,
    as_cost,
    known_algorithm,
    remainder_in,
    whole,
)
from ..serving import Ranks
from ..sizes import as_measure
from ..support import PlanError
from ._packing import BufferPacker, EndOfWorker, PackedBatch, WorkerPosition
from ._plain_workers import compared_among_workers
from ._progress import Loading, Progress
from ._reading import IterableSource, StandsForSource, global_seeds, worker_info
from ._recipe import FIRST_ALGORITHM, Recipe
from ._shards import Shards

_ENDLESS = 1 << 40  # more samples than any memory holds
_FETCHED_AHEAD = 8  # batches that a worker may have made, when only one was wanted
_NO_SALT = (0, 0, 0)
_LONGEST_TIMEOUT = 1e9  # seconds


class Stream(StandsForSource):
    """Packs an iterable into lists of samples under a cap, a buffer at a time.

    >>> stream = Stream("a bb ccc dddd eeeee".split(), measure=len, max_total=5)
    >>> sorted(len("".join(batch)) for batch in stream)
    [5, 5, 5]

    With PyTorch, pass it to `DataLoader(stream, batch_size=None, collate_fn=...)`, and that to
    `WeightedLoader`, which gives the loss weights, keeps the ranks in step and stores the position.

    Args:
        source: an iterable of samples, or a function that returns one. It may be endless. Its
            `set_epoch`, `state_dict` and `load_state_dict` are used if it has them. With `shards`,
            a function that takes one shard and returns such an iterable.
        shards: a list of them, such as paths, or a mapping from each to its rough size. The stream
            shuffles them, deals them to ranks and workers, and can go on under other ones.
        measure: gives a sample's size, or a dict of sizes. For ASE's `Atoms`, it may be what
            `read_sizes` takes, with its `cutoff` and `max_neighbors`.
        max_total: as for `Plan`, as are `global_batch_size`, `max_samples`, `padded`, `padded_per`,
            `pad_to_multiple_of`, `rows`, `oversize`, `accumulation_steps`, `drop_last`, `seed`,
            `shuffle` and `algorithm`.
        calibration: as for `DistributedBatchSampler`.
        buffer: the samples that each loader worker reads before it packs them.
        sharded: True if each rank's source holds its own part, and False if all ranks read the
            same stream. With several ranks and no `shards`, it must be given.
        shapes: with `padded`, the widths that batches are padded to.
        cost: what ranks are balanced on: as for `Plan`, but no array.
        remainder: where ranks cannot get equal steps: "fill" adds fillers of loss weight 0,
            "drop" ends the epoch with the first rank that runs dry, and "uneven" lets them differ.
        lookahead: with `shards` or `sharded=True`, the batches that a rank holds, to match them to
            the other ranks'. The ranks communicate once in so many batches.
        timeout: the seconds that they then wait for each other, before they stop with an error.
            By default, as long as their process group does.
        splits_workers: the source gives each loader worker its own part. By default that is true of
            Hugging Face's datasets, and of WebDataset and lhotse's Shar if they are set to split.
            Any other is read whole by every worker, which keeps its share: that is right whatever
            the source does, but slower.
        num_replicas: as for `DistributedBatchSampler`, as are `rank` and `process_group`.
    """

    def __init__(
        self,
        source: Iterable[Any] | Callable[..., Iterable[Any]],
        *,
        measure: Callable[[Any], Any] | str | Sequence[str],
        cutoff: float | None = None,
        max_neighbors: int | None = None,
        max_total: int | Mapping[str, int] | None = None,
        global_batch_size: int | None = None,
        calibration: Calibration | str | os.PathLike[str] | None = None,
        shards: Iterable[Any] | Mapping[Any, float] | None = None,
        buffer: int = 1000,
        sharded: bool | None = None,
        max_samples: int | None = None,
        padded: bool = False,
        padded_per: str | None = None,
        pad_to_multiple_of: int | None = None,
        shapes: Sequence[int] | None = None,
        rows: int | None = None,
        cost: str | os.PathLike[str] | Callable[[Any], Any] | None = None,
        oversize: Literal["error", "alone", "skip"] = "error",
        accumulation_steps: int = 1,
        remainder: Literal["fill", "drop", "uneven"] | None = None,
        drop_last: bool = False,
        lookahead: int = 64,
        timeout: float | None = None,
        splits_workers: bool | None = None,
        seed: int = 0,
        shuffle: bool = True,
        algorithm: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        process_group: Any = None,
    ) -> None:
        cost = as_cost(cost)
        measure = as_measure(measure, cutoff, max_neighbors)
        if not callable(measure):
            raise PlanError("measure must be a function from a sample to its size, such as len.")
        if max_total is None and global_batch_size is None and calibration is None:
            raise PlanError(
                "A Stream needs max_total, global_batch_size or calibration. To cap a batch's "
                "count too, add max_samples."
            )
        _check_splitting(shards, sharded, splits_workers)
        _check_cost(cost)
        _check_timeout(timeout)
        _check_algorithm(algorithm)
        packing = {  # the arguments that are also `Plan`'s options
            "max_total": max_total,
            "global_batch_size": global_batch_size,
            "max_samples": max_samples,
            "padded": padded,
            "padded_per": padded_per,
            "pad_to_multiple_of": pad_to_multiple_of,
            "shapes": shapes,
            "rows": rows,
            "oversize": oversize,
            "accumulation_steps": accumulation_steps,
            "remainder": remainder_in({"remainder": remainder, "drop_last": drop_last}),
            "seed": seed,
            "shuffle": shuffle,
            "algorithm": algorithm or NEWEST_ALGORITHM,
        }
        calibration = as_calibration(calibration)
        if calibration and cost is None:
            warn_of_bad_time_fit(calibration)
            cost = calibration.cost

        checked_source: IterableSource | Shards
        if shards is None:
            checked_source = IterableSource(source, splits_workers)
            # A source that splits itself between ranks may go by the global random generators.
            salt = global_seeds() if sharded else _NO_SALT
        else:
            checked_source = Shards(source, shards)
            salt = _NO_SALT
            sharded = True  # each rank reads shards of its own
        recipe = Recipe(
            source=checked_source,
            measure=measure,
            cost=cost,
            packing=packing,
            buffer=min(whole("buffer", buffer, 1), _ENDLESS),
            lookahead=min(whole("lookahead", lookahead, 1), _ENDLESS),
            timeout=None if timeout is None else float(timeout),
            sharded=sharded,
            salt=salt,
            calibration=calibration,
        )
        ranks = Ranks(num_replicas, rank, process_group)
        user_named_algorithm = algorithm is not None  # otherwise a loaded state brings its own
        self._progress = Progress(recipe, ranks, process_group, user_named_algorithm)
        self._accepts_fillers = remainder == "fill"
        self._shapes = recipe.shapes()
        self._passes_in_worker = 0
        # If the process group is yet to start, the first pass checks the ranks instead.
        if ranks.settled:
            self._progress.check_and_announce()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("Stream", state))

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self._progress.epoch

    @property
    def filler_share(self) -> float:
        """The share of all ranks' batches that were fillers, so far in this pass."""
        position = self._progress.position
        return position.fillers / max(position.batches, 1)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Every `(rows, width)` that a batch can have. Empty without `shapes`."""
        return list(self._shapes)

    def shape_of(self, sizes: Any) -> tuple[int, int]:
        """Return the shape of the batch whose samples have these sizes, for a collate function."""
        columns = as_columns(sizes)
        # A stream with shapes caps only one size. `PLAIN` names sizes that are not in a dict.
        name = self._progress.recipe.capped_names[0]
        lengths = columns.get(name, columns.get(PLAIN, ()))
        longest = max(lengths, default=0)
        wide_enough = ((rows, width) for rows, width in self._shapes if width >= longest)
        rows, width = next(wide_enough, (0, 0))  # the narrowest of them
        if not 0 < len(lengths) <= rows:
            raise PlanError(
                f"These sizes fit none of the shapes {self._shapes}. Make the stream with shapes=, "
                "and pass the sizes that its measure gives."
            )
        return rows, width

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass.

        A position that was loaded is kept if this is its epoch, and forgotten otherwise.
        """
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out by this process. It holds no sample."""
        if self._progress.is_read_in_workers and not worker_info():
            raise PlanError(
                "The stream is read in a DataLoader's workers, so this process does not know how "
                "far it is, and a restart would repeat samples. Iterate over "
                "evenbatch.WeightedLoader(loader), and save its state_dict()."
            )
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass."""
        self._progress.load_state_dict(state, workers=None)

    def __iter__(self) -> Iterator[list[Any]]:
        """Yield the next pass's batches as lists of samples; in a loader worker, its share.

        The loop gets no loss weights here, so a filler raises `PlanError`, unless the user has
        passed `remainder="fill"`.
        """
        progress = self._progress
        info = worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info:
            self._enter_worker(workers)

        def read(
            recipe: Recipe, positions: tuple[WorkerPosition, ...]
        ) -> Iterator[PackedBatch | EndOfWorker]:
            """Start this process's one reader at its position."""
            if not info:
                return BufferPacker(recipe, worker, workers).items(positions[0])
            # torch draws a base seed anew in each pass, and adds each worker's number to it.
            base_seed = info.seed - worker
            if recipe.epoch is None:
                recipe = dataclasses.replace(recipe, pass_seed=base_seed)
            items = BufferPacker(recipe, worker, workers).items(positions[0])
            # Workers that each read the whole source must see the same samples, so compare them.
            if workers > 1 and not recipe.source.splits_workers:
                this_pass = progress.name, base_seed, recipe.epoch, self._passes_in_worker
                return compared_among_workers(items, workers, repr(this_pass))
            return items

        workers_in_words = f"{workers} (as worker {worker})" if workers > 1 else "1"
        loading = Loading(read, readers=1, workers=workers_in_words)
        recipe = progress.checked_recipe()
        may_fill = recipe.ranks > 1 or recipe.options().accumulation_steps > 1
        # If each batch is a whole step of the only rank, and needs no ledger, a quicker way serves.
        if not (may_fill or recipe.has_shards or recipe.step_samples):
            yield from progress.serve_plainly(loading)
            return
        for (batch, _, _), step, place in progress.serve(loading):
            if not self._accepts_fillers and step.is_filler(place):
                raise PlanError(
                    "The next batch is a filler, which repeats a sample to keep the ranks in step, "
                    "and this loop has no weights to cancel it. Iterate over "
                    "evenbatch.WeightedLoader(loader), where it weighs 0. Or pass remainder='drop' "
                    "or 'uneven'; or remainder='fill', if a few repeats do no harm."
                )
            yield batch

    def _users_source(self) -> Any:
        return self._progress.recipe.source.users_source

    def _enter_worker(self, workers: int) -> None:
        """Begin a pass in a worker of a plain DataLoader.

        It raises `PlanError` if steps need other ranks or workers. A persistent worker moves on to
        the next epoch by itself, unless its last pass may have been a look on only some of the
        ranks, which raises too.
        """
        recipe, position = self._progress.checked_recipe(), self._progress.position
        if recipe.communicates or (recipe.step_samples and workers > 1):
            raise PlanError(
                "With shards, sharded=True or global_batch_size, steps are made from all ranks or "
                "workers together, which a worker cannot do. Iterate over "
                "evenbatch.WeightedLoader(loader)."
            )
        if self._passes_in_worker:  # a persistent worker never hears of set_epoch
            may_have_been_a_look = not position.finished and position.step <= _FETCHED_AHEAD
            if recipe.ranks > 1 and may_have_been_a_look:
                raise PlanError(
                    "The last pass was left after a few batches, and persistent workers would take "
                    "it for an epoch, which other ranks may not. Iterate over "
                    "evenbatch.WeightedLoader(loader), or pass persistent_workers=False."
                )
            self.set_epoch(self.epoch + 1)
        self._passes_in_worker += 1
        self._progress.note_worker()


def _check_splitting(shards: object, sharded: object, splits_workers: object) -> None:
    """Raise `PlanError` for bad values of the arguments that say who splits the source."""
    if shards is not None and False in (sharded, splits_workers):
        raise PlanError(
            "With shards, the stream splits the data. Remove sharded and splits_workers."
        )
    for name, value in (("sharded", sharded), ("splits_workers", splits_workers)):
        if not (value is None or isinstance(value, bool)):
            raise PlanError(f"{name} must be True or False, not {value!r}.")


def _check_cost(cost: object) -> None:
    """Raise `PlanError` for a cost that a stream cannot use, such as an array."""
    if not (cost is None or isinstance(cost, str) or callable(cost)):
        raise PlanError("A Stream's cost is the name of a size, or a function of the sizes.")


def _check_timeout(timeout: object) -> None:
    """Raise `PlanError` unless the timeout is None or a positive number of seconds."""
    if timeout is None:
        return
    if not (isinstance(timeout, numbers.Real) and 0 < float(timeout) < _LONGEST_TIMEOUT):
        raise PlanError(f"timeout must be a positive number of seconds, not {timeout!r}.")


def _check_algorithm(algorithm: object) -> None:
    """Raise `PlanError` for an algorithm that has no streams, or that this release lacks."""
    if algorithm is not None:
        whole("A Stream's algorithm", algorithm, FIRST_ALGORITHM)
        known_algorithm(algorithm)


Stream.__module__ = "evenbatch"  # its public path, which pickles then name


def progress_of(stream: Stream) -> Progress:
    """Return a stream's `Progress`. This is for the rest of the package, and is not public."""
    return stream._progress  # noqa: SLF001


def copy_for_a_look(stream: Stream) -> Stream:
    """Return a stream of the same epoch, whose reading leaves this one alone. It is not public."""
    other = copy.copy(stream)
    vars(other)["_progress"] = progress_of(stream).for_a_look()
    return other
