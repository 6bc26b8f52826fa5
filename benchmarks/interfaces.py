"""The main calls with their defaults, beside what a user would write instead, on one core."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.csv
import torch
from common import parser_for, print_machine, print_table
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch
from evenbatch import DistributedBatchSampler, Plan, Stream, WeightedLoader
from evenbatch.padding import pad_sequences

COUNT, MEAN_SIZE = 16, 100  # samples in a plain batch, and their mean size
CAP, SHARDS = COUNT * MEAN_SIZE, 16


class Case(NamedTuple):
    name: str
    ours: Callable[[], Any]
    instead: str
    plain: Callable[[], Any]


class Iterated(IterableDataset):
    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)


def exhaust(iterable: Any) -> None:
    for _ in iterable:
        pass


def of_sizes(sizes: np.ndarray, folder: Path) -> Iterator[Case]:
    texts = ["x" * size for size in sizes.tolist()]
    yield Case(
        "`sizes_of`, texts",
        lambda: evenbatch.sizes_of(texts, len),
        "a list comprehension",
        lambda: [len(text) for text in texts],
    )
    table = folder / "a.csv"
    table.write_text(
        "id,path,length\n" + "".join(f"{n},a/{n}.wav,{s}\n" for n, s in enumerate(sizes))
    )
    yield Case(
        "`read_sizes`, CSV",
        lambda: evenbatch.read_sizes(table),
        "pyarrow",
        lambda: pyarrow.csv.read_csv(table),
    )


def of_plans(sizes: np.ndarray, _: Path) -> Iterator[Case]:
    indices = range(len(sizes))

    def random() -> BatchSampler:
        return BatchSampler(RandomSampler(indices), COUNT, drop_last=False)

    def ours() -> DistributedBatchSampler:
        return DistributedBatchSampler(sizes, max_total=CAP)

    def loader(sampler: Any, kind: type = DataLoader) -> Any:
        return kind(indices, batch_sampler=sampler, collate_fn=list)

    def with_states(sampler: Any) -> None:
        stateful = loader(sampler, StatefulDataLoader)
        for _ in stateful:
            stateful.state_dict()

    def predictions() -> None:
        collected = evenbatch.Predictions()
        for batch, info in WeightedLoader(loader(ours()), spot_check=False):
            collected.add(info, torch.zeros(len(batch), 4), by="samples")
        collected.gather()

    def by_index() -> None:
        collected = {}
        for batch in loader(random()):
            collected.update(
                zip(batch, (row.clone() for row in torch.zeros(len(batch), 4)), strict=True)
            )

    stock = "torch's sampler"
    groups = np.arange(len(sizes)) % max(len(sizes) // 20, 1)
    yield Case("The sampler, an epoch", lambda: exhaust(ours()), stock, lambda: exhaust(random()))
    yield Case(
        "A plan with a group for every 20 samples",
        lambda: exhaust(Plan(sizes, max_total=CAP, groups=groups).batches()),
        stock,
        lambda: exhaust(random()),
    )
    yield Case(
        "`WeightedLoader`",
        lambda: exhaust(WeightedLoader(loader(ours()), spot_check=False)),
        "a DataLoader",
        lambda: exhaust(loader(random())),
    )
    yield Case(
        "`StatefulDataLoader`, a state after each batch",
        lambda: with_states(ours()),
        stock,
        lambda: with_states(random()),
    )
    yield Case("`Predictions`", predictions, "a dict of rows", by_index)


def of_streams(sizes: np.ndarray, _: Path) -> Iterator[Case]:
    texts = ["x" * size for size in sizes.tolist()]
    rows = [torch.ones(size, dtype=torch.int64) for size in sizes[:COUNT].tolist()]
    batch = {"input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)}

    def weighted(source: Any, **options: Any) -> None:
        stream = Stream(source, measure=len, max_total=CAP, **options)
        exhaust(WeightedLoader(DataLoader(stream, batch_size=None, collate_fn=list)))

    def plain() -> None:
        exhaust(DataLoader(Iterated(texts), COUNT, collate_fn=list))

    def run(samples: list[str]) -> dict[str, torch.Tensor]:
        return {"score": torch.zeros(len(samples)), "tags": torch.zeros(sum(map(len, samples)), 3)}

    def split_by_hand() -> list[Any]:
        results = []
        for start in range(0, len(texts), COUNT):
            outputs = run(samples := texts[start : start + COUNT])
            parts = zip(outputs["score"], outputs["tags"].split([*map(len, samples)]), strict=True)
            results += [{"score": score, "tags": tags} for score, tags in parts]
        return results

    def for_each_batch(work: Callable[[], Any]) -> Callable[[], None]:
        return lambda: exhaust(work() for _ in range(len(sizes) // COUNT))

    instead = f"a DataLoader of {COUNT}"
    yield Case(
        "`Stream`", lambda: exhaust(Stream(texts, measure=len, max_total=CAP)), instead, plain
    )
    yield Case(
        "`WeightedLoader`, a stream of shards",
        lambda: weighted(lambda n: texts[n::SHARDS], shards=range(SHARDS)),
        instead,
        plain,
    )
    yield Case(
        "`predict`, a dict of tensors",
        lambda: [*evenbatch.predict(run, texts, measure=len, max_total=CAP)],
        "a loop that splits them",
        split_by_hand,
    )
    yield Case(
        "`pad_sequences`",
        for_each_batch(lambda: pad_sequences(batch, (20, 256))),
        "`F.pad`",
        for_each_batch(lambda: torch.nn.functional.pad(batch["input_ids"], (0, 56, 0, 4))),
    )


def timed(case: Case, repeats: int) -> tuple[float, float]:
    """The shortest seconds of ours and of the plain way, which take turns."""
    seconds = np.empty((repeats, 2))
    for row in seconds:
        for column, work in enumerate((case.ours, case.plain)):
            start = time.process_time()
            work()
            row[column] = time.process_time() - start
    return tuple(seconds.min(axis=0))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--samples", type=int, nargs="*", default=[1000, 200_000])
    parser.add_argument("--only", default="", help="a part of the calls' names")
    flags = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    pyarrow.set_cpu_count(1)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print_machine()
    rows: dict[str, list[str]] = {}
    for samples in flags.samples:
        sizes = np.random.default_rng(samples).integers(1, 2 * MEAN_SIZE, samples)
        with tempfile.TemporaryDirectory() as folder:
            for cases in (of_sizes, of_plans, of_streams):
                for case in cases(sizes, Path(folder)):
                    if flags.only in case.name:
                        ours, plain = timed(case, repeats=3)
                        figures = f"{ours / samples * 1e6:.2f}", f"{ours / plain:.1f}"
                        rows.setdefault(case.name, [case.instead]).extend(figures)
    header = [name for count in flags.samples for name in (f"{count:,} samples: µs each", "times")]
    print_table(
        "Time for each sample", ["through", "beside", *header], [[n, *r] for n, r in rows.items()]
    )


if __name__ == "__main__":
    main()
