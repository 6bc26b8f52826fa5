import bz2
import gzip
import lzma

import ase.io
import numpy as np
import pytest
from ase.collections import g2

from evenbatch import PlanError, read_sizes
from evenbatch.sizes import _text

WATER = "3\nwater\nO 0.0 0.0 0.0\nH 1.0 0.0 0.0\nH 0.0 1.0 0.0\n"
CLEAN = WATER + "1\n\nHe 0.0 0.0 0.0\n" + WATER


def read(tmp_path, content, name="frames.xyz"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sizes(path).tolist()


@pytest.mark.parametrize("block", [7, 100, 1 << 20])
def test_sizes_are_those_that_ase_wrote(tmp_path, monkeypatch, block):
    monkeypatch.setattr(_text, "_BLOCK", block)
    ase.io.write(tmp_path / "g2.extxyz", list(g2))
    assert read_sizes(tmp_path / "g2.extxyz").tolist() == [len(atoms) for atoms in g2]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN.replace("\n", "\r\n"), "a.xyz"),
        (CLEAN.replace("\n", "\r"), "a.xyz"),
        (CLEAN.replace("\n", "\r\r\n"), "a.xyz"),
        (CLEAN, "unpacked.xyz.gz"),
        (CLEAN.encode("utf-8-sig"), "a.xyz"),
        (CLEAN.encode("utf-16"), "a.xyz"),
        (CLEAN.replace("water", "Å").encode("latin-1"), "a.xyz"),
        (CLEAN + "\n\n  \n", "A.XYZ"),
        (CLEAN.rstrip(), "a.extxyz"),
        (CLEAN.replace("1\n\nHe", "\n   1  \n\nHe"), "a.xyz"),
        (CLEAN + "VEC1 1 0 0\nVEC2 0 1 0\n", "a.xyz"),
        (gzip.compress(CLEAN.encode()), "a.xyz.gz"),
        (bz2.compress(CLEAN.encode()), "a.xyz.bz2"),
        (lzma.compress(CLEAN.encode()), "a.extxyz.XZ"),
    ],
    ids=range(14),
)
def test_files_as_people_save_them(tmp_path, content, name):
    assert read(tmp_path, content, name) == [3, 1, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[: CLEAN.rindex("H ")], "line 9: the frame declares 3 atoms, but the file ends"),
        (CLEAN[:-5], "line 9: .* line 13 is cut off"),
        (CLEAN.replace("3", "2", 1), "line 5: expected the number of atoms"),
        (CLEAN.replace("3", "6", 1), "line 1: .* line 6 is no atom"),
        ("-1\n\n", "line 1: expected the number of atoms"),
        ("999999999999\n\n", "line 1: .* past the limit"),
        (gzip.compress(CLEAN.encode())[:-9], "cut off or damaged"),
    ],
    ids=range(7),
)
def test_a_damaged_file_never_gives_fewer_sizes(tmp_path, content, message):
    with pytest.raises(PlanError, match=f"frames.xyz.*{message}"):
        read(tmp_path, content)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_text, "MAX_LINE", 2 << 20)
    with pytest.raises(PlanError, match="line 7: longer than the limit of 2 MiB"):
        read(tmp_path, WATER + "1\n" + "x" * (5 << 20))


def test_real_structures(real_data):
    sizes = read_sizes(real_data / "files" / "mad_val_1000.extxyz")
    assert np.array_equal(sizes, np.load(real_data / "sizes" / "mad.npy"))
