"""A source of shards, which the stream itself shuffles, deals out and mixes."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from .._migrations import with_added_attributes
from ..planning import Ints, ceil_div, derive, hashed, shuffled
from ..support import PlanError, attributes_of
from ._libraries import PassSeed, shuffles_behind, what_tells_apart
from ._reading import IterableSource, Seeds, SourcePass
from ._shard_ledger import EarlierProgress, Ledger, OpenShard, ShardUpdates

if TYPE_CHECKING:
    from ._reading import BufferMeasurer
    from ._recipe import Recipe

_MOST_SHARDS = 1 << 24
_DEPTH = 3  # how far down an object's attributes are looked at, to tell it from other shards
_MOST_PARTS = 16  # of a list, likewise
_NAMES = (str, bytes, os.PathLike, numbers.Real, range)
_MOST_OPEN = 8  # shards that one loader worker mixes
# Shards are dealt from large to small. Each size is blurred by up to a quarter for that, so that
# each epoch has another deal.
_LEAST_BLUR, _BLURS = 768, 512


class Shards:
    """`Stream`'s arguments `source` and `shards`. It has the attributes of an `IterableSource`."""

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
        is_unordered = isinstance(shards, Set) and not isinstance(shards, type({}.keys()))
        if isinstance(shards, (str, bytes)) or is_unordered or not isinstance(shards, Iterable):
            raise PlanError(
                f"shards must list the shards in one order, and a {type(shards).__name__} does "
                "not. Pass a list, such as sorted(glob.glob('data/*.tar')) or range(n)."
            )
        self.open_shard: Callable[[Any], Any] = open_shard
        is_too_long = isinstance(shards, Sized) and len(shards) > _MOST_SHARDS
        self.shards = [] if is_too_long else list(itertools.islice(shards, _MOST_SHARDS + 1))
        if is_too_long or len(self.shards) > _MOST_SHARDS:
            raise PlanError(
                f"shards lists more than the limit of {_MOST_SHARDS:,}. List each shard once: the "
                "stream goes through all of them in every epoch."
            )
        if not self.shards:
            raise PlanError("shards is empty. Check the folder or the pattern that lists them.")
        sizes = [*map(_checked_size, shards.items())] if isinstance(shards, Mapping) else None
        self.sizes = np.array(sizes or [1] * len(self.shards), np.float64)
        self.facts = {"shards": f"{len(self.shards)} with the checksum {_digest(self.shards)}"}
        self.facts["shard_sizes"] = f"{derive(*map(str, sizes or ())):x}"
        if not all(map(_is_named, self.shards)):  # then the checksum above saw only their types
            self.facts["shard_contents"] = _digest(
                [_contents(shard, _DEPTH) for shard in self.shards]
            )
        self.shuffles = shuffles_behind(open_shard)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(with_added_attributes("Shards", state))

    def as_in_0_2(self) -> "Shards":
        return self

    def for_a_look(self) -> "Shards":
        return self  # each reading opens its shards anew

    @property
    def given(self) -> Any:
        return self.open_shard

    def carried_between_passes(self) -> list[Any]:
        return []

    def note_end(self) -> None:
        """Do nothing, since each pass opens its shards anew."""

    def note_look(self) -> None:
        """Do nothing, since each pass opens its shards anew."""

    def hand(self, recipe: "Recipe", before: Ledger, worker: int, workers: int) -> list[int]:
        """Return the shards of one worker of this rank, in the order of reading."""
        sizes, opened = self.sizes.copy(), list(before.opened)
        sizes[opened] /= 2  # how much is left of those is seldom known
        own = np.flatnonzero(~before.done)
        own = own[_dealt(sizes[own], recipe.ranks, recipe.key("ranks")) == recipe.rank]
        own = own[_dealt(sizes[own], workers, recipe.key("workers", recipe.rank)) == worker]
        order = own[shuffled(len(own), recipe.key("shards", recipe.rank, worker))].tolist()
        return sorted(order, key=lambda shard: shard not in before.opened)

    def place_of(self, index: int) -> str:
        position, shard = divmod(index, len(self.shards))
        return f"position {position:,} of the shard {self.shards[shard]!r:.200}"


