"""Run a job in real processes on loopback, and read what their recorders wrote.

The processes are forked from a server that has done the slow imports. So each run costs a fraction
of a second to start, has a clean state, and can be killed.
"""

import dataclasses
import faulthandler
import functools
import gc
import importlib
import itertools
import json
import multiprocessing.connection
import multiprocessing.forkserver
import os
import shutil
import socket
import sys
import tempfile
import time
import traceback
import types
from pathlib import Path
from unittest import mock

import launch

TIMEOUT = 200  # seconds for one run
GRACE = 3  # seconds that the other ranks get to end, once one has failed
GLOO_PAUSE = 0.25  # seconds, many times as long as a busy machine keeps a thread waiting
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "EVENBATCH_COMPILE": "never",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_MODE": "disabled",
    "MPLBACKEND": "agg",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking for a GPU starts CUDA, which no fork survives
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
ADAPTERS = {"seq2seq": "trainer", "sft": "trl", "dpo": "trl", "reward": "trl"}
_runs = itertools.count()


def adapter_name(trainer):
    return ADAPTERS.get(trainer, trainer)


def adapter_of(row):
    return importlib.import_module(f"contract.adapters.{adapter_name(row.trainer)}")


def preload_for(rows):
    names = {name for row in rows for name in adapter_of(row).PRELOAD}
    if any("zero" in row.split for row in rows):
        # Each new engine would import the second, and with it torch's whole compiler.
        names |= {"deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer"}
    return sorted(names)


@dataclasses.dataclass
class Record:
    """What the ranks of one run noted. `events` has a list for each rank."""

    events: list
    weights: list  # of each rank that took a step: before the first, and after the last
    output: str
    exit_codes: list
    notes: Path

    def of_kind(self, kind):
        return [event for own in self.events for event in own if event["event"] == kind]

    @property
    def steps(self):
        """For each optimiser step, the ids whose gradient was in it, over all ranks."""
        by_rank = [_steps_of(own) for own in self.events if _leads_replica(own)]
        return [sorted(itertools.chain(*step)) for step in zip(*by_rank, strict=True)]

    @property
    def errors(self):
        return self.of_kind("error")

    @property
    def figures(self):
        """Of each rank."""
        return [event["figures"] for event in self.of_kind("end")]

    def require_success(self):
        ended = len(self.of_kind("end")) == len(self.events)
        if not ended or any(self.exit_codes):
            trace = "".join(error["trace"] for error in self.errors[:1])
            raise AssertionError(f"exit codes {self.exit_codes}\n{self.output[-3000:]}{trace}")
        return self


def _leads_replica(events):
    return not any(event["event"] == "follows" for event in events)


def _steps_of(events):
    forwards, pending, steps = {}, {}, []
    for event in events:
        if event["event"] == "forward":
            forwards[event["number"]] = event["ids"]
        elif event["event"] == "loss":
            pending[event["number"]] = forwards[event["number"]]
        elif event["event"] == "step":
            steps.append([*itertools.chain(*pending.values())])
        if event["event"] in ("step", "cleared"):
            pending = {}
    return steps


def run(job, preload):
    """Run `job` to its end, or to its failure."""
    import torch

    job.folder.mkdir(exist_ok=True, parents=True)
    notes = Path(tempfile.mkdtemp(prefix=f"notes-{next(_runs)}-", dir=job.folder.parent))
    server = _server(preload)
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    ranks = [server.Process(target=_rank, args=(job, n, port, notes)) for n in range(job.ranks)]
    for process in ranks:
        process.start()
    _wait(ranks)
    files = [notes / f"{rank}.jsonl" for rank in range(job.ranks)]
    return Record(
        [[*map(json.loads, file.read_text().splitlines())] for file in files],
        [torch.load(path) for path in sorted(notes.glob("*.pt"))],
        "\n".join(path.read_text() for path in sorted(notes.glob("*.log"))),
        [process.exitcode for process in ranks],
        notes,
    )


def _server(preload):
    """The first call decides what is imported beforehand."""
    paths = [os.environ.get("EVENBATCH_RELEASE"), launch.ROOT / "tests"]
    own = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    own["DS_ACCELERATOR"] = "cuda" if os.environ.get("EVENBATCH_DEVICE") == "cuda" else "cpu"
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(
        ["contract.recorder", "contract.places", "torch._dynamo", *preload]
    )
    with mock.patch.dict(os.environ, own):  # other tests in this process must not get these
        multiprocessing.forkserver.ensure_running()
    return server


