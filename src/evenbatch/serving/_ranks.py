"""Find the number of data-parallel ranks and this process's rank, and never guess them.

Each sampler and each stream has a `Ranks`, which it asks whenever it needs either number.

A *launcher* is what starts the processes, such as torchrun or srun. A data-parallel rank is one
*replica* of the model, which under a framework's device mesh may span several processes.
"""

import contextlib
import os
from typing import Any

from ..planning import whole
from ..support import PlanError, is_started, members_of, own_rank, world_size
from ._host import find_host
from ._noticeboard import Seat, seat_among

# The variables in which torchrun and its kin, Open MPI, MPICH and srun give size and rank.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
# The attributes of `Ranks` that a pickled sampler holds, without their leading underscore.
_STORED = ("size", "rank", "from_group", "job", "replicas")


class Ranks:
    """The number of data-parallel ranks, and this process's rank among them.

    They come from the first of these that has them: the arguments, `process_group`, the framework,
    torch's default group, the launcher's variables. Samplers are often made before the default
    group, so the last three are looked up at each use.
    """

    _members: list[int] | None = None  # of `process_group`. A pickle leaves them out.

    def __init__(self, num_replicas: int | None, rank: int | None, process_group: Any) -> None:
        # `_size` and `_rank` are what the user has stated, or None.
        self._size = None if num_replicas is None else whole("num_replicas", num_replicas, 1)
        self._rank = None if rank is None else whole("rank", rank, 0)
        self._from_group = process_group is not None
        self._job: tuple[int, int | None] | None = None  # the size and rank last looked up
        self._replicas: tuple[int, int] | None = None  # as a framework's device mesh has them
        if self._from_group:
            import torch.distributed as dist  # a sampler works without torch, but no group does

            if not isinstance(process_group, dist.ProcessGroup):
                raise PlanError(
                    "process_group must be a torch.distributed group that holds this process, "
                    f"not {process_group!r}. Pass the data-parallel group of this rank."
                )
            self._job = process_group.size(), process_group.rank()
            self._members = members_of(process_group) if is_started() else None
        if self._both_are_stated:
            self.resolve()  # refuses a rank that is too high

    def as_data(self) -> dict[str, Any]:
        """Return these ranks as plain data, for the pickle of a sampler."""
        return {name: getattr(self, f"_{name}") for name in _STORED}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Ranks":
        """Make ranks from what `as_data` returned."""
        ranks = cls(None, None, None)
        vars(ranks).update({f"_{name}": value for name, value in data.items()})
        return ranks

    @property
    def likely_size(self) -> int:
        """The number of ranks as far as it is known yet."""
        return self._size or self._look_up()[0]

    @property
    def settled(self) -> bool:
        """Whether the ranks are final: stated by the user, or taken from a process group."""
        if self._size == 1 or self._both_are_stated or self._from_group:
            return True
        return _default_group() is not None

    @property
    def _both_are_stated(self) -> bool:
        """Whether the user has passed both `num_replicas` and `rank`."""
        return self._size is not None and self._rank is not None

    @property
    def rests_on_launcher(self) -> bool:
        """Whether nothing but a launcher's variables says that there are other ranks."""
        if self._from_group or self._replicas or self._both_are_stated:
            return False
        return _default_group() is None and _launched_ranks() is not None and self.likely_size > 1

    def follow(self, size: int, rank: int) -> None:
        """Take a framework's data-parallel ranks in place of the job's."""
        self._replicas = size, rank

    def resolve(self) -> tuple[int, int]:
        """Return the number of ranks and this one, or raise `PlanError` if they are not known.

        What the user has stated is kept, and the rest is looked up.
        """
        size, rank = self._size, self._rank
        if size == 1 and rank is None:
            rank = 0
        if size is None or rank is None:
            job_size, job_rank = self._look_up()
            if size not in (None, job_size):
                raise PlanError(
                    f"num_replicas={size}, but this job has {job_size} process(es), so the rank "
                    "is unknown. Pass rank too, or the data-parallel process_group."
                )
            size = job_size
            if rank is None:
                rank = job_rank
        if rank is None:
            raise PlanError(
                f"This job has {size} processes, but this one's rank is not set yet. Call "
                "torch.distributed.init_process_group first, or pass rank and num_replicas."
            )
        if rank >= size:
            raise PlanError(f"rank={rank} needs num_replicas above it, but that is {size}.")
        return size, rank

    def stated_team(self) -> tuple[int, ...] | None:
        """Return the processes that share the data, by `process_group` or `num_replicas=1`.

        Return None if the user has given neither.
        """
        if self._size == 1:
            return (own_rank(),)
        return tuple(self._members) if self._members else None

    def seat(self) -> Seat | None:
        """Return this process's place among the processes whose batches are compared with its own.

        Return None if it is alone, or if we cannot tell which processes train one model with it.
        """
        size = self.likely_size
        if size == 1 or not is_started():
            return None
        members = self._members or members_of()
        if len(members) == size:
            _, rank = self.resolve()
            return seat_among(members, rank)
        # More processes than ranks may be separate runs, unless a framework's mesh has joined them.
        if self._replicas and self._replicas[0] == size:
            return seat_among(members, rank=None)  # several processes take each rank's batches
        return None

    def _look_up(self) -> tuple[int, int | None]:
        """Return the job's number of ranks and this process's rank, which may still be unknown.

        The last answer is kept for loader workers, which have no process group to ask.
        """
        if not self._from_group:
            if is_started():
                self._replicas = find_host().replicas() or self._replicas
            self._job = self._replicas or _default_group() or _launched_ranks() or self._job
        return self._job or (1, 0)


def _default_group() -> tuple[int, int] | None:
    """Return the size of torch's default process group and our rank in it, if it exists yet."""
    if is_started():
        return world_size(), own_rank()
    return None


def _launched_ranks() -> tuple[int, int | None] | None:
    """Return the size and rank that a launcher of several processes has set, if any has."""
    for size_name, rank_name in _LAUNCHERS:
        if size_name not in os.environ:
            continue
        # `srun -n 8 --pty bash` sets Slurm's and PMI's variables for the shell. A program that is
        # started from that shell inherits them, though it runs alone.
        is_slurms_size = os.environ[size_name] == os.environ.get("SLURM_STEP_NUM_TASKS")
        if is_slurms_size and size_name.startswith(("SLURM", "PMI")) and _is_in_slurms_terminal():
            continue
        size, rank = _number_in_variable(size_name), _number_in_variable(rank_name)
        if size is not None:
            return (size, rank) if size > 1 else None
    return None


def _is_in_slurms_terminal() -> bool:
    """Return whether Slurm's task is a person's shell, from which this process was started."""
    # Only `srun --pty` sets the port, and only the first task gets the terminal.
    if "SLURM_PTY_PORT" not in os.environ or _number_in_variable("SLURM_PROCID"):
        return False
    # An `srun` inside that shell inherits the port, but its tasks read from no terminal. And if
    # this process is the task itself, no shell lies in between.
    task = _number_in_variable("SLURM_TASK_PID")
    with contextlib.suppress(OSError):  # a container may hide the task
        reads_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
        return reads_terminal and task != os.getpid()
    return True


def _number_in_variable(name: str) -> int | None:
    """Return the whole number in an environment variable, or None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise PlanError(f"The environment has {name}={text!r}, which is no number. Correct it.")
    return int(text) if text else None
