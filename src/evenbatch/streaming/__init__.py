"""Streams of unknown length. From the source to the training loop:

1. `_source` reads, with what `_libraries` knows of datasets, WebDataset and lhotse. `_shards` is
   the source that the stream deals out itself, and `_ledger` notes which of its samples are used.
2. `_reader` packs a buffer at a time in each loader worker, into `_turns`.
3. `_merging` takes the workers in turn.
4. Steps are made by `_steps` where ranks need not talk, by `_windows` where they must, and by
   `_counted` under a fixed count. They talk through `_exchange`, and `_comparing` checks them.
5. `_progress` runs a pass and keeps the position, which `_state` stores. `_advice` watches it.

`_stream` is the public class. `_workers` serves it to a `WeightedLoader`, through `_loading`.

`_predict` packs buffers in the same way for inference. `_running` runs their batches, under a
`_falling_cap`.
"""

from ._predict import predict
from ._stream import Stream, progress_of
from ._workers import StreamedSource, stream_in

__all__ = ["Stream", "StreamedSource", "predict", "progress_of", "stream_in"]
