import concurrent.futures
import mmap
import os
from pathlib import Path

import launch
import local_ray
import numpy as np
import pytest

from evenbatch import PlanError, read_sizes
from evenbatch.cli import main
from evenbatch.sizes import _scan
from evenbatch.sizes.formats import _xyz
from evenbatch.support import stored


def frames(path, *sizes):
    atoms = ("".join(f"H {i}.0 0.0 0.0\n" for i in range(n)) for n in sizes)
    path.write_text("".join(f"{n}\n\n{block}" for n, block in zip(sizes, atoms, strict=True)))


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, sizes in {"a": (1, 2), "b": (3,), "c": (4, 5)}.items():
        frames(folder / f"{name}.xyz", *sizes)
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The parts that were really read."""
    seen, read_part = [], _scan._read_part

    def recording(item, query, span):
        seen.append(span or item.path.stem)
        return read_part(item, query, span)

    monkeypatch.setattr(_scan, "_read_part", recording)
    return seen


def test_an_index_is_found_and_mapped(data, reads, capsys):
    assert main(["index", str(data)]) == 0
    assert "5 sizes from 1 to 5; 3 file(s) read" in capsys.readouterr().out
    sizes = read_sizes(str(data / "*.xyz"))
    assert sizes.tolist() == [1, 2, 3, 4, 5] and sizes.dtype == np.int64
    assert isinstance(sizes.base.obj, mmap.mmap)
    assert reads == ["a", "b", "c"]


def test_only_changed_files_are_read_again_even_if_size_and_date_are_the_same(data, reads):
    read_sizes(data, index=True)
    before = (data / "c.xyz").stat()
    frames(data / "c.xyz", 5, 4)
    os.utime(data / "c.xyz", ns=(before.st_atime_ns, before.st_mtime_ns))
    frames(data / "d.xyz", 6)
    (data / "a.xyz").unlink()
    assert read_sizes(data, index=True).tolist() == [3, 5, 4, 6]
    assert reads == ["a", "b", "c", "c", "d"]


def test_each_measure_has_its_own_index(data):
    for _ in range(2):
        assert read_sizes(data, index=True).tolist() == [1, 2, 3, 4, 5]
        assert read_sizes(data, "edges", 1.5, index=True).tolist() == [0, 2, 4, 6, 8]
        assert read_sizes(data, "edges", 2.5, index=True).tolist() == [0, 2, 6, 10, 14]


def test_an_interrupted_scan_goes_on_inside_a_file(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(_xyz, "_SPAN_BYTES", 500)
    frames(path := tmp_path / "big.xyz", *[3] * 100)
    recording = _scan._read_part

    def interrupted(*arguments):
        if len(reads) == 4:
            raise KeyboardInterrupt
        return recording(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(_scan, "_read_part", interrupted)
        assert main(["index", str(path), "--workers", "1"]) == 130
    assert read_sizes(path, index=True, workers=1).tolist() == [3] * 100
    assert len(reads) == len(set(reads)) > 6
    assert not list(tmp_path.rglob("*.parts"))


def test_read_only_data_is_indexed_in_the_cache(data, reads):
    data.chmod(0o555)
    read_sizes(data, index=True)
    assert read_sizes(data).tolist() == [1, 2, 3, 4, 5]
    assert len(reads) == len(list(data.iterdir())) == 3
    assert len(list(Path(os.environ["EVENBATCH_CACHE"]).glob("*.sizes"))) == 1


def test_several_writers(data):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda _: launch.python("-m", "evenbatch", "index", data), range(4))
        assert any("3 file(s) read" in run.stdout for run in list(runs))
    assert read_sizes(*data.glob(".evenbatch/*.sizes")).tolist() == [1, 2, 3, 4, 5]


def test_a_damaged_index_is_made_again_if_found_and_refused_if_named(data):
    read_sizes(data, index=True)
    (index,) = data.glob(".evenbatch/*.sizes")
    os.truncate(index, index.stat().st_size - 8)
    with pytest.raises(PlanError, match="cut off"):
        read_sizes(index)
    assert read_sizes(data, index=True).tolist() == read_sizes(index).tolist() == [1, 2, 3, 4, 5]


def test_a_named_index_is_refused_if_stale_or_newer_and_replaces_no_data(data, tmp_path):
    with pytest.raises(PlanError, match="is no index"):
        read_sizes(data, index=data / "a.xyz")
    read_sizes(data, index=tmp_path / "mine")
    with pytest.raises(PlanError, match="was made for"):
        read_sizes(tmp_path / "mine", "edges", 5.0)
    frames(data / "b.xyz", 9)
    with pytest.raises(PlanError, match=r"stale: .*b\.xyz has changed"):
        read_sizes(tmp_path / "mine")
    stored.write(tmp_path / "mine", "size index", 9, None, {})
    with pytest.raises(PlanError, match="Upgrade evenbatch"):
        read_sizes(tmp_path / "mine")


def test_an_index_of_format_1_opens():
    assert read_sizes(launch.ROOT / "tests/golden/index_v1.sizes").tolist() == [3, 70_000, 0, 12]


def test_fairchem_metadata_keeps_its_other_fields(data):
    np.savez(data / "metadata.npz", natoms=np.zeros(5), charge=np.arange(5))
    flags = ["--measure", "edges", "--cutoff", "1.5", "--fairchem", str(data)]
    assert main(["index", str(data), *flags]) == 0
    assert {name: array.tolist() for name, array in np.load(data / "metadata.npz").items()} == {
        "natoms": [1, 2, 3, 4, 5],
        "neighbors": [0, 2, 4, 6, 8],
        "charge": [0, 1, 2, 3, 4],
    }


def test_plan_caps_atoms_and_edges_of_one_source(data, capsys):
    flags = [
        "--measure",
        "edges",
        "--cutoff",
        "1.5",
        "--max-total",
        "atoms=9",
        "--max-total",
        "edges=8",
    ]
    assert main(["plan", f"atoms={data}", f"edges={data}", *flags]) == 0
    assert "no plan has fewer than 3 steps" in capsys.readouterr().out


def test_a_scan_on_ray(data, reads):
    with local_ray.running() as address:
        flags = ["--measure", "edges", "--cutoff", "1.5", "--ray", address]
        launch.python("-m", "evenbatch", "index", data, *flags)
        (data / "d.xyz").write_text("3\n\nH 0 0 0\n")
        failed = launch.python("-m", "evenbatch", "index", data, *flags, check=False)
    assert "d.xyz, line 1" in failed.stderr and "Every node needs" in failed.stderr
    (data / "d.xyz").unlink()
    assert read_sizes(data, "edges", 1.5).tolist() == [0, 2, 4, 6, 8]
    assert not reads
