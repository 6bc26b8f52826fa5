"""The epoch and the position of a stream in this process, and the passes that move them."""

import collections
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ..planning import whole
from ..serving import Ranks, check_agreement, find_host
from ..support import VERSION, PlanError, is_started
from . import _state
from ._exchange import Exchange, check_same_stream
from ._merging import Marks, Merger
from ._recipe import Recipe
from ._source import worker_info
from ._state import Position
from ._steps import Step, steps_alone
from ._turns import End, Item, Mark
from ._windows import steps_together

Read = Callable[[Recipe, tuple[Mark, ...]], Iterator[Item | End]]
"""Starts a rank's readers at these marks."""

_MANY_FILLERS = 0.05  # of all batches
_log = logging.getLogger("evenbatch")
_made: collections.Counter[str] = collections.Counter()


class Progress:
    """All that a stream remembers.

    Attributes:
        workers: how many read the source, in words.
        has_served: a pass has begun in this process, or a state was loaded.
    """

    def __init__(self, recipe: Recipe, ranks: Ranks, group: Any) -> None:
        self._recipe, self.ranks, self._group = recipe, ranks, group
        self.workers, self.has_served = "1", False
        self._loaded: tuple[Position, dict[str, Any]] | None = None  # for the next pass
        self._recent = collections.deque([Position()])  # after each of the last few batches
        self._latest: tuple[int, Item] | None = None  # of `serve_plainly`, and its count
        self._repeats, self._passes = False, 0
        # All ranks make the same streams in the same order, so this names one across the job.
        kind = f"{recipe.options().as_data()} {recipe.buffer}"
        _made[kind] += 1
        self._name = f"{kind} {_made[kind]}"

    def __getstate__(self) -> dict[str, Any]:
        """For loader workers, which cannot ask the process group."""
        self.ranks.likely_size  # noqa: B018  (it remembers the answer)
        return vars(self) | {"_group": None}

    @property
    def epoch(self) -> int:
        return self._recipe.epoch or 0

    @property
    def position(self) -> Position:
        if self._latest is None:
            return self._recent[-1]
        (count, (_, turns, number)), begun = self._latest, self._recent[-1]
        marks = Marks(((turns.start, turns.first + number + 1),), 0, self._recipe.salt)
        return Position((marks,), 0, begun.step + count, begun.batches + count)

    @property
    def start(self) -> Position:
        """Where the next pass begins."""
        return self._loaded[0] if self._loaded else Position()

    @property
    def is_loaded(self) -> bool:
        """Whether the next pass goes on from a state."""
        return self._loaded is not None

    @property
    def recipe(self) -> Recipe:
        """Whatever the ranks are."""
        return self._recipe

    def settled(self) -> Recipe:
        """Return the recipe for this job's ranks, checked."""
        size, rank = self.ranks.resolve()
        recipe = dataclasses.replace(self._recipe, ranks=size, rank=rank)
        recipe.check_ranks()
        recipe.options()
        return recipe

    def compare_ranks(self) -> None:
        """Raise `PlanError` on all ranks unless they are at one place. All must call this."""
        size, rank = self.ranks.resolve()
        if is_started() and size > 1:
            facts = {"num_replicas": size, "epoch": self.epoch, "position": self.start.step}
            check_agreement(facts, rank, self._group)

    def set_epoch(self, epoch: int) -> None:
        if whole("epoch", epoch, 0) != self.epoch:
            self._go_to(Position(), None)
        self._recipe, self._repeats = dataclasses.replace(self._recipe, epoch=int(epoch)), False

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        """Return the position after the batches handed out, but for the last `behind` of them."""
        if self._loaded:
            return _state.dump(self._loaded[0], self.epoch, self._loaded[1])
        position = self._recent[max(len(self._recent) - 1 - behind, 0)] if behind else self.position
        settings = _state.settings_of(self.settled(), self.workers, position)
        return _state.dump(position, self.epoch, settings)

    def load_state_dict(self, state: Any, workers: str | None) -> None:
        """`workers` is None if they are not known yet."""
        position, epoch, stored = _state.load(state)
        if workers is not None and self.ranks.settled:
            self._check(position, stored, workers)
        if epoch or self._recipe.epoch is not None:
            self.set_epoch(epoch)
        self._go_to(position, (position, stored))
        self.has_served, self._repeats = True, False

    def _go_to(self, position: Position, loaded: tuple[Position, dict[str, Any]] | None) -> None:
        # A framework may have fetched a whole step that it has not trained on.
        kept = self._recipe.packing["accumulation_steps"] + 1
        self._loaded, self._recent, self._latest = loaded, collections.deque([position], kept), None

    def _check(self, position: Position, stored: dict[str, Any], workers: str) -> None:
        if position.parts and not position.finished:
            _state.check_settings(stored, _state.settings_of(self.settled(), workers, position))

    def serve(self, read: Read, readers: int, workers: str) -> Iterator[tuple[Item, Step, int]]:
        """Yield the next pass: each batch, its step, and its place in that step."""
        recipe, position = self._begun(workers, readers)
        if position.finished:
            return
        marks = _marks_at(position, recipe, readers)
        # A worker of a plain DataLoader has only some of a step's batches.
        each = 1 if worker_info() else recipe.options().accumulation_steps
        exchange = recipe.communicates and Exchange(self._group, recipe.ranks, recipe.timeout)
        merger = Merger(read(recipe, marks.workers), marks)
        if exchange:
            steps = steps_together(recipe, merger, position, each, exchange)
        else:
            steps = self._compared(recipe, steps_alone(recipe, merger, position, each))
        recent, skips = self._recent, recipe.packing["remainder"] == "uneven"
        watches_fillers = recipe.communicates and recipe.rank == 0
        for step in steps:
            if watches_fillers and _has_many_fillers(step.after, recipe.ranks * each):
                watches_fillers = False
                _warn_of_fillers(step.after)
            for place in range(step.first, len(step.items)):
                item, is_last = step.items[place], place == len(step.items) - 1
                if skips and not item[1].real[item[2], step.seat]:
                    continue
                served = step.before.served + place + 1
                recent.append(step.after if is_last else step.before._replace(served=served))
                yield item, step, place
        recent.append(recent[-1]._replace(parts=None, served=0, finished=True))
        self._repeats = True
        if recipe.rank == 0 and recipe.ranks > 1 and (end := recent[-1]).batches:
            _log.info(
                f"evenbatch: epoch {self.epoch} of the stream had {end.batches:,} batches, of "
                f"which {end.fillers:,} ({end.fillers / end.batches:.2%}) were fillers"
            )

    def serve_plainly(self, read: Read, workers: str) -> Iterator[Any]:
        """Yield the batches of `serve` more quickly, where each is a step of the only rank."""
        recipe, position = self._begun(workers, 1)
        if position.finished:
            return
        recent = self._recent
        for latest in enumerate(read(recipe, _marks_at(position, recipe, 1).workers), 1):
            if not isinstance(item := latest[1], End):
                if self._recent is recent:  # or the user has moved on to another pass
                    self._latest = latest  # type: ignore[assignment]
                yield item[0]
        if self._recent is recent:
            self._go_to(self.position._replace(parts=None, finished=True), None)
            self._repeats = True

    def _begun(self, workers: str, readers: int) -> tuple[Recipe, Position]:
        """Check that a pass can begin, and return its recipe and its start."""
        recipe, position = self.settled(), Position()
        find_host().check_sharing(recipe.ranks)
        if (readers > 1 or worker_info()) and recipe.source.is_read_once:
            raise PlanError(
                "Loader workers cannot share one iterator. Pass the function that makes it, or an "
                "iterable, as the source."
            )
        if self._loaded:
            self._check(*self._loaded, workers)
            position = self._loaded[0]
            if position.parts:
                salt = _own_marks(position.parts, recipe).salt
                self._recipe = dataclasses.replace(self._recipe, salt=salt)
                recipe = self.settled()
        elif self._repeats and recipe.packing["shuffle"]:
            warnings.warn(
                "This pass repeats the previous one's batches. Call set_epoch(epoch) before each "
                "epoch, or pass shuffle=False if that is meant.",
                stacklevel=4,
            )
        if not self._passes and recipe.rank == 0 and not worker_info():
            options = recipe.options()
            _log.info(
                f"evenbatch {VERSION}, algorithm {options.algorithm}: a stream for "
                f"num_replicas={recipe.ranks}, packed {recipe.buffer:,} samples at a time"
            )
        self.workers, self.has_served, self._passes = workers, True, self._passes + 1
        self._go_to(position, None)
        return recipe, position

    def _compared(self, recipe: Recipe, steps: Iterator[Step]) -> Iterator[Step]:
        """Return the steps. Ranks that should read one stream check at the first that they do."""
        if recipe.sharing == 1 or not is_started() or worker_info() or recipe.source.is_read_once:
            return steps

        def checked() -> Iterator[Step]:
            for step in steps:
                name = f"{self._name} {self._passes} {self.epoch} {step.number} {recipe.ranks}"
                check_same_stream(name, step.items[0][1].start.digest)
                yield step
                yield from steps

        return checked()


