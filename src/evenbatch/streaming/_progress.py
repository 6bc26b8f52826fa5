"""The epoch and the position of a stream in this process, and the passes that move them."""

import collections
import dataclasses
import logging
import multiprocessing
import secrets
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._migrations import with_added_attributes
from ..planning import whole
from ..serving import PassCheck, Ranks, Seat, announce_loader, check_agreement, find_host
from ..support import VERSION, PlanError, is_started
from . import _exchange, _position
from ._advice import Adviser, say_if_skipping
from ._counted_steps import counted_steps
from ._exchange import Exchange, RecordedExchanges
from ._packing import EndOfWorker, PackedBatch, WorkerPosition
from ._position import SavedPosition, StreamPosition, WorkerPositions
from ._reading import worker_info
from ._recipe import Recipe
from ._shard_ledger import Ledger
from ._shards import Shards
from ._steps import StreamStep, WorkerMerger, steps_alone
from ._steps_together import steps_together

_MOST_KEPT = 1 << 20  # positions
# Ranks that pack parts of their own may differ in all other options, such as the cap.
_SHARED_BY_PARTS = ("seed", "shuffle", "accumulation_steps", "remainder", "global_batch_size")
_log = logging.getLogger("evenbatch")


class Loading(NamedTuple):
    """How a pass gets its batches.

    Attributes:
        read: starts a rank's `readers` at these marks.
        workers: how many read the source, in words.
        collate: under a fixed count, turns the steps' lists of samples into batches.
        compares_ranks: also where they make no exchange.
    """

    read: Callable[[Recipe, tuple[WorkerPosition, ...]], Iterator[PackedBatch | EndOfWorker]]
    readers: int
    workers: str
    collate: Callable[[Iterator[StreamStep]], Iterator[StreamStep]] = iter
    compares_ranks: bool = True