def _dealt(sizes: Ints, hands: int, key: int) -> Ints:
    """Return each shard's hand. From large to small, each goes to the hand that has least."""
    noise = hashed(key, np.arange(len(sizes)))
    order = np.lexsort((noise, -sizes * (_LEAST_BLUR + noise % _BLURS)))
    seats = shuffled(hands, derive(key, "seats")).tolist()
    heap = [(0.0, 0, seat) for seat in range(hands)]
    owner = np.empty(len(sizes), np.int64)
    for shard, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        total, count, seat = heap[0]
        heapq.heapreplace(heap, (total + size, count + 1, seat))
        owner[shard] = seats[seat]
    return owner


class ShardMixer:
    """One worker's pass over its shards. It takes a chunk of each open one in turn.

    Attributes:
        indices: of the samples that were taken last.
    """

    def __init__(
        self, recipe: "Recipe", worker: int, workers: int, state: Any, measurer: "BufferMeasurer"
    ) -> None:
        assert isinstance(recipe.source, Shards)
        self._recipe, self._measurer = recipe, measurer
        self._earlier = recipe.leg or EarlierProgress(
            Ledger.of_unused(len(recipe.source.shards)), {}
        )
        self._own_shards = recipe.source.hand(recipe, self._earlier.before, worker, workers)
        # With equal rounds, the last shards are not read alone.
        self._at_once = ceil_div(
            len(self._own_shards), ceil_div(len(self._own_shards), _MOST_OPEN) or 1
        )
        state = state or {"begun": 0, "open": []}
        self._begun: int = state["begun"]
        self._open = collections.deque(self._shard(*own) for own in state["open"])
        self._lengths: list[tuple[int, int]] = []
        self.indices: Ints = np.empty(0, np.int64)

    def state(self) -> dict[str, Any]:
        return {"begun": self._begun, "open": [shard.state() for shard in self._open]}

    def take(self, count: int, *_: Any) -> list[Any]:
        """Return the next `count` samples, or all that are left."""
        samples: list[Any] = []
        indices: list[Ints] = [self.indices[:0]]
        while len(samples) < count and (shard := self._shard_in_front()):
            some, own = shard.take(count - len(samples))
            samples += some
            indices.append(own)
            if shard.length == shard.position:
                self._lengths.append((self._open.popleft().number, shard.position))
            elif shard.is_between_chunks:
                self._open.rotate(-1)
        self.indices = np.concatenate(indices)
        return samples

    def news(self) -> ShardUpdates:
        """Return what has been found since the last call."""
        lengths, self._lengths = self._lengths, []
        return ShardUpdates(tuple(lengths))

    def _shard_in_front(self) -> "_Shard | None":
        """Open more shards if there is room, and return the one whose turn it is."""
        while len(self._open) < self._at_once and self._begun < len(self._own_shards):
            number, self._begun = self._own_shards[self._begun], self._begun + 1
            offset = self._earlier.before.opened.get(number, OpenShard()).offset
            self._open.append(self._shard(number, offset, self._earlier.seeks.get(number)))
        return self._open[0] if self._open else None

    def _shard(self, number: int, position: int, seek: Any) -> "_Shard":
        return _Shard(self._recipe, self._measurer, self._earlier.before, number, position, seek)


