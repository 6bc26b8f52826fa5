"""Compare ranks without making any of them wait.

In a user's own loop we cannot know that all ranks make the same calls: one may look at a batch, or
evaluate, alone. So each process keeps a post in the job's store that says what it has been doing,
and reads the posts of its two neighbours. Two ranks disagree if each is doing what the other has
never done. A loader worker can take part too.

- The *store* is torch.distributed's key-value store, and a *post* is one process's entry in it.
- A *pass* is one iteration over a loader. A *look* is a short pass that only inspects data.
- *Facts* are what must be the same on every rank, by name: the options, the epoch and so on.
  *Settings* are those facts that all passes over one loader share.
- A *subject* is what is compared: a pass's facts, or its checksum at one moment.
- A *claim* is a process's facts on one subject.
- A *seat* says who a process is, and who its neighbours are.
"""

import contextlib
import datetime
import importlib
import json
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from ..planning import derive
from ..support import PlanError, address_of, innermost, is_started, job_store, own_rank
from ._agreement import refuse_differences

_FIRST_CHECK = 16  # steps. A shorter pass that is left early may be one rank's look at the data.
_REMEMBERED = 512  # the most entries in a post's history
_MOST_SUBJECTS = 16  # in a post's `begun` and `latest`
_OF_A_PASS = ("epoch", "position", "num_workers")  # the facts that are no settings of a loader
_PATIENCE = datetime.timedelta(seconds=10)  # for a worker to connect to the store
_INHERITED = "inherited "  # marks a history's entries that may be from before an elastic restart
_THIS_PROCESS = secrets.token_hex(8)
_WAY_PAST = "If the ranks differ on purpose, pass spot_check=False to WeightedLoader."


class Seat(NamedTuple):
    """A process's place among those that must agree. A spawned worker gets it in a pickle.

    Attributes:
        process: its rank in the whole job.
        rank: the rank whose batches it takes, or None if several processes may take the same.
        neighbours: the processes whose posts it reads.
        team: tells these processes from those of other groups.
        life: tells the process from the one that had its rank before an elastic restart.
        address: the host and port of the job's store, unless that is a file.
    """

    process: int
    rank: int | None
    neighbours: frozenset[int]
    team: int
    life: str
    address: tuple[str, int] | None


def seat_among(members: list[int], rank: int | None) -> Seat:
    """Return this process's seat in a ring of these processes. `rank` is as in `Seat`."""
    process = own_rank()
    place = members.index(process)
    neighbours = {members[place - 1], members[(place + 1) % len(members)]}
    # By default the process at place `rank` takes that rank's batches. So read its post too, to
    # notice if both take them.
    if rank is not None and rank != place:
        neighbours.add(members[rank])
    address = address_of(job_store())
    return Seat(process, rank, frozenset(neighbours), derive(*members), _THIS_PROCESS, address)


class _Claim(TypedDict):
    """What a process is doing.

    Attributes:
        facts: all that must be the same on every rank.
        repeat: 1 in the first pass with these facts, 2 in the second, and so on. It shows that a
            rank serves an old epoch again, and is not merely behind.
        rank: as in `Seat`.
    """

    facts: Mapping[str, Any]
    repeat: int
    rank: int | None


class _Post(TypedDict):
    """What a process has in the store. Its size is bounded, so the store does not grow.

    Attributes:
        life: as in `Seat`.
        history: for a digest of each loader that it has lately made, and of each claim that it has
            compared, the highest `repeat`.
        begun: for a digest of each loader's settings, the digest and the `repeat` of the pass that
            it has begun last. That may be a look, so it counts only until the loader's next pass.
        count: how many entries `history` has ever had.
        latest: for each subject, the claim that it has last compared.
    """

    life: str
    history: dict[str, int]
    begun: dict[str, tuple[str, int]]
    count: int
    latest: dict[str, _Claim]


def announce_loader(seat: Seat | None, facts: Callable[[], Mapping[str, Any]]) -> None:
    """Post that this process has a loader with these facts, even before it iterates over it.

    A neighbour that already iterates its own copy is then not taken to disagree. Without a `seat`
    there is nobody to compare with, and the function `facts` is not called.
    """
    if seat is not None:
        with contextlib.suppress(RuntimeError):  # the rank that held the store has finished
            settings = _digest_of_settings(_as_posted(facts()))
            _Board(seat, worker=None).update(lambda post: _remember(post, settings, repeat=1))


