"""Deal a stream's shards to its ranks and workers, and read each worker's shards mixed.

`BufferPacker` takes its samples from a `ShardMixer`, as it does from the pass over a plain source.
After a restart, the samples that the ledger has as used are passed over.

Words used here:

- A *chunk* is a run of one shard's samples that is read at once.
- A *position* counts the samples within a shard. An *index* names a sample among all shards: its
  position × the number of shards + the number of its shard.
- The *ledger* records which samples are used. Its *witnesses* are a few of those with their sizes,
  by which a changed shard is noticed.
- A *leg* is an `EarlierProgress`: what the epoch had used when a restart changed its settings.
- A *seek* is a position in a shard, with what that shard's own `state_dict` gave there.
"""

import collections
import contextlib
import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..planning import Ints, ceil_div, derive, hashed, shuffled
from ..support import PlanError
from ._libraries import PassSeed
from ._reading import BufferMeasurer, IterableSource, Seeds, SourcePass
from ._recipe import Recipe
from ._shard_ledger import EarlierProgress, Ledger, OpenShard, ShardUpdates
from ._shards import Shards

_MOST_OPEN = 8  # shards that one loader worker mixes
# Shards are dealt from large to small. Each size is blurred by up to a quarter for that, so that
# each epoch has another deal: it is multiplied by one of `_BLURS` numbers from `_LEAST_BLUR` on.
_LEAST_BLUR = 768
_BLURS = 512


def _shards_of_worker(recipe: Recipe, before: Ledger, worker: int, workers: int) -> list[int]:
    """Return the numbers of the shards that one worker of this rank reads, in that order.

    The unfinished shards are dealt to the ranks, and this rank's to its workers, evenly by size.
    Every reader works out the same deal, so none has to ask another.

    Args:
        before: what the epoch used under earlier settings. Shards that it has begun come first.
    """
    assert isinstance(recipe.source, Shards)
    sizes = recipe.source.sizes.copy()
    sizes[list(before.opened)] /= 2  # how much is left of those is seldom known
    unfinished = np.flatnonzero(~before.done)
    # Deal to the ranks and keep this rank's shards, then do the same with its workers.
    rank_of = _dealt(sizes[unfinished], recipe.ranks, recipe.key("ranks"))
    of_rank = unfinished[rank_of == recipe.rank]
    worker_of = _dealt(sizes[of_rank], workers, recipe.key("workers", recipe.rank))
    of_worker = of_rank[worker_of == worker]
    # Shuffle them. The sort is stable, so it only moves the begun ones to the front.
    order = shuffled(len(of_worker), recipe.key("shards", recipe.rank, worker))
    return sorted(of_worker[order].tolist(), key=lambda shard: shard not in before.opened)


def _dealt(sizes: Ints, readers: int, key: int) -> Ints:
    """Return each shard's reader. From large to small, each goes to the reader that has least."""
    noise = hashed(key, np.arange(len(sizes)))
    # The largest blurred size comes first, and the noise breaks ties.
    blur = _LEAST_BLUR + noise % _BLURS
    order = np.lexsort((noise, -sizes * blur))
    # A seat is a reader's number in the heap. Ties go to the lowest, so seats are drawn at random.
    reader_at = shuffled(readers, derive(key, "seats")).tolist()
    heap = [(0.0, 0, seat) for seat in range(readers)]  # each seat's total size and count
    owner = np.empty(len(sizes), np.int64)
    for shard, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        total, count, seat = heap[0]
        heapq.heapreplace(heap, (total + size, count + 1, seat))
        owner[shard] = reader_at[seat]
    return owner