class _Shard:
    """One shard that is being read. It is opened when its first sample is needed.

    It is read in chunks at fixed positions, each with its own seeds. So its samples are the same
    for whoever reads it.

    Attributes:
        position: of the next sample.
        length: None until its end has been reached.
    """

    def __init__(
        self,
        recipe: "Recipe",
        measurer: "BufferMeasurer",
        before: Ledger,
        number: int,
        position: int,
        seek: Any,
    ) -> None:
        assert isinstance(recipe.source, Shards)
        self._recipe, self._shards, self._measurer = recipe, recipe.source, measurer
        self._used, count = before.opened.get(number, OpenShard()), len(recipe.source.shards)
        self._witnesses = [pair for pair in before.witnesses if pair[0] % count == number]
        self.number, self.position = number, position
        self.length: int | None = None
        self._size = ceil_div(recipe.buffer, _MOST_OPEN)  # of a chunk
        # The start of a chunk at or before `position`, and the shard's own state there.
        self._seek = seek if seek and seek[0] <= position else None
        self._reading: SourcePass | None = None
        self._chunk: list[Any] = []
        self._start = self._stop = 0  # of the chunk

    @property
    def is_between_chunks(self) -> bool:
        return self.position == self._stop

    def state(self) -> list[Any]:
        return [self.number, self.position, self._seek]

    def take(self, count: int) -> tuple[list[Any], Ints]:
        """Return up to `count` unused samples of one chunk, and their indices."""
        with self._named():
            while self.length is None and (self._reading is None or self._stop <= self.position):
                self._read_chunk()
            if self.length is not None and self.length < max(
                self.position, self._used.least_length
            ):
                raise _changed(f"now ends after {self.length:,} samples")
        unused = self._used.unused(self.position, self._stop)
        self.position = unused[count] if count < len(unused) else self._stop
        positions = np.array(unused[:count], np.int64)
        samples = list(map(self._chunk.__getitem__, (positions - self._start).tolist()))
        return samples, positions * len(self._shards.shards) + self.number

    def _read_chunk(self) -> None:
        if self._reading is None:
            # Until it has given a sample, its state_dict may not show a state that was loaded.
            self._reading = self._opened()
        elif (state := self._reading.state()) is not None:
            self._seek = [self._stop, state]
        self._chunk = self._reading.take(self._size, self._seeds(self._stop))
        self._start, self._stop = self._stop, self._stop + len(self._chunk)
        if len(self._chunk) < self._size:
            self.length = self._stop
        for index, size in self._witnesses:
            at = index // len(self._shards.shards)
            if self._start <= at < self._stop:
                sample = self._chunk[at - self._start]
                if self._measurer.sizes_of([sample], [index])[0, 0] != size:
                    raise _changed(f"has another sample at position {at:,}")

    def _opened(self) -> SourcePass:
        recipe, seeds = self._recipe, self._seeds("open")
        with IterableSource((), splits_workers=False).reading(seeds):
            samples = self._shards.open_shard(self._shards.shards[self.number])
        source = IterableSource(samples, splits_workers=False)
        if source.splits_ranks and recipe.ranks > 1:
            raise PlanError(
                "it splits itself by rank, though only this rank reads it. Open it whole, as with "
                "WebDataset(url, nodesplitter=None)."
            )
        self._stop, state = self._seek if self._seek and not source.why_no_state else (0, None)
        return source.open(
            PassSeed(recipe.epoch, recipe.source_key("shard", self.number)), state, seeds
        )

    def _seeds(self, purpose: int | str) -> Seeds:
        return (self._recipe.source_key("shard", self.number, purpose),) * 3

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, PlanError) else f"{type(error).__name__}: {error}"
            raise PlanError(
                f"The shard {self._shards.shards[self.number]!r:.500} could not be read: {cause}"
            ) from error


def _changed(fact: str) -> PlanError:
    return PlanError(
        f"it {fact}, so it is not known which of its samples are unseen. Use the same data and "
        "measure as before the restart, with a seed for any shuffle within a shard."
    )


def _checked_size(entry: tuple[Any, Any]) -> float:
    shard, size = entry
    if not isinstance(size, numbers.Real) or not 0 <= float(size) < math.inf:
        raise PlanError(
            f"The shard {shard!r:.200} has the size {size!r:.80}. Map each shard to a number, such "
            "as its bytes, or pass a list of the shards."
        )
    return float(size)


def _digest(shards: list[Any]) -> str:
    """Return a checksum of the shards' names. It stays when all move to another folder."""
    names = [text.split("/") for shard in shards for text in _texts_in(shard)]
    folders = [parts[:-1] for parts in names if len(parts) > 1] or [[]]
    outermost = zip(min(folders), max(folders), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], outermost))
    return f"{derive(*('/'.join(parts[shared:] or parts) for parts in names)):x}"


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
    """Return the names and numbers in an object, which tell it from other shards of its type."""
    if isinstance(shard, _NAMES):
        return shard
    if not depth:
        return ()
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
    else:
        names = [*attributes_of(shard), *getattr(type(shard), "__slots__", ())]
        parts = [getattr(shard, name, None) for name in names if not name.startswith("_")]
        with contextlib.suppress(TypeError, NotImplementedError):
            parts.append(len(shard))
    return [_contents(part, depth - 1) for part in parts]