class Progress:
    """All that a stream remembers.

    Attributes:
        workers: as in `Loading`.
        name: by which a plain DataLoader's workers know this stream, to compare it.
    """

    _is_as_in_0_2 = False  # that release began this epoch, and read some sources otherwise
    _has_moved = False  # the last pass has gone beyond its first step, and the epoch is still its
    _was_a_look = False  # the last pass was left in its first step
    _watches_waiting = True
    _resumed: SavedPosition | None = None  # what an unfinished pass went on from
    _look: RecordedExchanges | None = None
    _seat: Seat | None = None  # in a spawned worker

    def __init__(self, recipe: Recipe, ranks: Ranks, group: Any, names_algorithm: bool) -> None:
        self._recipe, self.ranks, self._group = recipe, ranks, group
        self._names_algorithm = names_algorithm
        self.workers, self.name = "1", secrets.token_hex(8)
        self._read_in_workers = _flag_shared_with_workers()
        self._loaded: SavedPosition | None = None  # for the next pass
        self._recent = collections.deque([StreamPosition()])  # after each of the last few batches
        self._latest: tuple[int, PackedBatch] | None = None  # of `serve_plainly`, and its count
        self._repeats, self._passes = False, 0

    def __getstate__(self) -> dict[str, Any]:
        """For loader workers, which cannot ask the process group."""
        self.ranks.likely_size  # noqa: B018  (it remembers the answer)
        state = vars(self) | {"_group": None, "_look": None, "_seat": None}
        if multiprocessing.context.get_spawning_popen() is None:  # the pickle is for no worker
            return state | {"_read_in_workers": None}
        return state | {"_seat": self.ranks.seat()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("Progress", state))
        if self._loaded:  # which 0.2 stored as a plain tuple
            self._loaded = SavedPosition(*self._loaded)
        if self._read_in_workers is None:
            self._read_in_workers = _flag_shared_with_workers()

    @property
    def is_read_in_workers(self) -> bool:
        """Whether a plain DataLoader's workers made the last pass, unseen by this process."""
        return bool(self._read_in_workers.value)

    def note_worker(self) -> None:
        """In a plain DataLoader's worker, tell the main process that a pass has begun."""
        self._read_in_workers.value = True

    @property
    def epoch(self) -> int:
        return self._recipe.epoch or 0

    @property
    def position(self) -> StreamPosition:
        if self._latest is None:
            return self._recent[-1]
        (count, (_, turns, number)), begun = self._latest, self._recent[-1]
        marks = WorkerPositions(((turns.start, turns.first + number + 1),), 0, self._recipe.salt)
        return StreamPosition((marks,), 0, begun.step + count, begun.batches + count)

    @property
    def start(self) -> StreamPosition:
        """Where the next pass begins."""
        saved = self._state_for_next_pass()
        return saved.position if saved else StreamPosition()

    @property
    def is_loaded(self) -> bool:
        """Whether the next pass goes on from a state."""
        return self._state_for_next_pass() is not None

    def _state_for_next_pass(self) -> SavedPosition | None:
        """Return the state that was loaded, until a pass has finished its epoch."""
        return self._loaded or self._resumed

    @property
    def recipe(self) -> Recipe:
        """Whatever the ranks are."""
        return self._recipe

    def for_a_look(self) -> "Progress":
        """Return the start of this epoch for a single rank, which needs no other rank to read."""
        source = self._recipe.source.for_a_look()
        recipe = dataclasses.replace(self._recipe, source=source, ranks=1, rank=0)
        return Progress(recipe, Ranks(1, 0, None), None, self._names_algorithm)

    def settled(self) -> Recipe:
        """Return the recipe for this job's ranks, checked."""
        return self._settled(self._recipe, self._is_as_in_0_2)

    def _settled(self, recipe: Recipe, is_as_in_0_2: bool) -> Recipe:
        size, rank = self.ranks.resolve()
        source = recipe.source.as_in_0_2() if is_as_in_0_2 else recipe.source
        recipe = dataclasses.replace(recipe, source=source, ranks=size, rank=rank)
        recipe.check_ranks()
        recipe.options()
        return recipe

    def check_and_announce(self) -> None:
        """Check a new stream against the job's ranks, and tell those that it exists."""
        recipe = self.settled()
        if not recipe.communicates:
            announce_loader(self.ranks.seat(), lambda: _facts_of(recipe, self.start))

    def compare_ranks(self) -> None:
        """Raise `PlanError` on all ranks unless they are at one place. All must call this."""
        recipe = self.settled()
        if is_started() and recipe.ranks > 1:
            place = {"epoch": self.epoch, "position": self.start.step}
            facts = place | _facts_of(recipe, self.start)
            check_agreement(facts, recipe.rank, self._group)

    def set_epoch(self, epoch: int) -> None:
        if whole("epoch", epoch, 0) != self.epoch:
            self._go_to(StreamPosition(), None)
            self._is_as_in_0_2, self._resumed = False, None
        self._recipe = dataclasses.replace(self._recipe, epoch=int(epoch))
        self._repeats = self._has_moved = False

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        """Return the position after the batches handed out, but for the last `behind` of them."""
        if self._loaded:
            return _position.dump(self._loaded, self.epoch)
        position = self._recent[max(len(self._recent) - 1 - behind, 0)] if behind else self.position
        settings = _position.settings_of(self.settled(), self.workers, position)
        saved = SavedPosition(position, settings, self._recipe.algorithm, self._is_as_in_0_2)
        return _position.dump(saved, self.epoch)

    def load_state_dict(self, state: Any, workers: str | None) -> None:
        """`workers` is None if they are not known yet."""
        (saved, epoch), recipe = _position.load(state), self._recipe
        recipe = recipe if self._names_algorithm else recipe.with_algorithm(saved.algorithm)
        if workers is not None and self.ranks.settled:
            _position.start_under(self._settled(recipe, saved.is_as_in_0_2), workers, saved)
        self._recipe = recipe
        if epoch or recipe.epoch is not None:
            self.set_epoch(epoch)
        self._go_to(saved.position, saved)
        self._is_as_in_0_2 = saved.is_as_in_0_2
        self._repeats = self._has_moved = False

    def _go_to(self, position: StreamPosition, loaded: SavedPosition | None) -> None:
        # A framework may have fetched a whole step that it has not trained on.
        most_in_step = self._recipe.step_samples or self._recipe.packing["accumulation_steps"]
        self._recent = collections.deque([position], min(most_in_step + 1, _MOST_KEPT))
        self._loaded, self._latest = loaded, None
        if not worker_info():
            self._read_in_workers.value = False

    def serve(self, loading: Loading) -> Iterator[tuple[PackedBatch, StreamStep, int]]:
        """Yield the next pass: each batch, its step, and its place in that step."""
        recipe, position = self._begun(loading)
        if position.finished:
            self._resumed = None
            return
        recent, skips = self._recent, recipe.packing["remainder"] == "uneven"
        adviser = Adviser(recipe, self._watches_waiting) if recipe.rank == 0 else None
        leg, ledger = position.leg, position.ledger
        steps, exchange = self._steps(recipe, position, loading)
        for count, step in enumerate(steps):
            self._look, self._has_moved = exchange.look if exchange else None, count > 0
            self._was_a_look = count == 0
            if adviser:
                adviser.see(step)
                self._watches_waiting = adviser.watches_waiting
            for place in range(step.first, len(step.items)):
                item, is_last = step.items[place], place == len(step.items) - 1
                if skips and not item[1].real[item[2], step.seat]:
                    continue
                served = step.before.served + place + 1
                position = step.after if is_last else step.before._replace(served=served)
                if ledger:
                    ledger = ledger.after(step.uses[place], step.number)
                    position = StreamPosition(*position[:-2], leg, ledger)  # quicker than _replace
                recent.append(position)
                yield item, step, place
        end = recent[-1]
        recent.append(
            StreamPosition(None, 0, end.step + end.steps_served, end.batches, end.fillers, True)
        )
        self._look, self._repeats, self._has_moved = None, True, True
        self._resumed = None
        self._was_a_look = False
        if adviser:
            adviser.end(end, ledger)
            self._watches_waiting = adviser.watches_waiting

    def _steps(
        self, recipe: Recipe, position: StreamPosition, loading: Loading
    ) -> tuple[Iterator[StreamStep], Exchange | None]:
        """Start the readers, and return the steps that are made of their batches."""
        facts, exchange = _facts_of(recipe, position), None
        if not recipe.sharded or recipe.step_samples or recipe.has_shards:
            facts["num_workers"] = loading.workers
        if recipe.communicates:
            gather = _exchange.gather_among(recipe, self._group)
            exchange, self._look = Exchange(recipe, gather, facts, self._look), None
        marks = _marks_at(position, recipe, loading.readers)
        merger = WorkerMerger(_when_needed(loading, recipe, marks), marks)
        # A worker of a plain DataLoader has only some of a step's batches.
        each = 1 if worker_info() else recipe.options().accumulation_steps
        if recipe.step_samples:
            steps = loading.collate(counted_steps(recipe, merger, position, marks.taken, exchange))
        elif exchange:
            steps = steps_together(recipe, merger, position, each, exchange)
        else:
            steps = steps_alone(recipe, merger, position, each)
        # Ranks that exchange have compared their facts in doing so.
        if loading.compares_ranks and not exchange and (seat := self.ranks.seat() or self._seat):
            info = worker_info()
            check = PassCheck(seat, facts, info.id if info else None)
            steps = _checked(steps, check, is_shared=not recipe.sharded)
        return steps, exchange

    def serve_plainly(self, loading: Loading) -> Iterator[Any]:
        """Yield the batches of `serve` more quickly, where each is a step of the only rank."""
        recipe, position = self._begun(loading)
        if position.finished:
            self._resumed = None
            return
        recent = self._recent
        for latest in enumerate(loading.read(recipe, _marks_at(position, recipe, 1).workers), 1):
            if not isinstance(item := latest[1], EndOfWorker):
                if self._recent is recent:  # or the user has moved on to another pass
                    self._latest, self._has_moved = latest, latest[0] > 1  # type: ignore[assignment]
                    self._was_a_look = not self._has_moved
                yield item[0]
        if self._recent is recent:
            self._go_to(self.position._replace(parts=None, finished=True), None)
            self._repeats = self._has_moved = True
            self._resumed = None
            self._was_a_look = False

    def _begun(self, loading: Loading) -> tuple[Recipe, StreamPosition]:
        """Check that a pass can begin, and return its recipe and its start."""
        if self._has_moved and self._recipe.source.changes_by_itself:
            self.set_epoch(self.epoch + 1)  # as the source would, if it were read without us
        if self._was_a_look:
            self._recipe.source.note_look()
        self._loaded = self._resumed = self._state_for_next_pass()
        self._is_as_in_0_2 &= self._loaded is not None
        recipe, position = self.settled(), StreamPosition()
        find_host().check_sharing(recipe.ranks)
        if (loading.readers > 1 or worker_info()) and recipe.source.is_read_once:
            raise PlanError(
                "Loader workers cannot share one iterator. Pass the function that makes it, or an "
                "iterable, as the source."
            )
        if self._loaded:
            recipe.source.note_end()  # the state says where to go on, whatever was read before
            position = _position.start_under(recipe, loading.workers, self._loaded)
            if position.parts:
                salt = _own_marks(position.parts, recipe).salt
                self._recipe = dataclasses.replace(self._recipe, salt=salt)
            recipe = dataclasses.replace(self.settled(), leg=position.leg)
        elif self._repeats and recipe.packing["shuffle"]:
            warnings.warn(
                "This pass repeats the previous one's batches. Call set_epoch(epoch) before each "
                "epoch, or pass shuffle=False if that is meant.",
                stacklevel=4,
            )
        if isinstance(recipe.source, Shards) and not position.ledger:
            position = position._replace(ledger=Ledger.of_unused(len(recipe.source.shards)))
        if not self._passes and recipe.rank == 0 and not worker_info():
            _log.info(
                f"evenbatch {VERSION}, algorithm {recipe.algorithm}: a stream for "
                f"num_replicas={recipe.ranks}, packed {recipe.buffer:,} samples at a time"
            )
        self.workers, self._passes = loading.workers, self._passes + 1
        self._go_to(position, None)
        return recipe, position


