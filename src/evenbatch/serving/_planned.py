"""The source of batches that follows a plan."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import Any

import numpy as np

from ..planning import Options, Samples
from ..support import PlanError, is_started
from . import _spot_check
from ._agreement import check_agreement
from ._batch_info import BatchInfo, Coverage, step_with_details
from ._collated import PaddingWatch
from ._cursor import Cursor
from ._loaders import loader_for_a_look
from ._position import Phase, Position
from ._ranks import Ranks
from ._source import Place

_BLOCK = 32  # batches whose sizes are looked up at once


class PlannedSource:
    """A `Source` of the batches that a DataLoader loads for our sampler.

    A loader with workers draws from the sampler ahead of training. So this counts the batches that
    come out of the loader, and stores that position in place of the sampler's.

    Args:
        loader: what is iterated. `inner` is the DataLoader itself, if `loader` wraps one.
        sampler: the `DistributedBatchSampler` of that loader, whose cursor is `cursor`.
        over, across_ranks, spot_check: as for `WeightedLoader`.
    """

    def __init__(
        self,
        loader: Any,
        inner: Any,
        sampler: Any,
        cursor: Cursor,
        over: str,
        across_ranks: bool,
        spot_check: bool,
    ) -> None:
        self._loader, self._inner, self._sampler, self._cursor = loader, inner, sampler, cursor
        self.over, self._across_ranks = over, across_ranks
        self._checks_samples = spot_check and not cursor.provenance.measured
        self._padding_watch = PaddingWatch() if spot_check else None
        self._pass: Position | None = None  # the one that batches were last handed out from
        self._recent: collections.deque[int] = collections.deque()  # positions after those
        self._is_finished = False
        self._dataset_length: int | None = None  # at the first pass

    @property
    def ranks(self) -> Ranks:
        return self._cursor.ranks

    @property
    def options(self) -> Options:
        return self._cursor.plan_so_far.options

    @property
    def steps(self) -> int:
        return self._cursor.plan.num_steps

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        self._sampler.set_epoch(epoch, start_step)

    def length(self) -> int:
        return len(self._sampler)

    def pairs(self) -> Iterator[tuple[Any, BatchInfo]]:
        cursor, infos, self._pass = self._cursor, None, None
        self._refuse_changed_dataset()
        if self._checks_samples:
            _spot_check.spot_check(cursor.plan.samples, self._inner)
            self._checks_samples = False
        # A loader that counts epochs itself, as Accelerate's does, would impose its own count.
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self.epoch)
        for batch in self._loader:
            # Only now is it certain where the pass began: torchdata loads its state this late.
            infos = infos or self._infos()
            info = next(infos)
            if self._padding_watch:
                self._padding_watch.check(self.options, info.sizes, batch)
            yield batch, info
        self._is_finished = True

    def _refuse_changed_dataset(self) -> None:
        """Raise `PlanError` if the dataset has grown or shrunk since the first pass."""
        length = length_hint(self._inner.dataset)
        if self._dataset_length not in (None, length):
            raise PlanError(
                f"The dataset had {self._dataset_length:,} samples and now has {length:,}, but its "
                "batches were planned for the first. Make a new sampler and loader for the new "
                "data. In a trainer, start a new run for it."
            )
        self._dataset_length = length

    def look(self, **loading: Any) -> Iterator[tuple[Any, BatchInfo]]:
        inner, cursor = self._inner, self._cursor.settled().copy()
        batches = cursor.batches(cursor.position)
        if self._sampler is inner.batch_sampler:
            loading |= {"batch_sampler": batches}
        else:  # the dataset gets each whole batch
            loading |= {"sampler": batches, "batch_size": None}
        loader = loader_for_a_look(inner, inner.dataset, **loading)
        infos = (info for _, info in infos_of_pass(cursor, self.over, self._across_ranks))
        return zip(loader, infos, strict=True)

    def _infos(self) -> Iterator[BatchInfo]:
        """Yield what each batch of the pass under way is, and note that it was handed out."""
        position = self._pass = self._cursor.position
        recent = self._recent = collections.deque([position.start], position.stride + 1)
        last_step = position.epoch_plan.last_step - 1
        for after, info in infos_of_pass(self._cursor, self.over, self._across_ranks):
            recent.append(after)
            self._is_finished = info.ends_step and info.step == last_step
            yield info

    def place(self) -> Place:
        position = self._cursor.settled().next_pass()
        return Place(self.epoch, position.start_step, position.epoch_plan.last_step)

    def compare_ranks(self) -> None:
        if is_started() and self.ranks.likely_size > 1:
            check_agreement(self._cursor.facts(), self._cursor.rank(), None)

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        cursor = self._cursor.settled()
        position = cursor.position
        if self._pass is position:
            done = self._recent[max(len(self._recent) - 1 - behind, 0)]
            return cursor.state_at(position, done, self._is_finished and not behind)
        if position.phase is Phase.EXHAUSTED:
            position = cursor.next_pass()
        return cursor.state_at(position, position.start)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.go_to(*self._cursor.loaded(state))


def infos_of_pass(cursor: Cursor, over: str, across_ranks: bool) -> Iterator[tuple[int, BatchInfo]]:
    """Yield a pair for each of this rank's batches in the pass under way.

    The first entry is the position after that batch: each step of the epoch takes `stride` of
    those. The second is the batch's `BatchInfo`, with the weights that `over` and `across_ranks`
    choose.
    """
    position, samples = cursor.position, cursor.plan.samples
    shapes, epoch = cursor.plan.problem.shapes, position.epoch_plan.epoch
    weights_by_unit = {
        unit: cursor.loss_weights(position, unit, over, across_ranks).tolist()
        for unit in ("samples", *samples.names)
    }
    count = len(weights_by_unit["samples"])
    coverage = _coverage_of_pass(cursor)
    batches = _with_sizes(samples, cursor.batches(position))
    for number, (done, (indices, sizes)) in enumerate(
        zip(position.after_each_batch(), batches, strict=False)
    ):
        weights = {unit: column[number] for unit, column in weights_by_unit.items()}
        is_last = number == count - 1
        info = BatchInfo(
            indices,
            weights,
            filler=not weights["samples"],
            epoch=epoch,
            step=(done - 1) // position.stride,
            ends_step=is_last or done % position.stride == 0,
        )
        shape = shapes.of({name: np.array(sizes[name]) for name in sizes}) if shapes else None
        coverage.is_finished = is_last  # all of the pass's batches share this object
        yield done, info._replace(step=step_with_details(info.step, sizes, shape, coverage))


def _with_sizes(
    samples: Samples, batches: Iterator[list[int]]
) -> Iterator[tuple[list[int], dict[str, list[int]]]]:
    """Yield each batch with its samples' sizes by name."""
    # NumPy takes about as long for one batch as for many.
    while block := list(itertools.islice(batches, _BLOCK)):
        indices = np.array([*itertools.chain.from_iterable(block)])
        rows, end = samples.sizes[:, samples.classes_of(indices)].tolist(), 0
        for batch in block:
            start, end = end, end + len(batch)
            yield (
                batch,
                {name: row[start:end] for name, row in zip(samples.names, rows, strict=True)},
            )


def _coverage_of_pass(cursor: Cursor) -> Coverage:
    problem = cursor.plan.problem
    coverage = Coverage(is_resumed=cursor.position.start > 0, length=len(problem.samples))
    if not problem.draws and problem.options.remainder != "drop":
        coverage.skipped = coverage.length - int(problem.counts.sum())
    return coverage
