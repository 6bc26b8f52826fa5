"""Bring a stream's state of format 1 or 2 into today's form.

`streaming/_position.py` verifies the stored checksums first, and then reads only today's form.

A state has **parts**, each with the positions of one rank's loader workers.
"""

from collections.abc import Mapping
from typing import Any

# Each entry that a later format added, with the value that means what the older state meant.
_ADDED_TO_STATE: dict[str, Any] = {  # by format 2
    "algorithm": 2,  # the only one that had streams then
    "as_in_0_2": True,
    "steps_served": 0,
    "ledger": None,
    "leg": None,
    "seeks": (),
}
_ADDED_TO_PART = {"taken": 0}  # by format 2
_ADDED_TO_WORKER = {"contents": ()}  # by format 3


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a state with the entries that its format lacks. Its checksum is stale."""
    parts = [_upgraded_part(part) for part in state["parts"]]
    return {**_ADDED_TO_STATE, **state, "parts": parts}


def _upgraded_part(part: Mapping[str, Any]) -> dict[str, Any]:
    """Return the positions of one rank's workers with the entries that their format lacks."""
    workers: list[dict[str, Any] | None] = []
    for worker in part["workers"]:
        if worker is None:  # it is at its very start, and has no entries
            workers.append(None)
        else:
            workers.append({**_ADDED_TO_WORKER, **worker})
    return {**_ADDED_TO_PART, **part, "workers": workers}
