"""Generated files with awkward text and folders, read by us and by their own libraries."""

import glob
import json
import os
import random
import sqlite3
import warnings

import ase.db
import ase.io
import datasets
import h5py
import launch
import lmdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenbatch import DistributedBatchSampler, PlanError, read_sizes
from evenbatch.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PIECES = [
    "a",
    "word",
    "# Title",
    "total",
    "Total:",
    "a|1|b",
    "1;2",
    ",",
    '"',
    "\n",
    "\t",
    " ",
    "é",
    "3",
    "sep=",
    "-",
    "\u2028",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
ROWS = st.lists(st.tuples(TEXT, st.integers(1, 5000), TEXT), min_size=1, max_size=12)
ORDERS = st.sampled_from([["text", "length"], ["length", "text"], ["text", "length", "more"]])


def frame_of(rows, order):
    # Only a last row can be a total, which pandas would not know of.
    return pd.DataFrame([*rows, ("end", 7, "")], columns=["text", "length", "more"])[order]


@settings(max_examples=400)
@given(ROWS, ORDERS, st.sampled_from([",", ";", "\t"]), st.booleans())
def test_tables_as_pandas_reads_them(tmp_path_factory, rows, order, separator, index):
    path = tmp_path_factory.getbasetemp() / ("a.tsv" if separator == "\t" else "a.csv")
    frame_of(rows, order).to_csv(path, sep=separator, index=index)
    try:
        found = read_sizes(path).tolist()
    except PlanError as error:  # text that looks like rows of the table itself
        assert separator == "\t" and "a quote opens here" in str(error)
    else:
        assert found == pd.read_csv(path, sep=separator)["length"].tolist()


@settings(max_examples=100)
@given(ROWS, ORDERS, st.sampled_from(["a.json", "a.jsonl", "a.parquet"]))
def test_records_as_pandas_reads_them(tmp_path_factory, rows, order, name):
    path, frame = tmp_path_factory.getbasetemp() / name, frame_of(rows, order)
    if name == "a.parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", lines=name == "a.jsonl", force_ascii=False)
    assert read_sizes(path).tolist() == frame["length"].tolist()


@pytest.mark.parametrize("name", [None, "length"])
@pytest.mark.parametrize("index", [False, True])
def test_a_series(tmp_path, index, name):
    pd.Series([3, 0, 7, 1], name=name).to_csv(path := tmp_path / "a.csv", index=index)
    if name or index:
        assert read_sizes(path).tolist() == [3, 0, 7, 1]
        return
    with pytest.warns(UserWarning, match="Pass column='0'"):
        assert read_sizes(path).tolist() == [3, 0, 7, 1]
    assert read_sizes(path, column="0").tolist() == [3, 0, 7, 1]


def test_a_stray_quote_in_an_unquoted_table_is_named(tmp_path):
    texts = ["a", '"b', "c", 'd"', "e", "f"]
    (path := tmp_path / "a.tsv").write_text("text\tlength\n" + "".join(f"{t}\t5\n" for t in texts))
    with pytest.raises(PlanError, match="line 3: a quote opens here and closes in line 5"):
        read_sizes(path)
    pd.DataFrame({"text": texts, "length": 5}).to_csv(path, sep="\t", index=False)
    assert len(read_sizes(path)) == 6


def shards(folder, *names):
    for number, name in enumerate(names, 1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"length": [number]}), folder / name)
        else:
            (folder / name).write_text(json.dumps({"input_ids": [9] * number}) + "\n")
    return folder


def as_datasets_reads(folder):
    rows = datasets.load_dataset(str(folder), cache_dir=str(folder.parent / "cache"))["train"]
    return [row.get("length") or len(row["input_ids"]) for row in rows]


