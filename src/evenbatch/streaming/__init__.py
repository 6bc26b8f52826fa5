"""Streams of unknown length.

From the source to the training loop: `_source` reads, and `_reader` packs a buffer at a time in
each loader worker, into `_turns`. `_merging` takes the workers in turn, and `_steps` or `_windows`
makes steps that all ranks share. `_progress` runs those and keeps the position, which `_state`
stores. `_stream` is the public class, and `_workers` serves it through a DataLoader.
"""

from ._stream import Stream, progress_of
from ._workers import StreamedSource, stream_in

__all__ = ["Stream", "StreamedSource", "progress_of", "stream_in"]
