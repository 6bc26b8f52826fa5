"""Run real processes, on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent


TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
TWO_RANKS += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def _environment(env):
    paths = os.pathsep.join(str(ROOT / part) for part in ("tests", "examples/frameworks"))
    return {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **(env or {})}


def killed_when(is_time, *arguments, env=None, cwd=None):
    """Run Python, and kill it with all of its children as soon as `is_time()`."""
    import psutil  # only the tests that kill need it

    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=_environment(env), cwd=cwd) as doomed:
        while not is_time():
            assert doomed.poll() is None, "it ended before it could be killed"
            time.sleep(0.02)
        for process in [psutil.Process(doomed.pid), *psutil.Process(doomed.pid).children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def python(*arguments, env=None, timeout=300, check=True, cwd=None):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=_environment(env),
        timeout=timeout,
        cwd=cwd,
    )
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
    return done


NOT_OURS = ("'set_vital' is deprecated", "Checkpoint directory")
"""How the warnings begin that torchdata and Lightning give in any run that resumes."""

STRICT = {"PYTHONWARNINGS": ",".join(["error::UserWarning", *(f"ignore:{w}" for w in NOT_OURS)])}
"""An environment in which any other warning stops the program."""


def torchrun(script, *arguments, ranks=2, **options):
    return python(*TWO_RANKS, f"--nproc-per-node={ranks}", ROOT / script, *arguments, **options)


def by_rank(folder):
    """What each rank wrote to `<rank>.json`."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9].json"))]
