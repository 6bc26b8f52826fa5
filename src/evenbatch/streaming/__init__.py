"""Streams of unknown length. A batch goes through five files, from the source to the state:

1. `_reading` reads samples, and measures them.
2. `_packing` packs a buffer of them at a time, in each loader worker.
3. `_steps` takes the workers in turn, and makes steps of their batches.
4. `_progress` serves those, and keeps the position after each batch.
5. `_position` stores that.

`_stream` is the public class, `_recipe` holds its arguments, and `_loader` serves it to a
`WeightedLoader`. The other files each add one feature:

- `_libraries` knows how other libraries' sources split, shuffle and count epochs.
- `_shards` is the source that the stream deals out itself. `_shard_reading` deals and reads those
  shards, and `_shard_ledger` notes which of their samples are used.
- `_plain_workers` checks that the workers of a plain DataLoader read the same samples.
- `_steps_together` and `_counted_steps` make steps where ranks must agree, and under a fixed count.
  They talk through `_exchange`.
- `_advice` tells the user of fillers and waiting.

These words are used throughout:

- A *part* is what one reading of the source gives. With `sharded=True` each rank has its own.
  Otherwise all ranks read the one part, and share out its batches.
- A *turn* is one batch for each rank. A *step* is the turns of one optimiser step.
- A *window* is the steps that ranks agree on at once.
- A *filler* is a batch of loss weight 0, for a rank that has no real one. It is made of a *spare*.
- A *pass* is one iteration over the stream. A *look* is a pass that is left in its first step.
"""

from ._loader import StreamedSource, stream_in
from ._packing import NO_SAMPLES, BufferedSamples
from ._reading import BufferMeasurer
from ._recipe import Recipe
from ._stream import Stream, progress_of

__all__ = [
    "NO_SAMPLES",
    "BufferMeasurer",
    "BufferedSamples",
    "Recipe",
    "Stream",
    "StreamedSource",
    "progress_of",
    "stream_in",
]
