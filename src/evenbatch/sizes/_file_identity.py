"""Tell whether files have changed since their sizes were stored.

An index (a file that stores sizes between runs) keeps the `identity` of each file that it was made
from, and `_scan` compares it.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

# How finely a file system tells time, in seconds. FAT, the coarsest, counts in steps of two.
_COARSE_TICK = 2.0
_FINE_TICK = 0.02


def identity(files: Iterable[Path]) -> str:
    """Return a hash that changes when a file is written, even if its size and date are put back."""
    stamps = [_stamp(file) for file in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]


def let_settle(files: Iterable[Path]) -> None:
    """Sleep until the file system's clock has ticked since the latest change of these files.

    A second write within the same tick would leave their `identity` as it is.
    """
    changed_ns = max(file.stat().st_ctime_ns for file in files)
    has_whole_seconds = changed_ns % 10**9 == 0
    # A time without a fraction suggests a file system that cannot store fractions.
    tick = _COARSE_TICK if has_whole_seconds else _FINE_TICK
    until_next_tick = changed_ns / 1e9 + tick - time.time()
    # Never sleep longer than one tick, even if the file server's clock is ahead of ours.
    time.sleep(min(max(until_next_tick, 0), tick))


def _stamp(file: Path) -> tuple[object, ...]:
    """Return a file's name, size and times."""
    status = file.stat()
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    if is_root and file.name.endswith("-wal"):
        # Under root, SQLite sets the owner of its log even to read it, which moves the change time.
        return file.name, status.st_size, status.st_mtime_ns
    return file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
