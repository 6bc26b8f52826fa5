"""The schedule under a fixed count: draw windows of steps at random, and regroup inside each."""

import functools

import numpy as np

from ..base import (
    BLOCK,
    Batches,
    Ints,
    arange,
    ceil_div,
    derive,
    descending_within,
    even_parts,
    hashed,
    join,
    offsets_of,
    permuted,
    pinned,
)
from ..inputs import BatchTotals, Problem, ProblemBounds
from ..packing import Cutter, blended
from ..packing import splitting as balancing
from ._ahead import Blocks
from ._counts import counted_filler, missing_in, step_counts
from ._schedule import places_in


class CountedSchedule:
    """Gives each step the next stretch of one shuffle, so any window can be made on its own.

    Attributes:
        starts: where each step begins in the shuffle.
        windows: the step at which each window begins.
    """

    def __init__(self, problem: Problem, steps: int | None = None) -> None:
        """Count each step's samples. With more `steps` than needed, the last are smaller."""
        options = problem.options
        self.problem = problem
        self.starts = offsets_of(step_counts(len(problem.samples), options, problem.request, steps))
        self.steps = len(self.starts) - 1
        self.missing = missing_in(int(self.starts[-1] - self.starts[-2]), options)
        window = options.window or 1
        if options.total.pads and options.steps_in_window is None:
            window = max(
                pinned.WIDE_SAMPLES // options.step_samples,
                pinned.WIDE_BATCHES // options.step_batches,
                pinned.WIDE_STEPS,
            )
        # Windows differ by one step at most, so that none is too short to regroup.
        self.windows = offsets_of(even_parts(self.steps, ceil_div(self.steps, window)))
        # A last window of one step is regrouped only if it is arranged beside one of two.
        together = pinned.WINDOW_GROUP_SAMPLES if window == 2 else BLOCK
        self.windows_per_group = max(together // (window * options.step_samples), 1)

    def epoch(self, number: int) -> "CountedEpoch":
        return CountedEpoch(self, self.problem.key(number))

    def filler(self, epoch: int, step: int) -> Ints:
        return self._filler

    @functools.cached_property
    def _filler(self) -> Ints:
        return counted_filler(self.problem)


class CountedEpoch:
    """An epoch under a fixed count. It makes a block of whole windows at a time."""

    def __init__(self, schedule: CountedSchedule, key: int) -> None:
        self._schedule, self._problem, self._key = schedule, schedule.problem, key
        count = ceil_div(len(schedule.windows) - 1, schedule.windows_per_group)
        self._blocks: Blocks[Batches] = Blocks(count, int(schedule.starts[-1]))

    def run_end(self, start: int, rank: int | None) -> int:
        return int(self._windows_of(self._block_of(start))[-1])

    def batches(self, start: int, stop: int, rank: int | None) -> Batches:
        options, parts = self._problem.options, []
        while start < stop:
            block = self._block_of(start)
            windows = self._windows_of(block)
            steps = arange(start, min(stop, windows[-1])) - windows[0]
            parts.append(self._blocks.get(block, self._make).take(places_in(steps, options, rank)))
            start += len(steps)
        return join(parts)

    @property
    def are_as_drawn(self) -> bool:
        """Whether no step trades samples with another."""
        return len(self._schedule.windows) > self._schedule.steps

    def samples_of(self, start: int, stop: int) -> Batches:
        """Return the samples that each of these steps has drawn, before any regrouping."""
        starts = self._schedule.starts[start : stop + 1]
        return Batches(self._draw(starts[0], starts[-1]), starts - starts[0])

    def totals_of(self, start: int, stop: int, rank: int | None) -> BatchTotals:
        return self._problem.totals_of_samples(self.batches(start, stop, rank))

    def left_out(self) -> Ints:
        return self._draw(int(self._schedule.starts[-1]), len(self._problem.samples))

    def scheduled(self) -> Ints:
        return self._problem.all_but(self.left_out())

    def _draw(self, start: int, stop: int) -> Ints:
        """Return the samples from place `start` to `stop` of the epoch's shuffle."""
        count = len(self._problem.samples)
        return permuted(arange(start, stop), count, derive(self._key, "draw"))

    def _block_of(self, step: int) -> int:
        """Return the number of the block that holds a step."""
        window = int(np.searchsorted(self._schedule.windows, step, side="right")) - 1
        return window // self._schedule.windows_per_group

    def _windows_of(self, block: int) -> Ints:
        """Return the steps at which the windows of a block start and stop."""
        span = self._schedule.windows_per_group
        return self._schedule.windows[block * span : (block + 1) * span + 1]

    def _make(self, block: int) -> Batches:
        """Return all batches of a block, in step order."""
        windows = self._windows_of(block)
        starts = self._schedule.starts[windows[0] : windows[-1] + 1]
        samples = self._draw(starts[0], starts[-1])
        alone = len(self._schedule.windows) == 2
        steps = arange(windows[0], windows[-1])
        window = np.repeat(arange(len(windows) - 1), np.diff(windows))
        return arranged(self._problem, samples, steps, np.diff(starts), window, alone, self._key)


def arranged(
    problem: Problem, samples: Ints, steps: Ints, counts: Ints, window: Ints, blend: bool, key: int
) -> Batches:
    """Split randomly drawn `samples` into the balanced batches of `steps`, in step order.

    Step `steps[i]` takes `counts[i]` samples, and may trade with those of the same `window[i]`.
    With `blend`, sorted batches are loosened: the draw alone would not make them fresh.
    """
    options = problem.options
    step_batches, equal = options.step_batches, options.batch_size is not None
    classes, least = problem.samples.classes_of(samples), options.least_samples
    if problem.entries is not None:
        order = arange(len(samples))
        if window[-1] + 1 < len(window):
            order = descending_within(np.repeat(window, counts), problem.length_rank[classes])
        cutter = Cutter(ProblemBounds(problem), least)
        cut = cutter.cut(classes[order], counts, steps)
        assert cut is not None  # without a cap, every floor on the count can be met
        split = cut.batches
    elif options.total.pads:
        order = descending_within(np.repeat(window, counts), problem.length_rank[classes])
        # A short step takes the longest samples, where like lengths are hardest to find.
        counts = counts[descending_within(window, counts.max() - counts)]
        # Sorted by several lengths, neighbouring batches need not cost the same.
        regroups = problem.has_several_lengths and window[-1] + 1 < len(window) and step_batches > 1
        equal |= regroups
        split = balancing.split_padded(
            problem.cost[classes[order]], counts, step_batches, equal, least
        )
        if blend:
            load = np.ascontiguousarray(problem.lengths.T[classes[order]])
            split = split._replace(
                members=blended(split, load, derive(key, "blend", steps[0]), problem.widening)
            )
        if regroups:
            cost = options.total.of(split, problem.cost[classes[order[split.members]]])
            split = balancing.by_cost(split, cost, window, step_batches)
    else:
        order = arange(len(samples))
        if window[-1] + 1 < len(window) and step_batches > 1:
            order = balancing.regrouped(problem.cost[classes], counts, window, step_batches, least)
        split = balancing.split_sums(
            problem.cost[classes[order]], counts, step_batches, equal, least
        )
    batches = Batches(samples[order[split.members]], split.offsets)

    if options.accumulation_steps > 1:
        cost = problem.totals_of_samples(batches).cost
    else:
        cost = np.zeros(len(batches.counts), np.int64)
    source = balancing.into_places(cost, options, steps, derive(key, pinned.RANKS_KEY)).reshape(
        -1, step_batches
    )
    # Regrouping has sorted the steps by cost. One that lacks batches stays last.
    whole = counts >= step_batches * least
    source[~whole] = np.sort(source[~whole])
    # Shuffle the steps of each window. The shift leaves room for the window in the sort key.
    luck = ((hashed(derive(key, "steps"), steps) >> 33) + 1) * whole
    return batches.take(source[descending_within(window, luck)].ravel())
