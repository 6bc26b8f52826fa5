"""A position in a stream, and its stored form. It never holds a sample.

This is a batch's last stage. `Progress` keeps the positions, and calls `dump` and `load` for a
state. `start_under` decides whether a loaded position can go on under this run's settings.

Words used here:

- A *part* is the samples that a rank reads: its own if the stream is sharded, or else all.
- Ranks *communicate* if there are several, each reads its own part, and they must take equally many
  steps (`remainder` is not "uneven"). They then *exchange* messages to agree on the steps.
- A *window* is several steps that are arranged at once.
- A *fixed count* is `global_batch_size`: each step has that many samples over all ranks.
- A *lot* is a few samples that a worker hands on in place of a batch, under a fixed count.
- A *filler* is a batch of loss weight 0.
- The *ledger* records which samples of the shards are used.
- A *leg* is an `EarlierProgress`: what the epoch had used when a restart changed its settings.
- A *seek* is a position in a shard, with what that shard's own `state_dict` gave there.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._migrations import stream_states
from ..planning import NEWEST_ALGORITHM, Options
from ..support import PlanError
from ._packing import BufferStart, WorkerPosition
from ._reading import Seeds
from ._recipe import FIRST_ALGORITHM, Recipe
from ._shard_ledger import EarlierProgress, Ledger

KIND = "stream"
VERSION = 3
# The fields of a `StreamPosition` that are stored as they are.
_COUNTS = ("served", "step", "batches", "fillers", "finished", "steps_served")
# The entries that the checksum leaves out. The sources' own states may hold any object.
_NOT_IN_CHECKSUM = ("checksum", "sources", "seeks")
# What decides which samples a source gives, and in what order.
_OF_READING = ("seed", "shuffle", "buffer", "sharded", "splits_workers", "shards", "shard_contents")


class WorkerPositions(NamedTuple):
    """How far each of a rank's workers has got, and whose turn it is.

    Attributes:
        turn: the worker whose batch comes next.
        salt: what went into the seeds under which the source was read, as in `Recipe`.
        taken: under a fixed count, how many samples of that worker's next lot are used already.
    """

    workers: tuple[WorkerPosition, ...]
    turn: int
    salt: Seeds
    taken: int = 0


class StreamPosition(NamedTuple):
    """The start of a block of batches, and how many of those are served.

    A block is a step; or a window of steps, where ranks communicate or the count is fixed.

    Attributes:
        parts: for each reading of the source: one, or one for each rank. None at the very start.
        served: this rank's batches of the block that have been handed out.
        step: the number of the block's first step in its epoch.
        batches, fillers: of all ranks, up to the end of a block that has begun. Under a fixed
            count, up to the last whole step.
        steps_served: under a fixed count. `served` then counts only the batches after those steps.
        leg, ledger: with shards, what was used before the last change of settings, and by now.
    """

    parts: tuple[WorkerPositions, ...] | None = None
    served: int = 0
    step: int = 0
    batches: int = 0
    fillers: int = 0
    finished: bool = False
    steps_served: int = 0
    leg: EarlierProgress | None = None
    ledger: Ledger | None = None


class SavedPosition(NamedTuple):
    """A position, and what it was reached under.

    Attributes:
        settings: from `settings_of`.
        is_as_in_0_2: its epoch was begun by evenbatch 0.2, which read some sources otherwise.
    """

    position: StreamPosition
    settings: dict[str, Any]
    algorithm: int = FIRST_ALGORITHM
    is_as_in_0_2: bool = True


def settings_of(recipe: Recipe, workers: str, position: StreamPosition) -> dict[str, Any]:
    """Return the settings that must stay the same for this position to mean the same.

    Args:
        workers: the number of loader workers, as text.
    """
    options = recipe.options()
    # These decide which samples each buffer holds, so every position depends on them.
    settings: dict[str, Any] = {
        "seed": options.seed,
        "shuffle": options.shuffle,
        "buffer": recipe.buffer,
        "sharded": bool(recipe.sharded),
        "splits_workers": recipe.source.splits_workers,
    }
    # All options and the ranks count where each rank has its own part, and within a step. Only
    # between two steps can a stream that all ranks read go on under others.
    if recipe.sharded or position.served:
        settings.update(options.as_data())
        settings["num_replicas"] = recipe.ranks
    # Under a fixed count, a few options count even between two steps.
    if recipe.step_samples:
        settings["global_batch_size"] = recipe.step_samples
        settings["padded"] = options.padded
        if options.padded_per:
            settings["padded_per"] = options.padded_per
        if options.oversize == "skip":  # the cap then decides which samples share a step
            settings["max_total"] = options.max_total
    if recipe.calibration:
        fit = [recipe.calibration.memory, recipe.calibration.seconds]
        settings["calibration"] = f"the one with the checksum {_checksum({'fit': fit})}"
    if recipe.has_shards:
        settings.update(recipe.source.facts)
    # Ranks that communicate store all ranks' parts. Other sharded ranks store only their own.
    if recipe.communicates:
        settings["lookahead"] = recipe.lookahead
    elif recipe.sharded:
        settings["rank"] = recipe.rank
    settings["num_workers"] = workers
    return settings


def dump(saved: SavedPosition, epoch: int) -> dict[str, Any]:
    """Return a position as a state: JSON data, but for what the sources' own `state_dict` gave.

    Those states may hold any object, so they stand apart from what the checksum covers, in
    "sources" and "seeks". With shards, "places" is a second checksum, of the positions among them.
    """
    position = saved.position
    parts = position.parts or ()
    state: dict[str, Any] = {
        "kind": KIND,
        "version": VERSION,
        "epoch": epoch,
        "algorithm": saved.algorithm,
        "settings": dict(saved.settings),
        "as_in_0_2": saved.is_as_in_0_2,
        **{name: getattr(position, name) for name in _COUNTS},
        "parts": [_part_as_data(part) for part in parts],
        "ledger": position.ledger.as_data() if position.ledger else None,
        "leg": position.leg.before.as_data() if position.leg else None,
    }
    # Collect the sources' own states: by part and worker, and as a (shard, seek) for the leg.
    sources = [[_source_state_at(worker) for worker in part.workers] for part in parts]
    seeks = [list(entry) for entry in position.leg.seeks.items()] if position.leg else []
    if position.ledger:
        state["places"] = _checksum(_places_in(sources, seeks))
    return {**state, "checksum": _checksum(state), "sources": sources, "seeks": seeks}


def _source_state_at(worker: WorkerPosition) -> Any:
    """Return the source's own state that a worker's position holds, if any."""
    if worker is None:
        return None
    start, _ = worker
    return start.source


def _places_in(sources: list[list[Any]], seeks: list[list[Any]]) -> dict[str, Any]:
    """Return the positions within shards, without the shards' own states that lie beside them.

    A checksum can cover the positions, whereas those states may hold any object.

    Args:
        sources: for each part and worker, a `ShardMixer.state()` or None.
        seeks: the items of `EarlierProgress.seeks`.
    """
    of_workers = []
    for part in sources:
        for mixer_state in filter(None, part):
            # A seek is a position and the shard's own state there, or None.
            open_shards = [[shard, at, seek and seek[0]] for shard, at, seek in mixer_state["open"]]
            of_workers.append([mixer_state["begun"], open_shards])
    return {"workers": of_workers, "seeks": [[shard, seek[0]] for shard, seek in seeks]}


def load(state: Any) -> tuple[SavedPosition, int]:
    """Return the position and the epoch in a state, or raise `PlanError` if it cannot be read."""
    if not isinstance(state, Mapping) or state.get("kind") != KIND:
        raise PlanError("This is no state of a Stream. Pass what its state_dict() returned.")
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise PlanError(f"The state has the newer format {version}. Upgrade evenbatch.")
    try:
        _verify_checksums(state)  # they are of the state as it was stored, so this comes first
        state = stream_states.upgraded(state)
        position = _position_in(state)
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise PlanError(f"The state is damaged ({error!r}). Use an earlier checkpoint.") from error
    algorithm = state["algorithm"]
    if algorithm > NEWEST_ALGORITHM:
        raise PlanError(f"The state has the newer algorithm {algorithm}. Upgrade evenbatch.")
    is_as_in_0_2 = bool(position.parts) and state["as_in_0_2"]  # only an epoch that has begun
    return SavedPosition(position, dict(state["settings"]), algorithm, is_as_in_0_2), state["epoch"]


def _verify_checksums(state: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a state has changed since it was stored."""
    covered = {name: value for name, value in state.items() if name not in _NOT_IN_CHECKSUM}
    if _checksum(covered) != state["checksum"]:
        raise ValueError("its checksum differs")
    if "places" not in state:  # only a stream of shards has those
        return
    if state["places"] != _checksum(_places_in(state["sources"], state["seeks"])):
        raise ValueError("the checksum of its places in the shards differs")


