"""Columns of CSV, JSON, Arrow and NumPy files; manifests; FASTA."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenbatch import PlanError, read_sizes

CSV = "id,name,natoms,energy\n0,a,3,-1.5\n1,b,1200,-2.25\n2,c,7,0.5\n"


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(tmp_path, name, content, **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sizes(path, **options).tolist()


GOOD = [
    ("a.csv", CSV),
    ("A.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n,,,\r\n"),
    ("a.csv", CSV.replace(",", ";").replace(".", ",")),
    ("a.csv", "sep=;\n" + CSV.replace(",", ";")),
    ("a.csv", "Export of 2024, run 3\n\n" + CSV),
    ("a.csv", "Sizes,,,\n" + CSV + "Total,,1210,\n"),
    ("a.csv", CSV.replace("energy\n", "energy\n-,-,[atoms],[eV]\n")),
    ("a.csv", CSV.replace(",a,", ',"a, ""b""\nc",').replace(",3,", ", 3.0 ,")),
    ("a.csv", ",natoms\n0,3\n1,1 200\n2,7\n"),
    ("a.csv.gz", gzip.compress(CSV.encode())),
    ("a.tsv", CSV.replace(",", "\t").encode("utf-16")),
    ("a.csv", "Sizes of the training set\nnatoms\n3\n1200\n7\n\n"),
    ("a.txt", "3\n1200\n7"),
    ("a.txt", "# natoms\n3.000000e+00\n1.200000e+03\n7.000000e+00\n"),
    ("a.txt", "3, 1200, 7\n"),
    ("a.txt", "3 1200 7\n"),
    ("a.txt", "name   size\nab        3\nc      1200\nd         7\n"),
    ("a.json", "[3,\n1200,\n7]"),
    ("a.json", '{"lengths": [3, 1200, 7]}'),
    ("a.json", '{"size": [3, 1200, 7], "count": [1, 1, 1]}'),
    ("a.json", json.dumps([{"id": 5, "n": n} for n in (3, 1200, 7)], indent=1)),
    ("a.jsonl", jsonl(*({"ids": [0] * n, "mask": [1] * n, "label": 1} for n in (3, 1200, 7)))),
    ("a.jsonl", jsonl([0] * 3, [0] * 1200, [0] * 7)),
    ("nemo.json", jsonl(*({"audio_filepath": "a", "duration": s} for s in (0.021, 12, 0.07)))),
    (
        "cuts.jsonl",
        jsonl(
            {"duration": 0.03, "supervisions": []},
            {"tracks": [{"cut": {"duration": 3}}, {"cut": {"duration": 9.5}, "offset": 2.5}]},
            {"duration": 0.061, "supervisions": []},
        ),
    ),
    ("a.FASTA", ">a\r\nMKV\r\n\r\n>b x\r\n" + ("A" * 60 + "\r\n") * 20 + ">c\r\nacgt nnn"),
]


@pytest.mark.parametrize(("name", "content"), GOOD, ids=range(len(GOOD)))
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == [3, 1200, 7]


BAD = [
    ("a.csv", CSV.replace(",3,", ",n/a,"), "line 2: expected a whole number"),
    ("a.csv", CSV.replace(",7,", ",7.5,"), "line 4: expected a whole number"),
    ("a.csv", CSV[:-5], "line 4: the last row is cut off"),
    ("a.csv", "name,size\nab,oops\nc,4\nd,5\n", "line 2"),
    ("a.csv", "size\n#VALUE!\n4\n5\n", "line 2"),
    ("a.csv", "size\nabout 3\n4\n5\n", "line 2"),
    ("a.csv", "size\n3\n\n5\n", "line 3: no size"),
    ("a.csv", "name;size\na;4\nb;1.000\n", "line 3: '1.000' could be thousands"),
    ("a.csv", "atoms,edges\n1,2\n3,4\n", r"several: \['atoms', 'edges'\].*--column"),
    ("a.csv", "id,energy\n1,2.5\n2,4.5\n", "no column of sizes"),
    ("a.tsv", "id\n1\n2\n3\n", r"no column of sizes among \['id'\]"),
    ("a.jsonl", jsonl({"label": 1}, {"label": 2}), "no column of sizes"),
    ("a.txt", "3\n-4\n", "line 2"),
    ("a.txt", "", "is empty"),
    ("a.jsonl", '{"n": 1}\n{"n": 2}\n{"n"', "line 3: cut off"),
    ("a.jsonl", jsonl({"n": None}, {"n": 1}, {"n": 2}), "line 1: expected"),
    ("a.jsonl", jsonl({"n": 1}, {"m": 2}), "line 2: expected"),
    ("a.json", jsonl({"audio_filepath": "a", "duration": 1}, {"audio_filepath": "b"}), "line 2"),
    ("a.json", '{"size": [1], "count": [99999999999]}', "limit"),
    ("a.fasta", "MKV\n>a\nMKV\n", "line 1: expected a '>' header"),
    ("a.fasta", ">a\nMKV\n>b\n", "line 3: the last header has no sequence"),
    ("a.npy", "3\n4\n", "cannot be read as npy"),
    ("a.parquet", "PAR1 and no more", "cannot be read as parquet"),
    ("a.db", "hello", "is not ase-db or graphnet-sqlite"),
    ("a.pdb", "ATOM", "none of the known suffixes"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(PlanError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_seconds_are_rounded_up_but_not_their_binary_error(tmp_path):
    records = ({"audio_filepath": "a", "duration": s} for s in (1.1, 1.101, 2.259999990463257))
    assert read(tmp_path, "a.json", jsonl(*records)) == [110, 111, 226]


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


def write_file(table, path):
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.parquet", pq.write_table), ("a.arrow", write_stream), ("a.feather", write_file)],
)
def test_arrow_tables(tmp_path, name, write):
    path = tmp_path / name
    write(pa.table({"id": [7, 8], "tokens": [[1, 2], [3]], "text": ["a", "b"]}), path)
    assert read_sizes(path).tolist() == [2, 1]
    write(pa.table({"a": [1, 2], "b": [3, 4], "c": [1, None]}), path)
    assert read_sizes(path, column="b").tolist() == [3, 4]
    for options, message in [
        ({}, "several"),
        ({"column": "c"}, "record 1"),
        ({"column": "d"}, "'a'"),
    ]:
        with pytest.raises(PlanError, match=message):
            read_sizes(path, **options)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(PlanError, match=name):
        read_sizes(path, column="b")


def test_numpy_files(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[300], [4]], np.uint16))
    assert (read_sizes(tmp_path / "a.npy") ** 2).tolist() == [90_000, 16]
    np.savez(tmp_path / "a.npz", lengths=[3, 4], energy=[0.5, 1.5], other=np.array([{}, {}]))
    assert read_sizes(tmp_path / "a.npz").tolist() == [3, 4]
    np.savez(tmp_path / "metadata.npz", natoms=[1, 2], neighbors=[5, 6])
    assert read_sizes(tmp_path / "metadata.npz").tolist() == [1, 2]
    assert read_sizes(tmp_path / "metadata.npz", column="neighbors").tolist() == [5, 6]
