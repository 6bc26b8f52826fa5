"""The epoch and the position of a stream in this process, and the passes that move them.

This is a batch's fourth stage. `Stream` and `StreamedSource` each say in a `Loading` how batches
are read. `Progress.serve` makes steps of those, hands them out, and keeps the position after each.

Words used here:

- A *pass* is one iteration over the stream. A *look* is one that only peeks, as
  `next(iter(loader))`.
- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- A *window* is several steps that are arranged at once.
- An *item* is `(batch, turns, number)`: the batch is described by row `number` of its `Turns`.
- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- Ranks *communicate* if there are several, each reads its own part, and they must take equally many
  steps (`remainder` is not "uneven"). They then *exchange* messages to agree on the steps.
- A *fixed count* is `global_batch_size`: each step has that many samples over all ranks.
- A *filler* is a batch of loss weight 0, for a rank that has no *real* one.
- The *ledger* records which samples of the shards are used.
- A *leg* is an `EarlierProgress`: what the epoch had used when a restart changed its settings.
- *Facts* are the settings that must be the same on all ranks. A *seat* tells a process with which
  others to compare them.
"""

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

_MOST_KEPT = 1 << 20  # recent positions
# Ranks that pack parts of their own may differ in all other options, such as the cap.
_SHARED_BY_PARTS = ("seed", "shuffle", "accumulation_steps", "remainder", "global_batch_size")
_log = logging.getLogger("evenbatch")


class Loading(NamedTuple):
    """How a pass gets its batches.

    Attributes:
        read: starts a rank's `readers` at these positions.
        readers: how many this process takes batches from: the loader's workers, or 1.
        workers: how many read the source, as a state has it: "4", or "4 (as worker 2)" within one.
        collate: under a fixed count, turns the steps' lists of samples into batches.
        compares_ranks: whether to check that the ranks agree, where they make no exchange.
    """

    read: Callable[[Recipe, tuple[WorkerPosition, ...]], Iterator[PackedBatch | EndOfWorker]]
    readers: int
    workers: str
    collate: Callable[[Iterator[StreamStep]], Iterator[StreamStep]] = iter
    compares_ranks: bool = True


class _BegunPass(NamedTuple):
    """The attributes of `Progress` with these names, as they were when a pass began."""

    recent: collections.deque[StreamPosition]
    recipe: Recipe
    resumed: SavedPosition | None
    times_set: int


