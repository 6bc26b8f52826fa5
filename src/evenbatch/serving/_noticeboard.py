"""Compare ranks without making any of them wait.

In a user's own loop we cannot know that all ranks make the same calls: one may look at a batch, or
evaluate, alone. So each process posts what it does in the job's store, and reads the posts of its
two neighbours. They disagree if each is doing what the other has never done. A loader worker can
do this too.
"""

import contextlib
import datetime
import importlib
import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from ..planning import derive
from ..support import address_of, innermost, is_started, job_store, own_rank
from ._agreement import refuse_differences

_FIRST_CHECK = 16  # steps. A shorter pass that is left early may be one rank's look at the data.
_REMEMBERED, _SUBJECTS = 256, 16  # the most entries in a post's `history` and `latest`
_PATIENCE = datetime.timedelta(seconds=10)  # for a worker to connect to the store
_THIS_PROCESS = secrets.token_hex(8)


class Seat(NamedTuple):
    """A process's place among those that must agree. A spawned worker gets it in a pickle.

    Attributes:
        process: its rank in the whole job. `neighbours` has those of the two beside it.
        team: tells these processes from those of other groups.
        life: tells the process from the one that had its rank before an elastic restart.
        address: the host and port of the job's store, unless that is a file.
    """

    process: int
    neighbours: frozenset[int]
    team: int
    life: str
    address: tuple[str, int] | None


def seat_among(members: list[int]) -> Seat:
    """Return this process's seat among the processes of these ranks, which form a ring."""
    process = own_rank(None)
    place = members.index(process)
    neighbours = frozenset((members[place - 1], members[(place + 1) % len(members)]))
    return Seat(process, neighbours, derive(*members), _THIS_PROCESS, address_of(job_store()))


class _Post(TypedDict):
    """What a process has in the store. Its size is bounded, so the store does not grow.

    Attributes:
        count: how many entries `history` has ever had.
        history: a digest of each set of facts that the process has lately gone by.
        latest: for each subject, the facts that it has last compared.
    """

    life: str
    count: int
    history: list[int]
    latest: dict[str, Mapping[str, Any]]


class PassCheck:
    """Compares one pass over the data with the passes of the neighbouring ranks.

    Args:
        facts: all that must be the same on every rank, such as the options and the epoch.
        worker: the number of the loader worker that this runs in, if it does.
    """

    def __init__(self, seat: Seat, facts: Mapping[str, Any], worker: int | None = None) -> None:
        self._seat, self._worker = seat, worker or 0
        self._facts = json.loads(json.dumps(facts, default=str))  # as the neighbours will read it
        self._due = _FIRST_CHECK
        self._store: Any = None
        with contextlib.suppress(RuntimeError):  # the rank that held the store has finished
            self._store = _store_for(seat, in_worker=worker is not None)
            self._update(lambda post: _remember(post, "pass", self._facts))

    def after(self, steps: int, checksum: Any = None) -> None:
        """Compare after 16, 256, 4,096... steps, also a `checksum` of samples that ranks share."""
        if steps == self._due:
            self._due *= _FIRST_CHECK
            self._compare_pass(f"step {steps}", checksum)

    def at_end(self, checksum: Any = None) -> None:
        """Compare a pass that has run out."""
        self._compare_pass("the end", checksum)

    def _compare_pass(self, moment: str, checksum: Any) -> None:
        with contextlib.suppress(RuntimeError):  # as above
            self._compare("pass", self._facts)
            if checksum is not None:
                subject = f"{moment} of {_digest('pass', self._facts)}"
                self._compare(subject, {"the checksum of the samples": checksum})

    def _compare(self, subject: str, facts: Mapping[str, Any]) -> None:
        """Post these facts, and raise `PlanError` if a neighbour has others on the subject."""

        def announce(post: _Post) -> None:
            _remember(post, subject, facts)
            others = [item for item in post["latest"].items() if item[0] != subject]
            post["latest"] = dict([*others, (subject, facts)][-_SUBJECTS:])

        own = self._update(announce)
        if own is None:
            return
        for neighbour, theirs in self._neighbours_posts().items():
            their_facts = theirs["latest"].get(subject)
            # Of two ranks that are far apart, one has forgotten what the other is doing.
            if their_facts is None or abs(own["count"] - theirs["count"]) > _REMEMBERED // 2:
                continue
            they_did_ours = _digest(subject, facts) in theirs["history"]
            we_did_theirs = _digest(subject, their_facts) in own["history"]
            if not (they_did_ours or we_did_theirs):
                refuse_differences({self._seat.process: facts, neighbour: their_facts})

    def _update(self, change: Callable[[_Post], None]) -> _Post | None:
        """Change this process's post and return it, or None if there is no store to post in."""
        if self._store is None:
            return None
        key = self._key(self._seat.process)
        stored = self._store.compare_set(key, "", "")  # unlike `get`, this never waits
        while True:  # until no worker of another loader has written in between
            post = self._own_post(stored)
            change(post)
            changed = json.dumps(post).encode()
            stored = self._store.compare_set(key, stored, changed)
            if stored == changed:
                return post

    def _own_post(self, stored: bytes) -> _Post:
        """Return the post to go on from, given what the store has under this process's key."""
        fresh = _Post(life=self._seat.life, count=0, history=[], latest={})
        if not stored:
            return fresh
        post: _Post = json.loads(stored)
        if post["life"] == self._seat.life:
            return post
        # The job was restarted, and the neighbours' posts may be from before that too.
        for theirs in self._neighbours_posts().values():
            fresh["history"] += [_digest(*entry) for entry in theirs["latest"].items()]
        return fresh

    def _neighbours_posts(self) -> dict[int, _Post]:
        stored = {n: self._store.compare_set(self._key(n), "", "") for n in self._seat.neighbours}
        return {neighbour: json.loads(post) for neighbour, post in stored.items() if post}

    def _key(self, process: int) -> str:
        return f"evenbatch/{self._seat.team}/post of {process}, worker {self._worker}"


def _remember(post: _Post, subject: str, facts: Mapping[str, Any]) -> None:
    """Make these facts the newest entry of a post's history."""
    digest = _digest(subject, facts)
    earlier = [entry for entry in post["history"] if entry != digest]
    post["count"] += len(earlier) == len(post["history"])
    post["history"] = [*earlier, digest][-_REMEMBERED:]


def _digest(subject: str, facts: Mapping[str, Any]) -> int:
    return derive(subject, json.dumps(facts, sort_keys=True))


def _store_for(seat: Seat, in_worker: bool) -> Any:
    """Return a connection to the job's store, or None in a spawned worker if that is a file."""
    if in_worker and seat.address:  # a forked worker must not use its parent's connection
        dist = importlib.import_module("torch.distributed")
        return dist.TCPStore(*seat.address, is_master=False, timeout=_PATIENCE)
    return innermost(job_store()) if is_started() else None