@pytest.mark.parametrize(
    "names",
    [
        ["a.parquet", "z.parquet", "sub/b.parquet", "sub-x.parquet", ".hidden/c.parquet"],
        ["year=2/a.parquet", "year=1/b.parquet", "year=1/deep/a.parquet"],
        ["a.json", "b.jsonl", "c.json"],
        ["a.json", "b.json"],
    ],
)
def test_folders_as_pyarrow_and_datasets_read_them(tmp_path, names):
    folder = shards(tmp_path / "set", *names)
    assert read_sizes(folder).tolist() == as_datasets_reads(folder)
    if names[0].endswith(".parquet"):
        assert read_sizes(folder).tolist() == pq.read_table(folder)["length"].to_pylist()


@pytest.mark.parametrize("kept", ["a.parquet", "k=1/a.parquet"])
def test_a_folder_that_only_one_library_skips_warns(tmp_path, kept):
    folder = shards(tmp_path / "set", kept, "_temporary/b.parquet")
    assert as_datasets_reads(folder) == [2, 1]
    with pytest.warns(UserWarning, match="1 files .* are not read"):
        assert read_sizes(folder).tolist() == pq.read_table(folder)["length"].to_pylist() == [1]
    assert read_sizes([folder / kept]).tolist() == [1]


def test_numbered_shards_warn_until_their_order_is_stated(tmp_path):
    folder = shards(tmp_path / "set", "part.2.parquet", "part.10.parquet")
    with pytest.warns(UserWarning, match="part.10.parquet comes before part.2.parquet"):
        assert read_sizes(folder).tolist() == as_datasets_reads(folder) == [2, 1]
    assert read_sizes(folder, order="given").tolist() == [2, 1]
    assert read_sizes(folder, order="natural").tolist() == [1, 2]


def test_notes_beside_shards_are_no_shard(tmp_path):
    folder = shards(tmp_path / "set", "a.jsonl")
    (folder / "stats.json").write_text('{"rows": 1}')
    assert read_sizes(folder).tolist() == [1]


