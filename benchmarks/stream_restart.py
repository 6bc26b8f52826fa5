"""A restart in mid-epoch on Parquet shards, beside torchdata's StatefulDataLoader."""

import functools
import itertools
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from common import parser_for, print_machine, print_table, sizes_named
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from evenbatch import Stream, WeightedLoader

SHARDS, ROWS, ROW_GROUP = 64, 5000, 500
CAP, BATCH, WORKERS = 512, 16, 2  # both hold about as many samples
STOP = 0.6  # of the epoch
decoded = multiprocessing.Value("q", 0)


class Shard:
    """A Parquet file's rows."""

    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        file = pyarrow.parquet.ParquetFile(self.path)
        for group in range(self.position // ROW_GROUP, file.num_row_groups):
            rows = file.read_row_group(group, use_threads=False).to_pylist()
            with decoded.get_lock():
                decoded.value += len(rows)
            for row in rows[self.position % ROW_GROUP :]:
                self.position += 1
                yield row


class SeekingShard(Shard):
    """One that can go on from a row group."""

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


class Files(IterableDataset[Any]):
    """What torchdata needs: each worker reads its own files, one after another."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths, self.done, self.shard = paths, 0, SeekingShard(paths[0])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker: Any = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers][self.done :]:
            self.shard.path = path
            yield from self.shard
            self.done, self.shard.position = self.done + 1, 0


class SeekingFiles(Files):
    def state_dict(self) -> dict[str, int]:
        return {"done": self.done, **self.shard.state_dict()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]
        self.shard.load_state_dict(state)


def by_torchdata(paths: list[Path], seeks: bool, workers: int) -> Any:
    files = (SeekingFiles if seeks else Files)(paths)
    return StatefulDataLoader(files, BATCH, collate_fn=len, num_workers=workers)


def by_evenbatch(paths: list[Path], seeks: bool, workers: int) -> Any:
    kind = SeekingShard if seeks else Shard
    stream = Stream(kind, shards=paths, measure=lambda row: len(row["atoms"]), max_total=CAP)
    return WeightedLoader(DataLoader(stream, None, collate_fn=len, num_workers=workers))


def counts_in(loader: Any) -> Iterator[int]:
    return (item[0] if isinstance(item, tuple) else item for item in loader)


def restarts(make: Callable[[int], Any]) -> Iterator[str]:
    """Stop once, and go on with as many workers and with one more."""
    first = make(WORKERS)
    served = next(n for n in itertools.accumulate(counts_in(first)) if n >= STOP * SHARDS * ROWS)
    state = first.state_dict()
    del first
    for workers in (WORKERS, WORKERS + 1):
        decoded.value, start = 0, time.perf_counter()
        try:
            (second := make(workers)).load_state_dict(state)
            rest = next(counts := counts_in(second))
        except AssertionError:
            yield "refused"
            continue
        seconds = time.perf_counter() - start
        rest += sum(counts)
        assert served + rest == SHARDS * ROWS
        yield f"{seconds:.2f} s, {decoded.value - rest:,}"


def main() -> None:
    atoms = sizes_named("mptrj", parser_for(__doc__).parse_args().data)
    warnings.simplefilter("ignore")
    print_machine()
    sizes = np.random.RandomState(0).choice(atoms, (SHARDS, ROWS))
    list(Stream(sizes[:8].ravel().tolist(), measure=int, max_total=CAP))  # to load compiled code
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.parquet") for number in range(SHARDS)]
        for path, own in zip(paths, sizes, strict=True):
            table = pyarrow.table({"atoms": [np.arange(count) for count in own]})
            pyarrow.parquet.write_table(table, path, ROW_GROUP)
        rows = [
            [
                f"{name}, {'with' if seeks else 'no'} state",
                *restarts(functools.partial(make, paths, seeks)),
            ]
            for seeks in (False, True)
            for name, make in (("torchdata", by_torchdata), ("evenbatch", by_evenbatch))
        ]
    header = ["", f"{WORKERS} workers again", f"{WORKERS + 1} workers"]
    print_table("Time to the first batch, and samples read again", header, rows)


if __name__ == "__main__":
    main()
