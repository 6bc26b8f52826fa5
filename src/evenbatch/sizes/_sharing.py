"""Let all processes that need the same scan take parts of it.

Each finished part is kept in a folder beside the scan's index, so a killed scan goes on from
there too. A process locks a part while it works on it, and the others pass on to the next. The
system frees a lock when its holder dies. Where there are no locks, processes may repeat each
other's work: that is slower, and just as safe.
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
        self._target_at_start = self._target_now()

    def parts(
        self, tasks: Mapping[str, Task], workers: int, ray: str | None = None
    ) -> Iterator[tuple[str, Part | None]]:
        """Yield each task's name and result, from whichever process has run it.

        Raises:
            FinishedElsewhere: the result can now be read from the target.
        """
        names = list(tasks)
        if self._target is None or len(names) == 1 or ray is not None:
            yield from self._alone(tasks, workers, ray)
            return
        attempts = [
            functools.partial(self._part, number, name, tasks[name])
            for number, name in enumerate(names)
        ]
        busy = []
        for number, part in _workers.run([functools.partial(a, False) for a in attempts], workers):
            if isinstance(part, _Busy):
                busy.append(number)
            else:
                yield names[number], part
        for number in sorted(busy):
            part = attempts[number](True)
            assert not isinstance(part, _Busy)
            yield names[number], part

    def finish(self, content: Any, columns: Mapping[str, list[Ints]]) -> None:
        """Write the index, unless another process just has, and remove the parts."""
        if self._target is None:
            return
        with self._lock(_WRITER, waits=True):
            try:
                if self._target_now() == self._target_at_start:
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

    def _alone(
        self, tasks: Mapping[str, Task], workers: int, ray: str | None
    ) -> Iterator[tuple[str, Part | None]]:
        """Run all tasks from this process while others wait. A cluster's nodes take no locks."""
        with self._lock(_WRITER, waits=True):
            self._raise_if_finished()
            stored = {name: self._stored(name) for name in tasks}
            yield from ((name, part) for name, part in stored.items() if part)
            todo = [name for name, part in stored.items() if not part]
            for number, part in _workers.run([tasks[name] for name in todo], workers, ray):
                self._store(todo[number], part)
                yield todo[number], part

    def _part(self, number: int, name: str, task: Task, waits: bool) -> Part | _Busy | None:
        """Return a part as it is stored, or else scan and store it."""
        with self._lock(_WRITER + 1 + number, waits) as is_held:
            if not is_held:
                return _Busy()
            if part := self._stored(name):
                return part
            self._raise_if_finished()  # which is when the parts are removed
            self._store(name, part := task())
            return part

    def _stored(self, name: str) -> Part | None:
        found = self._target and _index.read_if_sound(self._beside(".parts") / name)
        if not found:
            return None
        return Part({key: array.copy() for key, array in found.arrays.items()}, found.content)

    def _store(self, name: str, part: Part | None) -> None:
        if self._target is None or part is None:
            return
        # A part that cannot be stored is only scanned again by whoever needs it.
        with contextlib.suppress(OSError):
            self._beside(".parts").mkdir(exist_ok=True)
            columns = {key: [array] for key, array in part.columns.items()}
            _index.write(self._beside(".parts") / name, part.note, columns)

    def _raise_if_finished(self) -> None:
        if self._target_now() != self._target_at_start:
            raise FinishedElsewhere

    def _target_now(self) -> tuple[int, int] | None:
        """Return what changes whenever the index is written."""
        with contextlib.suppress(OSError):
            if self._target is not None:
                status = os.stat(self._target)
                return status.st_ino, status.st_mtime_ns
        return None

    def _beside(self, ending: str) -> Path:
        assert self._target is not None
        return self._target.with_name(f".{self._target.name}{ending}")

    @contextlib.contextmanager
    def _lock(self, byte: int, waits: bool) -> Iterator[bool]:
        """Lock one byte of the lock file. Yield False only if another process holds it."""
        with contextlib.ExitStack() as stack:
            is_ours = True
            try:
                import fcntl

                if self._target is not None:
                    file = stack.enter_context(self._beside(".lock").open("a"))
                    # Forked workers do not inherit this kind of lock.
                    fcntl.lockf(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB), 1, byte)
            except BlockingIOError:
                is_ours = False
            except (ImportError, OSError):  # this system, or this file system, has no locks
                pass
            yield is_ours