def _flag_shared_with_workers() -> Any:
    return multiprocessing.RawValue("b", False)


def _facts_of(recipe: Recipe, position: StreamPosition) -> dict[str, Any]:
    """Return all that must be the same on each rank at the start of a pass."""
    facts = {"num_replicas": recipe.ranks, "sharded": bool(recipe.sharded), **recipe.source.facts}
    if isinstance(recipe.source, Shards):
        facts["the seed of the dataset's shuffle"] = recipe.source.shuffles or None
    options = recipe.options().as_data() | {"num_replicas": recipe.ranks}
    if recipe.communicates:
        facts |= {name: options.get(name) for name in _SHARED_BY_PARTS}
        facts |= {"lookahead": recipe.lookahead, "epoch": recipe.epoch or 0}
    if not recipe.sharded or recipe.has_shards or recipe.step_samples:
        facts |= options | {"buffer": recipe.buffer, "epoch": recipe.epoch or 0}
    if recipe.communicates or not recipe.sharded:
        facts["position"] = [position.step, position.steps_served, position.served]
    return facts


def _checked(
    steps: Iterator[StreamStep], check: PassCheck, is_shared: bool
) -> Iterator[StreamStep]:
    """Yield the steps, and meanwhile compare the ranks, and the samples of a shared stream."""
    count, digest = 0, None
    for count, step in enumerate(steps, 1):
        if is_shared:
            digest = step.items[0][1].start.digest
        check.after(count, digest)
        yield step
    check.at_end(f"{digest} after {count} steps" if is_shared else None)


def _when_needed(
    loading: Loading, recipe: Recipe, marks: WorkerPositions
) -> Iterator[PackedBatch | EndOfWorker]:
    """Start the readers at the first batch, so that a failure of that reaches all ranks."""
    yield from loading.read(recipe, marks.workers)


def _own_marks(parts: tuple[WorkerPositions, ...], recipe: Recipe) -> WorkerPositions:
    return parts[recipe.rank if recipe.communicates else 0]


def _marks_at(position: StreamPosition, recipe: Recipe, readers: int) -> WorkerPositions:
    """Return where each of this rank's readers goes on."""
    if not position.parts:
        return WorkerPositions((None,) * readers, 0, recipe.salt)
    marks = _own_marks(position.parts, recipe)
    say_if_skipping(recipe, marks)
    return marks
