"""Write a file whole or not at all, and never over a file of another kind.

`replacing` writes a temporary file beside the target, and then renames it. It holds a lock on that
file, so that a later writer can tell a killed writer's leftovers from work under way.
"""

import contextlib
import glob
import os
import secrets
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from ._errors import PlanError

_ABANDONED_AFTER = 3600  # seconds without a write, after which any temporary file is a leftover


def check_folder(path: Path) -> None:
    """Raise `PlanError` if the folder that is to hold `path` does not exist."""
    if not path.parent.is_dir():
        raise PlanError(f"The folder {path.parent} does not exist. Make it first.")


def check_replaceable(path: Path, kind: str, is_kind: Callable[[Path], bool]) -> None:
    """Raise `PlanError` unless `path` is free, or is an empty file or one of the same kind.

    Args:
        kind: what is to be written, for the message, such as "calibration".
        is_kind: tells whether an existing file is of that kind.
    """
    check_folder(path)
    if not path.exists():
        return
    may_replace = path.is_file() and (path.stat().st_size == 0 or is_kind(path))
    if not may_replace:
        raise PlanError(f"{path} exists and is no {kind}, so it is kept. Choose another name.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file to write, which replaces `path` once it is whole. Readers never see a part."""
    _remove_abandoned(path)
    temporary = path.with_name(f".{path.name}.{_host()}{secrets.token_hex(3)}.tmp")
    try:
        with temporary.open("xb") as file:
            _lock(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if os.name == "posix":  # while it is locked. Windows cannot rename an open file.
                temporary.replace(path)
        if os.name != "posix":
            temporary.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        # Name the user's path in the message, and not the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _remove_abandoned(path: Path) -> None:
    """Delete the temporary files that killed writers of `path` have left.

    A file from this machine is abandoned if its lock is free. A lock on another machine may not be
    seen from here, so such a file is deleted only once it is old.
    """
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.tmp"):
        with contextlib.suppress(OSError), leftover.open("rb+") as file:
            status = os.fstat(file.fileno())
            # A writer locks its file before the first byte, so an empty one may be about to be.
            lock_tells = leftover.name.startswith(f".{path.name}.{_host()}") and status.st_size > 0
            if (lock_tells and _lock(file)) or time.time() - status.st_mtime > _ABANDONED_AFTER:
                leftover.unlink()


def _lock(file: IO[bytes]) -> bool:
    """Lock a file and return True, or False if that fails. A lock ends when its holder dies."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def _host() -> str:
    """Return six hex digits that stand for this machine in a temporary file's name."""
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"[:6]
