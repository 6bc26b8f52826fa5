"""Run the batches of `predict`'s buffers, and make smaller ones of those that run out of memory."""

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
from ._cutting import BatchOutputs, Cutter, kept
from ._lowering import LOWERED, FallingCap

# What the cap is multiplied by, if a batch fails though its load has fitted before.
_IF_HALVES_RUN, _IF_HALVES_FAIL = LOWERED, LOWERED / 2
_ROUNDING = 1 + 1e-12  # so that a share gives back the very total that it was made from
_WORTH_SAYING = 0.01  # the share by which the cap must have moved, for the log to say so
_MOST_NAMED = 50  # samples in the note on an error
_log = logging.getLogger("evenbatch")


class Stop(NamedTuple):
    """An error that is raised once the outputs before `position` have been yielded."""

    position: int
    error: Exception


class Runner:
    """Samples are named by their positions in the source.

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
        self._run, self._recipe, self._measurer = run, recipe, measurer
        self._by, self._advance = by, advance
        self._cap, self._cutter = FallingCap(), Cutter()
        self._planners: dict[float, BufferPlanner] = {}  # for the cap's current share
        self._uncut: list[BatchOutputs] = []
        self._stop: Stop | None = None
        self._lowered_by = NO_SAMPLES.indices  # the samples of the last batch that lowered the cap
        self._failures, self._last_failure = 0, ""
        self._logged = 1.0  # the cap's share in the last message
        self.outputs: dict[int, Any] = {}
        self.waiting, self.skipped = NO_SAMPLES, 0

    def run_buffer(self, new: BufferedSamples, is_last: bool) -> Stop | None:
        """Run the samples that waited and the new ones, but for those that now wait in turn."""
        last_waited = int(self.waiting.indices.max(initial=-1))
        held = self.waiting
        if new.samples:
            held = held.joined(self._without_oversize(new))
        is_done = False
        while not is_done and (held := self._before_stop(held)).samples:
            waited = int(np.searchsorted(held.indices, last_waited, side="right"))
            held, is_done = self._run_under_one_cap(held, waited, is_last or bool(self._stop))
        self.waiting = held
        # Cut only now, when more batches have shown which way of cutting fits.
        while self._uncut:
            batch = self._uncut.pop()
            self.outputs.update(zip(batch.indices, self._cutter.cut(batch), strict=True))
        self._log_cap()
        return self._stop

    @functools.cached_property
    def _stated(self) -> BufferPlanner:
        """The planner for the user's own caps."""
        return self._recipe.planner(self._measurer.all_names)

    def _without_oversize(self, held: BufferedSamples) -> BufferedSamples:
        over, policy = self._stated.over(held.sizes), self._stated.options.oversize
        if policy == "alone" or not over.any():
            return held
        if policy == "error":
            position = int(held.indices[over][0])
            sizes, place = held.sizes[:, over][:, 0], f"position {position:,}"
            self._stop = Stop(
                position, self._recipe.oversize_error(self._stated.names, sizes, place)
            )
            return held
        self._skip(int(over.sum()))
        return held.take(np.flatnonzero(~over))

    def _before_stop(self, held: BufferedSamples) -> BufferedSamples:
        return held.take(np.flatnonzero(held.indices < self._stop.position)) if self._stop else held

    def _run_under_one_cap(
        self, held: BufferedSamples, waited: int, is_last: bool
    ) -> tuple[BufferedSamples, bool]:
        """Pack and run, until the cap moves or a sample stops the work.

        Returns the samples that have not run, and whether those are just the ones that are to wait.
        """
        share, stop = self._cap.share, self._stop
        # Samples of size 0 count as 1, or no cap would keep them apart.
        plan = self._planner(share).plan(np.maximum(held.sizes, 1), waited, 0, is_last)
        is_left, is_done = np.ones(len(held.samples), np.bool_), True
        for start, end in itertools.pairwise(plan.batches.offsets.tolist()):
            members = plan.batches.members[start:end]
            if not self._stated.options.rows:  # whose collator finds the rows by this order
                members = np.sort(members)
            is_left[members] = not self._finish(held.take(members))
            if is_left[members[0]] or self._cap.share != share or self._stop is not stop:
                is_done = False
                break
        return held.take(np.flatnonzero(is_left)), is_done

    def _finish(self, batch: BufferedSamples) -> bool:
        """Run a batch, in parts if need be. Return False if it is to be packed again instead."""
        load = self._load_of(batch.sizes)
        if self._runs(batch):
            self._cap.note_success(load)
        elif len(batch.samples) == 1:
            self._suspect(batch)
            self._give_up(batch)
        elif self._cap.note_failure(load):
            self._lowered_by = batch.indices
            return False
        else:
            given_up = self.skipped, self._stop
            first_ran, second_ran = self._run_halves(batch)
            # If one half fails alone, the fault is with a sample in it, and not with the cap.
            if first_ran == second_ran and given_up == (self.skipped, self._stop):
                self._cap.lower(_IF_HALVES_RUN if first_ran else _IF_HALVES_FAIL)
        return True

    def _run_halves(self, batch: BufferedSamples) -> list[bool]:
        """Run each half, in halves again if need be. Return whether each ran as it was."""
        ran = []
        by_size = np.argsort(batch.sizes.sum(axis=0), kind="stable")
        for members in by_size[::2], by_size[1::2]:
            half = self._before_stop(batch.take(np.sort(members)))
            ran.append(not half.samples or self._runs(half))
            if len(half.samples) == 1:
                self._suspect(half)
                if not ran[-1]:
                    self._give_up(half)
            elif not ran[-1]:
                self._run_halves(half)
        return ran

    def _suspect(self, lone: BufferedSamples) -> None:
        """Note a sample that spoils any batch. If it spoilt the one that set the cap, undo that."""
        if lone.indices[0] in self._lowered_by:
            self._cap.forget_failures()

    def _runs(self, batch: BufferedSamples) -> bool:
        """Call `run` and keep its outputs. Return False if it ran out of memory."""
        try:
            self._uncut.append(self._outputs_of(batch))
        except Exception as error:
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
        outputs = self._run(handed := list(batch.samples))
        now, before = [*map(id, handed)], [*map(id, batch.samples)]
        if now != before and sorted(now) == sorted(before):
            raise PlanError(
                "run has reordered its list of samples, so it is not known whose each output is. "
                "Sort a copy, and return the outputs in the order of the list that run was given."
            )
        if outputs is None:
            raise PlanError("run returned None. Let it return an output for each sample.")
        given = BatchOutputs(batch.indices.tolist(), self._named(batch), None, outputs, self._by)
        return kept(given, batch.samples)

    def _named(self, batch: BufferedSamples) -> dict[str, list[int]]:
        """Return the measured sizes by name, without a calibration's predicted bytes."""
        return dict(zip(self._measurer.names, batch.sizes.tolist(), strict=False))

    def _give_up(self, lone: BufferedSamples) -> None:
        """Skip a sample that has failed alone, or stop at it."""
        if self._stated.options.oversize == "skip":
            self._skip(1)
            return
        position, sizes = int(lone.indices[0]), {n: s for n, (s,) in self._named(lone).items()}
        error = PlanError(
            f"The sample at position {position:,}, with {sizes}, runs out of memory even alone "
            f"({self._last_failure}). Free some memory, or pass oversize='skip' to get None for it."
        )
        self._stop = Stop(position, error)

    def _skip(self, count: int) -> None:
        self.skipped += count
        self._advance(count)

    def _load_of(self, sizes: Ints) -> float:
        """Return the share of the user's fullest cap that a batch of these sizes takes."""
        options = self._stated.options
        lengths = self._stated.lengths_of(np.maximum(sizes, 1))
        by_name = Form.of(options).size_totals(dict(zip(self._stated.names, lengths, strict=True)))
        load: float = max(by_name[name] / cap for name, cap in self._caps(1).items())
        return load / (options.rows or 1)

    def _caps(self, share: float) -> dict[str, int]:
        caps = self._stated.options.max_total or {}
        if share == 1:
            return dict(caps)
        return {name: max(int(cap * share * _ROUNDING), 1) for name, cap in caps.items()}

    def _planner(self, share: float) -> BufferPlanner:
        if share not in self._planners:
            options = dataclasses.replace(self._stated.options, max_total=self._caps(share))
            self._planners = {share: BufferPlanner(options, self._stated.names, None)}
        return self._planners[share]

    def _log_cap(self) -> None:
        """Say where the cap stands, if failures have moved it since that was last said."""
        share = self._cap.safe_share
        if self._failures and abs(share / self._logged - 1) > _WORTH_SAYING:
            self._logged, caps = share, self._caps(share)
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