class PassCheck:
    """Compares one pass over the data with the passes of the neighbouring ranks.

    Args:
        facts: all that must be the same on every rank, such as the options and the epoch.
        worker: the number of the loader worker that this runs in, if it does.
    """

    def __init__(self, seat: Seat, facts: Mapping[str, Any], worker: int | None = None) -> None:
        self._seat, self._facts = seat, _as_posted(facts)
        self._digest = _digest("pass", self._facts)
        self._repeat, self._due = 1, _FIRST_CHECK
        self._board: _Board | None = None
        with contextlib.suppress(RuntimeError):  # the rank that held the store has finished
            board = _Board(seat, worker)
            board.update(self._note_start)
            self._board = board

    def _note_start(self, post: _Post) -> None:
        """Work out which repeat this pass is, and post that it has begun."""
        self._repeat = post["history"].get(self._digest, 0) + 1
        loader = _digest_of_settings(self._facts)
        _remember(post, loader, repeat=1)
        this_pass = self._digest, self._repeat
        post["begun"] = _with_newest(post["begun"], loader, this_pass, _MOST_SUBJECTS)

    def after(self, steps: int, checksum: Any = None) -> None:
        """Compare the pass with the neighbours' if `steps` is 16, 256, 4,096 and so on.

        `steps` must rise by one with each call; a plan's source counts batches for it. `checksum`
        is of the samples read so far, if all ranks read the same.
        """
        if steps == self._due:
            self._due *= _FIRST_CHECK
            self._compare_pass(f"step {steps}", checksum)

    def at_end(self, checksum: Any = None) -> None:
        """Compare a pass that has run out."""
        self._compare_pass("the end", checksum)

    def _compare_pass(self, moment: str, checksum: Any) -> None:
        """Compare the pass's facts, and the checksum of its samples if there is one."""
        try:
            self._compare(
                "pass", _Claim(facts=self._facts, repeat=self._repeat, rank=self._seat.rank)
            )
            if checksum is not None:
                facts = {"the checksum of the samples": checksum}
                subject = f"{moment} of pass {self._digest}"
                self._compare(subject, _Claim(facts=facts, repeat=self._repeat, rank=None))
        except PlanError as error:
            raise PlanError(f"{error}\n{_WAY_PAST}") from None
        except RuntimeError:  # the rank that held the store has finished
            self._board = None

    def _compare(self, subject: str, claim: _Claim) -> None:
        """Post a claim, and raise `PlanError` if a neighbour's on this subject contradicts it.

        It also raises if a neighbour serves the same pass as the same data-parallel rank.
        """
        if self._board is None:  # the store cannot be reached
            return

        def post_claim(post: _Post) -> None:
            _remember(post, _digest(subject, claim["facts"]), self._repeat)
            post["latest"] = _with_newest(post["latest"], subject, claim, _MOST_SUBJECTS)

        own_post = self._board.update(post_claim)
        for neighbour, their_post in self._board.posts_of(self._seat.neighbours).items():
            their_claim = their_post["latest"].get(subject)
            if their_claim is None:
                continue
            if _contradict(subject, own_post, their_post):
                own_process = self._seat.process
                refuse_differences({own_process: claim["facts"], neighbour: their_claim["facts"]})
            if claim["rank"] is not None and their_claim == claim:
                raise PlanError(
                    f"The processes {self._seat.process} and {neighbour} both take the batches of "
                    f"rank={claim['rank']}, so another rank's are lost. Pass each its rank in the "
                    "whole job, and not on its machine; or pass none."
                )


