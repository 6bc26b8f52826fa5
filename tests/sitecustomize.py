"""Python runs this at the start of each process that `launch.py` starts.

gloo's threads free a collective's tensors after it has returned, and need the GIL for that. If
Python is shutting down by then, torch aborts a job that has succeeded, with or without evenbatch.
On a busy machine that would fail tests by chance, so ranks pause before they shut down.
"""

import atexit
import os
import sys
import time


@atexit.register
def _let_gloo_finish():
    if "torch" in sys.modules and os.environ.keys() & {"RANK", "LOCAL_RANK"}:
        time.sleep(0.25)
