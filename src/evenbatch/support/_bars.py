"""Show a progress bar on stderr for long work, such as scanning sizes or calibrating."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress_bar(
    task: str, unit: str, total: int | None = None, *, quiet: bool = False, delay: float = 0
) -> Iterator[Callable[[int], Any]]:
    """Yield a function that advances a bar, which appears on a terminal after `delay` seconds."""
    if quiet or sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm  # only here, since it takes a fifth as long as importing all else

    # tqdm would make a lock of multiprocessing, after which the user's `set_start_method` fails.
    # So this subclass has a thread's lock, and starts no monitoring thread either.
    bar_class: Any = type("Bar", (tqdm,), {"_lock": threading.RLock(), "monitor_interval": 0})
    title = f"evenbatch: {task}"
    with bar_class(desc=title, total=total, unit=f" {unit}s", mininterval=0.5, delay=delay) as bar:
        yield bar.update