class ShardMixer:
    """One worker's pass over its shards. It takes a chunk of each open one in turn.

    Args:
        state: what `state()` gave, to go on from there, or None.

    Attributes:
        indices: of the samples that were taken last.
    """

    def __init__(
        self, recipe: Recipe, worker: int, workers: int, state: Any, measurer: BufferMeasurer
    ) -> None:
        assert isinstance(recipe.source, Shards)
        self._recipe, self._measurer = recipe, measurer
        nothing_used = Ledger.of_unused(len(recipe.source.shards))
        self._earlier = recipe.leg or EarlierProgress(nothing_used, seeks={})
        self._own_shards = _shards_of_worker(recipe, self._earlier.before, worker, workers)
        # The shards are read in rounds of equal size, so that the last ones are not read alone.
        rounds = max(ceil_div(len(self._own_shards), _MOST_OPEN), 1)
        self._at_once = ceil_div(len(self._own_shards), rounds)
        # Take up the shards that `state` has open. Each is saved as its number, position and seek.
        state = state or {"begun": 0, "open": []}
        self._begun: int = state["begun"]
        self._open = collections.deque(self._shard(*saved) for saved in state["open"])
        self._lengths: list[tuple[int, int]] = []  # of the shards that have lately ended
        self.indices: Ints = np.empty(0, np.int64)

    def state(self) -> dict[str, Any]:
        """Return how many shards have been begun, and how far each open one is."""
        return {"begun": self._begun, "open": [shard.state() for shard in self._open]}

    def take(self, count: int, *_: Any) -> list[Any]:
        """Return the next `count` samples, or all that are left.

        It ignores the further arguments of `SourcePass.take`: each chunk has its own seeds.
        """
        samples: list[Any] = []
        indices: list[Ints] = [self.indices[:0]]
        while len(samples) < count and (shard := self._shard_in_front()):
            new_samples, new_indices = shard.take(count - len(samples))
            samples += new_samples
            indices.append(new_indices)
            if shard.length == shard.position:  # it has ended
                self._lengths.append((self._open.popleft().number, shard.position))
            elif shard.is_between_chunks:
                self._open.rotate(-1)  # go on to the next shard
        self.indices = np.concatenate(indices)
        return samples

    def news(self) -> ShardUpdates:
        """Return the lengths of the shards that have ended since the last call."""
        lengths, self._lengths = self._lengths, []
        return ShardUpdates(tuple(lengths))

    def _shard_in_front(self) -> "_Shard | None":
        """Open more shards if there is room, and return the one whose turn it is."""
        while len(self._open) < self._at_once and self._begun < len(self._own_shards):
            number = self._own_shards[self._begun]
            self._begun += 1
            # Begin at its first unused sample, which is 0 unless an earlier leg has read from it.
            offset = self._earlier.before.opened.get(number, OpenShard()).offset
            self._open.append(self._shard(number, offset, self._earlier.seeks.get(number)))
        return self._open[0] if self._open else None

    def _shard(self, number: int, position: int, seek: Any) -> "_Shard":
        """Return a reader of one shard that goes on at this position."""
        return _Shard(self._recipe, self._measurer, self._earlier.before, number, position, seek)


