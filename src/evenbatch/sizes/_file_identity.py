"""Tell whether files have changed since their sizes were stored."""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path


def identity(files: Iterable[Path]) -> str:
    """Changes whenever one of the files is written, even if its size and date are put back."""
    facts = [(file.name, *_facts(file.stat())[: 2 if _is_touched(file) else 3]) for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _is_touched(file: Path) -> bool:
    """Under root, SQLite sets the owner of a log even to read it, which moves its change time."""
    return file.name.endswith("-wal") and hasattr(os, "geteuid") and os.geteuid() == 0


def let_settle(files: Iterable[Path]) -> None:
    """Wait out the clock tick of the latest change: a write within it would leave no trace."""
    changed = max(file.stat().st_ctime_ns for file in files)
    tick = 2.0 if changed % 10**9 == 0 else 0.02
    time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))


def _facts(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
