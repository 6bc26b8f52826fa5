"""Exchange values between the processes of a job, through the job's own store.

The store reaches every rank, needs no device, and exists in every job. A process group of ours
would need a second network, on which a job that runs without us might fail.

An exchange is two meetings. In the first, every rank adds its value to one key, and reads that key
once all have come. In the second, every rank says that it has read, and the first rank then deletes
the keys. So the store does not grow, and a first rank that hosts it cannot exit too early.

- The *store* is torch.distributed's key-value store.
- A *meeting* is a barrier. Its *outcome* is a key that says that all have come, or who is missing.
- A rank's *place* is its index in the group. The *first rank* has place 0.
- The *lobby* is the keys through which ranks learn the prefix of all other keys, in their first
  exchange. Each hands in a random *ticket* there, and the first rank answers it with the prefix.
"""

import contextlib
import datetime
import hashlib
import importlib
import io
import pickle
import secrets
import struct
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from ._distributed import address_of, job_store, members_of, own_rank, timeout_of, world_size
from ._words import some_ranks

_T = TypeVar("_T")

# In bytes. A longer value is stored in pieces, since TCPStore takes 8 MB at a time, and copies a
# key's whole value for each rank that reads it.
_LONGEST_INLINE, _PIECE = 1 << 16, 1 << 22
_HEADER = struct.Struct("<IQ")  # before each value: its rank's place in the group, and its length
_ALL_HAVE_COME = b"all"  # the outcome of a meeting. Any other outcome says who is missing.
_POLL = 0.005  # seconds between two looks for ranks that want to join
_STORE_HAS_GONE = (
    "The job's store no longer answers, so its host has ended: that is rank 0, or its launcher. "
    "Its own output should say why. If it had only finished early, end the program with "
    "torch.distributed.barrier()."
)

# For each process group, the channel of each topic.
_channels: weakref.WeakKeyDictionary[Any, dict[str, "Channel"]] = weakref.WeakKeyDictionary()


class MissingRanksError(RuntimeError):
    """Some ranks have not come to an exchange in time."""


def gathered(
    value: _T, group: Any = None, topic: str = "", timeout: float | None = None
) -> list[_T]:
    """Return each process's `value`, without touching a device. All of `group` must call this.

    Args:
        group: a process group. By default, all of the job's processes.
        topic: exchanges of different topics may take place in any order, or in different threads.
        timeout: the seconds to wait for the others. By default, as long as the group itself does.
    """
    if world_size(group) == 1:
        return [value]
    dist = importlib.import_module("torch.distributed")
    group = group or dist.group.WORLD
    if dist.get_backend(group) == "mpi":  # such a job has no store, but can send from the CPU
        everyone = [value] * world_size(group)
        dist.all_gather_object(everyone, value, group)
        return everyone
    by_topic = _channels.setdefault(group, {})
    # If two threads both make the channel, `setdefault` lets them use the same one.
    channel = by_topic.get(topic) or by_topic.setdefault(topic, _new_channel(group, topic))
    values = channel.exchange(pickle.dumps(value), timeout or timeout_of(group))
    # Popping frees each rank's bytes as soon as they are unpickled.
    return [pickle.loads(values.pop(0)) for _ in channel.members]


def _new_channel(group: Any, topic: str) -> "Channel":
    """Return this process's channel to `group`."""
    store = job_store()
    # While a connection waits no other thread can use it, so a further topic gets its own.
    if topic and address_of(store) and hasattr(store, "clone"):  # older versions of torch cannot
        store = store.clone()
    return Channel(store, members_of(group), own_rank(group), topic)


