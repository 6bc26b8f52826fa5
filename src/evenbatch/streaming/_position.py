"""A position in a stream, and its stored form. It never holds a sample."""

import base64
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..planning import NEWEST_ALGORITHM, Options
from ..support import PlanError
from ._packing import BufferStart, WorkerPosition
from ._reading import Seeds
from ._recipe import FIRST_ALGORITHM, Recipe
from ._shard_ledger import EarlierProgress, Ledger

KIND, VERSION = "stream", 3
_COUNTS = ("served", "step", "batches", "fillers", "finished", "steps_served")
# What decides which samples a source gives, and in what order.
_OF_READING = ("seed", "shuffle", "buffer", "sharded", "splits_workers", "shards", "shard_contents")


class WorkerPositions(NamedTuple):
    """How far each of a rank's workers has got, and whose turn it is.

    Attributes:
        salt: the `Recipe`'s.
        taken: under a fixed count, the samples of the next lot that are used already.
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
        is_as_in_0_2: its epoch was begun by that release, which read some sources otherwise.
    """

    position: StreamPosition
    settings: dict[str, Any]
    algorithm: int = FIRST_ALGORITHM
    is_as_in_0_2: bool = True


def settings_of(recipe: Recipe, workers: str, position: StreamPosition) -> dict[str, Any]:
    """What must be the same for this position to mean the same."""
    options = recipe.options()
    settings: dict[str, Any] = {"seed": options.seed, "shuffle": options.shuffle}
    settings["buffer"] = recipe.buffer
    settings |= {"sharded": bool(recipe.sharded), "splits_workers": recipe.source.splits_workers}
    if recipe.sharded or position.served:
        settings |= options.as_data() | {"num_replicas": recipe.ranks}
    if recipe.step_samples:
        settings |= {"global_batch_size": recipe.step_samples, "padded": options.padded}
        if options.padded_per:
            settings["padded_per"] = options.padded_per
        if options.oversize == "skip":  # the cap then decides which samples share a step
            settings["max_total"] = options.max_total
    if found := recipe.calibration:
        fit = [found.memory, found.seconds]
        settings["calibration"] = f"the one with the checksum {_checksum({'fit': fit})}"
    if recipe.has_shards:
        settings |= recipe.source.facts
    if recipe.communicates:
        settings["lookahead"] = recipe.lookahead
    elif recipe.sharded:
        settings["rank"] = recipe.rank
    return settings | {"num_workers": workers}


def dump(saved: SavedPosition, epoch: int) -> dict[str, Any]:
    """JSON data, but for what the sources' own `state_dict` gave."""
    position, parts = saved.position, saved.position.parts or ()
    state = {"kind": KIND, "version": VERSION, "epoch": epoch, "algorithm": saved.algorithm}
    state |= {"settings": dict(saved.settings), "as_in_0_2": saved.is_as_in_0_2}
    state |= {name: getattr(position, name) for name in _COUNTS}
    state["parts"] = [*map(_marks_data, parts)]
    state["ledger"] = position.ledger and position.ledger.as_data()
    state["leg"] = position.leg and position.leg.before.as_data()
    sources = [[mark and mark[0].source for mark in part.workers] for part in parts]
    seeks = [*map(list, position.leg.seeks.items())] if position.leg else []
    if position.ledger:
        state["places"] = _checksum(_places_in(sources, seeks))
    return state | {"checksum": _checksum(state), "sources": sources, "seeks": seeks}


def _places_in(sources: Any, seeks: Any) -> dict[str, Any]:
    """Return our own numbers among the shards' states, which may hold anything beside those."""
    of_workers = [
        [mixing["begun"], [[shard, at, seek and seek[0]] for shard, at, seek in mixing["open"]]]
        for part in sources
        for mixing in part
        if mixing
    ]
    return {"workers": of_workers, "seeks": [[shard, seek[0]] for shard, seek in seeks]}


def load(state: Any) -> tuple[SavedPosition, int]:
    """The arguments of `dump`."""
    if not isinstance(state, Mapping) or state.get("kind") != KIND:
        raise PlanError("This is no state of a Stream. Pass what its state_dict() returned.")
    if isinstance(version := state.get("version"), int) and version > VERSION:
        raise PlanError(f"The state has the newer format {version}. Upgrade evenbatch.")
    try:
        own = {name: state[name] for name in state.keys() - {"checksum", "sources", "seeks"}}
        if _checksum(own) != state["checksum"]:
            raise ValueError("its checksum differs")
        if "places" in own and own["places"] != _checksum(
            _places_in(state["sources"], state["seeks"])
        ):
            raise ValueError("the checksum of its places in the shards differs")
        parts = tuple(_marks(*pair) for pair in zip(state["parts"], state["sources"], strict=True))
        leg = state.get("leg") and EarlierProgress(
            Ledger.from_data(state["leg"]), dict(state["seeks"])
        )
        ledger = state.get("ledger") and Ledger.from_data(state["ledger"])
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise PlanError(f"The state is damaged ({error!r}). Use an earlier checkpoint.") from error
    counts = {name: state[name] for name in state.keys() & _COUNTS}
    position = StreamPosition(parts or None, **counts, leg=leg, ledger=ledger)
    if (algorithm := state.get("algorithm", FIRST_ALGORITHM)) > NEWEST_ALGORITHM:
        raise PlanError(f"The state has the newer algorithm {algorithm}. Upgrade evenbatch.")
    is_as_in_0_2 = bool(parts) and state.get("as_in_0_2", True)
    return SavedPosition(position, dict(state["settings"]), algorithm, is_as_in_0_2), state["epoch"]


