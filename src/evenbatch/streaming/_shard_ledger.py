"""Which samples of a stream's shards are used, whoever has read them.

A sample's index is its position in its shard × the number of shards + the number of its shard. So
it is the same under any ranks and workers, and any of them can go on from a ledger.

Words used here:

- The *ledger* is the record of the used samples. A *use* is one batch's entry in it.
- *News* are what else the ledger must hear of: the shards that ended, and the samples skipped.
- A *turn* is one batch for each rank.
- A shard is *open* while some of its samples are used, and *done* once all are.
- A *witness* is a used sample's index and size. A restart that reads it again measures it, to
  notice a shard that has changed.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..planning import Ints

_MOST_PENDING = 256  # turns. Entering many at once is cheaper.
_WITNESSES = 4  # used samples of each open shard whose sizes are kept, to notice a changed shard


class ShardUpdates(NamedTuple):
    """What a reader has found out beside its batches.

    Attributes:
        lengths: the number and the length of each shard whose end it has reached.
        skipped: the indices of samples that it has left out for exceeding a cap.
    """

    lengths: tuple[tuple[int, int], ...] = ()
    skipped: tuple[int, ...] = ()

    def joined(self, later: "ShardUpdates") -> "ShardUpdates":
        """Return these updates followed by the later ones."""
        return ShardUpdates(self.lengths + later.lengths, self.skipped + later.skipped)


class UsedSamples(NamedTuple):
    """One batch's entry for the ledger. `sizes` has each sample's first size, for the witnesses."""

    indices: Ints
    sizes: Ints
    news: ShardUpdates


class OpenShard(NamedTuple):
    """A shard that is partly used.

    Attributes:
        offset: all samples before this position are used.
        beyond: a bit for each position from there on, which is 1 if that is used.
        length: None until its end has been reached.
    """

    offset: int = 0
    beyond: int = 0
    length: int | None = None

    def unused(self, start: int, stop: int) -> list[int]:
        """Return the positions from `start` to before `stop` that are still to be served."""
        later = range(max(start, self.offset), stop)
        if not self.beyond:  # nothing from `offset` on is used
            return list(later)
        # Bit `at - offset` of `beyond` is 1 if the position `at` is used.
        return [at for at in later if not ((self.beyond >> (at - self.offset)) & 1)]

    @property
    def least_length(self) -> int:
        """One more than the highest used position. The shard cannot be shorter."""
        return self.offset + self.beyond.bit_length()

    def after(self, positions: Ints) -> "OpenShard":
        """Return a copy in which these positions are used too. Some may have been already."""
        # Make a number with a bit for each new position, in which bit 0 stands for `offset`.
        is_used = np.bincount(positions[positions >= self.offset] - self.offset) > 0
        new_bits = int.from_bytes(np.packbits(is_used, bitorder="little").tobytes(), "little")
        beyond = self.beyond | new_bits
        # The offset moves up to the first unused position, which is the lowest bit that is 0.
        lowest_zero = ~beyond & (beyond + 1)
        in_a_row = lowest_zero.bit_length() - 1
        return OpenShard(self.offset + in_a_row, beyond >> in_a_row, self.length)


class Ledger(NamedTuple):
    """Which samples of the shards are used. It never changes, so each position can hold its own.

    Attributes:
        done: for each shard, whether all its samples are used.
        opened: the shards that are partly used, by their number.
        witnesses: the indices and sizes of a few used samples of those.
        steps: that have begun in this epoch.
        pending: the batches of recent turns, yet to be entered into the fields above.
    """

    done: Ints
    opened: Mapping[int, OpenShard]
    witnesses: tuple[tuple[int, int], ...] = ()
    steps: int = 0
    pending: tuple[Sequence[UsedSamples], ...] = ()

    @classmethod
    def of_unused(cls, shards: int) -> "Ledger":
        """Return the ledger of so many shards, of which nothing is used yet."""
        return cls(np.zeros(shards, np.bool_), {})

    def after(self, turn: Sequence[UsedSamples], step: int) -> "Ledger":
        """Return the ledger after one more batch on each rank, in the step of this number.

        The turn is only queued in `pending`, until there are enough to enter at once.
        """
        ledger = Ledger(self.done, self.opened, self.witnesses, step + 1, (*self.pending, turn))
        return ledger if len(ledger.pending) < _MOST_PENDING else ledger.without_pending()

    def without_pending(self) -> "Ledger":
        """Return an equal ledger, in which the pending batches are entered in the other fields."""
        uses = [use for turn in self.pending for use in turn]
        if not uses:
            return self._replace(pending=())
        opened = self._opened_after(uses)
        done = self.done.copy()
        # A shard is done once its end is known, and all before that is used.
        finished = [number for number, shard in opened.items() if shard.offset == shard.length]
        done[finished] = True
        opened = {number: opened[number] for number in sorted(opened) if not done[number]}
        # Renew the witnesses from the samples whose sizes are known. That is all of them, except in
        # a pickle of evenbatch 0.3, where a batch has only its first sample's size.
        sizes = [np.atleast_1d(use.sizes) for use in uses]
        indices = [use.indices[: len(known)] for use, known in zip(uses, sizes, strict=True)]
        witnesses = self._witnesses_with(np.concatenate(indices), np.concatenate(sizes), opened)
        return Ledger(done, opened, witnesses, self.steps)

    def _opened_after(self, uses: list[UsedSamples]) -> dict[int, OpenShard]:
        """Return `opened` with these batches entered. It still has the shards that they finish."""
        opened = dict(self.opened)
        num_shards = len(self.done)
        # Skipped samples count as used, or their shards would never be done.
        skipped = np.array([index for use in uses for index in use.news.skipped], np.int64)
        indices = np.concatenate([skipped, *(use.indices for use in uses)])
        # Sort the indices by shard, and enter each shard's positions at once.
        sorted_by_shard = indices[np.argsort(indices % num_shards)]
        positions, shards = np.divmod(sorted_by_shard, num_shards)
        numbers, starts = np.unique(shards, return_index=True)
        for number, used in zip(numbers.tolist(), np.split(positions, starts[1:]), strict=True):
            opened[number] = opened.get(number, OpenShard()).after(used)
        # Enter the lengths of the shards whose ends were reached.
        for use in uses:
            for number, length in use.news.lengths:
                opened[number] = opened.get(number, OpenShard())._replace(length=length)
        return opened

    def _witnesses_with(
        self, indices: Ints, sizes: Ints, opened: Mapping[int, OpenShard]
    ) -> tuple[tuple[int, int], ...]:
        """Return the latest few used samples of each open shard, given some that are new."""
        # Keep the old witnesses of the shards that are still open.
        by_shard: dict[int, list[tuple[int, int]]] = {shard: [] for shard in opened}
        for index, size in self.witnesses:
            shard = index % len(self.done)
            if shard in by_shard:
                by_shard[shard].append((index, size))
        # Add each open shard's latest new samples. They stand last, so they push old ones out.
        shards = indices % len(self.done)
        for shard in by_shard.keys() & set(shards.tolist()):
            latest = np.flatnonzero(shards == shard)[-_WITNESSES:]
            by_shard[shard] += zip(indices[latest].tolist(), sizes[latest].tolist(), strict=True)
        return tuple(witness for kept in by_shard.values() for witness in kept[-_WITNESSES:])

    def as_data(self) -> dict[str, Any]:
        """Return the ledger as JSON data: a bit for each shard, and a few bytes for an open one."""
        done, opened, witnesses, steps, _ = self.without_pending()
        rows = [
            (number, shard.offset, f"{shard.beyond:x}", shard.length)
            for number, shard in opened.items()
        ]
        # Column by column, they compress better.
        text = json.dumps([list(zip(*rows, strict=True)), witnesses], separators=(",", ":"))
        packed = {"done": np.packbits(done).tobytes(), "open": text.encode()}
        data = {name: base64.b64encode(zlib.compress(b)).decode() for name, b in packed.items()}
        return {"shards": len(done), "steps": steps, **data}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Ledger":
        """Return the ledger that `as_data` stored. Its entry "open" also holds the witnesses."""
        bits, text = (zlib.decompress(base64.b64decode(data[name])) for name in ("done", "open"))
        done = np.unpackbits(np.frombuffer(bits, np.uint8), count=data["shards"]).astype(np.bool_)
        columns, witnesses = json.loads(text)
        rows = zip(*columns, strict=True)
        opened = {
            shard: OpenShard(at, int(beyond, 16), length) for shard, at, beyond, length in rows
        }
        return cls(done, opened, tuple(map(tuple, witnesses)), data["steps"])


class EarlierProgress(NamedTuple):
    """What an epoch had done before its ranks, workers or options last changed.

    Attributes:
        before: what was used until then.
        seeks: for open shards that have a state of their own: a position, and their state there.
    """

    before: Ledger
    seeks: Mapping[int, Any]