def _wait(processes):
    deadline = time.monotonic() + TIMEOUT
    while alive := [process.sentinel for process in processes if process.is_alive()]:
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + GRACE)
        if not multiprocessing.connection.wait(alive, max(deadline - time.monotonic(), 0)):
            for process in processes:
                process.kill()
                process.join()


def _rank(job, rank, port, notes):
    import torch

    from contract import hardware, places
    from contract.recorder import Recorder

    gc.freeze()  # a collection would go through all that the server imported, and so copy it
    sys.dont_write_bytecode = False  # or every rank would compile evenbatch anew
    with (notes / f"{rank}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    faulthandler.dump_traceback_later(TIMEOUT - GRACE, file=2)  # to show where a run hangs
    os.chdir(job.folder)
    multiprocessing.set_start_method("fork", force=True)  # as in a process that a user starts
    os.environ["EVENBATCH_CACHE"] = str(job.folder / "cache")
    if release := os.environ.get("EVENBATCH_RELEASE"):
        sys.path.insert(0, release)
    if job.ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "a"}
        place |= {"WORLD_SIZE": job.ranks, "LOCAL_WORLD_SIZE": job.ranks}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()})
    if job.shuts_down:
        _prepare_shutdown()
    else:
        torch.distributed.destroy_process_group = lambda *_: None
    torch.optim.SGD.__init__ = functools.partialmethod(
        torch.optim.SGD.__init__, momentum=job.momentum
    )
    if "memory limit" in job.row.name:  # two runs plan alike only if they measure the same times
        time.perf_counter = itertools.count(0.0).__next__
    adapter = adapter_of(job.row)
    recorder = Recorder(adapter, notes / f"{rank}.jsonl", job.kill_after)
    recorder.install()
    if job.keeps_copies:
        recorder.when_a_kill_could_come = functools.partial(_copy_folder, job, notes)
    if not job.is_stock:
        places.note_entries(job.row, recorder.note)
    if rank % job.row.sharing:  # it gets the batches of another rank of its replica
        recorder.note("follows")
    try:
        if job.sabotage:
            getattr(importlib.import_module("contract.sabotage"), job.sabotage)()
        with hardware.set_up(job):
            figures = adapter.run(job)
        assert not job.is_stock or "evenbatch" not in sys.modules, "the oracle imported evenbatch"
        recorder.note("end", figures=figures)
    except (Exception, SystemExit) as error:
        causes = [error]
        # Hydra wraps an error, and commands print it and exit.
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)
        kinds, text = [type(cause).__name__ for cause in causes], "\n".join(map(str, causes))
        recorder.note("error", kinds=kinds, text=text, trace=traceback.format_exc() + text)
        raise SystemExit(1) from None
    if job.shuts_down:
        _let_gloo_finish()


def _copy_folder(job, notes, steps):
    """Copy the job's folder once every rank is about to begin the step after `steps`.

    No rank waits: the last to arrive copies, and the others cannot end that step without it.
    """
    with (notes / f"arrived-{steps}").open("ab", buffering=0) as arrivals:
        arrivals.write(b".")
        if arrivals.tell() == job.ranks:
            shutil.copytree(job.folder, notes / f"after-{steps}", symlinks=True)


def _prepare_shutdown():
    """Have this process end as a script does: with `atexit`, finalisers and C++ destructors."""
    import torch.distributed as dist

    # The server's loop ends a child with `os._exit`. SystemExit goes on up, and ends its script.
    multiprocessing.forkserver.os = types.SimpleNamespace(**vars(os) | {"_exit": sys.exit})
    destroy = dist.destroy_process_group

    def destroy_when_idle(*arguments, **options):
        _let_gloo_finish()
        destroy(*arguments, **options)

    dist.destroy_process_group = destroy_when_idle


def _let_gloo_finish():
    """Keep a race of torch's own, which any job on gloo has, out of the verdict.

    gloo's threads need the GIL to free the last collective's tensors. If the group is being
    destroyed by then, they deadlock. If Python is shutting down, they abort the process.
    """
    time.sleep(GLOO_PAUSE)