def _contradict(subject: str, one: _Post, other: _Post) -> bool:
    """Return whether each of two processes has lately claimed what the other has never begun.

    A process that is merely ahead has the other's claim in its history, so that is no
    contradiction.
    """
    # Histories are bounded. Of two ranks that are far apart, one may have forgotten that it did
    # what the other is doing, so nothing can be concluded.
    if abs(one["count"] - other["count"]) > _REMEMBERED // 2:
        return False
    one_claim, other_claim = one["latest"][subject], other["latest"][subject]
    for post, claim in ((one, other_claim), (other, one_claim)):
        digest = _digest(subject, claim["facts"])
        compared = post["history"].get(digest, 0)
        inherited = post["history"].get(_INHERITED + digest, 0)
        begun = dict(post["begun"].values()).get(digest, 0)
        if max(compared, inherited, begun) >= claim["repeat"]:
            return False
    one_loader = _digest_of_settings(one_claim["facts"])
    other_loader = _digest_of_settings(other_claim["facts"])
    # Ranks that both have two loaders may go through them in any order.
    have_both = one_loader in other["history"] and other_loader in one["history"]
    return one_loader == other_loader or not have_both


class _Board:
    """Reads and writes the posts of one group of processes in the store.

    Each loader worker has a post of its own, which is compared with those of the other processes'
    workers of the same number. A process without workers counts as worker 0.
    """

    def __init__(self, seat: Seat, worker: int | None) -> None:
        self._seat, self._worker = seat, worker or 0
        self._store = _store_for(seat, in_worker=worker is not None)

    def update(self, change: Callable[[_Post], None]) -> _Post:
        """Change this process's post, and return it."""
        key = self._key(self._seat.process)
        stored = self._store.compare_set(key, "", "")  # unlike `get`, this never waits
        while True:  # until no worker of another loader has written in between
            post = self._own_post(stored)
            change(post)
            changed = json.dumps(post).encode()
            stored = self._store.compare_set(key, stored, changed)
            if stored == changed:
                return post

    def posts_of(self, processes: Iterable[int]) -> dict[int, _Post]:
        """Return the posts of those of these processes that have one."""
        stored = {each: self._store.compare_set(self._key(each), "", "") for each in processes}
        return {process: json.loads(post) for process, post in stored.items() if post}

    def _own_post(self, stored: bytes) -> _Post:
        """Return the post to go on from, given what the store has under this process's key."""
        fresh = _Post(life=self._seat.life, history={}, begun={}, count=0, latest={})
        if not stored:
            return fresh
        post: _Post = json.loads(stored)
        if post["life"] == self._seat.life:
            return post
        # The job was restarted. The neighbours' posts may be from before that too, so what they
        # claim so far is taken as known.
        for their_post in self.posts_of(self._seat.neighbours).values():
            for subject, claim in their_post["latest"].items():
                _remember(fresh, _INHERITED + _digest(subject, claim["facts"]), claim["repeat"])
        return fresh

    def _key(self, process: int) -> str:
        return f"evenbatch/{self._seat.team}/post of {process}, worker {self._worker}"


def _remember(post: _Post, digest: str, repeat: int) -> None:
    """Make this digest the newest entry of a post's history."""
    if digest not in post["history"]:
        post["count"] += 1
    highest = max(repeat, post["history"].get(digest, 0))
    post["history"] = _with_newest(post["history"], digest, highest, _REMEMBERED)


def _with_newest(entries: dict[str, Any], key: str, value: Any, most: int) -> dict[str, Any]:
    """Return the last `most` entries, once this one has been put at their end."""
    others = [entry for entry in entries.items() if entry[0] != key]
    return dict([*others, (key, value)][-most:])


def _as_posted(facts: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the facts as the neighbours will read them from JSON."""
    posted: Mapping[str, Any] = json.loads(json.dumps(facts, default=str))
    return posted


def _digest(subject: str, facts: Mapping[str, Any]) -> str:
    return f"{derive(subject, json.dumps(facts, sort_keys=True)):x}"


def _digest_of_settings(facts: Mapping[str, Any]) -> str:
    """Return a digest of the facts that all passes over one loader share."""
    return _digest("loader", {name: facts[name] for name in facts if name not in _OF_A_PASS})


def _store_for(seat: Seat, in_worker: bool) -> Any:
    """Return a connection to the job's store, or raise `RuntimeError` if there can be none."""
    if in_worker and seat.address:  # a forked worker must not use its parent's connection
        dist = importlib.import_module("torch.distributed")
        return dist.TCPStore(*seat.address, is_master=False, timeout=_PATIENCE)
    if not is_started():
        raise RuntimeError("A spawned worker cannot reach a store that is a file.")
    return innermost(job_store())
