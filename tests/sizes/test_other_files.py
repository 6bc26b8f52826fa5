"""Kaldi's and DeePMD-kit's files, and compressed files of several streams."""

import bz2
import errno
import gzip
import lzma
import os

import ase
import numpy as np
import pandas as pd
import pytest
from ase.neighborlist import neighbor_list

from evenbatch import PlanError, read_sizes, sizes_of


def test_kaldi(tmp_path):
    (tmp_path / "utt2dur").write_text("a-1 1.5\n7 0.07\nb-2 2\n")
    (tmp_path / "utt2num_frames").write_bytes(b"\xef\xbb\xbf1 148\r\n2 5\r\n")
    assert read_sizes(tmp_path / "utt2dur").tolist() == [150, 7, 200]
    assert read_sizes(tmp_path / "utt2num_frames").tolist() == [148, 5]
    (tmp_path / "utt2dur").write_text("a 1.5\nb\n")
    with pytest.raises(PlanError, match="line 2"):
        read_sizes(tmp_path / "utt2dur")


def test_the_total_that_wc_adds_is_no_sample(tmp_path):
    (tmp_path / "a.txt").write_text("3 a.txt\n5 b.txt\n9 c.txt\n17 total\n")
    assert read_sizes(tmp_path / "a.txt", column="0").tolist() == [3, 5, 9]


def write_system(folder, atoms, frames_in_sets):
    folder.mkdir()
    (folder / "type.raw").write_text("0\n" * atoms)
    structures = []
    for number, frames in enumerate(frames_in_sets):
        (own := folder / f"set.{number:03}").mkdir()
        positions = np.random.default_rng(number).uniform(0, 5, (frames, atoms, 3))
        np.save(own / "coord.npy", positions.reshape(frames, -1))
        np.save(own / "box.npy", np.tile(5 * np.eye(3).ravel(), (frames, 1)))
        structures += [ase.Atoms(f"H{atoms}", each, cell=[5] * 3, pbc=True) for each in positions]
    return structures


def test_deepmd(tmp_path):
    structures = write_system(tmp_path / "a", 3, [2, 1]) + write_system(tmp_path / "b", 5, [2])
    assert read_sizes(tmp_path / "a").tolist() == [3, 3, 3]
    assert read_sizes(tmp_path).tolist() == [3, 3, 3, 5, 5]
    edges = [len(neighbor_list("i", atoms, 4.0)) for atoms in structures]
    assert read_sizes(tmp_path, measure="edges", cutoff=4.0).tolist() == edges
    np.save(tmp_path / "b/set.000/real_atom_types.npy", [[0, 0, -1, -1, -1], [0, 1, 1, 0, -1]])
    assert read_sizes(tmp_path / "b").tolist() == [2, 4]


@pytest.mark.parametrize(("module", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
@pytest.mark.parametrize("between", [b"", b"\0" * 4, b"damage"])
def test_a_second_stream_is_read_or_the_file_is_refused(tmp_path, module, suffix, between):
    path = tmp_path / f"a.txt.{suffix}"
    path.write_bytes(module.compress(b"1\n2\n") + between + module.compress(b"3\n"))
    try:
        assert read_sizes(path).tolist() == [1, 2, 3]
    except PlanError as error:
        assert between and "damaged" in str(error)


def test_no_file_of_a_folder_is_passed_over_for_its_compression(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"length": 1}\n'))
    # zstd's frame of one uncompressed block
    (tmp_path / "b.jsonl.zst").write_bytes(b'\x28\xb5\x2f\xfd\x20\x0e\x71\0\0{"length": 2}\n')
    try:
        assert read_sizes(tmp_path).tolist() == [1, 2]
    except PlanError as error:
        assert "xopen[zstd]" in str(error)


def test_xyz_with_mixed_line_ends(tmp_path):
    frame = "2\n\nH 0 0 0\nH 0 0 1\n"
    ends = "\n", "\r", "\r\n", "\n"
    (path := tmp_path / "a.xyz").write_text("".join(frame.replace("\n", end) for end in ends))
    assert read_sizes(path).tolist() == [2] * 4


def test_a_full_cache_folder_only_warns(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space"):
        assert sizes_of(["a", "bb"], len, cache="name").tolist() == [1, 2]


def test_a_table_of_pandas_and_its_default_json(tmp_path):
    table = pd.DataFrame({"length": [4, 1, 2, 7], "label": [0, 1, 1, 0]}, index=[3, 0, 9, 1])
    table.to_json(tmp_path / "a.json")
    assert read_sizes(tmp_path / "a.json").tolist() == [4, 1, 2, 7]
    assert sizes_of(table, column="length").tolist() == [4, 1, 2, 7]
