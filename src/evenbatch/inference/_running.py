"""Run the batches of `predict`'s buffers, and make smaller ones of those that run out of memory.

- A *buffer* is the samples that are packed together. Their `sizes` have a row for each named size
  and a column for each sample, and their `indices` are their positions in the input.
- The *cap* is the most that a batch's sizes may add up to. Its *share* is the cap in force, as a
  fraction of the user's `max_total`.
- A batch's *load* is its total, as a fraction of the user's `max_total`.
- To *cut* a batch's outputs is to split them into one for each sample.
"""

import dataclasses
import functools
import gc
import itertools
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..planning import PLAIN, BufferPlanner, Form, Ints
from ..streaming import NO_SAMPLES, BufferedSamples, BufferMeasurer, Recipe
from ..support import PlanError, add_note, count_of, is_out_of_memory
from ._cutting import BatchOutputs, Cutter, checked_copy
from ._lowering import LOWERED, FallingCap

# A batch that fails though its load has fitted before is run in halves. The cap is then multiplied
# by one of these.
_IF_HALVES_RUN = LOWERED
_IF_HALVES_FAIL = LOWERED / 2
_ROUNDING = 1 + 1e-12  # keeps int(cap * (total / cap)) from falling one below the total
_WORTH_LOGGING = 0.01  # the share by which the cap must have moved, for the log to say so
_MOST_NAMED = 50  # samples in the note on an error
_log = logging.getLogger("evenbatch")


class Stop(NamedTuple):
    """An error that is raised once the outputs before `position` have been yielded."""

    position: int
    error: Exception


