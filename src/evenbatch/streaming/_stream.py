"""`Stream`: batches from an iterable of unknown length."""

import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from ..planning import PLAIN, Options, as_columns, remainder_in, whole
from ..serving import Ranks
from ..support import PlanError
from ._progress import Progress
from ._reader import Reader
from ._recipe import Recipe
from ._source import Source, TorchIterable, global_seeds, worker_info


class Stream(TorchIterable):
    """Packs an iterable into lists of samples under a cap, a buffer at a time.

    >>> stream = Stream("a bb ccc dddd eeeee".split(), measure=len, max_total=5)
    >>> sorted(len("".join(batch)) for batch in stream)
    [5, 5, 5]

    With PyTorch, pass it to `DataLoader(stream, batch_size=None, collate_fn=...)`, and that to
    `WeightedLoader`, which gives the loss weights, keeps the ranks in step and stores the position.

    Args:
        source: an iterable of samples, or a function that returns one. It may be endless. Its
            `set_epoch`, `state_dict` and `load_state_dict` are used if it has them.
        measure: gives a sample's size, or a dict of sizes.
        max_total: as for `Plan`, as are `max_samples`, `padded`, `pad_to_multiple_of`, `rows`,
            `oversize`, `accumulation_steps`, `drop_last`, `seed`, `shuffle` and `algorithm`.
        buffer: the samples that each loader worker reads before it packs them.
        sharded: True if each rank's source holds its own part, and False if all ranks read the
            same stream. With several ranks it must be given.
        shapes: with `padded`, the widths that batches are padded to.
        cost: what ranks are balanced on: the name of a size, or a function as for `Plan`.
        remainder: where ranks cannot get equal steps: "fill" adds fillers of loss weight 0,
            "drop" ends the epoch with the first rank that runs dry, and "uneven" lets them differ.
        lookahead: with `sharded=True`, the batches that a rank holds, to match them to those of
            the other ranks. The ranks communicate once in so many batches.
        timeout: the seconds that they then wait for each other, before they stop with an error.
        splits_workers: the source gives each loader worker its own part. By default that is true of
            Hugging Face's datasets and of WebDataset. Any other is read whole by every worker,
            which keeps its share: that is right whatever the source does, but slower.
        num_replicas: as for `DistributedBatchSampler`, as are `rank` and `process_group`.
    """

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        measure: Callable[[Any], Any],
        max_total: int | Mapping[str, int],
        buffer: int = 1000,
        sharded: bool | None = None,
        max_samples: int | None = None,
        padded: bool = False,
        pad_to_multiple_of: int | None = None,
        shapes: Sequence[int] | None = None,
        rows: int | None = None,
        cost: str | Callable[[Any], Any] | None = None,
        oversize: Literal["error", "alone", "skip"] = "error",
        accumulation_steps: int = 1,
        remainder: Literal["fill", "drop", "uneven"] | None = None,
        drop_last: bool = False,
        lookahead: int = 64,
        timeout: float = 600,
        splits_workers: bool | None = None,
        seed: int = 0,
        shuffle: bool = True,
        algorithm: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        process_group: Any = None,
    ) -> None:
        given = dict(locals())
        _check_arguments(given)
        given["remainder"] = remainder_in(given)
        recipe = Recipe(
            Source(source, splits_workers),
            measure,
            cost,
            {name: given[name] for name in _PACKING},
            whole("buffer", buffer, 1),
            whole("lookahead", lookahead, 1),
            float(timeout),
            sharded,
            global_seeds() if sharded else (0, 0, 0),
        )
        ranks = Ranks(num_replicas, rank, process_group)
        self._progress = Progress(recipe, ranks, process_group)
        self._shapes = recipe.shapes()
        self._passes_in_worker = 0
        if ranks.settled:
            self._progress.settled()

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
        if not self._progress.has_served and not worker_info():
            warnings.warn(
                "This process has served no batch of the stream, so the state is its start. With "
                "loader workers, iterate over WeightedLoader(loader), and save its state_dict().",
                stacklevel=2,
            )
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position in the next pass."""
        self._progress.load_state_dict(state, None)

    def __iter__(self) -> Iterator[list[Any]]:
        progress, info = self._progress, worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info:
            self._enter_worker()

        def read(recipe: Recipe, marks: Any) -> Any:
            return Reader(recipe, worker, workers).items(marks[0])

        how = f"{workers} (as worker {worker})" if workers > 1 else "1"
        recipe = progress.settled()
        may_fill = recipe.ranks > 1 or recipe.options().accumulation_steps > 1
        if not may_fill:
            yield from progress.serve_plainly(read, how)
            return
        for (batch, _, _), step, place in progress.serve(read, 1, how):
            if may_fill and not step.units_and_real()[1][place, step.seat]:
                may_fill = False
                warnings.warn(
                    "This batch is a filler, which repeats real data to keep the ranks in step. "
                    "Iterate over WeightedLoader(loader), where it weighs 0, or pass "
                    "remainder='drop' or 'uneven'.",
                    stacklevel=2,
                )
            yield batch

    def _enter_worker(self) -> None:
        """Begin a pass in a worker of a plain DataLoader."""
        if self._progress.settled().communicates:
            raise PlanError(
                "With sharded=True the ranks must agree on their steps, which loader workers "
                "cannot do. Iterate over evenbatch.WeightedLoader(loader)."
            )
        if self._passes_in_worker:  # a persistent worker never hears of set_epoch
            self.set_epoch(self.epoch + 1)
        self._passes_in_worker += 1


# The arguments that are also `Plan`'s options. The ranks are looked up apart.
_PACKING = [name for name in inspect.signature(Stream).parameters if name in Options.declared()]
_PACKING.remove("num_replicas")
_FIRST_ALGORITHM = 2  # that has streams


def _check_arguments(given: Mapping[str, Any]) -> None:
    """Check those of `Stream`'s arguments that a plan does not have, or has otherwise."""
    if not callable(given["measure"]):
        raise PlanError("measure must be a function from a sample to its size, such as len.")
    if given["max_total"] is None:
        raise PlanError("A Stream needs max_total. To cap a batch's count too, add max_samples.")
    if not (given["cost"] is None or isinstance(given["cost"], str) or callable(given["cost"])):
        raise PlanError("A Stream's cost is the name of a size, or a function of the sizes.")
    for name in ("sharded", "splits_workers"):
        if not (given[name] is None or isinstance(given[name], bool)):
            raise PlanError(f"{name} must be True or False, not {given[name]!r}.")
    if not isinstance(given["timeout"], numbers.Real) or not 0 < float(given["timeout"]) < 1e9:
        raise PlanError(f"timeout must be a positive number of seconds, not {given['timeout']!r}.")
    if given["algorithm"] is not None:
        whole("A Stream's algorithm", given["algorithm"], _FIRST_ALGORITHM)


Stream.__module__ = "evenbatch"  # its public path, which pickles then name


def progress_of(stream: Stream) -> Progress:
    """Return a stream's position. This is for the rest of the package, and is not public."""
    return stream._progress  # noqa: SLF001
