"""What a newcomer waits for, with nothing compiled."""

import os
import subprocess
import sys
import tempfile
import time

from common import print_table

RUNS, SHOWN = 10, (1, 2, 3, 10)
SMALL = """
import evenbatch, numpy
sizes = numpy.random.RandomState(0).lognormal(3, 0.9, {}).clip(1, 400).round()
list(evenbatch.Plan(sizes, max_total=1024, num_replicas=8).batches())
"""


def first_use() -> None:
    rows = []
    for label, arguments in [
        ("5,000 samples", ["-c", SMALL.format(5000)]),
        ("100,000 samples", ["-c", SMALL.format(100_000)]),
        ("`evenbatch plan`", ["-m", "evenbatch", "plan"]),
    ]:
        rows.append([label])
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "EVENBATCH_COMPILE": "auto"}
            for run in range(1, RUNS + 1):
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, *arguments], env=environment, check=True, capture_output=True
                )
                if run in SHOWN:
                    rows[-1].append(f"{time.perf_counter() - start:.1f}")
    print_table(
        "First use", ["seconds for the whole process", *(f"run {run}" for run in SHOWN)], rows
    )
