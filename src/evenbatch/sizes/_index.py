"""Find, read and write an index: a file that keeps sizes between runs.

It holds arrays of sizes, and JSON "content" that says what they were read from. `_scan` makes
indexes of files, `_measure` of datasets, and `_sharing` of the finished parts of either.
"""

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

KIND = "size index"
VERSION = 3
CHECKED_VERSION = 2  # the first with checksums. An index without "neighbors" is still written so.
SUFFIX = ".sizes"
_REMEDY = "Run `evenbatch index` on the data again."
_HEAD_BYTES = 128  # of a file, which are searched for the remains of an index's header
_WRITE_BITS = 0o222  # of a file's mode


def folders_for(data: Path) -> list[Path]:
    """Return the folders for an index of this data: one beside it, then the user's cache.

    The first is hidden, so that the globs of dataset classes do not take an index for data.
    """
    return [(data if data.is_dir() else data.parent) / ".evenbatch", stored.cache_folder()]


def first_writable(folders: list[Path]) -> Path:
    """Return the first of these folders that can be written, and create it if need be."""
    for folder in folders:
        # A folder that does not exist yet is judged by its nearest parent that does.
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        # The mode counts too, so that root leaves a read-only dataset alone.
        if nearest.stat().st_mode & _WRITE_BITS and os.access(nearest, os.W_OK):
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                return folder
    raise PlanError(
        f"Sizes cannot be stored: no folder of {[str(folder) for folder in folders]} can be "
        "written. Set EVENBATCH_CACHE to one that can."
    )


def name_of(*parts: Any) -> str:
    """Return a short hash of JSON data, to name a file with or to compare the data by."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def write(path: Path, content: Any, columns: Mapping[str, Sequence[Ints]]) -> None:
    """Write an index. Each column comes as a list of pieces, which are joined in the file."""
    # 64 bits, so that what is mapped is as safe to compute with as what a scan returns.
    arrays = {name: (np.int64, pieces) for name, pieces in columns.items()}
    # Use the lowest version that can hold the content, so that older releases still read it. A
    # query has the key "counted" only if it counts "neighbors".
    has_neighbors = isinstance(content, dict) and "counted" in (content.get("query") or ())
    version = VERSION if has_neighbors else CHECKED_VERSION
    stored.write(path, KIND, version, content, arrays)


def read(path: Path, in_full: bool = False) -> stored.Stored:
    """Open an index, or raise `PlanError`. With `in_full`, check all of its checksums now."""
    return stored.read(path, KIND, VERSION, _REMEDY, in_full)


def read_if_sound(path: Path, in_full: bool = True) -> stored.Stored | None:
    """Open an index, or return None if it is missing or damaged.

    This is for an index that the user did not name. It is only a cache, so the caller scans again.
    """
    try:
        index = read(path, in_full)
    except (OSError, PlanError):
        return None
    return None if may_be_torn(index) else index


def may_be_torn(index: stored.Stored) -> bool:
    """Return whether an index of format 1 ends in a zero, and so may be incomplete.

    That format has no checksums, and a crash or a copy that was cut short leaves zeros at the end.
    """
    if index.version != 1 or not index.arrays:
        return False
    last_column = list(index.arrays.values())[-1]
    # The slice is the last entry, or nothing if the column is empty.
    return not last_column[-1:].any()


def is_index(path: Path) -> bool:
    """Return whether the file is an index, whole or damaged."""
    if stored.holds(path, KIND):
        return True
    # A damaged index is known by its suffix, and a start of zeros or with the remains of a header.
    with path.open("rb") as file:
        start = file.read(_HEAD_BYTES)
    return path.suffix == SUFFIX and (not any(start) or KIND.encode() in start)
