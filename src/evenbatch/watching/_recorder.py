"""Keep a row for each recent batch of one rank: its sizes, its own time, and its loading.

A loop fetches one batch or several, and then works on them. That is a **turn**. When the next fetch
ends a turn, its batches are paired with the forward and backward passes that the stopwatch
has seen. `_timings` later joins the rows of all ranks.

- A **pass** is either one iteration over the loader, or one forward and backward pass of the model.
  The stopwatch lists the latter, as `Work`, in its `done`.
- A batch's **own** time is that of its passes of the model, without waiting for other ranks.
- A **mark** is a point in time, and a **span** is two of them. On a GPU a mark is a queued event,
  which can be read as seconds only once the device has passed it.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..planning import Form
from ..support import PlanError, add_note, is_out_of_memory, world_size
from ._batches import Batch, Describe, check_sizes
from ._clock import Clock, Mark, Span, clock_of
from ._memory_note import call_if_the_run_dies, note_for
from ._stopwatch import Stopwatch, Work, is_sharded

KEPT_BATCHES = 2048
_READ_TOGETHER = 64  # rows. Reading many at once takes less time for each.
# For `_aligned`, which finds out whether the loop has skipped batches.
_FEWEST_TO_ALIGN = 8  # rows
_MOST_SKIPPED = 16  # batches
_CLEARLY_BETTER = 0.3  # as a difference of correlations
_END = object()

StepKey = tuple[int, ...]
"""The number of the pass over the loader, and then `Work.step`. It is the same on all ranks."""


class Row(NamedTuple):
    """One batch of one rank. Times are in seconds.

    Attributes:
        own: the time of its forward and backward pass.
        loading: the time that fetching it took.
        wall: the time from the end of the batch before to its own.
        is_blurred: the ranks communicated inside the pass, so `own` holds waiting too.
    """

    step: StepKey
    batch: Batch
    own: float
    loading: float
    wall: float
    is_blurred: bool


class _Unread(NamedTuple):
    """A row whose marks the device may not have passed yet. `wall` ends with the last of them."""

    step: StepKey
    batch: Batch
    work: list[Work]
    loading: Span
    wall: Span


class _Fetched(NamedTuple):
    """A batch that the loader has given, and that no pass of the model is paired with yet."""

    batch: Batch
    loading: Span


class Recorder:
    """Records the passes over a loader that go through `watched`.

    Attributes:
        obstacle: why the model's own time cannot be measured, if it cannot.
        form: how a cap counts the batches, as far as that is known.
    """

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self.form = Form()
        # A batch is fetched, then waits until the device has its timings, and then becomes a row.
        self._fetched: collections.deque[_Fetched] = collections.deque(maxlen=KEPT_BATCHES)
        self._unread: collections.deque[_Unread] = collections.deque(maxlen=KEPT_BATCHES)
        self._rows: collections.deque[Row] = collections.deque(maxlen=KEPT_BATCHES)
        self._clock = Clock()
        self._model: Any = None
        self._stopwatch: Stopwatch | None = None
        self._hooks = contextlib.ExitStack()
        self._loader_passes = self._rows_so_far = 0
        self._is_ahead: bool | None = None  # the loop fetches batches before their turn
        self._most_fetched = 0  # batches that were fetched and unpaired at one time
        self._turn_start: Mark = None  # None while no pass over a loader is under way

    def watched(self, model: Any, items: Iterable[Any], describe: Describe) -> Iterator[Any]:
        """Yield a loader's items, and time both their loading and `model` until they end.

        Args:
            describe: gives the sizes of each batch in an item. Only the very first are checked.
        """
        this_pass, items = self._begin(model), iter(items)
        try:
            is_first = True
            while True:
                load_start = self._clock.mark()
                self._end_turn(load_start)
                if (item := next(items, _END)) is _END:
                    break
                load_end = self._clock.mark()
                for batch in describe(item):
                    if is_first and batch.sizes:
                        check_sizes(batch)
                    self._fetched.append(_Fetched(batch, (load_start, load_end)))
                    is_first = False
                    load_start = load_end  # an item's loading counts only for its first batch
                if self._stopwatch:
                    self._stopwatch.restart(self._clock.mark())
                yield item
                del item  # or it would be held while the next one loads
        finally:
            # An abandoned generator may be closed after a newer pass has begun, and must not stop
            # that. Without a stopwatch there are no hooks to remove, and `stop` would record the
            # last batch as done, though the loop may have broken off.
            if self._loader_passes == this_pass and self._stopwatch:
                self.stop()

    def _begin(self, model: Any) -> int:
        """Begin a pass over a loader: hook into the model, and return the pass's number."""
        self.stop()
        if not (parameters := list(model.parameters())):
            raise PlanError("The model has no parameters. Watch the module that is trained.")
        clock = clock_of(parameters[0].device)
        # Set up anew for another model, or one that has moved between the CPU and a device.
        # Marks that are still unread may be of the old clock, so they are dropped.
        if model is not self._model or type(clock) is not type(self._clock):
            self._unread.clear()
            self._model = model
            self._clock = clock or Clock()
            self._stopwatch = None
            self.obstacle = None
            if clock is None:
                self.obstacle = f"torch has no timing events on {parameters[0].device.type}"
            elif world_size() > 1 and is_sharded(model):
                self.obstacle = "the model is sharded, so ranks wait inside every layer"
            else:
                self._stopwatch = Stopwatch(model, clock, self.explain)
        if self._stopwatch:
            self._hooks = self._stopwatch.attach()
        self._loader_passes += 1
        self._fetched.clear()
        self._is_ahead = None
        self._most_fetched = 0
        self._turn_start = self._clock.mark()
        call_if_the_run_dies(self.explain)
        return self._loader_passes

    def stop(self) -> None:
        """End the pass under way, if any, and take the hooks off the model."""
        if self._turn_start is not None:
            self._end_turn(self._clock.mark())
        self._hooks.close()
        self._turn_start = None
        if not self._fetched:  # otherwise an error may be on its way up, and need the note
            call_if_the_run_dies(None)

    def _end_turn(self, now: Mark) -> None:
        """Make rows of the batches that have been worked on, if there are any.

        Without a stopwatch, every fetched batch counts as worked on, and gets no own time.
        """
        if self._turn_start is None or not self._fetched:
            return
        if self._stopwatch is None:
            while self._fetched:
                self._add_row(self._fetched.popleft(), [], now)
        elif work := self._stopwatch.done:
            self._stopwatch.done = []
            self._stopwatch.settle()  # from now on, it needs a hook only on the last gradient
            self._pair_with_batches(work, now)
        elif len(self._fetched) == self._most_fetched + 1:
            # Batches pile up with no pass seen. The hooked parameter may have been frozen since,
            # so hook all parameters again.
            self._stopwatch.probe()
        if len(self._unread) >= _READ_TOGETHER:
            self._read_marks()

    def _pair_with_batches(self, work: list[Work], now: Mark) -> None:
        """Make rows of the fetched batches, by sharing the model's passes in `work` among them.

        If the first turn had more batches than passes, the loop is taken to fetch ahead, and extra
        batches stay for the next turn. Otherwise extra batches were skipped.
        """
        fetched = self._fetched
        if self._is_ahead is None:
            self._is_ahead = len(fetched) > len(work)
        self._most_fetched = max(self._most_fetched, len(fetched))
        while len(fetched) > len(work) and not self._is_ahead:  # the loop has skipped these
            fetched.popleft()
        num_batches = min(len(fetched), len(work))
        per_batch = len(work) // num_batches  # a loop may make several passes for one batch
        for number in range(1, num_batches):
            passes = work[(number - 1) * per_batch : number * per_batch]
            _, end = passes[-1].spans[-1]
            self._add_row(fetched.popleft(), passes, end)
        # The last batch gets the passes that are left, and the time up to the end of the turn.
        self._add_row(fetched.popleft(), work[(num_batches - 1) * per_batch :], now)

    def _add_row(self, fetched: _Fetched, work: list[Work], end: Mark) -> None:
        """Queue a row for a batch whose passes were `work`, and whose wall time ends at `end`."""
        step = (self._loader_passes, *work[0].step) if work else (self._loader_passes,)
        wall = (self._turn_start, end)
        self._turn_start = end
        self._unread.append(_Unread(step, fetched.batch, work, fetched.loading, wall))

    def _read_marks(self) -> None:
        """Turn the queued rows' marks into seconds, for those that the device has finished."""
        seconds = self._clock.seconds
        while self._unread and self._clock.has_passed(self._unread[0].wall[1]):
            step, batch, work, loading, wall = self._unread.popleft()
            own = sum(seconds(*span) for each in work for span in each.spans)
            is_blurred = any(each.is_blurred for each in work)
            self._rows.append(Row(step, batch, own, seconds(*loading), seconds(*wall), is_blurred))
            self._rows_so_far += 1

    def rows(self) -> list[Row]:
        """Return the recent rows, but none of a step that the device has not finished."""
        if self._stopwatch and self._stopwatch.done:
            self._end_turn(self._clock.mark())
        self._read_marks()
        # A loop that seemed to fetch ahead may really have skipped its first batches.
        rows = _aligned(list(self._rows), self._most_fetched - 1 if self._is_ahead else 0)
        # After the loader's pass, a key counts optimiser steps and DDP's averagings of gradients.
        has_step_ended = any(any(row.step[1:]) for row in rows)
        if rows and not has_step_ended:
            # The loop updates the weights without an optimiser. Each batch counts as one step.
            first = self._rows_so_far - len(rows)
            return [row._replace(step=(0, n)) for n, row in enumerate(rows, first)]
        unfinished = self._unread[0].step if self._unread else None
        return [row for row in rows if row.step != unfinished]

    def explain(self, error: BaseException) -> None:
        """If the error is of running out of memory, add a note on the batch being worked on."""
        done = len(self._stopwatch.done) if self._stopwatch else 0
        if is_out_of_memory(error) and len(self._fetched) > done:
            batches = [each.batch for each in self._fetched]
            succeeded = [row.batch for row in self._rows] + [row.batch for row in self._unread]
            succeeded += batches[:done]  # their passes have finished, so the next one failed
            add_note(error, note_for(batches[done], succeeded, self.form))