class _Shard:
    """One shard that is being read. It is opened when its first sample is needed.

    It is read in chunks at fixed positions, each with its own seeds. So its samples are the same
    for whoever reads it.

    Args:
        before: what the epoch used under earlier settings.
        seek: a position, and the shard's own state there; or None.

    Attributes:
        position: of the next sample.
        length: None until its end has been reached.
    """

    def __init__(
        self,
        recipe: Recipe,
        measurer: BufferMeasurer,
        before: Ledger,
        number: int,
        position: int,
        seek: Any,
    ) -> None:
        assert isinstance(recipe.source, Shards)
        self._recipe, self._shards, self._measurer = recipe, recipe.source, measurer
        self._used = before.opened.get(number, OpenShard())
        num_shards = len(recipe.source.shards)
        self._witnesses = [
            (index, size) for index, size in before.witnesses if index % num_shards == number
        ]
        self.number, self.position = number, position
        self.length: int | None = None
        self._chunk_size = ceil_div(recipe.buffer, _MOST_OPEN)
        # The start of a chunk at or before `position`, and the shard's own state there.
        self._seek = seek if seek and seek[0] <= position else None
        self._reading: SourcePass | None = None
        self._chunk: list[Any] = []
        self._start = self._stop = 0  # of the chunk

    @property
    def is_between_chunks(self) -> bool:
        """Whether all of the chunk in memory has been taken."""
        return self.position == self._stop

    def state(self) -> list[Any]:
        """Return the shard's number, position and seek, from which a restart goes on."""
        return [self.number, self.position, self._seek]

    def take(self, count: int) -> tuple[list[Any], Ints]:
        """Return up to `count` unused samples of one chunk, and their indices.

        It first reads on to the chunk that holds `position`. It raises `PlanError` if the shard
        ends before a position that it had reached earlier.
        """
        with self._naming_shard_in_errors():
            while self.length is None and (self._reading is None or self._stop <= self.position):
                self._read_chunk()
            least_length = max(self.position, self._used.least_length)
            if self.length is not None and self.length < least_length:
                raise _changed_shard_error(f"now ends after {self.length:,} samples")
        # Take the chunk's next unused samples, and move to the first that is left, or to its end.
        unused = self._used.unused(self.position, self._stop)
        self.position = unused[count] if count < len(unused) else self._stop
        positions = np.array(unused[:count], np.int64)
        samples = list(map(self._chunk.__getitem__, (positions - self._start).tolist()))
        return samples, positions * len(self._shards.shards) + self.number

    def _read_chunk(self) -> None:
        """Read the next chunk into memory, opening the shard if this is the first.

        Before any later chunk it notes the shard's own state, as the seek for a restart. A short
        chunk is the last, and tells the shard's length.
        """
        if self._reading is None:
            # Keep the old seek: until a sample is read, `state_dict` may not show a loaded state.
            self._reading = self._opened()
        elif (state := self._reading.state()) is not None:
            self._seek = [self._stop, state]
        self._chunk = self._reading.take(self._chunk_size, self._seeds(self._stop))
        self._start, self._stop = self._stop, self._stop + len(self._chunk)
        if len(self._chunk) < self._chunk_size:
            self.length = self._stop
        self._check_witnesses()

    def _check_witnesses(self) -> None:
        """Raise `PlanError` if a sample of this chunk had another size before the restart."""
        for index, size in self._witnesses:
            at = index // len(self._shards.shards)
            if self._start <= at < self._stop:
                sample = self._chunk[at - self._start]
                if self._measurer.sizes_of([sample], [index])[0, 0] != size:
                    raise _changed_shard_error(f"has another sample at position {at:,}")

    def _opened(self) -> SourcePass:
        """Open the shard at its seek if it can be put there, and otherwise at its start.

        It sets `_stop` to where the reading begins, and refuses a shard that splits itself by rank.
        """
        recipe, seeds = self._recipe, self._seeds("open")
        # An empty source serves to run the user's function under these seeds.
        with IterableSource((), splits_workers=False).reading(seeds):
            samples = self._shards.open_shard(self._shards.shards[self.number])
        source = IterableSource(samples, splits_workers=False)
        if source.splits_ranks and recipe.ranks > 1:
            raise PlanError(
                "it splits itself by rank, though only this rank reads it. Open it whole, as with "
                "WebDataset(url, nodesplitter=None)."
            )
        # `_read_chunk` goes on from `_stop`, so that must be where the source will stand.
        if self._seek and not source.why_no_state:
            self._stop, state = self._seek
        else:
            self._stop, state = 0, None
        pass_seed = PassSeed(recipe.epoch, recipe.source_key("shard", self.number))
        return source.open(pass_seed, state, seeds)

    def _seeds(self, purpose: int | str) -> Seeds:
        """Return the global generators' seeds for opening the shard, or for one chunk of it."""
        return (self._recipe.source_key("shard", self.number, purpose),) * 3

    @contextlib.contextmanager
    def _naming_shard_in_errors(self) -> Iterator[None]:
        """Turn any error into a `PlanError` that names this shard."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, PlanError) else f"{type(error).__name__}: {error}"
            raise PlanError(
                f"The shard {self._shards.shards[self.number]!r:.500} could not be read: {cause}"
            ) from error


def _changed_shard_error(change: str) -> PlanError:
    """Return the error for a shard that has changed since the run was saved."""
    return PlanError(
        f"it {change}, so it is not known which of its samples are unseen. Use the same data and "
        "measure as before the restart, with a seed for any shuffle within a shard."
    )