class Progress:
    """All that a stream remembers.

    Args:
        group: the process group that the ranks communicate in, or None for the whole job's.
        names_algorithm: the user has chosen one, so that of a loaded state does not replace it.

    Attributes:
        workers: as in `Loading`.
        name: by which a plain DataLoader's workers know this stream, to compare it.
    """

    _is_as_in_0_2 = False  # evenbatch 0.2 began this epoch, and read some sources otherwise
    _has_moved = False  # a pass of this epoch has gone beyond its first step
    _was_a_look = False  # the last pass was left in its first step
    _times_set = 0  # how often the user has moved the position, by an epoch or a state
    _watches_waiting = True  # as in `Adviser`, which advises on that only once
    _resumed: SavedPosition | None = None  # what an unfinished pass went on from
    _look: RecordedExchanges | None = None  # of a pass that is still in its first window
    _seat: Seat | None = None  # in a spawned worker

    def __init__(self, recipe: Recipe, ranks: Ranks, group: Any, names_algorithm: bool) -> None:
        self._recipe, self.ranks, self._group = recipe, ranks, group
        self._names_algorithm = names_algorithm
        self.workers = "1"
        self.name = secrets.token_hex(8)
        self._read_in_workers = _flag_shared_with_workers()
        self._loaded: SavedPosition | None = None  # for the next pass
        self._recent = collections.deque([StreamPosition()])  # after each of the last few batches
        # How many batches `serve_plainly` has handed out, and the last of them.
        self._latest: tuple[int, PackedBatch] | None = None
        self._repeats = False  # a pass has finished this epoch, so another would repeat it
        self._passes = 0

    def __getstate__(self) -> dict[str, Any]:
        """Return what a pickle holds: no process group, but what a loader worker needs of one."""
        self.ranks.likely_size  # noqa: B018  (looked up now, while the group is at hand)
        state = {**vars(self), "_group": None, "_look": None, "_seat": None}
        is_for_a_worker = multiprocessing.context.get_spawning_popen() is not None
        if is_for_a_worker:
            state["_seat"] = self.ranks.seat()
        else:  # shared memory can be pickled only while a process is spawned
            state["_read_in_workers"] = None
        return state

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
        """The epoch of the pass under way, or else of the next."""
        return self._recipe.epoch or 0

    @property
    def position(self) -> StreamPosition:
        """The position after the batches that have been handed out."""
        if self._latest is None:
            return self._recent[-1]
        # `serve_plainly` notes only its latest batch, so the position is worked out from that.
        start = self._recent[-1]
        count, (_, turns, number) = self._latest
        # The worker's buffer, and how many of that buffer's turns are served.
        worker = (turns.start, turns.first + number + 1)
        part = WorkerPositions(workers=(worker,), turn=0, salt=self._recipe.salt)
        return StreamPosition(parts=(part,), step=start.step + count, batches=start.batches + count)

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
        """The recipe without the job's ranks, which may not be known yet."""
        return self._recipe

    def for_a_look(self) -> "Progress":
        """Return the start of this epoch for a single rank, which needs no other rank to read."""
        source = self._recipe.source.for_a_look()
        recipe = dataclasses.replace(self._recipe, source=source, ranks=1, rank=0)
        return Progress(
            recipe, Ranks(1, 0, None), group=None, names_algorithm=self._names_algorithm
        )

    def checked_recipe(self) -> Recipe:
        """Return the recipe with this job's ranks, or raise `PlanError` if it does not fit them."""
        return self._checked_for_ranks(self._recipe, self._is_as_in_0_2)

    def _checked_for_ranks(self, recipe: Recipe, is_as_in_0_2: bool) -> Recipe:
        """Return any recipe with the job's ranks filled in, and check it against them."""
        size, rank = self.ranks.resolve()
        source = recipe.source.as_in_0_2() if is_as_in_0_2 else recipe.source
        recipe = dataclasses.replace(recipe, source=source, ranks=size, rank=rank)
        recipe.check_ranks()
        recipe.options()  # raises if they conflict
        return recipe

    def check_and_announce(self) -> None:
        """Check a new stream against the job's ranks, and tell those that it exists."""
        recipe = self.checked_recipe()
        if not recipe.communicates:
            announce_loader(self.ranks.seat(), lambda: _facts_to_agree_on(recipe, self.start))

    def compare_ranks(self) -> None:
        """Raise `PlanError` on all ranks unless they are at one place. All must call this."""
        recipe = self.checked_recipe()
        if is_started() and recipe.ranks > 1:
            place = {"epoch": self.epoch, "position": self.start.step}
            facts = place | _facts_to_agree_on(recipe, self.start)
            check_agreement(facts, recipe.rank, self._group)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Another epoch than the current begins at its start."""
        if whole("epoch", epoch, 0) != self.epoch:
            self._times_set += 1
        self._go_to_epoch(epoch)

    def _go_to_epoch(self, epoch: int) -> None:
        """Move to the start of an epoch, unless it is the current one."""
        if epoch != self.epoch:
            self._go_to(StreamPosition(), loaded=None)
            self._is_as_in_0_2 = False
            self._resumed = None
        self._recipe = dataclasses.replace(self._recipe, epoch=int(epoch))
        self._repeats = self._has_moved = False

    def state_dict(self, behind: int = 0) -> dict[str, Any]:
        """Return the position after the batches handed out, but for the last `behind` of them.

        A state that was loaded is returned as it is, until a pass begins from it.
        """
        if self._loaded:
            return _position.dump(self._loaded, self.epoch)
        position = self.position
        if behind:
            position = self._recent[max(len(self._recent) - 1 - behind, 0)]
        settings = _position.settings_of(self.checked_recipe(), self.workers, position)
        saved = SavedPosition(position, settings, self._recipe.algorithm, self._is_as_in_0_2)
        return _position.dump(saved, self.epoch)

    def load_state_dict(self, state: Any, workers: str | None) -> None:
        """Make the next pass go on from a state.

        Args:
            workers: as in `Loading`, or None if that is not known yet.
        """
        saved, epoch = _position.load(state)
        # Go on under the state's algorithm, unless the user has chosen one.
        recipe = self._recipe
        if not self._names_algorithm:
            recipe = recipe.with_algorithm(saved.algorithm)
        if workers is not None and self.ranks.settled:
            # Refuse a state that does not fit now, and not only when the pass begins.
            _position.start_under(
                self._checked_for_ranks(recipe, saved.is_as_in_0_2), workers, saved
            )
        # Nothing was refused, so move to the state's epoch and position.
        self._recipe = recipe
        # A stream whose epoch was never set stores 0. It stays unset, so its source is told none.
        if epoch or recipe.epoch is not None:
            self.set_epoch(epoch)
        self._go_to(saved.position, saved)
        self._times_set += 1
        self._is_as_in_0_2 = saved.is_as_in_0_2
        self._repeats = self._has_moved = False

    def _go_to(self, position: StreamPosition, loaded: SavedPosition | None) -> None:
        """Forget the recent positions for this one. `loaded` is a state for the next pass."""
        # A framework may have fetched a whole step that it has not trained on, so `state_dict` must
        # be able to go back by the most batches that a step can have.
        most_in_step = self._recipe.step_samples or self._recipe.packing["accumulation_steps"]
        self._recent = collections.deque([position], min(most_in_step + 1, _MOST_KEPT))
        self._loaded = loaded
        self._latest = None
        if not worker_info():
            self._read_in_workers.value = False

    def serve(self, loading: Loading) -> Iterator[tuple[PackedBatch, StreamStep, int]]:
        """Yield the next pass: each batch, its step, and its place in that step.

        The position and the ledger move before each batch is yielded, so a state that the loop
        saves counts that batch as served. A pass from the state of a finished epoch yields nothing.
        """
        recipe, position = self._begin_pass(loading)
        if position.finished:
            self._resumed = None
            return
        this_pass = self._pass_just_begun()
        recent = this_pass.recent
        skips_fillers = recipe.packing["remainder"] == "uneven"
        adviser = Adviser(recipe, self._watches_waiting) if recipe.rank == 0 else None
        leg, ledger = position.leg, position.ledger
        steps, exchange = self._steps(recipe, position, loading)
        for count, step in enumerate(steps):
            # The pass may be left in this step. Note what the next one must then know of it.
            self._look = exchange.look if exchange else None
            self._has_moved = count > 0
            self._was_a_look = count == 0
            if adviser:
                adviser.see(step)
                self._watches_waiting = adviser.watches_waiting
            # Hand out the step's batches, but for those that were served before a restart.
            for place in range(step.first, len(step.items)):
                item = step.items[place]
                _, turns, number = item
                # `real` has a flag for each turn and rank, which is False for a filler.
                if skips_fillers and not turns.real[number, step.own_column]:
                    continue
                # Record the position after this batch.
                if place == len(step.items) - 1:
                    position = step.after
                else:
                    position = step.before._replace(served=step.before.served + place + 1)
                if ledger:
                    ledger = ledger.after(step.uses[place], step.number)
                    # These are the last two fields, and this is quicker than `_replace`.
                    position = StreamPosition(*position[:-2], leg, ledger)
                recent.append(position)
                yield item, step, place
                # `_recent` was replaced if another pass, an epoch or a state came in meanwhile.
                if self._recent is not recent:
                    self._go_on_with(this_pass)
        # A finished epoch keeps only its totals.
        end = recent[-1]
        all_steps = end.step + end.steps_served
        recent.append(
            StreamPosition(step=all_steps, batches=end.batches, fillers=end.fillers, finished=True)
        )
        self._look = None
        self._note_finished()
        if adviser:
            adviser.end(end, ledger)
            self._watches_waiting = adviser.watches_waiting

    def _steps(
        self, recipe: Recipe, position: StreamPosition, loading: Loading
    ) -> tuple[Iterator[StreamStep], Exchange | None]:
        """Return the steps of a pass, and the exchange that their ranks agree through, if any.

        There are three ways to make steps: of a fixed count, together with the other ranks, or
        alone. Ranks that exchange nothing are compared as the steps go by.
        """
        facts = _facts_to_agree_on(recipe, position)
        # Ranks that divide one stream, fixed count or list of shards need equally many workers.
        if not recipe.sharded or recipe.step_samples or recipe.has_shards:
            facts["num_workers"] = loading.workers
        # Ranks that communicate get an exchange, which may reuse the answers to an earlier look.
        exchange = None
        if recipe.communicates:
            gather = _exchange.gather_among(recipe, self._group)
            exchange = Exchange(recipe, gather, facts, earlier=self._look)
            self._look = None
        # Merge the readers' batches into one sequence, and make steps of that.
        positions = _worker_positions_at(position, recipe, loading.readers)
        merger = WorkerMerger(_read_lazily(loading, recipe, positions), positions)
        # A worker of a plain DataLoader has only some of a step's batches.
        batches_per_step = 1 if worker_info() else recipe.options().accumulation_steps
        if recipe.step_samples:
            steps = loading.collate(
                counted_steps(recipe, merger, position, positions.taken, exchange)
            )
        elif exchange:
            steps = steps_together(recipe, merger, position, batches_per_step, exchange)
        else:
            steps = steps_alone(recipe, merger, position, batches_per_step)
        # Ranks that exchange have compared their facts in doing so.
        if exchange or not loading.compares_ranks:
            return steps, exchange
        # Any others are compared on the side, if this process has a seat.
        if seat := self.ranks.seat() or self._seat:
            info = worker_info()
            check = PassCheck(seat, facts, info.id if info else None)
            steps = _compared_with_ranks(steps, check, is_shared=not recipe.sharded)
        return steps, exchange

    def serve_plainly(self, loading: Loading) -> Iterator[Any]:
        """Yield the batches of `serve` more quickly, where each is a step of the only rank.

        It makes no steps and no positions. It notes only the latest batch, from which `position`
        works out the rest when it is asked.
        """
        recipe, position = self._begin_pass(loading)
        if position.finished:
            self._resumed = None
            return
        this_pass = self._pass_just_begun()
        recent = this_pass.recent
        items = loading.read(recipe, _worker_positions_at(position, recipe, readers=1).workers)
        for count, item in enumerate(items, 1):
            if isinstance(item, EndOfWorker):
                continue
            # `_go_to` replaces `_recent`. If it has, the user has moved on, and this pass is stale.
            if self._recent is recent:
                self._latest = count, item
                self._has_moved = count > 1
                self._was_a_look = count == 1
            batch, _, _ = item
            yield batch
            # If only another pass has run meanwhile, take the position back from it.
            if self._recent is not recent:
                self._go_on_with(this_pass)
                if self._recent is recent:
                    self._latest = count, item
        # Mark the epoch as finished, unless the position is no longer this pass's.
        if self._recent is recent:
            self._go_to(self.position._replace(parts=None, finished=True), loaded=None)
            self._note_finished()

    def _pass_just_begun(self) -> _BegunPass:
        """Return what `_go_on_with` needs to give the position back to the new pass."""
        return _BegunPass(self._recent, self._recipe, self._resumed, self._times_set)

    def _go_on_with(self, overtaken: _BegunPass) -> None:
        """Give the position back to a pass, in the middle of which another has run.

        If the user has set the position meanwhile, that stands.
        """
        if overtaken.times_set == self._times_set:
            self._recent, self._recipe = overtaken.recent, overtaken.recipe
            self._resumed, self._latest = overtaken.resumed, None
            self._repeats = False

    def _note_finished(self) -> None:
        """Remember that a pass has reached the end of its epoch."""
        self._repeats = self._has_moved = True
        self._resumed = None
        self._was_a_look = False

    def _begin_pass(self, loading: Loading) -> tuple[Recipe, StreamPosition]:
        """Check that a pass can begin, and return its recipe and its start.

        The start is that of a loaded state, or else of the epoch. A source that changes with each
        pass moves on to the next epoch here. A pass that would repeat a finished one gets a
        warning.
        """
        # Deal with what the pass before has left behind.
        if self._has_moved and self._recipe.source.changes_by_itself:
            self._go_to_epoch(self.epoch + 1)  # as the source would, if it were read without us
        if self._was_a_look:
            self._recipe.source.note_look()
        # `_go_to` clears `_loaded` below. `_resumed` keeps the state until the epoch is finished,
        # so that a pass which is left early does not use it up.
        self._loaded = self._resumed = self._state_for_next_pass()
        if self._loaded is None:
            self._is_as_in_0_2 = False
        # Check that this job's ranks and workers can read the source.
        recipe = self.checked_recipe()
        position = StreamPosition()
        find_host().check_sharing(recipe.ranks)
        needs_copies_of_source = loading.readers > 1 or worker_info()
        if needs_copies_of_source and recipe.source.is_read_once:
            raise PlanError(
                "Loader workers cannot share one iterator. Pass the function that makes it, or an "
                "iterable, as the source."
            )
        # Find the start. Without a loaded state, it stays that of the epoch.
        if self._loaded:
            recipe.source.note_end()  # the state says where to go on, whatever was read before
            position = _position.start_under(recipe, loading.workers, self._loaded)
            if position.parts:
                # Read the source under the seeds of the run that was saved.
                salt = _own_part(position.parts, recipe).salt
                self._recipe = dataclasses.replace(self._recipe, salt=salt)
            recipe = dataclasses.replace(self.checked_recipe(), leg=position.leg)
        elif self._repeats and recipe.packing["shuffle"]:
            warnings.warn(
                "This pass repeats the previous one's batches. Call set_epoch(epoch) before each "
                "epoch, or pass shuffle=False if that is meant.",
                stacklevel=4,
            )
        if isinstance(recipe.source, Shards) and not position.ledger:
            position = position._replace(ledger=Ledger.of_unused(len(recipe.source.shards)))
        # Announce the stream once, and record that the pass has begun.
        if not self._passes and recipe.rank == 0 and not worker_info():
            _log.info(
                f"evenbatch {VERSION}, algorithm {recipe.algorithm}: a stream for "
                f"num_replicas={recipe.ranks}, packed {recipe.buffer:,} samples at a time"
            )
        self.workers = loading.workers
        self._passes += 1
        self._go_to(position, loaded=None)
        return recipe, position


def _flag_shared_with_workers() -> Any:
    """Return a flag in shared memory, which a loader worker can set for the main process."""
    return multiprocessing.RawValue("b", False)


def _facts_to_agree_on(recipe: Recipe, position: StreamPosition) -> dict[str, Any]:
    """Return the settings and the position that must be the same on each rank as a pass starts.

    The more the ranks have in common, the more must agree. Callers add the facts that only they
    know, such as the number of workers.
    """
    # All ranks must agree on how the source is split between them.
    facts = {"num_replicas": recipe.ranks, "sharded": bool(recipe.sharded), **recipe.source.facts}
    if isinstance(recipe.source, Shards):
        facts["the seed of the dataset's shuffle"] = recipe.source.shuffles or None
    options = {**recipe.options().as_data(), "num_replicas": recipe.ranks}
    # Ranks that communicate must arrange their windows alike.
    if recipe.communicates:
        facts.update({name: options.get(name) for name in _SHARED_BY_PARTS})
        facts.update(lookahead=recipe.lookahead, epoch=recipe.epoch or 0)
    # Ranks that divide one stream, one list of shards or one fixed count must agree on all options.
    read_one_stream = not recipe.sharded
    if read_one_stream or recipe.has_shards or recipe.step_samples:
        facts.update(options, buffer=recipe.buffer, epoch=recipe.epoch or 0)
    # Ranks that keep in step must start at one place. Any others each go at their own pace.
    keep_in_step = recipe.communicates or read_one_stream
    if keep_in_step:
        facts["position"] = [position.step, position.steps_served, position.served]
    return facts


def _compared_with_ranks(
    steps: Iterator[StreamStep], check: PassCheck, is_shared: bool
) -> Iterator[StreamStep]:
    """Yield the steps, and meanwhile compare the ranks, and the samples of a shared stream.

    `is_shared` says that all ranks read the same samples. The digests of their buffers and their
    numbers of steps must then be equal too.
    """
    count, digest = 0, None
    for count, step in enumerate(steps, 1):
        if is_shared:
            _, turns, _ = step.items[0]
            digest = turns.start.digest
        check.after(count, digest)
        yield step
    check.at_end(f"{digest} after {count} steps" if is_shared else None)


def _read_lazily(
    loading: Loading, recipe: Recipe, positions: WorkerPositions
) -> Iterator[PackedBatch | EndOfWorker]:
    """Yield the readers' items, but start the readers only when the first is asked for.

    A failure to start is then caught like any other in reading, and passed on to the other ranks.
    """
    yield from loading.read(recipe, positions.workers)


def _own_part(parts: tuple[WorkerPositions, ...], recipe: Recipe) -> WorkerPositions:
    """Return the positions of this rank's workers."""
    # Ranks that communicate each keep all ranks' parts. Any other rank keeps only the one it reads.
    return parts[recipe.rank if recipe.communicates else 0]


def _worker_positions_at(position: StreamPosition, recipe: Recipe, readers: int) -> WorkerPositions:
    """Return where each of this rank's readers goes on.

    It logs a warning if they must read much again to get there.
    """
    if not position.parts:
        return WorkerPositions(workers=(None,) * readers, turn=0, salt=recipe.salt)
    positions = _own_part(position.parts, recipe)
    say_if_skipping(recipe, positions)
    return positions