def start_under(recipe: Recipe, workers: str, saved: SavedPosition) -> StreamPosition:
    """Return where a pass goes on from a saved position, or raise `PlanError` if it cannot."""
    position, stored = saved[:2]
    if position.finished or not (position.parts or position.leg):
        return position._replace(ledger=None)  # nothing or all is used, of whatever shards
    now = settings_of(recipe, workers, position)
    if "shard_contents" not in stored:  # evenbatch 0.3 did not store those
        now.pop("shard_contents", None)
    if stored == now:
        return position
    # A ledger of one rank or one worker alone does not say what the others have used.
    is_of_one_rank = "rank" in stored and stored["num_replicas"] > 1
    is_of_one_worker = not stored["num_workers"].isdecimal()  # it then reads "4 (as worker 2)"
    if not position.ledger or is_of_one_rank or is_of_one_worker:
        _refuse_if_changed(stored, now, [*stored, *now])
        return position
    _refuse_if_changed(stored, now, _OF_READING)
    ledger = position.ledger.settled()
    begun = StreamPosition(step=ledger.steps, batches=position.batches, fillers=position.fillers)
    return begun._replace(leg=EarlierProgress(ledger, _seeks_at(position, ledger)), ledger=ledger)


def _seeks_at(position: StreamPosition, ledger: Ledger) -> dict[int, Any]:
    """Return the open shards' own states, so that they need not be read from their start."""
    seeks = dict(position.leg.seeks) if position.leg else {}
    marks = [mark for part in position.parts or () for mark in part.workers if mark]
    for mixing in filter(None, (start.source for start, _ in marks)):
        seeks |= {shard: seek for shard, _, seek in mixing["open"] if seek}
    return {shard: seek for shard, seek in seeks.items() if shard in ledger.opened}


def _refuse_if_changed(
    stored: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]
) -> None:
    """Raise `PlanError` if one of these settings has changed."""
    if not (changed := [name for name in names if stored.get(name) != now.get(name)]):
        return
    name = "sharded" if "sharded" in changed else changed[0]
    reason = "which decides what each batch held"
    if name == "num_workers":
        reason = "and each worker has its own place in the source"
    elif name in ("num_replicas", "rank") and stored["sharded"]:
        reason = "and each rank has its own place in its own part"
    elif not stored["sharded"] and "num_replicas" in stored and name not in _OF_READING:
        reason = "and it was saved in the middle of a step"
    raise PlanError(
        f"The stream cannot be resumed exactly: the state has {name}={stored.get(name)}, {reason}, "
        f"but this run has {now.get(name)}. Restore that setting, or start the next epoch with "
        "set_epoch."
    )


def _marks_data(marks: WorkerPositions) -> dict[str, Any]:
    workers = [*map(_mark_data, marks.workers)]
    return {"turn": marks.turn, "salt": [*marks.salt], "taken": marks.taken, "workers": workers}


def _marks(data: Mapping[str, Any], sources: list[Any]) -> WorkerPositions:
    workers = tuple(_mark(*pair) for pair in zip(data["workers"], sources, strict=True))
    return WorkerPositions(workers, data["turn"], tuple(data["salt"]), data.get("taken", 0))


def _mark_data(mark: WorkerPosition) -> dict[str, Any] | None:
    if mark is None:
        return None
    start, served = mark
    return {
        "buffer": start.buffer,
        "held": base64.b64encode(start.held).decode(),
        "options": start.options and start.options.as_data(),
        "digest": start.digest,
        "contents": list(start.contents),
        "served": served,
    }


def _mark(data: Mapping[str, Any] | None, source: Any) -> WorkerPosition:
    if data is None:
        return None
    held = base64.b64decode(data["held"])
    options = data["options"] and Options.from_data(data["options"])
    contents = tuple(data.get("contents", ()))  # formats 1 and 2 have none
    start = BufferStart(data["buffer"], source, held, options, data["digest"], contents)
    return start, data["served"]


def _checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
