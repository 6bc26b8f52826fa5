"""What a newcomer waits for, with nothing compiled."""

import os
import subprocess
import sys
import tempfile
import time

from common import print_table


def first_use() -> None:
    """Time `evenbatch plan` twice: with an empty cache of compiled code, and with a filled one."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "EVENBATCH_COMPILE": "auto"}
        command = [sys.executable, "-m", "evenbatch", "plan"]
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(command, env=environment, check=True, capture_output=True)
            seconds.append(f"{time.perf_counter() - start:.1f}")
    print_table("First use of `evenbatch plan`", ["run 1 (s)", "run 2 (s)"], [seconds])