def _aligned(rows: list[Row], most_skipped: int) -> list[Row]:
    """Return the rows with each time beside the batch that it was really spent on.

    A loop that has fetched several batches before its first pass either works ahead, or has skipped
    up to `most_skipped` of them. Only the times tell which: they follow the sizes of their own
    batches, and no others. So each number of skipped batches is tried.
    """
    if most_skipped < 1 or len(rows) < _FEWEST_TO_ALIGN or not rows[0].batch.sizes:
        return rows
    most_skipped = min(most_skipped, _MOST_SKIPPED)
    candidates = (_shifted(rows, skipped) for skipped in range(1, most_skipped + 1))
    best = max(candidates, key=_correlation)
    return best if _correlation(best) > _correlation(rows) + _CLEARLY_BETTER else rows


def _shifted(rows: list[Row], skipped: int) -> list[Row]:
    """Give each row the batch that was fetched `skipped` later in the same pass over the loader."""
    pairs = zip(rows, rows[skipped:], strict=False)
    return [row._replace(batch=later.batch) for row, later in pairs if row.step[0] == later.step[0]]


def _correlation(rows: list[Row]) -> float:
    """Return the rank correlation of the rows' times with the size that they follow best."""
    if len(rows) < _FEWEST_TO_ALIGN:
        return 0.0
    totals = np.array([[sizes.sum() for sizes in row.batch.columns().values()] for row in rows])
    # Replace each value by its place in sorted order, or a few slow batches would decide all.
    # Column 0 has the times, and each other column a size.
    orders = np.column_stack([[row.own for row in rows], totals]).argsort(0).argsort(0)
    return float(np.asarray(np.corrcoef(orders.T))[0, 1:].max())
