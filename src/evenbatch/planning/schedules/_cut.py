"""The schedule whose steps are drawn first, and then each cut to fit the caps.

The steps are those of `global_batch_size`, or under `padded_per` and `window=1` those that the cap
on the entries gives.
"""

import functools
import warnings

import numpy as np

from ...support import PlanError
from ..base import (
    BLOCK,
    KEPT_SAMPLES,
    Batches,
    Ints,
    arange,
    ceil_div,
    derive,
    hashed,
    join,
    offsets_of,
    union,
)
from ..inputs import BatchTotals, Problem, ProblemBounds
from ..packing import Cut, Cutter
from ._ahead import Blocks
from ._counted import CountedEpoch
from ._counts import step_counts
from ._schedule import Epoch, NotFound, Schedule

_MOST_OVERHEAD = 1 << 40  # times a step's batches, it must fit into 64 bits


class CutSchedule:
    """Cuts each step of the schedule `uncut` into as many batches as the caps need.

    `missing` counts only the batches that `uncut` leaves empty.
    """

    def __init__(self, problem: Problem, uncut: Schedule) -> None:
        options, bounds = problem.options, ProblemBounds(problem)
        self._problem, self._uncut = problem, uncut
        self._cutter = Cutter(bounds, options.least_samples, _overhead_of(problem))
        self.steps, self.missing = uncut.steps, uncut.missing
        if options.remainder == "error":
            _refuse_possible_fillers(bounds)
        try:
            self._first = self._checked(0)
        except NotFound:
            raise PlanError(
                f"A cut of every step under {bounds.words()} is not found: some steps have too few "
                "small samples to keep the large ones company. Raise the cap or lower "
                f"{options.floor_words()}."
            ) from None

    def epoch(self, number: int) -> "CutEpoch":
        try:
            return self._checked(number) if number else self._first
        except NotFound:
            floor = self._problem.options.floor_words()
            warnings.warn(
                f"A step of epoch {number} cannot be cut into batches of {floor} or more under "
                f"the cap, so the epoch repeats epoch 0. Raise the cap or lower {floor}.",
                stacklevel=2,
            )
            return self._first

    # not pinned: a view asks its epoch, which has the step at hand
    def filler(self, epoch: int, step: int) -> Ints:
        return self.epoch(epoch).filler(step)

    def _checked(self, number: int) -> "CutEpoch":
        """Return an epoch, or raise `NotFound` if one of its steps cannot meet a floor.

        Without a floor every step can be cut, so none is until it is needed.
        """
        key = derive(self._problem.key(number), "cut")
        epoch = CutEpoch(self._problem, self._uncut, number, self._cutter, key)
        if self._problem.options.has_floor:
            epoch.turns(0, self.steps)
        return epoch


