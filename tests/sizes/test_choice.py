"""Which number is the size: one rule for files and datasets, and advice that works."""

import collections
import dataclasses
import json
import logging
import os
import re
import sqlite3
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch_geometric.data import Data, InMemoryDataset

from evenbatch import DistributedBatchSampler, PlanError, read_sizes, sizes_of
from evenbatch.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CHATS = [[{"role": "user", "content": "a " * n}] for n in (3, 9, 5)]
TOKENS = [[7] * n for n in (3, 9, 5)]
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": lambda frame, path: frame.to_json(path, orient="records"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "a.npz": lambda frame, path: np.savez(path, **{name: frame[name].tolist() for name in frame}),
}


@pytest.fixture(params=[*WRITERS, "dataset"])
def table(request, tmp_path):
    """Makes a file or a dataset of some columns."""

    def make(**columns):
        if request.param == "dataset":
            return datasets.Dataset.from_dict(columns)
        if request.param in ("a.csv", "a.npz") and any(
            isinstance(c[0], list) for c in columns.values()
        ):
            pytest.skip("this format holds no lists")
        WRITERS[request.param](pd.DataFrame(columns), tmp_path / request.param)
        return tmp_path / request.param

    return make


def sizes(source, **options):
    found = (read_sizes if isinstance(source, Path) else sizes_of)(source, **options)
    return {n: s.tolist() for n, s in found.items()} if isinstance(found, dict) else found.tolist()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"stars": [1, 5, 4], "length": [3, 9, 5]}, [3, 9, 5]),
        ({"charge": [0, 1, 0], "natoms": [3, 9, 5]}, [3, 9, 5]),
        ({"speaker": [1, 2, 1], "duration": [0.03, 1.1, 2.005]}, [3, 110, 201]),
        ({"sample_rate": [8000] * 3, "duration": [1.0, 2.0, 3.0]}, [100, 200, 300]),
        ({"prompt": ["a"] * 3, "labels": [[1]] * 3, "input_ids": TOKENS}, [3, 9, 5]),
        ({"messages": CHATS, "input_ids": TOKENS}, [3, 9, 5]),
    ],
)
def test_known_names_come_first(table, columns, expected):
    assert sizes(table(**columns)) == expected


def test_a_guess_warns_until_it_is_stated(table):
    source = table(text=["a", "b", "c"], stars=[1, 5, 4])
    with pytest.warns(UserWarning, match=r"column 'stars', and not \['text'\]") as heard:
        assert sizes(source) == [1, 5, 4]
    (advised,) = re.findall(r"Pass column='(\w+)'", str(heard[0].message))
    assert sizes(source, column=advised) == [1, 5, 4]
    assert len(DistributedBatchSampler(source, column=advised, max_total=5)) == 2


def test_whole_durations_warn_of_their_unit(table):
    source = table(duration=[3, 9], speaker=[1, 2])
    with pytest.warns(UserWarning, match="taken as seconds"):
        assert sizes(source) == [300, 900]
    assert sizes(source, column="duration") == [3, 9]


def test_several_columns(table):
    source = table(source=[3, 9, 5], summary=[1, 2, 8])
    with pytest.raises(PlanError, match="several"):
        sizes(source)
    assert sizes(source, column=["source", "summary"]) == {
        "source": [3, 9, 5],
        "summary": [1, 2, 8],
    }
    caps = {"source": 20, "summary": 8}
    assert len(DistributedBatchSampler(source, column=["source", "summary"], max_total=caps)) == 2


def test_a_list_of_records_is_no_size(table):
    with pytest.raises(PlanError, match="turns of a chat"):
        sizes(table(messages=CHATS))


def test_a_chat_is_measured_through_its_transform():
    def tokenise(batch):
        return {"input_ids": [[1] * len(chat[0]["content"].split()) for chat in batch["messages"]]}

    dataset = datasets.Dataset.from_dict({"messages": CHATS}).with_transform(tokenise)
    with pytest.raises(PlanError, match="pass column='input_ids'"):
        DistributedBatchSampler(dataset, max_total=9)
    assert DistributedBatchSampler(
        dataset, column="input_ids", max_total=9
    ).plan.stats().heaviest == {"size": 9}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("speech_shape", "utt1 812,80\nutt2 95,80\n", [812, 95]),
        ("a.txt", "utt1 812,80\nutt2 95,80\n", [812, 95]),
        (
            "a.json",
            json.dumps({"u1": {"duration": 1.5, "spk": 3}, "u2": {"duration": 0.2, "spk": 4}}),
            [150, 20],
        ),
        (
            "a.json",
            json.dumps({"u1": {"wav": "a", "length": 1.5}, "u2": {"wav": "b", "length": 2.0}}),
            [150, 200],
        ),
        ("a.json", '{"input_ids": [500, 600, 700]}', [3]),
    ],
)
def test_speech_and_token_files(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert sizes(tmp_path / name) == expected


def test_the_choice_is_shown_and_an_index_keeps_its_warning(tmp_path, capsys, caplog):
    (path := tmp_path / "a.csv").write_text("text,stars\na,1\nb,5\n")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["index", str(path)]) == 0
        assert (
            main(["plan", str(path), "--max-total", "9", "--html", str(tmp_path / "a.html")]) == 0
        )
    printed = capsys.readouterr()
    assert (
        printed.out.count("a.csv, column 'stars' (as stored)") == printed.err.count("guessed") == 2
    )
    assert "a.csv, column &#x27;stars&#x27;" in (tmp_path / "a.html").read_text()
    caplog.set_level(logging.INFO, "evenbatch")
    list(DistributedBatchSampler(datasets.Dataset.from_dict({"input_ids": TOKENS}), max_total=9))
    assert "sizes from Dataset, column 'input_ids' (tokens)" in caplog.text


