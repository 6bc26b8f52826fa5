"""What a newcomer waits for, with nothing compiled."""

import os
import subprocess
import sys
import tempfile
import time

from common import print_table

SMALL = """
import evenbatch, numpy
sizes = numpy.random.RandomState(0).lognormal(3, 0.9, 5000).clip(1, 400).round()
list(evenbatch.Plan(sizes, max_total=1024, num_replicas=8).batches())
"""


def first_use() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for label, arguments in [
            ("5,000 samples, empty cache", ["-c", SMALL]),
            ("`evenbatch plan`, empty cache", ["-m", "evenbatch", "plan"]),
            ("`evenbatch plan`, again", ["-m", "evenbatch", "plan"]),
        ]:
            start = time.perf_counter()
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            subprocess.run(
                [sys.executable, *arguments], env=environment, check=True, capture_output=True
            )
            rows.append([label, f"{time.perf_counter() - start:.1f}"])
    print_table("First use", ["whole process", "seconds"], rows)
