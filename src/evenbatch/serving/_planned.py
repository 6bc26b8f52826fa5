"""The source of batches that follows a plan."""

import collections
import dataclasses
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
from ._noticeboard import PassCheck, announce_loader
from ._position import Phase, Position
from ._ranks import Ranks
from ._source import Place

_BLOCK = 32  # batches whose sizes are looked up at once


@dataclasses.dataclass(eq=False)
class _Pass:
    """How far one pass has been handed out.

    Attributes:
        recent: the positions after its latest batches.
        is_overtaken: another pass has begun since its latest batch.
    """

    position: Position
    recent: collections.deque[int]
    is_finished: bool = False
    is_overtaken: bool = False


class PlannedSource:
    """A `Source` of the batches that a DataLoader loads for our sampler.

    A loader with workers draws from the sampler ahead of training. So this counts the batches that
    come out of the loader, and stores that position in place of the sampler's.

    Args:
        loader: what is iterated. `inner` is the DataLoader itself, if `loader` wraps one.
        sampler: the `DistributedBatchSampler` of that loader, whose cursor is `cursor`.
        over, across_ranks, spot_check: as for `WeightedLoader`.
        compares_ranks: compare each pass with those of the other ranks.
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
        compares_ranks: bool,
    ) -> None:
        self._loader, self._inner, self._sampler, self._cursor = loader, inner, sampler, cursor
        self.over, self._across_ranks = over, across_ranks
        self._checks_samples = spot_check and not cursor.provenance.measured
        self._padding_watch = PaddingWatch() if spot_check else None
        self._pass: _Pass | None = None  # the one that batches were last handed out from
        self._dataset_length: int | None = None  # at the first pass
        self._compares_ranks = compares_ranks
        if compares_ranks:
            announce_loader(self.ranks.seat(), cursor.facts)
        cursor.knows_of_fillers = True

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

    @property
    def is_resumed(self) -> bool:
        position = self._cursor.position
        return bool(position.start or position.epoch_plan.earlier)

    @property
    def has_run_out(self) -> bool:
        """Whether the latest pass has served its last batch."""
        return self._cursor.position.phase is Phase.EXHAUSTED

    @property
    def steps_in_pass(self) -> int:
        """The optimiser steps from where the pass begins to the end of its epoch."""
        position = self._cursor.position
        return position.epoch_plan.last_step - position.start_step

    def keeps_batch_count(self, state: Mapping[str, Any]) -> bool:
        """Return whether a framework's batch count, saved with `state`, still fits the epoch."""
        plan, position = self._cursor.loaded(state)
        if state["fingerprint"] == plan.fingerprint:
            return True
        epoch_plan, legs = position.epoch_plan, state["legs"]
        accumulated = legs[-1]["options"]["accumulation_steps"]
        # The steps are the very same, so only the batches in each can differ.
        if not epoch_plan.earlier and epoch_plan.unplanned is None and len(legs) == 1:
            return bool(accumulated == plan.options.accumulation_steps)
        # The framework now counts whole steps, and counted those before unless it accumulated.
        if plan.options.cuts_steps:
            return bool(accumulated == 1 and epoch_plan.last_step == plan.num_steps)
        return False

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        self._sampler.set_epoch(epoch, start_step)

    def skip(self, batches: int) -> None:
        """Let the next pass begin after so many of this rank's batches of the epoch."""
        self._cursor.skip(batches)

    def length(self) -> int:
        return len(self._sampler)

    def pairs(self) -> Iterator[tuple[Any, BatchInfo]]:
        cursor = self._cursor
        self._refuse_changed_dataset()
        if self._checks_samples:
            _spot_check.spot_check(cursor.plan.samples, self._inner)
            self._checks_samples = False
        # A loader that counts epochs itself, as Accelerate's does, would impose its own count.
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self.epoch)
        earlier, current, check = self._pass_in_force(), None, None
        if earlier:
            earlier.is_overtaken = True
        try:
            for count, batch in enumerate(self._loader, 1):
                # Only now is it certain where the pass began: torchdata loads its state this late.
                if current is None:
                    current = self._new_pass()
                    infos, check = self._infos(current), self._check_of_pass()
                if check:
                    check.after(count)
                info = next(infos)
                if self._padding_watch:
                    self._padding_watch.check(self.options, info.sizes, batch)
                yield batch, info
                if current.is_overtaken:
                    self._go_on_with(current)
        except GeneratorExit:
            if current:
                current.position.was_left = True
            if earlier and current:
                self._undo_if_a_look(current, earlier)
            raise
        if current:
            current.is_finished, current.position.handed_out = True, None
        if check:
            check.at_end()

    def _pass_in_force(self) -> _Pass | None:
        """Return the latest pass, unless the position has been set since."""
        return self._pass if self._pass and self._pass.position is self._cursor.position else None

    def _new_pass(self) -> _Pass:
        position = self._cursor.position
        self._pass = _Pass(position, collections.deque([position.start], position.stride + 1))
        return self._pass

    def _undo_if_a_look(self, left: _Pass, earlier: _Pass) -> None:
        """Put the position back to that of the earlier pass, if the one that was left is a look."""
        is_a_look = left is self._pass_in_force() and left.position.is_a_look
        if is_a_look and earlier.recent[-1] >= left.recent[-1]:
            self._pass, self._cursor.position = earlier, earlier.position

    def _go_on_with(self, overtaken: _Pass) -> None:
        """Give the position back to a pass, in the middle of which another has run."""
        if getattr(self._inner, "persistent_workers", False):
            raise PlanError(
                "A second pass over this loader began in the middle of the first. With "
                "persistent_workers=True the two share one iterator, so the first cannot go on. "
                "Make another loader and sampler for the second, or turn persistent_workers off."
            )
        overtaken.is_overtaken = False
        if self._pass and self._pass is not overtaken:
            self._pass.is_overtaken = True
        if overtaken.position.epoch_plan.epoch == self.epoch:
            self._pass, self._cursor.position = overtaken, overtaken.position

    def _check_of_pass(self) -> PassCheck | None:
        """Return what compares the pass under way with the other ranks', if there are any."""
        seat = self.ranks.seat() if self._compares_ranks else None
        if seat is None:
            return None
        facts = self._cursor.facts()
        if self.options.remainder == "uneven":  # such ranks may each go at their own pace
            del facts["position"]
        return PassCheck(seat, facts)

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

    def _infos(self, current: _Pass) -> Iterator[BatchInfo]:
        """Yield what each batch of the pass under way is, and note that it was handed out."""
        last_step = current.position.epoch_plan.last_step - 1
        for after, info in infos_of_pass(self._cursor, self.over, self._across_ranks):
            current.recent.append(after)
            current.position.handed_out = after
            current.is_finished = info.ends_step and info.step == last_step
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
        if latest := self._pass_in_force():
            done = latest.recent[max(len(latest.recent) - 1 - behind, 0)]
            return cursor.state_at(position, done, latest.is_finished and not behind)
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
