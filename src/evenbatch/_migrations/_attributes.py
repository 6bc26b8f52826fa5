"""Give an object from an older pickle the attributes that its class has gained since."""

from collections.abc import Mapping
from typing import Any

# For each class, the values with which it behaves as it did before it had these attributes.
_ADDED: dict[str, dict[str, Any]] = {
    "WeightedLoader": {"_over": None, "_across_ranks": False, "_spot_check": True},
    "Stats": {"fills": {}},
    "Stream": {"_accepts_fillers": False},
    "Progress": {"_names_algorithm": False, "name": "", "_read_in_workers": None},
    "Shards": {"shuffles": ()},
    "RandomChunkSampler": {"_algorithm": 1},
}


def with_added_attributes(class_name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return an object's pickled attributes, and a value for each one that the pickle lacks."""
    return {**_ADDED[class_name], **state}
