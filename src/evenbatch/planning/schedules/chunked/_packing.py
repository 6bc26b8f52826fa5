"""One attempt to pack shuffled chunks, pool by pool, into a set number of batches.

1. Take the next pool of chunks, or as much of it as the current reader still needs.
2. Pack it into the number of batches that keeps the pace: what is left must fit what remains.
3. If that fails, close all batches but the lightest, and top that one up from the next chunks.

The attempt fails with `Missed` if the samples or the batches run out first.
"""

import numpy as np

from ...base import BLOCK, Batches, Ints, arange, derive, group, join, offsets_of, pinned
from ...inputs import ProblemBounds
from ...packing import Packer, Packing, packer_for
from ._readers import positions


class Missed(Exception):
    """The attempt failed, and about `batches` more are needed."""

    def __init__(self, batches: int = 1) -> None:
        self.batches = batches


class ChunkPacking:
    """Walks through the chunks once. Samples are named by their positions in `classes`.

    Each batch takes its even share of what is left, unless `greedy`. The lightest batch of a pool
    is carried on, and topped up from the next.
    """

    def __init__(
        self, bounds: ProblemBounds, classes: Ints, ends: Ints, batches: int, greedy: bool, key: int
    ) -> None:
        self._bounds, self._classes, self._greedy, self._key = bounds, classes, greedy, key
        # The next chunk is the last, so that what is not used can be put back.
        everything = positions(len(classes))
        self._chunks = np.split(everything, ends[:-1])[::-1]
        self._volume = self._volume_of(everything)  # not yet in a closed batch
        self._samples, self._batches = len(classes), batches
        self._made: list[Batches] = []
        # Without a floor, a tight packing can always be spread, so a trial need not do that.
        self._is_sure = bounds.is_trial and not bounds.has_floor

    def run(self, readers: Ints) -> None:
        """Make the batches of readers of these lengths."""
        for length in readers.tolist():
            stop, carried = self._batches - length, None
            while self._batches > stop:
                if not self._chunks and carried is None:
                    raise Missed
                if carried is not None:
                    self._top_up(carried)
                    carried = None
                else:
                    carried = self._pack_pool(self._batches - stop)
        if self._samples:
            raise Missed(int(self._needs(self._volume)) + 1)

    def made(self) -> tuple[Batches, Ints]:
        """Return the batches, and the group that each may move in. A trial keeps none."""
        groups = np.repeat(arange(len(self._made)), [len(part.counts) for part in self._made])
        return join(self._made), groups

    @property
    def _pace(self) -> float:
        """The share of a cap that a batch should fill."""
        return 1.0 if self._greedy else min(self._needs(self._volume) / self._batches, 1.0)

    @property
    def _spare(self) -> int:
        """The samples beyond one for each batch to come."""
        return self._samples - self._batches

    def _volume_of(self, samples: Ints) -> Ints:
        """Return the summed load of these samples, in each dimension."""
        volume = np.zeros(len(self._bounds.caps), np.int64)
        for start in range(0, len(samples), BLOCK):
            volume += self._load_of(samples[start : start + BLOCK]).sum(axis=0)
        return volume

    def _load_of(self, samples: Ints) -> Ints:
        """Return a row of `Bounds.load` for each of these samples."""
        return self._bounds.load.take(self._classes.take(samples), axis=0)

    def _needs(self, volume: Ints) -> float:
        """Return how many full batches a volume makes, in the dimension that binds most."""
        return float(max((volume / self._bounds.caps).tolist()))

    def _count_off(self, samples: Ints, batches: int) -> None:
        """Take these samples and this many batches off what is still to be packed."""
        self._volume -= self._volume_of(samples)
        self._samples -= len(samples)
        self._batches -= batches

    def _close(self, samples: Ints, packer: Packer, tight: Packing, batches: int) -> bool:
        """Close exactly `batches` batches of the packer's `samples`, if those are found."""
        if (packing := packer.fit(tight, batches)) is None:
            return False
        if not self._bounds.is_trial:
            self._made.append(group(samples, *packing))
        self._count_off(samples, batches)
        return True

    def _top_up(self, carried: Ints) -> None:
        """Fill the carried batch from the next chunks, and close it."""
        bounds = self._bounds
        aim = 1.0 if self._batches == 1 or bounds.total.pads else self._pace
        while self._chunks:
            chunk = self._chunks.pop()
            if bounds.total.pads:  # what is carried is the shortest
                rank = bounds.length_rank[self._classes[chunk]]
                chunk = chunk[np.argsort(rank, kind="stable")]
            carried, rest = self._take(carried, chunk, aim)
            if len(rest):
                self._chunks.append(np.sort(rest))
                break
        batch = Batches(carried, offsets_of(np.array([len(carried)])))
        if not bounds.hold(Batches(self._classes[carried], batch.offsets)).all():
            raise Missed
        self._made.append(batch)
        self._count_off(carried, 1)

    def _take(self, batch: Ints, offered: Ints, aim: float) -> tuple[Ints, Ints]:
        """Add `offered` samples in their order, skipping those that do not fit, until `aim`."""
        bounds = self._bounds
        for _ in range(pinned.TOP_UP_ROUNDS):
            load = self._load_of(np.concatenate([batch, offered]))
            totals = bounds.total.running(load)
            enough = ((totals / bounds.caps).max(1) >= aim) & (totals >= bounds.floors).all(1)
            fitting = min(int((totals <= bounds.caps).all(axis=1).sum()), self._spare + 1)
            taken = max(
                min(fitting, int((~enough).sum()) + 1 if aim < 1 else fitting) - len(batch), 0
            )
            batch, offered = np.concatenate([batch, offered[:taken]]), offered[taken:]
            if bounds.total.pads or enough[len(batch) - 1]:
                break
            small = (load[len(batch) :] <= bounds.caps - totals[len(batch) - 1]).all(axis=1)
            if not small.any():
                break
            offered = np.concatenate([offered[small], offered[~small]])
        return batch, offered

    def _pack_pool(self, left: int) -> Ints | None:
        """Close up to `left` batches from the next pool, and return what is carried on."""
        in_memory = self._bounds.problem.options.in_memory or 1
        chunks = self._chunks[: -in_memory - 1 : -1]
        del self._chunks[-in_memory:]
        pool, pace = np.concatenate(chunks), self._pace
        size = len(pool)  # how many of the pool's samples this reader takes
        if left < self._batches:  # leave the later readers their share
            needs = (self._load_of(pool).cumsum(0) / self._bounds.caps).max(1)
            # Take a little more than the share: later pools may pad more than this one.
            lead = (
                pinned.PADDED_LEAD if self._bounds.total.pads and not self._bounds.has_floor else 1
            )
            size = int(needs.searchsorted(left * pace * lead + 1e-9, side="right"))
            size = min(max(size, left), left + self._spare, len(pool))
        while True:
            items = self._classes.take(pool[:size]).astype(np.int64)
            if not len(items):
                raise Missed
            packer = packer_for(self._bounds, items, self._next_key())
            needs_now = self._needs(packer.load.sum(axis=0))
            paced = min(
                max(int(needs_now / max(pace, 1e-9) + 1e-6), size - self._spare), size, left
            )
            # Padded batches are cut in one way, whatever number is asked for.
            tight = packer.tight(paced if self._bounds.total.pads else max(paced, packer.fewest))
            if tight.batches <= left:
                break
            # Too many batches: give back about the share of samples that the extra ones hold.
            size = max(
                size - 1 - size * (4 * (tight.batches - left) - 3) // (4 * tight.batches), left
            )
        # What was not taken goes back, to be the next reader's first chunks.
        unused = len(pool) - size
        for chunk in reversed(chunks):
            if unused > 0:
                self._chunks.append(chunk[-unused:])
            unused -= len(chunk)

        samples = pool[:size][packer.order]
        wanted = left if size < len(pool) or not self._chunks else paced
        if wanted >= tight.batches and self._is_sure:
            self._count_off(samples, min(wanted, size))
            return None
        if wanted >= tight.batches and self._close(samples, packer, tight, min(wanted, size)):
            return None
        return self._close_but_lightest(samples, packer, tight)

    def _close_but_lightest(self, samples: Ints, packer: Packer, tight: Packing) -> Ints:
        """Close all batches of `tight` but the lightest, and return that one's samples."""
        bounds = self._bounds
        if bounds.total.pads:
            lightest = tight.batches - 1
        else:
            lightest = int(np.bincount(tight.owner, bounds.share[packer.items]).argmin())
        carried = tight.owner == lightest
        if others := tight.batches - 1:
            key = self._next_key()
            if self._is_sure and not packer.ties_matter():
                self._count_off(samples[~carried], others)
            else:
                closed = packer_for(bounds, packer.items[~carried], key)
                owner = (tight.owner - (tight.owner > lightest))[~carried][closed.order]
                rest = samples[~carried][closed.order]
                if not self._close(rest, closed, Packing(owner, others), others):
                    raise Missed
        result: Ints = samples[carried]
        return result

    def _next_key(self) -> int:
        """Return a new random key."""
        self._key = derive(self._key)
        return self._key
