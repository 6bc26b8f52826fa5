"""What a sampler's state of format 1 or 2 leaves unsaid. `planning/_state.py` reads the rest.

A state lists its epoch's **segments** under the key "legs". Each is a stretch between restarts: its
options, and the steps finished under them. `Segment` in `planning/_restarts.py` explains the flags
"own_means" and "tails_by_group", which record by which rules a restart planned.
"""

from collections.abc import Callable, Mapping
from typing import Any

StoredOptions = Mapping[str, Any]

# How to get the sizes or the cost that evenbatch 0.1 went by, where those were corrected since.
_ADVICE_FOR_FORMAT_1 = {
    "sizes": (
        " If the data is the same, evenbatch 0.1 read it otherwise. Name the column that it used "
        "with column=, or give a list of the files that it read with order='given'."
    ),
    "cost": " evenbatch 0.1 believed any time fit: for that, pass cost=calibration.seconds_of.",
}


def upgraded_segments(
    state: Mapping[str, Any], goes_by_own_means: Callable[[StoredOptions, StoredOptions], bool]
) -> list[Mapping[str, Any]]:
    """Return a state's stored segments in today's form.

    Args:
        goes_by_own_means: from the options of the first segment and of a later one, gives the
            later one's "own_means", which format 1 did not store.
    """
    if state["version"] != 1:
        return list(state["legs"])
    first, *later = state["legs"]
    upgraded = [first]  # no restart planned the first, so it needs no flag
    for segment in later:
        own_means = goes_by_own_means(first["options"], segment["options"])
        upgraded.append({**segment, "own_means": own_means})
    return upgraded


def judges_tails_by_group(state: Mapping[str, Any]) -> bool:
    """Return whether a restart from this state judges each group's dropped samples alone.

    Releases before format 3 added up those of all groups, and their states must go on alike.
    """
    return bool(state["version"] >= 3)


def advice_on_changed_data(state: Mapping[str, Any], key: str) -> str:
    """Return any advice for an old state whose digest under `key` is not that of today's data."""
    return _ADVICE_FOR_FORMAT_1.get(key, "") if state["version"] == 1 else ""
