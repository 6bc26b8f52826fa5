"""Scans and the planner's threads take this process's share of the cores."""

import os

import pytest

from evenbatch import read_sizes, sizes_of
from evenbatch.planning.base import _cores, cores, threads_for
from evenbatch.sizes import _scan, _workers


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(own=128, launcher=128, cgroup="0::/", files=None, **variables):
        for name in (*_cores._LOCAL_RANKS, "WORLD_SIZE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name, text in {"own": cgroup, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: set(range(launcher if pid else own)), raising=False
        )
        monkeypatch.setattr(_cores, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(_cores, "_CGROUPS", tmp_path)
        _cores._quota.cache_clear()

    yield make
    _cores._quota.cache_clear()


NESTED = {"job/cpu.max": "3200000 100000", "job/step/cpu.max": "max 100000"}
VERSION_1 = {"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"}
NO_QUOTA = VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1"}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({}, 128),
        ({"own": 4}, 4),
        ({"LOCAL_WORLD_SIZE": 8, "WORLD_SIZE": 64, "SLURM_STEP_TASKS_PER_NODE": "1(x8)"}, 16),
        ({"LOCAL_WORLD_SIZE": 1, "WORLD_SIZE": 64}, 128),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 32),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "own": 16}, 16),  # bound, so not divided twice
        ({"LOCAL_WORLD_SIZE": 8, "own": 32, "launcher": 32}, 4),
        ({"WORLD_SIZE": 4}, 32),
        ({"WORLD_SIZE": 1024}, 16),
        ({"LOCAL_WORLD_SIZE": 256}, 1),
        ({"LOCAL_WORLD_SIZE": 8, "cgroup": "0::/job/step", "files": NESTED}, 4),
        ({"files": {"cpu.max": "50000 100000"}}, 1),
        ({"cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/1", "files": VERSION_1}, 6),
        ({"cgroup": "4:cpu,cpuacct:/", "files": NO_QUOTA}, 128),
    ],
)
def test_the_share(machine, setting, expected):
    machine(**setting)
    assert cores() == expected


def test_scans_and_threads_keep_to_it(machine, monkeypatch, tmp_path):
    class Texts:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return "a" * (index + 1)

    def run_here(tasks, workers, ray=None):
        asked.append(workers)
        return run(tasks, 1)

    asked, run = [], _workers.run
    machine(LOCAL_WORLD_SIZE=64)
    monkeypatch.setattr(_workers, "run", run_here)
    monkeypatch.delitem(_workers.sys.modules, "polars", raising=False)
    monkeypatch.setattr(_scan, "_WORTH_WORKERS", 0)
    (tmp_path / "a.csv").write_text("length\n3\n5\n")
    read_sizes(tmp_path / "a.csv")
    sizes_of(Texts(), len)
    assert asked == [2, 2] and threads_for(10**9) == 2
