"""Compare what the workers of a plain DataLoader read.

Where each worker reads the whole source and keeps a share, all must read the same. A
`WeightedLoader` compares them in the main process. Behind a plain DataLoader none of our code runs
there, so the workers compare among themselves, through a temporary file. None waits for another.
"""

import hashlib
import importlib
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterator

from ._packing import EndOfWorker, FirstSamples, PackedBatch


def compared_among_workers(
    items: Iterator[PackedBatch | EndOfWorker], workers: int, name_of_pass: str
) -> Iterator[PackedBatch | EndOfWorker]:
    """Yield a worker's items, or raise `PlanError` if an earlier worker has read other samples.

    Only the first item is checked. Its `Turns` have checksums of the source's first samples.
    `name_of_pass` names the file, so it must be the same in all workers of one pass, and differ
    between passes.
    """
    # A process and its children share this secret, so no other program has the same file.
    secret = bytes(multiprocessing.current_process().authkey)
    name = hashlib.sha256(secret + name_of_pass.encode()).hexdigest()[:32]
    path = os.path.join(tempfile.gettempdir(), f"evenbatch-{name}")
    # The store removes its file once all workers have let go of it.
    store = importlib.import_module("torch.distributed").FileStore(path, workers)
    first_item = next(items)
    if not isinstance(first_item, EndOfWorker):
        _, turns, _ = first_item
        first_samples = turns.witness
        if first_samples:
            # `compare_set` keeps the value of the first worker to call it, and returns that to all.
            earliest = store.compare_set("first samples", "", json.dumps(first_samples))
            first_samples.check_same(FirstSamples(*json.loads(earliest)))
    del store
    yield first_item
    yield from items