def _position_in(state: Mapping[str, Any]) -> StreamPosition:
    """Return the position that a state of today's format holds."""
    parts = tuple(
        _part_from_data(part, sources)
        for part, sources in zip(state["parts"], state["sources"], strict=True)
    )
    leg = None
    if state["leg"]:
        leg = EarlierProgress(Ledger.from_data(state["leg"]), dict(state["seeks"]))
    ledger = Ledger.from_data(state["ledger"]) if state["ledger"] else None
    counts = {name: state[name] for name in _COUNTS}
    return StreamPosition(parts or None, **counts, leg=leg, ledger=ledger)


def start_under(recipe: Recipe, workers: str, saved: SavedPosition) -> StreamPosition:
    """Return where a pass goes on from a saved position, or raise `PlanError` if it cannot.

    With the same settings, that is the position itself. A stream of shards can also go on under
    other ranks, workers or options: it then begins a new leg, which reads all that the ledger does
    not have as used.
    """
    position, stored = saved.position, saved.settings
    has_begun = position.parts or position.leg
    if position.finished or not has_begun:
        return position._replace(ledger=None)  # so it fits any settings, and any shards
    now = settings_of(recipe, workers, position)
    if "shard_contents" not in stored:  # evenbatch 0.3 did not store those
        now.pop("shard_contents", None)
    if stored == now:
        return position
    # A ledger of one rank or one worker alone does not say what the others have used.
    is_of_one_rank = "rank" in stored and stored["num_replicas"] > 1
    is_of_one_worker = not stored["num_workers"].isdecimal()  # it then reads "4 (as worker 2)"
    # Without a whole ledger, none of the stored settings may change.
    if not position.ledger or is_of_one_rank or is_of_one_worker:
        _refuse_if_changed(stored, now, [*stored, *now])
        return position
    # The ledger says which samples are used, so the rest can be dealt out anew.
    _refuse_if_changed(stored, now, _OF_READING)
    ledger = position.ledger.without_pending()
    begun = StreamPosition(step=ledger.steps, batches=position.batches, fillers=position.fillers)
    return begun._replace(leg=EarlierProgress(ledger, _seeks_at(position, ledger)), ledger=ledger)


