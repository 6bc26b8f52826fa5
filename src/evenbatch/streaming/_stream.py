"""`Stream`: batches from an iterable of unknown length."""

import copy
import dataclasses
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from .._migrations import with_added_attributes
from ..calibration import Calibration, as_calibration, warn_of_bad_time_fit
from ..planning import (
    NEWEST_ALGORITHM,
    PLAIN,
    Options,
    as_columns,
    as_cost,
    known_algorithm,
    remainder_in,
    whole,
)
from ..serving import Ranks
from ..sizes import as_measure
from ..support import PlanError
from ._packing import BufferPacker
from ._plain_workers import compared_among_workers
from ._progress import Loading, Progress
from ._reading import IterableSource, StandsForSource, global_seeds, worker_info
from ._recipe import FIRST_ALGORITHM, Recipe
from ._shards import Shards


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
        cost, measure = as_cost(cost), as_measure(measure, cutoff, max_neighbors)
        given = dict(locals())
        _check_arguments(given)
        given |= {"remainder": remainder_in(given), "algorithm": algorithm or NEWEST_ALGORITHM}
        if (found := as_calibration(calibration)) and cost is None:
            warn_of_bad_time_fit(found)
            cost = found.cost
        recipe = Recipe(
            IterableSource(source, splits_workers) if shards is None else Shards(source, shards),
            given["measure"],
            cost,
            {name: given[name] for name in _PACKING},
            min(whole("buffer", buffer, 1), _ENDLESS),
            min(whole("lookahead", lookahead, 1), _ENDLESS),
            None if timeout is None else float(timeout),
            sharded if shards is None else True,
            global_seeds() if sharded and shards is None else (0, 0, 0),
            calibration=found,
        )
        ranks = Ranks(num_replicas, rank, process_group)
        self._progress = Progress(recipe, ranks, process_group, algorithm is not None)
        self._accepts_fillers = remainder == "fill"
        self._shapes = recipe.shapes()
        self._passes_in_worker = 0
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
        """The shape of the batch whose samples have these sizes, for a collate function."""
        columns, (name, *_) = as_columns(sizes), self._progress.recipe.capped
        lengths = columns.get(name, columns.get(PLAIN, ()))
        fitting = [
            (rows, width) for rows, width in self._shapes if width >= max(lengths, default=0)
        ]
        if not fitting or not 0 < len(lengths) <= fitting[0][0]:
            raise PlanError(
                f"These sizes fit none of the shapes {self._shapes}. Make the stream with shapes=, "
                "and pass the sizes that its measure gives."
            )
        return fitting[0]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. The current one keeps a position that was loaded."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that this process has handed out. It holds no sample."""
        if self._progress.is_read_in_workers and not worker_info():
            raise PlanError(
                "The stream is read in a DataLoader's workers, so this process does not know how "
                "far it is, and a restart would repeat samples. Iterate over "
                "evenbatch.WeightedLoader(loader), and save its state_dict()."
            )
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass."""
        self._progress.load_state_dict(state, None)

    def __iter__(self) -> Iterator[list[Any]]:
        progress, info = self._progress, worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info:
            self._enter_worker(workers)

        def read(recipe: Recipe, marks: Any) -> Any:
            if info and recipe.epoch is None:  # torch draws the workers' seeds anew in each pass
                recipe = dataclasses.replace(recipe, pass_seed=info.seed - worker)
            items = BufferPacker(recipe, worker, workers).items(marks[0])
            if workers > 1 and not recipe.source.splits_workers:
                this_pass = progress.name, info.seed - worker, recipe.epoch, self._passes_in_worker
                return compared_among_workers(items, workers, repr(this_pass))
            return items

        loading = Loading(read, 1, f"{workers} (as worker {worker})" if workers > 1 else "1")
        recipe = progress.settled()
        may_fill = recipe.ranks > 1 or recipe.options().accumulation_steps > 1
        if not (may_fill or recipe.has_shards or recipe.step_samples):
            yield from progress.serve_plainly(loading)
            return
        for (batch, _, _), step, place in progress.serve(loading):
            if not (self._accepts_fillers or step.units_and_real()[1][place, step.seat]):
                raise PlanError(
                    "The next batch is a filler, which repeats a sample to keep the ranks in step, "
                    "and this loop has no weights to cancel it. Iterate over "
                    "evenbatch.WeightedLoader(loader), where it weighs 0. Or pass remainder='drop' "
                    "or 'uneven'; or remainder='fill', if a few repeats do no harm."
                )
            yield batch

    def _users_source(self) -> Any:
        return self._progress.recipe.source.given

    def _enter_worker(self, workers: int) -> None:
        """Begin a pass in a worker of a plain DataLoader."""
        recipe, position = self._progress.settled(), self._progress.position
        if recipe.communicates or (recipe.step_samples and workers > 1):
            raise PlanError(
                "With shards, sharded=True or global_batch_size, steps are made from all ranks or "
                "workers together, which a worker cannot do. Iterate over "
                "evenbatch.WeightedLoader(loader)."
            )
        if self._passes_in_worker:  # a persistent worker never hears of set_epoch
            if recipe.ranks > 1 and not position.finished and position.step <= _LOOK:
                raise PlanError(
                    "The last pass was left after a few batches, and persistent workers would take "
                    "it for an epoch, which other ranks may not. Iterate over "
                    "evenbatch.WeightedLoader(loader), or pass persistent_workers=False."
                )
            self.set_epoch(self.epoch + 1)
        self._passes_in_worker += 1
        self._progress.note_worker()


# The arguments that are also `Plan`'s options. The ranks are looked up apart.
_PACKING = [name for name in inspect.signature(Stream).parameters if name in Options.declared()]
_PACKING.remove("num_replicas")
_ENDLESS = 1 << 40  # more samples than any memory holds
_LOOK = 8  # batches that a worker may have fetched ahead, when only one was wanted


def _check_arguments(given: Mapping[str, Any]) -> None:
    """Check those of `Stream`'s arguments that a plan does not have, or has otherwise."""
    if not callable(given["measure"]):
        raise PlanError("measure must be a function from a sample to its size, such as len.")
    if all(given[name] is None for name in ("max_total", "global_batch_size", "calibration")):
        raise PlanError(
            "A Stream needs max_total, global_batch_size or calibration. To cap a batch's count "
            "too, add max_samples."
        )
    if given["shards"] is not None and False in (given["sharded"], given["splits_workers"]):
        raise PlanError(
            "With shards, the stream splits the data. Remove sharded and splits_workers."
        )
    if not (given["cost"] is None or isinstance(given["cost"], str) or callable(given["cost"])):
        raise PlanError("A Stream's cost is the name of a size, or a function of the sizes.")
    for name in ("sharded", "splits_workers"):
        if not (given[name] is None or isinstance(given[name], bool)):
            raise PlanError(f"{name} must be True or False, not {given[name]!r}.")
    timeout = given["timeout"]
    if timeout is not None and not (isinstance(timeout, numbers.Real) and 0 < float(timeout) < 1e9):
        raise PlanError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if given["algorithm"] is not None:
        whole("A Stream's algorithm", given["algorithm"], FIRST_ALGORITHM)
        known_algorithm(given["algorithm"])


Stream.__module__ = "evenbatch"  # its public path, which pickles then name


def progress_of(stream: Stream) -> Progress:
    """Return a stream's position. This is for the rest of the package, and is not public."""
    return stream._progress  # noqa: SLF001


def copy_for_a_look(stream: Stream) -> Stream:
    """Return a stream of the same epoch, whose reading leaves this one alone. It is not public."""
    other = copy.copy(stream)
    vars(other)["_progress"] = progress_of(stream).for_a_look()
    return other
