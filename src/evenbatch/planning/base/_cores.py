"""How many cores this process may use, beside the other ranks of its machine."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path

# The variables in which torchrun, DeepSpeed, Open MPI, MPICH and srun count a machine's ranks.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",  # such as "8(x2),4"
)
_USUAL_LOCAL_RANKS = 8  # at most, where a launcher counts only the whole job's, as Lightning's does
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """Return this process's share of the cores that its affinity and its cgroup allow."""
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = shared = len(os.sched_getaffinity(0))
        # A launcher that binds each rank to some of its own cores has shared them out already.
        with contextlib.suppress(OSError):
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    share = int(min(shared, _quota()) // _local_ranks())
    return max(min(own, share), 1)


def _local_ranks() -> int:
    """Return how many ranks the launcher has started on this machine."""
    for name in _LOCAL_RANKS:
        if count := _number_in(name):
            return count
    return min(_number_in("WORLD_SIZE"), _USUAL_LOCAL_RANKS) or 1


def _number_in(variable: str) -> int:
    """Return the number that an environment variable begins with, or 0."""
    found = re.match(r"\s*(\d+)", os.environ.get(variable, ""))
    return int(found[1]) if found else 0


@functools.cache
def _quota() -> float:
    """Return the cores' worth of time that this process's cgroup, and all above it, may use."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:  # not Linux
        return math.inf
    quotas = [math.inf]
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 of cgroups
            mount, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own cgroup at the mount, and nothing at the path.
        group = Path(path.lstrip("/"))
        quotas += [_quota_in(mount / folder, files) for folder in (group, *group.parents)]
    return min(quotas)


def _quota_in(folder: Path, files: list[str]) -> float:
    """Return one cgroup's quota in cores. Its files say "max" or -1 where it has none."""
    try:
        time, period = map(int, " ".join((folder / name).read_text() for name in files).split())
    except (OSError, ValueError):
        return math.inf
    return time / period if time > 0 else math.inf