class Runner:
    """Packs buffers of samples into batches, calls the user's `run` on each, and keeps the outputs.

    When a batch runs out of memory, the cap falls and the samples that are left are packed again.
    Samples are named by their positions in the source.

    Args:
        by: as for `Predictions.add`.
        advance: moves the progress bar on by a number of samples.

    Attributes:
        outputs: of the samples that have run, by position. The caller takes them out.
        waiting: the samples that are left for the next buffer's batches.
        skipped: how many samples were left out as too large.
    """

    def __init__(
        self,
        run: Callable[[list[Any]], Any],
        recipe: Recipe,
        measurer: BufferMeasurer,
        by: Any,
        advance: Callable[[int], Any],
    ) -> None:
        self._run = run
        self._recipe = recipe
        self._measurer = measurer
        self._by = by
        self._advance = advance
        self._cap = FallingCap()
        self._cutter = Cutter()
        self._planners: dict[float, BufferPlanner] = {}  # for the cap's current share
        self._uncut: list[BatchOutputs] = []
        self._stop: Stop | None = None
        # The positions of the samples in the batch that last lowered the cap.
        self._last_to_lower_cap = NO_SAMPLES.indices
        self._failures = 0  # calls of `run` that ran out of memory
        self._last_failure = ""
        self._logged_share = 1.0  # the cap's share in the last message
        self.outputs: dict[int, Any] = {}
        self.waiting = NO_SAMPLES
        self.skipped = 0

    def run_buffer(self, new: BufferedSamples, is_last: bool) -> Stop | None:
        """Run the `new` samples together with those that have waited, and add to `outputs`.

        Unless this is the last buffer, samples that would make poorly filled batches are left in
        `waiting`. Return a `Stop` if a sample is too large to go on.
        """
        last_waited = int(self.waiting.indices.max(initial=-1))
        pending = self.waiting
        if new.samples:
            pending = pending.joined(self._without_oversize(new))
        is_done = False
        while not is_done:
            pending = self._before_stop(pending)
            if not pending.samples:
                break
            # The samples from the earlier buffer come first. Count those that have yet to run.
            waited = int(np.searchsorted(pending.indices, last_waited, side="right"))
            pending, is_done = self._run_under_one_cap(pending, waited, is_last or bool(self._stop))
        self.waiting = pending
        # Cut only now, when more batches have shown which way of cutting fits.
        while self._uncut:
            batch = self._uncut.pop()
            self.outputs.update(zip(batch.indices, self._cutter.cut(batch), strict=True))
        self._log_cap()
        return self._stop

    @functools.cached_property
    def _user_planner(self) -> BufferPlanner:
        """The planner for the user's own caps."""
        return self._recipe.planner(self._measurer.all_names)

    def _without_oversize(self, new: BufferedSamples) -> BufferedSamples:
        """Apply the option `oversize` to samples above the user's cap: keep, skip or stop."""
        is_over = self._user_planner.over(new.sizes)
        policy = self._user_planner.options.oversize
        if policy == "alone" or not is_over.any():
            return new
        if policy == "error":
            position = int(new.indices[is_over][0])
            sizes = new.sizes[:, is_over][:, 0]
            names = self._user_planner.names
            error = self._recipe.oversize_error(names, sizes, f"position {position:,}")
            self._stop = Stop(position, error)
            return new  # `_before_stop` drops that sample and all later ones
        self._skip(int(is_over.sum()))
        return new.take(np.flatnonzero(~is_over))

    def _before_stop(self, pending: BufferedSamples) -> BufferedSamples:
        """Return the samples that come before the one at which the work stops, if it does."""
        if self._stop is None:
            return pending
        return pending.take(np.flatnonzero(pending.indices < self._stop.position))

    def _run_under_one_cap(
        self, pending: BufferedSamples, waited: int, is_last: bool
    ) -> tuple[BufferedSamples, bool]:
        """Pack the samples and run their batches, until the cap moves or a sample stops the work.

        Args:
            waited: how many of the first samples are from an earlier buffer, and must run now.
            is_last: no samples will follow, so none may wait.

        Returns:
            The samples that have not run, and whether all batches have. If so, those samples wait
            for the next buffer. If not, they are to be packed again.
        """
        share, stop = self._cap.share, self._stop
        # Samples of size 0 count as 1, or no cap would keep them apart.
        # `key` seeds the planner's random choices.
        plan = self._planner(share).plan(
            np.maximum(pending.sizes, 1), waited, key=0, is_last=is_last
        )
        is_left = np.ones(len(pending.samples), np.bool_)
        is_done = True
        for start, end in itertools.pairwise(plan.batches.offsets.tolist()):
            members = plan.batches.members[start:end]
            # With `rows`, the collator finds the rows from the planner's order, so that stays.
            if not self._user_planner.options.rows:
                members = np.sort(members)
            is_left[members] = not self._run_or_lower_cap(pending.take(members))
            # Pack again if this batch did not run, the cap has moved, or a sample now stops the
            # work.
            if is_left[members[0]] or self._cap.share != share or self._stop is not stop:
                is_done = False
                break
        return pending.take(np.flatnonzero(is_left)), is_done

    def _run_or_lower_cap(self, batch: BufferedSamples) -> bool:
        """Run a batch, and handle its running out of memory.

        Return False if the cap fell and its samples must be packed again. If the cap does not fall,
        as when such a load has fitted before, the batch is run in halves. A sample that fails
        alone is skipped or stops the work.
        """
        load = self._load_of(batch.sizes)
        if self._try_batch(batch):
            self._cap.note_success(load)
        elif len(batch.samples) == 1:
            self._blame_sample(batch)
            self._give_up(batch)
        elif self._cap.note_failure(load):
            self._last_to_lower_cap = batch.indices
            return False
        else:
            skipped_before, stop_before = self.skipped, self._stop
            first_ran, second_ran = self._run_halves(batch)
            gave_up_a_sample = self.skipped != skipped_before or self._stop is not stop_before
            # If only one half fails, the fault is with a sample in it, and not with the cap.
            if first_ran == second_ran and not gave_up_a_sample:
                self._cap.lower(_IF_HALVES_RUN if first_ran else _IF_HALVES_FAIL)
        return True

    def _run_halves(self, batch: BufferedSamples) -> list[bool]:
        """Run a batch as two halves, and halve those that fail. Return whether each ran whole."""
        ran = []
        # Taking every other sample by size makes halves of about the same total.
        by_size = np.argsort(batch.sizes.sum(axis=0), kind="stable")
        for members in by_size[::2], by_size[1::2]:
            half = self._before_stop(batch.take(np.sort(members)))
            ran.append(not half.samples or self._try_batch(half))
            if len(half.samples) == 1:
                self._blame_sample(half)
                if not ran[-1]:
                    self._give_up(half)
            elif not ran[-1]:
                self._run_halves(half)
        return ran

    def _blame_sample(self, single: BufferedSamples) -> None:
        """Note that a single sample, and not the cap, has made batches run out of memory.

        If it was in the batch that last lowered the cap, the cap may rise again.
        """
        if single.indices[0] in self._last_to_lower_cap:
            self._cap.forget_failures()

    def _try_batch(self, batch: BufferedSamples) -> bool:
        """Call `run` on a batch and keep its outputs. Return False if it ran out of memory."""
        try:
            self._uncut.append(self._outputs_of(batch))
        except Exception as error:
            # An error that only may mean a lack of memory counts while a smaller batch can be
            # tried.
            if not is_out_of_memory(error, or_may_be=len(batch.samples) > 1):
                _note_samples(error, batch.indices)
                raise
            self._failures += 1
            self._last_failure = f"{type(error).__name__}: {error}"
        else:
            self._cutter.see(self._uncut[-1])
            self._advance(len(batch.samples))
            return True
        _free_memory()  # only here are the error's frames gone, which held the batch's tensors
        return False

    def _outputs_of(self, batch: BufferedSamples) -> BatchOutputs:
        """Call the user's `run` on a batch, and return a checked copy of its outputs.

        Raise `PlanError` if `run` has reordered its list in place, or has returned None.
        """
        argument = list(batch.samples)
        outputs = self._run(argument)
        ids_before = list(map(id, batch.samples))
        ids_after = list(map(id, argument))
        if ids_after != ids_before and sorted(ids_after) == sorted(ids_before):
            raise PlanError(
                "run has reordered its list of samples, so it is not known whose each output is. "
                "Sort a copy, and return the outputs in the order of the list that run was given."
            )
        if outputs is None:
            raise PlanError("run returned None. Let it return an output for each sample.")
        positions, sizes = batch.indices.tolist(), self._sizes_by_name(batch)
        uncopied = BatchOutputs(positions, sizes, mask=None, outputs=outputs, by=self._by)
        return checked_copy(uncopied, batch.samples)

    def _sizes_by_name(self, batch: BufferedSamples) -> dict[str, list[int]]:
        """Return the measured sizes by name, without a calibration's predicted bytes."""
        return dict(zip(self._measurer.names, batch.sizes.tolist(), strict=False))

    def _give_up(self, single: BufferedSamples) -> None:
        """Skip a sample that runs out of memory alone, or stop at it, as `oversize` says."""
        if self._user_planner.options.oversize == "skip":
            self._skip(1)
            return
        position = int(single.indices[0])
        sizes = {name: size for name, (size,) in self._sizes_by_name(single).items()}
        error = PlanError(
            f"The sample at position {position:,}, with {sizes}, runs out of memory even alone "
            f"({self._last_failure}). Free some memory, or pass oversize='skip' to get None for it."
        )
        self._stop = Stop(position, error)

    def _skip(self, count: int) -> None:
        """Count samples as left out, and as done in the progress bar."""
        self.skipped += count
        self._advance(count)

    def _load_of(self, sizes: Ints) -> float:
        """Return a batch's total as a share of the user's cap. Of several, the largest counts."""
        planner = self._user_planner
        options = planner.options
        lengths = planner.lengths_of(np.maximum(sizes, 1))
        # `Form` totals each size as the cap counts it: summed, or with padding.
        by_name = Form.of(options).size_totals(dict(zip(planner.names, lengths, strict=True)))
        load: float = max(by_name[name] / cap for name, cap in self._caps(share=1).items())
        return load / (options.rows or 1)  # with `rows`, the cap is for each row

    def _caps(self, share: float) -> dict[str, int]:
        """Return this share of each of the user's caps."""
        caps = self._user_planner.options.max_total or {}
        if share == 1:
            return dict(caps)
        return {name: max(int(cap * share * _ROUNDING), 1) for name, cap in caps.items()}

    def _planner(self, share: float) -> BufferPlanner:
        """Return a planner for this share of the user's caps. Only the latest one is kept."""
        if share not in self._planners:
            options = dataclasses.replace(self._user_planner.options, max_total=self._caps(share))
            self._planners = {share: BufferPlanner(options, self._user_planner.names, cost=None)}
        return self._planners[share]

    def _log_cap(self) -> None:
        """Log the cap, if running out of memory has moved it since it was last logged."""
        share = self._cap.safe_share
        if self._failures and abs(share / self._logged_share - 1) > _WORTH_LOGGING:
            self._logged_share = share
            caps = self._caps(share)
            _log.warning(
                f"evenbatch: after {count_of(self._failures, 'call')} that ran out of memory, "
                f"the cap has settled at max_total={caps.get(PLAIN, caps)}"
            )


def _note_samples(error: Exception, positions: Ints) -> None:
    """Note on an error which samples its batch held."""
    named = ", ".join(map(str, positions[:_MOST_NAMED].tolist()))
    if len(positions) > _MOST_NAMED:
        named += f" and {len(positions) - _MOST_NAMED:,} more, up to {positions[-1]}"
    add_note(error, f"evenbatch.predict: the batch held the samples at positions {named}.")


def _free_memory() -> None:
    """Free tensors that are caught in cycles, and hand torch's spare blocks back to the GPU."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # which does nothing unless CUDA is in use
