"""What a sampler takes from the process that it is a guest in: Slurm's variables, and the stack."""

import os
import pty
import subprocess
import weakref

import accelerate  # noqa: F401  (with it, the stack is searched)
import pytest

from evenbatch import DistributedBatchSampler


def ranks_in_slurm(monkeypatch, **variables):
    usual = {"JOB_NAME": "interactive", "STEP_NUM_TASKS": 8, "PROCID": 0}
    for name, value in (usual | variables).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("PMI_SIZE", "8")
    monkeypatch.setenv("PMI_RANK", os.environ["SLURM_PROCID"])
    sampler = DistributedBatchSampler([3] * 64, max_total=6)
    return sampler.num_replicas, sampler.rank


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="Slurm runs on Linux")
@pytest.mark.parametrize(("is_shell", "ranks"), [(True, 1), (False, 8)])
def test_only_a_task_that_reads_a_terminal_is_one_process(monkeypatch, is_shell, ranks):
    ours, terminal = pty.openpty()
    with subprocess.Popen(["cat"], stdin=terminal if is_shell else subprocess.PIPE) as task:
        found = ranks_in_slurm(monkeypatch, PTY_PORT=4000, TASK_PID=task.pid)
        task.kill()
    os.close(ours), os.close(terminal)
    assert found == (ranks, 0)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (8, 0)),
        ({"JOB_NAME": "bash", "PROCID": 3}, (8, 3)),
        ({"PTY_PORT": 4000, "PROCID": 3}, (8, 3)),
        ({"PTY_PORT": 4000, "TASK_PID": os.getpid()}, (8, 0)),
        ({"PTY_PORT": 4000, "JOB_NAME": "zsh"}, (1, 0)),
    ],
)
def test_srun_inside_an_allocation_gives_each_task_its_share(monkeypatch, variables, expected):
    assert ranks_in_slurm(monkeypatch, **variables) == expected


def test_a_methods_variables_are_freed_after_it_has_used_a_sampler():
    class Experiment:
        def run(self):
            model = Experiment()
            is_alive = weakref.ref(model)
            sampler = DistributedBatchSampler([3] * 8, max_total=6)
            assert len(sampler) == len(list(sampler)) == 4
            del model
            return is_alive() is None

    assert Experiment().run()