def test_splits_are_named(tmp_path):
    splits = {
        name: datasets.Dataset.from_dict({"length": [n]})
        for n, name in enumerate(["train", "extra"], 1)
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    with pytest.warns(UserWarning, match=r"splits \['extra', 'train'\]"):
        read_sizes(tmp_path / "saved")
    assert read_sizes(tmp_path / "saved" / "train").tolist() == [1]
    folder = shards(tmp_path / "hub", "data/train-0.parquet", "data/test-0.parquet")
    with pytest.warns(UserWarning, match=r"splits \['train', 'test'\]"):
        read_sizes(folder)
    assert read_sizes(folder / "data" / "train-*").tolist() == [1]


def test_a_second_save_with_fewer_shards(tmp_path):
    for count in (4, 2):
        datasets.Dataset.from_dict({"length": range(1, 4 * count)}).save_to_disk(
            tmp_path, num_shards=count
        )
    assert read_sizes(tmp_path).tolist() == list(datasets.load_from_disk(tmp_path)["length"])


def write_atoms(path, *counts):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with ase.db.connect(path) as database:
        for count in counts:
            database.write(ase.Atoms("H" * count))


def as_fairchem_reads(sources):
    """It sorts the strings of a list as they were written, and each folder's files."""
    files = [f for s in sorted(sources) for f in (sorted(glob.glob(f"{s}/*.*db")) or [s])]
    return [row.natoms for file in files for row in ase.db.connect(file).select()]


def test_lists_in_fairchems_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in [
        ("water.db", 3),
        ("bulk.db", 8),
        ("r-300/a.aselmdb", 1),
        ("r-300-sub/a.aselmdb", 2),
    ]:
        write_atoms(name, count)
    folders, files = ["r-300/", "r-300-sub/"], ["water.db", "bulk.db"]
    assert read_sizes(folders).tolist() == [2, 1]
    assert as_fairchem_reads(folders) == [2, 1]
    with pytest.warns(UserWarning, match="fairchem would sort them"):
        assert read_sizes(files).tolist() == [3, 8]
    assert read_sizes(files, order="fairchem").tolist() == as_fairchem_reads(files)
    assert main(["index", *files, "--fairchem", "metadata.npz"]) == 0
    assert np.load("metadata.npz")["natoms"].tolist() == as_fairchem_reads(files)


def test_the_refusal_of_an_old_state_names_the_options_for_its_sizes(tmp_path):
    state = json.loads((launch.ROOT / "tests/golden/state_v1.json").read_text())
    pd.DataFrame({"n": range(1, 30), "duration": 0.25}).to_csv(
        path := tmp_path / "a.csv", index=False
    )
    options = {"max_total": 40, "num_replicas": 2, "rank": 0, "remainder": "fill"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fillers")
        with pytest.raises(PlanError, match=r"column=.*order='given'"):
            DistributedBatchSampler(path, **options).load_state_dict(state)
    DistributedBatchSampler(path, column="n", **options).load_state_dict(state)


@pytest.mark.parametrize("measure", [{}, {"measure": "edges", "cutoff": 1.0}])
def test_a_blank_line_where_ase_stops(tmp_path, measure):
    frame = "1\n\nH 0.0 0.0 0.0\n"
    (path := tmp_path / "a.xyz").write_text(
        2 * frame + "\n" + "2\n\nH 0.0 0.0 0.0\nH 0.5 0.0 0.0\n"
    )
    assert len(ase.io.read(path, ":")) == 2
    with pytest.warns(UserWarning, match="3 frames, but ASE stops at the blank line 7, after 2"):
        assert len(read_sizes(path, **measure)) == 3


def test_qm9_as_published(tmp_path):
    atoms = "C\t0.0\t0.0\t2.1997*^-6\t-0.5\nH\t1.0\t0.0\t0.0\t0.1\n"
    for number in (1, 2):
        text = f"2\ngdb {number}\t157.7\t\n{atoms}1341.3\t1341.3\nC\tC\t\nInChI=1S/CH\n"
        (tmp_path / f"dsgdb9nsd_00000{number}.xyz").write_text(text)
    assert read_sizes(tmp_path).tolist() == [2, 2]
    assert read_sizes(tmp_path, "edges", 1.5).tolist() == [2, 2]


def test_chains_of_a_complex(tmp_path):
    (path := tmp_path / "a.fasta").write_text(">dimer\nMKV:MK\n>one\nA\n")
    assert read_sizes(path).tolist() == [5, 1]


def test_an_hdf5_file_that_its_dataset_has_open(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["config_batch_0/config_0/atomic_numbers"] = [1, 1, 8]
    with h5py.File(path, "r"):
        assert read_sizes(path).tolist() == [3]


def test_lmdb_without_its_last_free_pages(tmp_path):
    path, pick, expected = tmp_path / "a.aselmdb", random.Random(0), []
    for _ in range(400):
        with ase.db.connect(path) as database:
            count, kept = pick.choice([2, 30, 600]), pick.randrange(4)
            atoms = ase.Atoms("H" * count, np.random.RandomState(0).rand(count, 3))
            database.delete([database.write(atoms) for _ in range(4)][kept:])
            expected += [count] * kept
        database.close()
        with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as environment:
            needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        if expected and needed > path.stat().st_size:
            break
    else:
        pytest.fail("LMDB wrote every page")
    assert read_sizes(path).tolist() == expected
    os.truncate(path, 4 * 4096)
    with pytest.raises(PlanError, match="cut off"):
        read_sizes(path)


def test_an_idle_database_with_a_log(tmp_path):
    write_atoms(str(tmp_path / "a.db"), 2, 3)
    writer = sqlite3.connect(tmp_path / "a.db")
    writer.executescript("PRAGMA journal_mode=WAL; UPDATE systems SET natoms = 4 WHERE id = 2;")
    (copy := tmp_path / "copy").mkdir()
    for name in ("a.db", "a.db-wal"):
        (copy / name).write_bytes((tmp_path / name).read_bytes())
    writer.close()
    assert read_sizes(copy / "a.db", index=True).tolist() == [2, 4]
