"""`Shards`: a source that is a list of shards, and a function that opens one.

This file checks the list, and makes checksums by which ranks and restarts know that they have the
same one. `_shard_reading` deals the shards out and reads them.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Set, Sized
from typing import Any

import numpy as np

from .._migrations import with_added_attributes
from ..planning import derive
from ..support import PlanError, attributes_of
from ._libraries import shuffles_behind, what_tells_apart

_MOST_SHARDS = 1 << 24
_DEPTH = 3  # how far down an object's attributes are looked at, to tell it from other shards
_MOST_PARTS = 16  # how many entries of a list are looked at, for the same purpose
_NAMES = (str, bytes, os.PathLike, numbers.Real, range)  # the types whose `str` names a shard


class Shards:
    """`Stream`'s arguments `source` and `shards`, checked.

    It answers the same questions as an `IterableSource`, where those are explained.

    Attributes:
        sizes: each shard's rough size, or all 1 if the user gave none.
        facts: checksums of the list, which must be the same on all ranks and after a restart.
        shuffles: digests of the shuffles of the datasets that `open_shard` reads from.
    """

    splits_workers = splits_ranks = True
    is_read_once = changes_by_itself = False
    why_no_state = None

    def __init__(self, open_shard: Any, shards: Any) -> None:
        if not callable(open_shard) or isinstance(open_shard, Iterable):
            raise PlanError(
                "With shards, the source must be a function that takes one shard and returns its "
                f"samples, not a {type(open_shard).__name__}. For a Hugging Face dataset: "
                "Stream(functools.partial(dataset.shard, n), shards=range(n), ...)."
            )
        # The keys of a dict count as a set, but they have an order.
        is_unordered = isinstance(shards, Set) and not isinstance(shards, type({}.keys()))
        if isinstance(shards, (str, bytes)) or is_unordered or not isinstance(shards, Iterable):
            raise PlanError(
                f"shards must list the shards in one order, and a {type(shards).__name__} does "
                "not. Pass a list, such as sorted(glob.glob('data/*.tar')) or range(n)."
            )
        self.open_shard: Callable[[Any], Any] = open_shard
        # List the shards, but never far beyond the limit, since the iterable may be endless.
        is_too_long = isinstance(shards, Sized) and len(shards) > _MOST_SHARDS
        self.shards = [] if is_too_long else list(itertools.islice(shards, _MOST_SHARDS + 1))
        if is_too_long or len(self.shards) > _MOST_SHARDS:
            raise PlanError(
                f"shards lists more than the limit of {_MOST_SHARDS:,}. List each shard once: the "
                "stream goes through all of them in every epoch."
            )
        if not self.shards:
            raise PlanError("shards is empty. Check the folder or the pattern that lists them.")
        # Only a mapping gives sizes. Without one, all shards count the same.
        sizes = []
        if isinstance(shards, Mapping):
            sizes = [_checked_size(shard, size) for shard, size in shards.items()]
        self.sizes = np.array(sizes or [1] * len(self.shards), np.float64)
        # Make the checksums by which ranks and restarts compare their lists.
        self.facts = {"shards": f"{len(self.shards)} with the checksum {_digest(self.shards)}"}
        self.facts["shard_sizes"] = f"{derive(*map(str, sizes)):x}"
        if not all(map(_is_named, self.shards)):  # then the checksum above saw only their types
            self.facts["shard_contents"] = _digest(
                [_contents(shard, _DEPTH) for shard in self.shards]
            )
        self.shuffles = shuffles_behind(open_shard)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("Shards", state))

    def as_in_0_2(self) -> "Shards":
        """Return this source itself, since evenbatch 0.2 had no shards."""
        return self

    def for_a_look(self) -> "Shards":
        """Return this source itself, since each reading opens its shards anew."""
        return self

    @property
    def users_source(self) -> Any:
        """What the user passed as `source`."""
        return self.open_shard

    def carried_between_passes(self) -> list[Any]:
        """Return nothing, since each pass opens its shards anew."""
        return []

    def note_end(self) -> None:
        """Do nothing, since each pass opens its shards anew."""

    def note_look(self) -> None:
        """Do nothing, since each pass opens its shards anew."""

    def place_of(self, index: int) -> str:
        """Say in which shard, and where in it, the sample of this index lies."""
        position, shard = divmod(index, len(self.shards))
        return f"position {position:,} of the shard {self.shards[shard]!r:.200}"


def _checked_size(shard: Any, size: Any) -> float:
    """Return the size that the user gave a shard, or raise `PlanError` if it is none."""
    if not isinstance(size, numbers.Real) or not 0 <= float(size) < math.inf:
        raise PlanError(
            f"The shard {shard!r:.200} has the size {size!r:.80}. Map each shard to a number, such "
            "as its bytes, or pass a list of the shards."
        )
    return float(size)


def _digest(shards: list[Any]) -> str:
    """Return a checksum of the shards' names. It stays when all move to another folder.

    For that, the folders that all paths begin with are left out.
    """
    names = [text.split("/") for shard in shards for text in _texts_in(shard)]
    folders = [parts[:-1] for parts in names if len(parts) > 1] or [[]]
    # What the first and the last in sorted order begin with, all begin with.
    shared_folders = 0
    for of_first, of_last in zip(min(folders), max(folders), strict=False):
        if of_first != of_last:
            break
        shared_folders += 1
    relative_names = ("/".join(parts[shared_folders:] or parts) for parts in names)
    return f"{derive(*relative_names):x}"


def _texts_in(shard: Any) -> list[str]:
    """Return what names a shard. Of an object only its type does, since its address may show."""
    if isinstance(shard, (list, tuple, Mapping)):
        parts = shard.values() if isinstance(shard, Mapping) else shard
        return [text for part in parts for text in _texts_in(part)]
    is_name = isinstance(shard, _NAMES)
    return [str(shard) if is_name else type(shard).__name__]


def _is_named(shard: Any) -> bool:
    """Return whether a shard is made of names and numbers alone."""
    if isinstance(shard, (list, tuple, Mapping)):
        return all(map(_is_named, shard.values() if isinstance(shard, Mapping) else shard))
    return isinstance(shard, _NAMES)


def _contents(shard: Any, depth: int) -> Any:
    """Return the names and numbers in an object, which tell it from other shards of its type.

    They go into a checksum, for shards that are no plain names. To stay quick, it looks only
    `depth` levels down, and at the first few entries of a list, a mapping or an array.
    """
    if isinstance(shard, _NAMES):
        return shard
    if not depth:
        return ()
    # Find what the object is made of, by its kind, and then look into each of those parts.
    if isinstance(shard, (list, tuple)):
        parts = [len(shard), *shard[:_MOST_PARTS]]
    elif isinstance(shard, Mapping):
        parts = [*itertools.islice(shard.values(), _MOST_PARTS)]
    elif dataclasses.is_dataclass(shard):
        parts = [getattr(shard, field.name) for field in dataclasses.fields(shard) if field.compare]
    elif isinstance(shard, functools.partial):
        parts = [shard.args, shard.keywords]
    elif (telling := what_tells_apart(shard)) is not None:
        return _contents(telling, _DEPTH)
    elif hasattr(shard, "tolist"):  # an array, or one of NumPy's numbers
        parts = np.ravel(shard)[:_MOST_PARTS].tolist()
    else:  # any other object: its public attributes, and its length if it has one
        names = [*attributes_of(shard), *getattr(type(shard), "__slots__", ())]
        parts = [getattr(shard, name, None) for name in names if not name.startswith("_")]
        with contextlib.suppress(TypeError, NotImplementedError):
            parts.append(len(shard))
    return [_contents(part, depth - 1) for part in parts]
