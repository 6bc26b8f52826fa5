"""Let all processes that need the same scan take parts of it.

Each finished part is kept in a folder beside the scan's index, so a killed scan goes on from
there too. A process locks a part while it works on it, and the others pass on to the next. The
system frees a lock when its holder dies. Where there are no locks, processes may repeat each
other's work: that is slower, and just as safe.

`_scan` shares the reading of files this way, and `_measure` the measuring of a dataset.

Words used here:
- scan: finding the sizes of all samples of some files or of a dataset.
- part: the sizes of a run of consecutive samples. A task is the function that finds them.
- index: a file of ours that keeps sizes between runs. Its "content" is JSON data that says what
  they were read from.
- target: the path of the index that this scan will write.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..planning import Ints
from ..support import PlanError
from . import _index, _workers

_WRITER = 0  # the byte of the lock file that stands for the index. Each part has a later one.


class Part(NamedTuple):
    """The sizes of some samples, and JSON data that says how they were read."""

    columns: Mapping[str, Ints]
    note: Any = None


Task = Callable[[], Part | None]
"""Scans one part. None says that it must be read in another way."""


class FinishedElsewhere(Exception):
    """Another process has written the index since this scan began."""


class _Busy:
    """What a task gives if another process is working on its part."""


class SharedScan:
    """A scan whose result will be stored in `target`. If that is None, nothing is shared."""

    def __init__(self, target: Path | None) -> None:
        self._target = target
        self._stamp_at_start = self._target_stamp()

    def parts(
        self, tasks: Mapping[str, Task], workers: int, ray: str | None = None
    ) -> Iterator[tuple[str, Part | None]]:
        """Yield each task's name and result, from whichever process has run it.

        `workers` is the number of local processes to use, and `ray` the address of a Ray cluster to
        use instead. The results come in any order. One is None if its task returned None.

        Raises:
            FinishedElsewhere: the result can now be read from the target.
        """
        names = list(tasks)
        if self._target is None or len(names) == 1 or ray is not None:
            yield from self._parts_alone(tasks, workers, ray)
            return
        attempts = [
            functools.partial(self._load_or_scan, number, name, tasks[name])
            for number, name in enumerate(names)
        ]
        # First take every part that no other process is working on.
        without_waiting = [functools.partial(attempt, waits=False) for attempt in attempts]
        busy = []
        for number, part in _workers.run(without_waiting, workers):
            if isinstance(part, _Busy):
                busy.append(number)
            else:
                yield names[number], part
        # Then wait for the others' parts. If a process has died, its part is scanned here.
        for number in sorted(busy):
            part = attempts[number](waits=True)
            assert not isinstance(part, _Busy)
            yield names[number], part

    def finish(self, content: Any, columns: Mapping[str, list[Ints]]) -> None:
        """Write the index, unless another process just has, and remove the parts.

        `columns` has each array of sizes by name, as a list of pieces in order. Without a target,
        nothing is written.
        """
        if self._target is None:
            return
        with self._lock(_WRITER, waits=True):
            try:
                if self._target_stamp() == self._stamp_at_start:
                    _index.write(self._target, content, columns)
            except OSError as error:
                raise PlanError(
                    f"Sizes cannot be stored in {self._target.parent}: {error.strerror}. Make room "
                    "there, or set EVENBATCH_CACHE to another folder."
                ) from error
            finally:
                self.discard()

    def discard(self) -> None:
        """Remove the finished parts."""
        if self._target is not None:
            shutil.rmtree(self._beside(".parts"), ignore_errors=True)

    def _parts_alone(
        self, tasks: Mapping[str, Task], workers: int, ray: str | None
    ) -> Iterator[tuple[str, Part | None]]:
        """Yield all parts from this process and its workers, while other processes wait.

        This serves where parts cannot be shared: there is only one, or no index, or they run on a
        Ray cluster, whose nodes take no locks.
        """
        with self._lock(_WRITER, waits=True):
            self._raise_if_finished()
            # An earlier scan that was killed may have left finished parts.
            stored = {name: self._load(name) for name in tasks}
            yield from ((name, part) for name, part in stored.items() if part)
            todo = [name for name, part in stored.items() if not part]
            for number, part in _workers.run([tasks[name] for name in todo], workers, ray):
                self._store(todo[number], part)
                yield todo[number], part

    def _load_or_scan(self, number: int, name: str, task: Task, waits: bool) -> Part | _Busy | None:
        """Return a part as it is stored, or else scan and store it.

        If another process is working on the part, wait for it, or without `waits` return `_Busy`.
        """
        with self._lock(_WRITER + 1 + number, waits) as may_go_on:
            if not may_go_on:
                return _Busy()
            if part := self._load(name):
                return part
            # The part may be missing because another process has finished, and removed all parts.
            self._raise_if_finished()
            part = task()
            self._store(name, part)
            return part

    def _load(self, name: str) -> Part | None:
        """Return the finished part of this name, or None if no process has stored it."""
        if self._target is None:
            return None
        stored = _index.read_if_sound(self._beside(".parts") / name)
        if stored is None:
            return None
        # Copy the arrays out of the file, which is removed when the scan finishes.
        return Part({key: array.copy() for key, array in stored.arrays.items()}, stored.content)

    def _store(self, name: str, part: Part | None) -> None:
        """Save a finished part, for other processes and for a scan that is started again."""
        if self._target is None or part is None:
            return
        # A part that cannot be stored is only scanned again by whoever needs it.
        with contextlib.suppress(OSError):
            self._beside(".parts").mkdir(exist_ok=True)
            columns = {key: [array] for key, array in part.columns.items()}
            _index.write(self._beside(".parts") / name, part.note, columns)

    def _raise_if_finished(self) -> None:
        """Raise `FinishedElsewhere` if the index has been written since this scan began."""
        if self._target_stamp() != self._stamp_at_start:
            raise FinishedElsewhere

    def _target_stamp(self) -> tuple[int, int] | None:
        """Return the index's inode and time, which change when it is written. None if absent."""
        if self._target is None:
            return None
        try:
            status = os.stat(self._target)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _beside(self, ending: str) -> Path:
        """Return the hidden path beside the index that has its name and this ending."""
        assert self._target is not None
        return self._target.with_name(f".{self._target.name}{ending}")

    @contextlib.contextmanager
    def _lock(self, byte: int, waits: bool) -> Iterator[bool]:
        """Lock one byte of the lock file. Yield False only if another process holds it.

        Each byte serves as a lock of its own, so one file does for the index and all parts. With
        `waits`, block until the byte is free. Without a target or support for locks, yield True and
        lock nothing.
        """
        with contextlib.ExitStack() as stack:
            may_go_on = True
            try:
                import fcntl

                if self._target is not None:
                    file = stack.enter_context(self._beside(".lock").open("a"))
                    # Forked workers do not inherit this kind of lock.
                    fcntl.lockf(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB), 1, byte)
            except BlockingIOError:
                may_go_on = False
            except (ImportError, OSError):  # this system, or this file system, has no locks
                pass
            yield may_go_on
