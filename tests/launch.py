"""Run real processes, on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, env=None, timeout=300, check=True, cwd=None):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(
            str(ROOT / part) for part in ("tests", "examples/frameworks")
        ),
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment,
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
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--nnodes=1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launcher, ROOT / script, *arguments, **options)


def by_rank(folder):
    """What each rank wrote to `<rank>.json`."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9].json"))]
