"""The source of batches that serves a stream, through a DataLoader's workers if it has any."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..planning import Options
from ..serving import BatchInfo, Coverage, Place, Ranks, loader_for_a_look, with_details
from ..support import PlanError
from ._loading import loading_of
from ._progress import Loading
from ._recipe import Recipe
from ._steps import Step
from ._stream import Stream, copy_for_a_look, progress_of
from ._turns import End, Item, Mark


def stream_in(loader: Any) -> Stream | None:
    """Return the stream that `loader` is, or loads."""
    dataset = loader if isinstance(loader, Stream) else getattr(loader, "dataset", None)
    if not isinstance(dataset, Stream):
        return None
    if dataset is not loader and loader.batch_size is not None:
        raise PlanError(
            "A Stream makes the batches itself. Pass batch_size=None to the DataLoader."
        )
    return dataset


class StreamedSource:
    """A `Source` of a stream's batches.

    Args:
        loader: a DataLoader of `stream`, or `stream` itself.
        move: puts a batch on its device, for a wrapper around `loader` that would have.
    """

    over, steps = "step", None

    def __init__(
        self, stream: Stream, loader: Any, across_ranks: bool, move: Callable[[Any], Any] | None
    ) -> None:
        self._move = move
        self._stream, self._progress, self._across_ranks = stream, progress_of(stream), across_ranks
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

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        if start_step:
            raise PlanError("A stream cannot seek. Go on from a state_dict() instead.")
        self._stream.set_epoch(epoch)

    def length(self) -> int:
        raise TypeError("A stream has no length.")

    def pairs(self) -> Iterator[tuple[Any, BatchInfo]]:
        stream, progress = self._stream, self._progress
        weighted_step = None
        coverage = Coverage(is_resumed=progress.start.batches + progress.start.served > 0)
        for item, step, place in progress.serve(_noting_ends(loading_of(self._loader), coverage)):
            if step is not weighted_step:
                weighted_step, table = step, _weights(step, self._across_ranks).tolist()
            batch, turns, number = item
            span = turns.span_of(number)
            indices, ends_step = turns.indices[span].tolist(), place == len(step.items) - 1
            weights = dict(zip(("samples", *turns.names), table[place], strict=True))
            is_filler = not weights["samples"]
            sizes = dict(zip(turns.names, turns.sizes[:, span].tolist(), strict=True))
            shape = stream.shape_of(sizes) if stream.shapes else None
            info = BatchInfo(indices, weights, is_filler, progress.epoch, step.number, ends_step)
            info = with_details(info, sizes, shape, coverage)
            yield self._move(batch) if self._move else batch, info
        coverage.is_finished = True

    def look(self, **loading: Any) -> Iterator[tuple[Any, BatchInfo]]:
        stream = loader = copy_for_a_look(self._stream)
        if self._loader is not None:
            loader = loader_for_a_look(self._loader, stream, batch_size=None, **loading)
        return StreamedSource(stream, loader, self._across_ranks, self._move).pairs()

    def place(self) -> Place:
        return Place(self.epoch, self._progress.start.step, None)

    def compare_ranks(self) -> None:
        self._progress.compare_ranks()

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        return self._progress.state_dict(behind)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._progress.load_state_dict(state, loading_of(self._loader).workers)


def _noting_ends(loading: Loading, coverage: Coverage) -> Loading:
    """Return the same loading, which also fills in `coverage` from the readers' last words."""

    def read(recipe: Recipe, marks: tuple[Mark, ...]) -> Iterator[Item | End]:
        ends: list[End] = []
        for item in loading.read(recipe, marks):
            if isinstance(item, End):
                ends.append(item)
                coverage.length = max(end.length for end in ends)
                # What was skipped before a restart is not known.
                is_counted = not (coverage.is_resumed and recipe.packing["oversize"] == "skip")
                if is_counted and len(ends) == len(marks) and recipe.serves_every_index(len(marks)):
                    coverage.skipped = sum(end.skipped for end in ends)
            yield item

    return loading._replace(read=read)


def _weights(step: Step, across_ranks: bool) -> Any:
    """Return a row for each of the step's batches: its weight for each unit, as a plan has it."""
    units, real = step.units_and_real()
    in_batch = units.mean(axis=1) if across_ranks else units[:, step.seat]
    in_step = np.maximum(units[real].sum(axis=0), 1)
    return in_batch * real[:, step.seat, None] * real.shape[1] / in_step
