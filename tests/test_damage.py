"""Stored files notice a changed byte, replace nothing else, and leave nothing behind."""

import errno
import os
import shutil
import signal

import launch
import numpy as np
import pytest
from oracle import all_batches, heavy_tailed

from evenbatch import Calibration, DistributedBatchSampler, Plan, PlanError, read_sizes
from evenbatch.cli import main

GOLDEN = launch.ROOT / "tests" / "golden"


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    ("name", "read"), [("plan_v2.plan", Plan.load), ("index_v2.sizes", read_sizes)]
)
def test_every_byte_of_a_small_file_is_checked_on_opening(name, read, tmp_path):
    path = shutil.copy(GOLDEN / name, tmp_path / name)
    read(path)
    for position in range(path.stat().st_size):
        flip(path, position)
        with pytest.raises(PlanError, match=name):
            read(path)
        flip(path, position)


def test_the_long_arrays_of_format_1_are_checked_against_each_other(tmp_path):
    path = shutil.copy(GOLDEN / "plan_v1.plan", tmp_path / "a.plan")
    expected = [batch.tolist() for batch in all_batches(Plan.load(path), 2)]
    assert [
        batch.tolist() for batch in all_batches(Plan.load(GOLDEN / "plan_v2.plan"), 2)
    ] == expected
    for position in range(path.stat().st_size):
        flip(path, position)
        try:
            assert [batch.tolist() for batch in all_batches(Plan.load(path), 2)] == expected
        except PlanError as error:
            assert "a.plan" in str(error)
        flip(path, position)


@pytest.mark.parametrize("share", [0.2, 0.7])
@pytest.mark.parametrize("mode", [{"max_total": 900}, {"batch_size": 50}])
def test_a_large_plan_checks_blocks_as_they_are_read(mode, share, tmp_path):
    whole = Plan(heavy_tailed(600_000), **mode)
    whole.save(path := tmp_path / "a.plan")
    flip(path, int(share * path.stat().st_size))
    plan = Plan.load(path)
    with pytest.raises(PlanError, match=r"a\.plan is damaged"):
        assert all(map(np.array_equal, plan.batches(), whole.batches()))
        plan.save(tmp_path / "b.plan")


@pytest.mark.parametrize("damage", ["byte", "tail"])
def test_a_large_index_is_checked_before_it_is_planned_and_is_rebuilt(damage, tmp_path, capsys):
    np.save(data := tmp_path / "a.npy", sizes := heavy_tailed(400_000))
    read_sizes(data, index=True)
    (index,) = tmp_path.glob(".evenbatch/*.sizes")
    if damage == "byte":
        flip(index, 1_600_000)
    else:
        index.write_bytes(index.read_bytes()[:-90_000] + bytes(90_000))
    for use in (
        lambda: Plan(read_sizes(index)[5:], max_total=900),
        lambda: DistributedBatchSampler(index, max_total=900),
    ):
        with pytest.raises(PlanError, match=rf"{index.name} is damaged"):
            use()
    assert main(["index", str(data)]) == 0
    assert "1 file(s) read" in capsys.readouterr().out
    assert np.array_equal(read_sizes(index), sizes)


def test_an_index_of_format_1_that_ends_in_zeros_is_doubted(tmp_path):
    path = tmp_path / "a.sizes"
    path.write_bytes((GOLDEN / "index_v1.sizes").read_bytes()[:-16] + bytes(16))
    with pytest.warns(UserWarning, match="ends in zeros"):
        read_sizes(path)
    assert read_sizes(GOLDEN / "index_v2.sizes").tolist() == [3, 70_000, 0, 12]


@pytest.mark.parametrize(("removed", "change"), [(True, "gone"), (False, "new")])
def test_a_named_index_notices_other_files_in_its_folder(removed, change, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in "ab":
        np.save(folder / f"{name}.npy", [1, 2])
    read_sizes(folder, index=tmp_path / "mine.sizes")
    np.save(folder / "c.npy", [3])
    if removed:
        (folder / "a.npy").unlink()
    with pytest.raises(PlanError, match=f"stale.*files are {change}"):
        read_sizes(tmp_path / "mine.sizes")
    read_sizes(folder, index=tmp_path / "mine.sizes")
    assert read_sizes(tmp_path / "mine.sizes").tolist() == [1, 2, 1, 2, 3][2 * removed :]


def test_no_kind_of_file_replaces_another(tmp_path):
    np.save(data := tmp_path / "a.npy", [1, 2])
    writers = {
        "plan": Plan([1, 2], max_total=3).save,
        "index": lambda path: read_sizes(data, index=path),
        "calibration": Calibration.load(GOLDEN / "calibration_v1.json").save,
        "data": lambda path: path.write_text("1\n2\n"),
    }
    for first, write in writers.items():
        write(path := tmp_path / f"{first}.sizes")
        write(path)
        before = path.read_bytes()
        for second in writers.keys() - {first, "data"}:
            with pytest.raises(PlanError, match="is kept"):
                writers[second](path)
        assert path.read_bytes() == before


def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    code = (
        "import os, sys, evenbatch; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "evenbatch.Plan([1, 2], max_total=3).save(sys.argv[1])"
    )
    assert launch.python("-c", code, tmp_path / "a.plan", check=False).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob(".*.tmp"))) == 1
    Plan([1, 2], max_total=3).save(tmp_path / "a.plan")
    assert os.listdir(tmp_path) == ["a.plan"]


def test_a_full_disk_is_reported_with_the_name_and_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Plan([1, 2], max_total=3).save(path := tmp_path / "a.plan")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*/a\.plan'"):
        Plan([1, 2], max_total=2).save(path)
    assert os.listdir(tmp_path) == ["a.plan"] and Plan.load(path).num_steps == 1
