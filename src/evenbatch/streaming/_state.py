"""A position in a stream, and its stored form. It never holds a sample."""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..planning import Options
from ..support import PlanError
from ._merging import Marks
from ._recipe import Recipe
from ._turns import Mark, Start

KIND, VERSION = "stream", 1


class Position(NamedTuple):
    """The start of a block of batches, and how many of those are served.

    A block is a step; or, where ranks communicate, the batches between two of their exchanges.

    Attributes:
        parts: for each reading of the source: one, or one for each rank. None at the very start.
        step: the number of the block's first step in its epoch.
        batches, fillers: of all ranks, up to the end of a block that has begun.
    """

    parts: tuple[Marks, ...] | None = None
    served: int = 0
    step: int = 0
    batches: int = 0
    fillers: int = 0
    finished: bool = False


def settings_of(recipe: Recipe, workers: str, position: Position) -> dict[str, Any]:
    """What must be the same for this position to mean the same."""
    options = recipe.options()
    settings = {"seed": options.seed, "shuffle": options.shuffle, "buffer": recipe.buffer}
    settings |= {"sharded": bool(recipe.sharded), "splits_workers": recipe.source.splits_workers}
    if recipe.sharded or position.served:
        settings |= options.as_data() | {"num_replicas": recipe.ranks}
    if recipe.communicates:
        settings["lookahead"] = recipe.lookahead
    elif recipe.sharded:
        settings["rank"] = recipe.rank
    return settings | {"num_workers": workers}


def dump(position: Position, epoch: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """JSON data, but for what the source's own `state_dict` gave."""
    parts = position.parts or ()
    state = {"kind": KIND, "version": VERSION, "epoch": epoch, "settings": dict(settings)}
    state |= position._asdict()
    state["parts"] = [
        {"turn": p.turn, "salt": [*p.salt], "workers": [*map(_mark_data, p.workers)]} for p in parts
    ]
    sources = [[mark and mark[0].source for mark in part.workers] for part in parts]
    return state | {"checksum": _checksum(state), "sources": sources}


def load(state: Any) -> tuple[Position, int, dict[str, Any]]:
    """The arguments of `dump`."""
    if not isinstance(state, Mapping) or state.get("kind") != KIND:
        raise PlanError("This is no state of a Stream. Pass what its state_dict() returned.")
    if isinstance(version := state.get("version"), int) and version > VERSION:
        raise PlanError(f"The state has the newer format {version}. Upgrade evenbatch.")
    try:
        own = {name: value for name, value in state.items() if name not in ("checksum", "sources")}
        if _checksum(own) != state["checksum"]:
            raise ValueError("its checksum differs")
        parts = tuple(
            Marks(
                tuple(_mark(*pair) for pair in zip(part["workers"], sources, strict=True)),
                part["turn"],
                tuple(part["salt"]),
            )
            for part, sources in zip(state["parts"], state["sources"], strict=True)
        )
    except (KeyError, TypeError, ValueError) as error:
        raise PlanError(f"The state is damaged ({error!r}). Use an earlier checkpoint.") from error
    fields: Any = {name: state[name] for name in Position._fields} | {"parts": parts or None}
    return Position(**fields), state["epoch"], dict(state["settings"])


def check_settings(stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changed = [name for name in {**stored, **now} if stored.get(name) != now.get(name)]
    if not changed:
        return
    name = "sharded" if "sharded" in changed else changed[0]
    reason = "which decides what each batch held"
    if name == "num_workers":
        reason = "and each worker has its own place in the source"
    elif name in ("num_replicas", "rank") and stored["sharded"]:
        reason = "and each rank has its own place in its own part"
    elif not stored["sharded"] and name not in (
        "seed",
        "shuffle",
        "buffer",
        "sharded",
        "splits_workers",
    ):
        reason = "and it was saved in the middle of a step"
    raise PlanError(
        f"The stream cannot be resumed exactly: the state has {name}={stored.get(name)}, {reason}, "
        f"but this run has {now.get(name)}. Restore that setting, or start the next epoch with "
        "set_epoch."
    )


def _mark_data(mark: Mark) -> dict[str, Any] | None:
    if mark is None:
        return None
    start, served = mark
    return {
        "buffer": start.buffer,
        "held": base64.b64encode(start.held).decode(),
        "options": start.options.as_data(),
        "digest": start.digest,
        "served": served,
    }


def _mark(data: Mapping[str, Any] | None, source: Any) -> Mark:
    if data is None:
        return None
    held, options = base64.b64decode(data["held"]), Options.from_data(data["options"])
    return Start(data["buffer"], source, held, options, data["digest"]), data["served"]


def _checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