def _seeks_at(position: StreamPosition, ledger: Ledger) -> dict[int, Any]:
    """Return the open shards' own states, so that they need not be read from their start.

    The result maps a shard's number to its seek. A worker's replaces that of the earlier leg.
    """
    seeks = dict(position.leg.seeks) if position.leg else {}
    for part in position.parts or ():
        for worker in part.workers:
            if mixer_state := _source_state_at(worker):
                seeks.update({shard: seek for shard, _, seek in mixer_state["open"] if seek})
    return {shard: seek for shard, seek in seeks.items() if shard in ledger.opened}


def _refuse_if_changed(
    stored: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]
) -> None:
    """Raise `PlanError` if one of these settings has changed."""
    changed = [name for name in names if stored.get(name) != now.get(name)]
    if not changed:
        return
    # A change of `sharded` brings others with it, so it is the one to name.
    name = "sharded" if "sharded" in changed else changed[0]
    # Say why this setting matters to this state.
    reason = "which decides what each batch held"
    if name == "num_workers":
        reason = "and each worker has its own place in the source"
    elif name in ("num_replicas", "rank") and stored["sharded"]:
        reason = "and each rank has its own place in its own part"
    elif not stored["sharded"] and "num_replicas" in stored and name not in _OF_READING:
        # `settings_of` stores the ranks of such a stream only within a step.
        reason = "and it was saved in the middle of a step"
    raise PlanError(
        f"The stream cannot be resumed exactly: the state has {name}={stored.get(name)}, {reason}, "
        f"but this run has {now.get(name)}. Restore that setting, or start the next epoch with "
        "set_epoch."
    )


def _part_as_data(part: WorkerPositions) -> dict[str, Any]:
    """Return the positions of one rank's workers as JSON data, without the sources' states."""
    workers = [_worker_as_data(worker) for worker in part.workers]
    return {"turn": part.turn, "salt": list(part.salt), "taken": part.taken, "workers": workers}


def _part_from_data(data: Mapping[str, Any], sources: list[Any]) -> WorkerPositions:
    """Return the positions that `_part_as_data` stored, with each worker's state of the source."""
    workers = tuple(
        _worker_from_data(worker, source)
        for worker, source in zip(data["workers"], sources, strict=True)
    )
    return WorkerPositions(workers, data["turn"], tuple(data["salt"]), data["taken"])


def _worker_as_data(worker: WorkerPosition) -> dict[str, Any] | None:
    """Return one worker's position as JSON data, without the source's state."""
    if worker is None:
        return None
    start, served = worker
    return {
        "buffer": start.buffer,
        "held": base64.b64encode(start.held).decode(),
        "options": start.options.as_data() if start.options else None,
        "digest": start.digest,
        "contents": list(start.contents),
        "served": served,
    }


def _worker_from_data(data: Mapping[str, Any] | None, source: Any) -> WorkerPosition:
    """Return the position that `_worker_as_data` stored, with this state of the source."""
    if data is None:
        return None
    start = BufferStart(
        buffer=data["buffer"],
        source=source,
        held=base64.b64decode(data["held"]),
        options=Options.from_data(data["options"]) if data["options"] else None,
        digest=data["digest"],
        contents=tuple(data["contents"]),
    )
    return start, data["served"]


def _checksum(state: Mapping[str, Any]) -> int:
    """Return the CRC-32 of JSON data, whatever the order of its keys."""
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
