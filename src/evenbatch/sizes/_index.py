"""Where sizes are kept between runs."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..planning import Ints
from ..support import PlanError, stored

KIND, VERSION = "size index", 3
CHECKED_VERSION = 2  # the first with checksums. An index without "neighbors" is still written so.
SUFFIX = ".sizes"
_REMEDY = "Run `evenbatch index` on the data again."
_HEAD_BYTES = 128


def folders_for(data: Path) -> list[Path]:
    """Beside the data, hidden from the globs that dataset classes use; then the user's cache."""
    return [(data if data.is_dir() else data.parent) / ".evenbatch", stored.cache_folder()]


def first_writable(folders: list[Path]) -> Path:
    for folder in folders:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        # The mode counts too, so that root leaves a read-only dataset alone.
        if nearest.stat().st_mode & 0o222 and os.access(nearest, os.W_OK):
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                return folder
    raise PlanError(
        f"Sizes cannot be stored: no folder of {[str(folder) for folder in folders]} can be "
        "written. Set EVENBATCH_CACHE to one that can."
    )


def name_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def write(path: Path, content: Any, columns: Mapping[str, Sequence[Ints]]) -> None:
    # 64 bits, so that what is mapped is as safe to compute with as what a scan returns.
    arrays = {name: (np.int64, pieces) for name, pieces in columns.items()}
    has_neighbors = isinstance(content, dict) and "counted" in (content.get("query") or ())
    stored.write(path, KIND, VERSION if has_neighbors else CHECKED_VERSION, content, arrays)


def read(path: Path, in_full: bool = False) -> stored.Stored:
    return stored.read(path, KIND, VERSION, _REMEDY, in_full)


def read_if_sound(path: Path, in_full: bool = True) -> stored.Stored | None:
    """An index that was found, not asked for, is only a cache: if it is bad, scan again."""
    try:
        found = read(path, in_full)
    except (OSError, PlanError):
        return None
    return None if may_be_torn(found) else found


def may_be_torn(index: stored.Stored) -> bool:
    """Format 1 has no checksums. A crash or a copy that was cut short leaves zeros at its end."""
    last = [*index.arrays.values()][-1:]
    return index.version == 1 and any(not sizes[-1:].any() for sizes in last)


def is_index(path: Path) -> bool:
    """Whether the file is an index, whole or not."""
    if stored.holds(path, KIND):
        return True
    with path.open("rb") as file:  # what is left of one whose start is damaged
        start = file.read(_HEAD_BYTES)
    return path.suffix == SUFFIX and (not any(start) or KIND.encode() in start)
