"""What the ranks of a stream must agree on, and how they compare it where they exchange nothing.

The first rank to get somewhere leaves its facts in the job's store, and the others compare theirs.
Nobody waits for anybody, so this is no collective, and a loader worker can do it too.
"""

import collections
import contextlib
import datetime
import importlib
import json
import os
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..planning import derive
from ..serving import refuse_differences
from ..support import is_started, own_rank, world_size
from ._position import StreamPosition
from ._reading import worker_info
from ._recipe import Recipe
from ._shards import Shards
from ._steps import StreamStep

# Ranks that pack parts of their own may differ in all other options, such as the cap.
_SHARED_BY_PARTS = ("seed", "shuffle", "accumulation_steps", "remainder", "global_batch_size")
_LIBRARIES = ("site-packages", "dist-packages", str(Path(__file__).parents[1]))
_PATIENCE = 10  # seconds to connect to the store
_OF_A_PASS = ("epoch", "position", "num_workers")  # the facts that may differ between passes
_streams_so_far: collections.Counter[str] = collections.Counter()
_GROWTH = 16  # samples are compared in the steps 1, 16, 256 and so on of a pass


def facts_of(recipe: Recipe, position: StreamPosition) -> dict[str, Any]:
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


def name_for(source: Any, measure: Any, is_alone: bool) -> str:
    """Return a new stream's name, which its counterparts on the other ranks have too.

    Streams are counted by kind, so that one which a single rank makes seldom shifts the others.
    """
    kind = "/".join(
        getattr(part, "__qualname__", type(part).__qualname__) for part in (source, measure)
    )
    if is_alone:
        kind += "/alone"
    _streams_so_far[kind] += 1
    return f"{kind}/{_streams_so_far[kind]}"


class Job(NamedTuple):
    """What a process needs to reach the job's store. A worker may get it in a pickle.

    Attributes:
        process: its rank among all processes.
        team: tells its ranks from those of other groups.
        address: the host and port of a store on the network.
    """

    process: int
    processes: int
    team: str
    address: tuple[str, int] | None


def job_of(group: Any) -> Job | None:
    """Return this process's job, if it has one."""
    if not is_started():
        return None
    dist, store = importlib.import_module("torch.distributed"), _default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    address = (store.host, store.port) if isinstance(store, dist.TCPStore) else None
    team = "" if group is None else str(dist.get_process_group_ranks(group))
    return Job(own_rank(None), world_size(None), team, address)


def compared(
    steps: Iterator[StreamStep], recipe: Recipe, facts: dict[str, Any], job: Job, stream: str
) -> Iterator[StreamStep]:
    """Yield the steps, after comparing the facts. Ranks that read one stream compare it too.

    Args:
        stream: from `name_for`.
    """
    # Without a group, more processes than ranks may also be several runs that differ on purpose.
    is_whole_job = job.team or job.processes == recipe.ranks
    purpose = "" if is_whole_job else str(recipe.options().as_data())
    settings = {name: fact for name, fact in facts.items() if name not in _OF_A_PASS}
    board = _Board(job, purpose)  # first, since a pass that is refused counts on the other ranks
    _Board(job, purpose, stream).compare("settings", settings)
    board.compare("start", facts)
    if recipe.sharded:
        yield from steps
        return
    count, due, digest = 0, 1, None
    for count, step in enumerate(steps, 1):
        digest = step.items[0][1].start.digest
        if count == due:
            board.compare(f"step {count}", {"the checksum of the samples": digest})
            due *= _GROWTH
        yield step
    board.compare("end", {"the checksum of the samples": f"{digest} after {count} steps"})


class _Board:
    """The place in the job's store for one pass.

    A pass is known by the lines of the user's program that begin it, and by how many those have
    begun before. So it does no harm that one rank alone looks at a batch somewhere else.

    Args:
        stream: with this name, the place is for all of that stream's passes, wherever they begin.
    """

    def __init__(self, job: Job, purpose: str, stream: str = "") -> None:
        self._process, self._store, self._key = job.process, None, ""
        info, restarts = worker_info(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        name = derive(
            restarts,
            job.team,
            purpose,
            info.id if info else "",
            *([stream] if stream else _lines_of_user()),
        )
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # it is not public
            store = _default_store() if not (info and job.address) else _connected(job.address)
            number = 0 if stream else store.add(f"evenbatch/{name}/{job.process}.", 1)
            self._key = f"evenbatch/{name}/{number}"
            self._store = store

    def compare(self, moment: str, facts: Mapping[str, Any]) -> None:
        """Raise `PlanError` if a rank that has been here had other facts."""
        own = first = json.dumps([self._process, facts], default=str)
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # the rank that held the store has ended
                first = self._store.compare_set(f"{self._key}/{moment}", "", own)
        refuse_differences(dict(map(json.loads, (first, own))))


def _default_store() -> Any:
    return importlib.import_module("torch.distributed.distributed_c10d")._get_default_store()


def _connected(address: tuple[str, int]) -> Any:
    """Return a connection of this worker's own. A forked one must not use its parent's."""
    store = importlib.import_module("torch.distributed").TCPStore
    return store(*address, is_master=False, timeout=datetime.timedelta(seconds=_PATIENCE))


def _lines_of_user() -> list[str]:
    """Return the lines on the stack that are no library's. One rank may show a progress bar."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    own = [(file, line) for file, line in lines if not any(part in file for part in _LIBRARIES)]
    return [f"{os.path.basename(file)}:{line}" for file, line in own]
