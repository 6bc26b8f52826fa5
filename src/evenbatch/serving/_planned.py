"""The source of batches that follows a plan. A `WeightedLoader` around our sampler draws from it.

It iterates the user's DataLoader, gives each batch its `BatchInfo`, and notes how far training has
got. A *pass* is one such iteration. A *look* is a pass that only inspects the first batches, such
as `next(iter(loader))`, and must not move the position, even in the middle of another pass.

The *cursor* holds the sampler's plan and its `Position`, which describes one pass. A position in an
epoch is a number: `stride` for each finished optimiser step, plus this rank's batches of the next
step. `epoch_plan.earlier` is empty unless a restart under other options has planned the rest of the
epoch anew. `options.cuts_steps` means that steps differ in their number of batches: each is cut
into as many as the cap needs. A *unit* is what a loss may be a mean over: samples, or one of their
sizes.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_BATCHES_PER_LOOKUP = 32  # of their samples' sizes


@dataclasses.dataclass(eq=False)
class _PassProgress:
    """How far one pass has been handed out.

    Attributes:
        position: the cursor's position during this pass.
        recent: the positions after its latest batches, oldest first. A framework that fetches
            ahead saves one of the earlier ones.
        is_finished: the epoch's last batch has been handed out.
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
        inner: "DataLoader[Any]",
        sampler: Any,
        cursor: Cursor,
        over: str,
        across_ranks: bool,
        spot_check: bool,
        compares_ranks: bool,
    ) -> None:
        self._loader = loader
        self._inner = inner
        self._sampler = sampler
        self._cursor = cursor
        self.over = over
        self._across_ranks = across_ranks
        self._checks_samples = spot_check and not cursor.provenance.measured
        self._padding_watch = PaddingWatch() if spot_check else None
        self._latest_pass: _PassProgress | None = None  # which handed out the latest batch
        self._dataset_length: int | None = None  # at the first pass
        self._compares_ranks = compares_ranks
        if compares_ranks:
            announce_loader(self.ranks.seat(), cursor.facts)
        cursor.knows_of_fillers = True

    @property
    def ranks(self) -> Ranks:
        """The data-parallel ranks that share the batches."""
        return self._cursor.ranks

    @property
    def options(self) -> Options:
        """The plan's options."""
        return self._cursor.plan_so_far.options

    @property
    def steps(self) -> int:
        """The optimiser steps of an ordinary epoch."""
        return self._cursor.plan.num_steps

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self._cursor.epoch

    @property
    def is_resumed(self) -> bool:
        """Whether the pass begins later than at its epoch's start."""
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
        """Return whether a framework's batch count, saved with `state`, still fits the epoch.

        Lightning ends an epoch by its own count. After a restart under other ranks or options, that
        count may no longer reach the loader's length just as the samples run out.
        """
        plan, position = self._cursor.loaded(state)
        if state["fingerprint"] == plan.fingerprint:  # the plan has not changed
            return True
        epoch_plan = position.epoch_plan
        segments = state["legs"]  # the stored name for the epoch's stretches between restarts
        stored_accumulation: int = segments[-1]["options"]["accumulation_steps"]
        # If the epoch was never planned anew, its steps are the same, and only the number of
        # batches in each can differ.
        if not epoch_plan.earlier and epoch_plan.unplanned is None and len(segments) == 1:
            return stored_accumulation == plan.options.accumulation_steps
        # If the framework now counts whole steps, the old count must be one of steps too, as it is
        # without accumulation, and the epoch must end at the usual step.
        if plan.options.cuts_steps:
            return stored_accumulation == 1 and epoch_plan.last_step == plan.num_steps
        return False

    def set_epoch(self, epoch: int, start_step: int | None = None) -> None:
        """Choose the epoch of the next pass, through the sampler, which may be a subclass."""
        self._sampler.set_epoch(epoch, start_step)

    def skip(self, batches: int) -> None:
        """Let the next pass begin after so many of this rank's batches of the epoch."""
        self._cursor.skip(batches)

    def length(self) -> int:
        """Return this rank's batches in the whole epoch."""
        return len(self._sampler)

    def pairs(self) -> Iterator[tuple[Any, BatchInfo]]:
        """Yield each batch of the next pass with its `BatchInfo`, and check the run on the way.

        It checks the dataset's length, a few samples' sizes, the padding and the other ranks. It
        also copes with a pass that begins in the middle of another: the cursor is given back to the
        earlier pass when that goes on, or when the later one was only a look.
        """
        self._refuse_changed_dataset()
        if self._checks_samples:
            _spot_check.spot_check(self._cursor.plan.samples, self._inner)
            self._checks_samples = False
        # A loader that counts epochs itself, as Accelerate's does, would impose its own count.
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self.epoch)

        earlier = self._pass_at_position()  # if this pass begins in the middle of another
        current: _PassProgress | None = None
        rank_check: PassCheck | None = None
        if earlier:
            earlier.is_overtaken = True
        try:
            for count, batch in enumerate(self._loader, 1):
                # Only now is it certain where the pass began: torchdata loads its state this late.
                if current is None:
                    current = self._new_pass()
                    infos = self._infos(current)
                    rank_check = self._check_of_pass()
                if rank_check:
                    rank_check.after(count)
                info = next(infos)
                if self._padding_watch:
                    self._padding_watch.check(self.options, info.sizes, batch)
                yield batch, info
                if current.is_overtaken:
                    self._go_on_with(current)
        except GeneratorExit:  # the loop has dropped this iterator, as by a `break`
            if current:
                current.position.was_left = True
            if earlier and current:
                self._undo_if_a_look(current, earlier)
            raise
        if current:
            current.is_finished = True
            current.position.handed_out = None
        else:  # it began at the end of its epoch, and has used that position up
            self._cursor.position.phase = Phase.EXHAUSTED
        if rank_check:
            rank_check.at_end()

    def _pass_at_position(self) -> _PassProgress | None:
        """Return the latest pass, or None if the cursor has been moved elsewhere since."""
        if self._latest_pass and self._latest_pass.position is self._cursor.position:
            return self._latest_pass
        return None

    def _new_pass(self) -> _PassProgress:
        """Begin to note the progress of the pass that the cursor has just begun.

        One step's worth of positions is kept, which is as far back as `state_dict` can go.
        """
        position = self._cursor.position
        recent = collections.deque([position.start], maxlen=position.stride + 1)
        self._latest_pass = _PassProgress(position, recent)
        return self._latest_pass

    def _undo_if_a_look(self, abandoned: _PassProgress, earlier: _PassProgress) -> None:
        """Give the cursor back to the earlier pass, if the abandoned one was only a look."""
        is_a_look = abandoned is self._pass_at_position() and abandoned.position.is_a_look
        # A short pass that has got further than the earlier one keeps the cursor.
        if is_a_look and earlier.recent[-1] >= abandoned.recent[-1]:
            self._return_to(earlier)

    def _return_to(self, progress: _PassProgress) -> None:
        """Make this pass the one whose position a state holds."""
        self._latest_pass = progress
        self._cursor.position = progress.position

    def _go_on_with(self, overtaken: _PassProgress) -> None:
        """Give the cursor back to a pass that goes on after another has run in its middle."""
        if getattr(self._inner, "persistent_workers", False):
            raise PlanError(
                "A second pass over this loader began in the middle of the first. With "
                "persistent_workers=True the two share one iterator, so the first cannot go on. "
                "Make another loader and sampler for the second, or turn persistent_workers off."
            )
        overtaken.is_overtaken = False
        if self._latest_pass and self._latest_pass is not overtaken:
            self._latest_pass.is_overtaken = True
        # If another epoch has been set meanwhile, that choice stands.
        if overtaken.position.epoch_plan.epoch == self.epoch:
            self._return_to(overtaken)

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
        """Return the next pass's batches with their infos, from copies of the cursor and loader.

        So the position does not move. `loading` replaces arguments of the DataLoader.
        """
        inner = self._inner
        cursor = self._cursor.settled().copy()
        batches = cursor.batches(cursor.position)
        if self._sampler is inner.batch_sampler:
            loading.update(batch_sampler=batches)
        else:  # the dataset gets each whole batch
            loading.update(sampler=batches, batch_size=None)
        loader = loader_for_a_look(inner, inner.dataset, **loading)
        infos = (info for _, info in infos_of_pass(cursor, self.over, self._across_ranks))
        return zip(loader, infos, strict=True)

    def _infos(self, current: _PassProgress) -> Iterator[BatchInfo]:
        """Yield the `BatchInfo` of each batch of the pass, and note that it was handed out."""
        last_step = current.position.epoch_plan.last_step - 1
        for after, info in infos_of_pass(self._cursor, self.over, self._across_ranks):
            current.recent.append(after)
            current.position.handed_out = after
            current.is_finished = info.ends_step and info.step == last_step
            yield info

    def place(self) -> Place:
        """Return where the next pass begins."""
        position = self._cursor.settled().next_pass()
        return Place(self.epoch, position.start_step, position.epoch_plan.last_step)

    def compare_ranks(self) -> None:
        """Raise `PlanError` on all ranks unless their plans and positions agree. All must call."""
        if is_started() and self.ranks.likely_size > 1:
            check_agreement(self._cursor.facts(), self._cursor.rank(), None)

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        """Return the position after the batches handed out, but for the last `behind` of them.

        `behind` counts batches that a framework has fetched ahead and not trained on. If no batch
        has been handed out since the cursor was last moved, return where the pass begins.
        """
        cursor = self._cursor.settled()
        position = cursor.position
        latest = self._pass_at_position()
        if latest:
            done = latest.recent[max(len(latest.recent) - 1 - behind, 0)]
            return cursor.state_at(position, done, finished=latest.is_finished and not behind)
        was_empty = position.drawn == position.start  # its epoch is finished, and stays so
        if position.phase is Phase.EXHAUSTED and not was_empty:
            position = cursor.next_pass()
        return cursor.state_at(position, position.start)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a stored position in the next pass. A refused state changes nothing."""
        self._cursor.go_to(*self._cursor.loaded(state))


def infos_of_pass(cursor: Cursor, over: str, across_ranks: bool) -> Iterator[tuple[int, BatchInfo]]:
    """Yield a pair for each of this rank's batches in the pass under way.

    The first entry is the position after that batch. The second is the batch's `BatchInfo`, with
    the weights that `over` and `across_ranks` choose.
    """
    position = cursor.position
    samples, shapes = cursor.plan.samples, cursor.plan.problem.shapes
    epoch = position.epoch_plan.epoch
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
            filler=not weights["samples"],  # only a filler weighs 0
            epoch=epoch,
            step=(done - 1) // position.stride,  # a step's last batch moves `done` to the next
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
    while block := list(itertools.islice(batches, _BATCHES_PER_LOOKUP)):
        indices = np.array([*itertools.chain.from_iterable(block)])
        # Samples of equal sizes form a class, and `sizes` has a column for each class.
        rows = samples.sizes[:, samples.classes_of(indices)].tolist()  # one for each name
        end = 0
        for batch in block:
            start, end = end, end + len(batch)
            sizes = {name: row[start:end] for name, row in zip(samples.names, rows, strict=True)}
            yield batch, sizes


def _coverage_of_pass(cursor: Cursor) -> Coverage:
    """Return which samples the pass serves, from which `Predictions` tells if any are missing."""
    problem = cursor.plan.problem
    coverage = Coverage(is_resumed=cursor.position.start > 0, length=len(problem.samples))
    coverage.team = cursor.ranks.stated_team()
    # Unless samples are drawn at random or dropped at the end, only oversize ones are missing.
    if not problem.draws and problem.options.remainder != "drop":
        coverage.skipped = coverage.length - int(problem.counts.sum())
    return coverage