class CutEpoch:
    """An epoch whose steps are cut a block at a time. It keeps the latest, or all if few."""

    def __init__(
        self, problem: Problem, uncut: Schedule, number: int, cutter: Cutter, key: int
    ) -> None:
        self._problem, self._uncut, self._number = problem, uncut, number
        self._cutter, self._key = cutter, key
        scheduled = int(problem.options.num_samples or problem.counts.sum())
        self._step_samples = problem.options.step_samples or ceil_div(scheduled, uncut.steps)
        self._span = max(BLOCK // self._step_samples, 1)
        self._blocks: dict[int, Cut] = {}
        self._turns = np.zeros(uncut.steps, np.int64)  # 0 until a step has been cut
        self._warned = False

    def run_end(self, start: int, rank: int | None) -> int:
        return start - start % self._span + self._span

    def turns(self, start: int, stop: int) -> Ints:
        """Return how many batches each rank has in each of these steps."""
        for first in range(start - start % self._span, stop, self._span):
            if not self._turns[first]:
                self._block(first)
        return self._turns[start:stop]

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        ranks, parts = self._problem.options.num_replicas, []
        for first in range(start - start % self._span, stop, self._span):
            batches, turns = self._block(first)
            offsets = offsets_of(turns) * ranks
            low, high = offsets[max(start - first, 0)], offsets[min(stop - first, len(turns))]
            places = arange(low, high) if rank is None else arange(low + rank, high, ranks)
            parts.append(batches.take(places))
        return join(parts)

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._problem.totals_of_samples(self.batches(start, stop, rank))

    def filler(self, step: int) -> Ints:
        """Return the batch that a rank repeats if it lacks one in this step."""
        return cheapest_batch(self._problem, self.batches(step, step + 1, None))

    def left_out(self) -> Ints:
        return self._steps.left_out()

    def scheduled(self) -> Ints:
        return self._steps.scheduled()

    @functools.cached_property
    def _steps(self) -> Epoch:
        """The epoch before its steps are cut."""
        return self._uncut.epoch(self._number)

    @functools.cached_property
    def _cuts(self) -> Blocks[Cut | None]:
        """Cuts the blocks, several at once where threads may share the uncut epoch."""
        steps = len(self._turns)
        # Other counted epochs keep what they have made last, so only one thread may ask them.
        is_shareable = self._drawn or self._problem.options.fills_steps
        threaded = steps * self._step_samples if is_shareable else 0
        return Blocks(ceil_div(steps, self._span), threaded)

    @functools.cached_property
    def _drawn(self) -> CountedEpoch | None:
        """The uncut steps, if their samples are known without arranging them."""
        steps = self._steps
        return steps if isinstance(steps, CountedEpoch) and steps.are_as_drawn else None

    def _cut(self, number: int) -> Cut | None:
        """Return a block's batches, or None if a floor is missed."""
        first = number * self._span
        stop = min(first + self._span, len(self._turns))
        given = None
        if self._drawn:
            steps = self._drawn.samples_of(first, stop)
        else:
            members, offsets = self._steps.batches(first, stop, None)
            steps = Batches(members, offsets[:: self._problem.options.step_batches])
            given = offsets if self._problem.options.fills_steps else None
        classes = self._problem.samples.classes_of(steps.members)
        cut = self._cutter.cut(classes, steps.counts, hashed(self._key, arange(first, stop)), given)
        if cut is None:
            return None
        (positions, offsets), turns = cut
        return Cut(Batches(steps.members[positions], offsets), turns)

    def _block(self, first: int) -> Cut:
        """Return the cut block that begins at step `first`, or raise `NotFound`."""
        if found := self._blocks.get(first):
            return found
        found = self._cuts.get(first // self._span, self._cut)
        if found is None:
            raise NotFound
        self._turns[first : first + self._span] = found.turns
        self._warn_of_fillers(found)
        if len(self._turns) * self._step_samples > KEPT_SAMPLES:
            # not pinned: it only frees memory
            self._blocks = {}
        self._blocks[first] = found
        return found

    def _warn_of_fillers(self, cut: Cut) -> None:
        """Warn once if cutting gives a step more batches than it has samples for.

        A step with too few even for one batch a rank was warned of when the plan was made.
        """
        options = self._problem.options
        counts = np.diff(cut.batches.offsets[offsets_of(cut.turns) * options.num_replicas])
        lacking = cut.turns * options.num_replicas > counts // options.least_samples
        if not self._warned and (lacking & (cut.turns > 1)).any():
            self._warned = True
            warnings.warn(
                "Some steps have too few samples to give every rank as many batches as the cap "
                "needs, so they get fillers, which repeat real data. Multiply the loss by "
                "loss_weights(), where they weigh 0.",
                stacklevel=2,
            )


def _overhead_of(problem: Problem) -> int | None:
    """Return `batch_overhead` in the unit of the problem's cost."""
    if problem.options.batch_overhead is None:
        return None
    mean = int(problem.cost_alone @ problem.counts) / int(problem.counts.sum())
    return int(min(problem.options.batch_overhead * mean, _MOST_OVERHEAD))


def _refuse_possible_fillers(bounds: ProblemBounds) -> None:
    """Raise `PlanError` unless every step is sure to have samples for all of its batches."""
    problem, options = bounds.problem, bounds.problem.options
    if options.fills_steps:
        if len(options.max_total or ()) > 1:
            raise PlanError(
                "A step could need more batches under the padded caps than it has samples for. "
                "Pass remainder='fill' (filler batches of weight 0), or remove window."
            )
        return
    lengths, entries = bounds.tables_of(np.flatnonzero(problem.counts))
    largest = lengths.max(axis=0) * (1 if entries is None else entries.max(axis=0))
    # Any samples fit this many to a batch.
    surely = max(int((bounds.caps // np.maximum(largest, 1)).min()), 1)
    in_an_epoch = options.num_samples or int(problem.counts.sum())
    for samples in union(step_counts(in_an_epoch, options, problem.request)).tolist():
        turns = ceil_div(ceil_div(samples, surely), options.num_replicas)
        if turns * options.num_replicas * options.least_samples > samples:
            raise PlanError(
                f"A step of {samples} large samples could need {turns} batches on each rank, and "
                "have too few samples for them all. Pass remainder='fill' (filler batches of "
                "weight 0), or raise max_total."
            )


def cheapest_batch(problem: Problem, step: Batches) -> Ints:
    """Return a step's cheapest real batch. As a filler it suits any bounds and group."""
    totals = problem.totals_of_samples(step)
    real = np.flatnonzero(totals.counts)
    return step.take(real[[totals.cost[real].argmin()]]).members
