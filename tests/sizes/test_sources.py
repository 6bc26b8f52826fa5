"""Folders, globs, lists, users' formats, and real files."""

import json

import numpy as np
import pytest

from evenbatch import PlanError, read_sizes, register_format
from evenbatch.sizes import _registry


def frames(path, *sizes):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{n}\n\n" + "H 0.0 0.0 0.0\n" * n for n in sizes))
    return path


def test_folders_and_globs_are_sorted_and_lists_are_not(tmp_path):
    paths = [frames(tmp_path / "set [1]" / f"{n}.xyz", n) for n in (2, 10, 1)]
    folder = paths[0].parent
    (folder / "README.txt").write_text("Made in 2024")
    np.savez(folder / "metadata.npz", natoms=[9])
    for source in (folder, tmp_path, str(tmp_path / "*" / "*"), str(tmp_path / "**" / "*.xyz")):
        assert read_sizes(source).tolist() == [1, 10, 2]
    assert read_sizes([*paths, paths[0]]).tolist() == [2, 10, 1, 2]
    np.save(folder / "more.npy", [5])
    with pytest.raises(PlanError, match=r"several formats, \['npy', 'xyz'\]"):
        read_sizes(folder)
    assert read_sizes(folder, format="npy").tolist() == [5]


def test_lists_of_fairchem_metadata_are_sorted_as_fairchem_does(tmp_path):
    for name, sizes in [("b", [2]), ("a", [1])]:
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "metadata.npz", natoms=sizes)
    assert read_sizes([tmp_path / "b", tmp_path / "a"]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": "edges"}, "needs a cutoff"),
        ({"measure": "edges", "cutoff": -1}, "positive distance"),
        ({"cutoff": 5}, "only with measure='edges'"),
        ({"measure": "pulses"}, r"Choose from \['atoms', 'edges', 'neighbors'\]"),
        ({"column": "a"}, "column does not apply"),
        ({"format": "pdb"}, "format='pdb' is unknown"),
        ({"workers": 0}, "workers must be at least 1"),
    ],
)
def test_options_that_do_not_fit(tmp_path, options, message):
    with pytest.raises(PlanError, match=message):
        read_sizes(frames(tmp_path / "a.xyz", 1), **options)


def test_nothing_to_read(tmp_path):
    for source, message in [(tmp_path, "no file of a known"), (tmp_path / "*.xyz", "matches no")]:
        with pytest.raises(PlanError, match=message):
            read_sizes(source)
    with pytest.warns(UserWarning, match="Every size"):
        read_sizes(frames(tmp_path / "a.xyz", 0, 0))


def test_a_users_format_goes_first_where_it_claims_the_content(tmp_path, monkeypatch):
    monkeypatch.setattr(_registry, "_FORMATS", list(_registry._FORMATS))
    register_format(
        "words",
        lambda path: [len(line.split()) for line in path.read_text().splitlines()],
        suffixes=".txt",
        claims=lambda path: path.read_text()[0].isalpha(),
    )
    (tmp_path / "a.TXT").write_text("one two\nthree\n")
    (tmp_path / "b.txt").write_text("7\n")
    assert read_sizes([tmp_path / "a.TXT", tmp_path / "b.txt"]).tolist() == [2, 1, 7]


def test_real_files(real_data):
    for name, facts in json.loads((real_data / "files" / "expected.json").read_text()).items():
        sizes = read_sizes(real_data / "files" / name)
        assert len(sizes) == facts["count"]
        if facts["unit"] == "seconds":
            assert -1e-4 < sizes.sum() - 100 * facts["total"] < len(sizes)
        else:
            assert [sizes.sum(), sizes.min(), sizes.max()] == [
                facts[k] for k in ("total", "min", "max")
            ]


def test_real_edges(real_data):
    edges = read_sizes(real_data / "files" / "mad_val_1000.extxyz", "edges", 5.0)
    assert np.array_equal(edges, np.load(real_data / "sizes" / "mad.edges.npy"))