def test_the_command_takes_several_columns(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("a,b\n1,4\n2,4\n")
    flags = ["--column", "a", "--column", "b", "--max-total", "a=9", "--max-total", "b=4", "--json"]
    assert main(["plan", str(path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 2


def test_shards_that_are_read_differently_warn(tmp_path):
    (tmp_path / "a.csv").write_text("length\n3\n")
    (tmp_path / "b.csv").write_text("duration\n0.5\n")
    with pytest.warns(UserWarning, match="not read alike"):
        read_sizes(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Data(x=torch.zeros(n, 2)),
        lambda n: {"label": 1, "input_ids": [0] * n},
        torch.zeros,
    ],
)
def test_the_advised_measure_fits_the_samples(make):
    samples = [make(n) for n in (3, 9, 5)]
    with pytest.raises(PlanError) as refusal:
        DistributedBatchSampler(samples, max_total=9)
    (advised,) = re.findall(r"measure=(.*), \.\.\.\)", str(refusal.value))
    assert sizes_of(samples, eval(advised)).tolist() == [3, 9, 5]
    if advised != "len":
        for _ in range(2):  # also from the cache
            with pytest.raises(PlanError, match=f"each sample's fields.*{re.escape(advised)}"):
                sizes_of(samples, len, cache="named")


@pytest.mark.parametrize(
    ("samples", "expected"), [(["ab", "cd"], [2, 2]), ([{"a": 1}, {"a": 1, "b": 2}], [1, 2])]
)
def test_a_len_that_may_be_meant_is_taken(samples, expected):
    with pytest.warns(UserWarning, match="If that is right"):
        assert sizes_of(samples, len).tolist() == expected


def test_a_sparse_edge_index_counts_its_entries():
    dataset = InMemoryDataset()
    graphs = [Data(x=torch.zeros(n, 1), edge_index=torch.ones(n, n).to_sparse()) for n in (2, 3)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset.data, dataset.slices = dataset.collate(graphs)
        assert sizes(dataset) == {"nodes": [2, 3], "edges": [4, 9]}


@dataclasses.dataclass(slots=True)
class Row:
    text: str


def database(texts):
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE t (text)")
    connection.executemany("INSERT INTO t VALUES (?)", [(text,) for text in texts])
    return connection


HOLDERS = {
    "DataFrame": (lambda t: pd.DataFrame({"text": t}), lambda d, i: d["text"].iloc[i]),
    "Arrow": (lambda t: pa.table({"text": t}), lambda d, i: d["text"][i].as_py()),
    "deque": (collections.deque, lambda d, i: d[i]),
    "slots": (lambda t: [*map(Row, t)], lambda d, i: d[i].text),
    "database": (
        database,
        lambda d, i: d.execute("SELECT text FROM t WHERE rowid = ?", (i + 1,)).fetchone()[0],
    ),
}


class Holder:
    def __init__(self, kind, texts):
        self.kind, self.data = kind, HOLDERS[kind][0](texts)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return HOLDERS[self.kind][1](self.data, index)


@pytest.mark.parametrize("kind", HOLDERS)
def test_an_edited_row_is_measured_again(kind):
    texts = ["x" * (1 + i % 7) for i in range(100)]
    for edited in (None, None, 41):
        if edited:
            texts[edited] = "xx"
        assert sizes_of(Holder(kind, texts), len, workers=1).tolist() == [*map(len, texts)]


def test_a_warm_cache_is_only_read():
    samples, cache = ["a", "bb", "ccc"], Path(os.environ["EVENBATCH_CACHE"])
    sizes_of(samples, len, cache="named")
    for lock in cache.glob(".*.lock"):
        lock.unlink()
    cache.chmod(0o555)
    assert sizes_of(samples, len, cache="named").tolist() == [1, 2, 3]
    assert not list(cache.glob(".*.lock"))
    with pytest.warns(UserWarning, match="every run scans"):
        assert sizes_of(samples[:2], len, cache="named").tolist() == [1, 2]
