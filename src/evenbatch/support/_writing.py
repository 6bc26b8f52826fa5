"""Write a file whole or not at all, and never over something else."""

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

_ABANDONED_AFTER = 3600  # seconds without a write, where no lock tells


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise PlanError(f"The folder {path.parent} does not exist. Make it first.")


def check_replaceable(path: Path, kind: str, is_kind: Callable[[Path], bool]) -> None:
    """Refuse to write a `kind` of file where it cannot be, or over anything else."""
    check_folder(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_kind(path))):
        raise PlanError(f"{path} exists and is no {kind}, so it is kept. Choose another name.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole, so that readers never see a part."""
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
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _remove_abandoned(path: Path) -> None:
    """What killed writers of `path` left. A lock tells only on the machine that holds it."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.tmp"):
        with contextlib.suppress(OSError), leftover.open("rb+") as file:
            status = os.fstat(file.fileno())
            # A writer locks its file before the first byte.
            ours = leftover.name.startswith(f".{path.name}.{_host()}") and status.st_size > 0
            if (ours and _lock(file)) or time.time() - status.st_mtime > _ABANDONED_AFTER:
                leftover.unlink()


def _lock(file: IO[bytes]) -> bool:
    """Take the lock if it is free. The system frees it when its holder dies."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"[:6]
