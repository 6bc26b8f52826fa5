"""Progress bars on stderr."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress_bar(
    task: str, unit: str, total: int | None = None, *, quiet: bool, delay: float = 0
) -> Iterator[Callable[[int], Any]]:
    """Yield a function that advances a bar, which appears after `delay` seconds."""
    if quiet:
        yield lambda _: None
        return
    from tqdm import tqdm  # only here, since it takes a fifth as long as importing all else

    title = f"evenbatch: {task}"
    with tqdm(desc=title, total=total, unit=f" {unit}s", mininterval=0.5, delay=delay) as bar:
        yield bar.update