def _own_marks(parts: tuple[Marks, ...], recipe: Recipe) -> Marks:
    return parts[recipe.rank if recipe.communicates else 0]


def _marks_at(position: Position, recipe: Recipe, readers: int) -> Marks:
    """Return where each of this rank's readers goes on."""
    if not position.parts:
        return Marks((None,) * readers, 0, recipe.salt)
    marks = _own_marks(position.parts, recipe)
    _say_if_skipping(recipe, marks)
    return marks


def _has_many_fillers(position: Position, step_batches: int) -> bool:
    """Return whether fillers are worth a warning. Those of one last step cannot be helped."""
    return position.fillers > max(_MANY_FILLERS * position.batches, step_batches)


def _warn_of_fillers(position: Position) -> None:
    warnings.warn(
        f"Some ranks' parts have run out: {position.fillers:,} of the {position.batches:,} batches "
        "so far are fillers, which train nothing. Give the ranks parts of more equal size, or pass "
        "sharded=False or remainder='drop'.",
        stacklevel=2,
    )


def _say_if_skipping(recipe: Recipe, marks: Marks) -> None:
    """Log how much is read again, if the source cannot seek to its place."""
    starts = [mark[0] for mark in marks.workers if mark and mark[0].buffer > 1]
    reason = recipe.source.why_no_state or "had no state_dict when the run was saved"
    blind = [s.buffer - 1 for s in starts if s.source is None or recipe.source.why_no_state]
    if blind and recipe.rank == 0:
        _log.warning(
            f"evenbatch: the source {reason}, so the stream skips ahead: it reads about "
            f"{sum(blind) * recipe.buffer:,} samples again, without using them"
        )