class Channel:
    """One rank's end of a series of exchanges.

    Args:
        members: the ranks in the whole job that take part.
        place: this rank's place among them.
    """

    def __init__(self, store: Any, members: Sequence[int], place: int, topic: str) -> None:
        self._store, self.members, self._place = store, members, place
        name = hashlib.sha256(repr((list(members), topic)).encode()).hexdigest()[:16]
        self._lobby = f"evenbatch/{name}"  # the prefix of the keys by which ranks join
        self._prefix = ""  # of all other keys. The first exchange agrees on it.
        self._meetings = 0  # that this rank has come to
        self._timeout = self._deadline = 0.0
        self._one_thread = threading.Lock()

    def exchange(self, value: bytes, timeout: float) -> list[bytes]:
        """Return the value of each member, or raise `MissingRanksError` after `timeout` seconds."""
        with self._one_thread:
            self._timeout, self._deadline = timeout, time.monotonic() + timeout
            try:
                return self._meet_twice(value)
            except BaseException as error:
                self._prefix, self._meetings = "", 0  # the next exchange begins afresh
                # torch's stores raise a `RuntimeError` when the connection is lost.
                is_torchs = isinstance(error, RuntimeError) and type(error) is not MissingRanksError
                if is_torchs:
                    raise MissingRanksError(_STORE_HAS_GONE) from error
                raise

    def _meet_twice(self, value: bytes) -> list[bytes]:
        """Write this rank's value, read those of all, and clear the store."""
        if not self._prefix:
            self._join()
        self._write(value)
        self._arrive()
        self._wait_for_all()
        values = self._read()
        if self._place == 0:
            self._arrive()
            self._wait_for_all()
            self._delete(values)
        else:
            # Once this rank is counted, the first rank may end, and take the store with it.
            with contextlib.suppress(RuntimeError):
                self._arrive()
        return values

    def _join(self) -> None:
        """Agree on a new prefix for the keys.

        After an elastic restart the store may still hold the keys of the last attempt. So the first
        rank draws the prefix, and gives it to each other rank under a ticket that this has drawn.
        """
        ticket = secrets.token_hex(8)
        if self._place == 0:
            self._prefix = f"{self._lobby}/{ticket}"
            # The first rank counts as present while it waits for the others, so it gets no blame.
            self._store.multi_set(self._progress_keys(), ["1"] + ["0"] * (len(self.members) - 1))
            self._welcome_all()
            return
        self._store.append(f"{self._lobby}/handed in", f"{ticket} ")
        reply = f"{self._lobby}/for {ticket}"
        if not self._appears_in_time(reply):
            raise MissingRanksError(self._complaint([0]))
        self._prefix = self._store.get(reply).decode()
        self._store.delete_key(reply)

    def _welcome_all(self) -> None:
        """On the first rank, answer the others' tickets until all have come, or the time is up.

        It then clears the lobby. No rank can have entered that again, for another channel, since
        all are still waiting for this one at the first meeting.
        """
        answered: set[bytes] = set()
        while not self._have_the_others_come() and time.monotonic() < self._deadline:
            for ticket in set(self._tickets()) - answered:
                self._store.set(f"{self._lobby}/for {ticket.decode()}", self._prefix)
                self._store.append(f"{self._lobby}/answered", ticket + b" ")
                answered.add(ticket)
            time.sleep(_POLL)
        for kind in ("handed in", "answered"):
            self._store.delete_key(f"{self._lobby}/{kind}")

    def _have_the_others_come(self) -> bool:
        """Return whether all ranks but the first are at the first meeting, without waiting."""
        return bool(self._store.add(f"{self._prefix}/arrivals 1", 0) >= len(self.members) - 1)

    def _write(self, value: bytes) -> None:
        """Add this rank's value to those of the coming meeting.

        A long value goes into keys of its own, in pieces, and the shared key gets only its header.
        """
        meeting, entry = self._meetings + 1, _HEADER.pack(self._place, len(value))
        if len(value) <= _LONGEST_INLINE:
            entry += value
        for number, key in enumerate(self._piece_keys(meeting, self._place, len(value))):
            self._store.set(key, value[number * _PIECE : (number + 1) * _PIECE])
        self._store.append(self._key("values", meeting), entry)

    def _read(self) -> list[bytes]:
        """Return the values that all ranks have written, in the order of the ranks."""
        entries = io.BytesIO(self._store.get(self._key("values")))
        values = [b""] * len(self.members)
        for _ in self.members:
            place, length = _HEADER.unpack(entries.read(_HEADER.size))
            if length <= _LONGEST_INLINE:
                values[place] = entries.read(length)
            else:
                keys = self._piece_keys(self._meetings, place, length)
                values[place] = b"".join(map(self._store.get, keys))
        return values

    def _delete(self, values: list[bytes]) -> None:
        """Delete the keys of the exchange that has just ended. `values` show who stored pieces."""
        meeting = self._meetings - 1  # the exchange's first, at which the values were written
        keys = [self._key("values", meeting), self._key("outcome", meeting), self._key("outcome")]
        for place, value in enumerate(values):
            keys += self._piece_keys(meeting, place, len(value))
        for key in keys:
            self._store.delete_key(key)

    def _arrive(self) -> None:
        """Come to the next meeting. The last rank to come tells the others that all have."""
        self._meetings += 1
        # A fast rank may come to the next exchange's first meeting while a slow one has yet to come
        # to this one's second. So first and second meetings each have their own counter.
        arrivals = self._store.add(f"{self._prefix}/arrivals {self._meetings % 2}", 1)
        if arrivals % len(self.members) == 0:
            # Only `set` wakes the waiting ranks in every version of torch.
            self._store.set(self._key("outcome"), _ALL_HAVE_COME)
        # After a timeout, this shows who is missing.
        self._store.set(f"{self._prefix}/progress of {self._place}", str(self._meetings))

    def _wait_for_all(self) -> None:
        """Wait until all ranks have come to this meeting, or raise `MissingRanksError`."""
        key = self._key("outcome")
        if not self._appears_in_time(key):
            self._give_up()
        outcome = self._store.get(key)
        if outcome != _ALL_HAVE_COME:
            # Ranks that have gone on to the next meeting should not wait for this one.
            self._store.set(self._key("outcome", self._meetings + 1), outcome)
            raise MissingRanksError(outcome.decode())

    def _give_up(self) -> None:
        """Tell all ranks who is missing at this meeting."""
        progress = [int(meetings) for meetings in self._store.multi_get(self._progress_keys())]
        # Only the furthest behind are to blame. The others may be waiting for those.
        least = min(progress)
        missing = {place for place, meetings in enumerate(progress) if meetings == least}
        # The first rank comes last to the first meeting, after it has answered all tickets.
        if self._meetings == 1 and least == 1:
            missing = {0}
        elif self._meetings == 1 and self._has_unanswered_tickets():
            missing.add(0)
        self._store.set(self._key("outcome"), self._complaint(sorted(missing)))

    def _has_unanswered_tickets(self) -> bool:
        """Return whether a rank is waiting in the lobby, which only the first rank can end."""
        return not set(self._tickets()) <= set(self._tickets("answered"))

    def _tickets(self, kind: str = "handed in") -> list[bytes]:
        """Return the tickets that were "handed in", or those that were "answered"."""
        # Unlike `get`, this does not wait for a key that is missing.
        tickets: bytes = self._store.compare_set(f"{self._lobby}/{kind}", "", "")
        return tickets.split()

    def _appears_in_time(self, key: str) -> bool:
        """Wait for a key until the deadline, and return whether it is there."""
        seconds = max(self._deadline - time.monotonic(), _POLL)  # to torch, 0 means for ever
        with contextlib.suppress(RuntimeError):
            self._store.wait([key], datetime.timedelta(seconds=seconds))
            return True
        self._store.num_keys()  # which raises if the store itself has gone
        return False

    def _complaint(self, places: list[int]) -> str:
        """Say that the ranks at these places are missing."""
        missing = [self.members[place] for place in places]
        return (
            f"Within the timeout of {self._timeout:g} seconds, no answer came from "
            f"{some_ranks(missing)}. A rank that is missing has died, is stuck, or has skipped a "
            "call that all ranks must make. Its own output should say why."
        )

    def _key(self, name: str, meeting: int | None = None) -> str:
        """Return a key of a meeting, by default the latest."""
        return f"{self._prefix}/{name} {meeting or self._meetings}"

    def _piece_keys(self, meeting: int, place: int, length: int) -> list[str]:
        """Return the keys of the pieces of a rank's value. A short one has none."""
        if length <= _LONGEST_INLINE:
            return []
        return [self._key(f"piece {place}:{start}", meeting) for start in range(0, length, _PIECE)]

    def _progress_keys(self) -> list[str]:
        return [f"{self._prefix}/progress of {place}" for place in range(len(self.members))]
