"""Every row keeps every promise."""

import os
import random
import time
from pathlib import Path

import pytest

from contract import hardware, runs
from contract.promises import Trial
from contract.rows import EVER_FAILED, FAULTS, HERE

# CI has no time for all rows. Another seed gives another share.
SHARE = float(os.environ.get("EVENBATCH_SHARE", 1))
SEED = os.environ.get("EVENBATCH_SEED", "")
# A file that gets a line for each row: the verdict, the seconds, the row and the error's end.
# Rows that have passed by that file are not run again.
RESULTS = Path(os.environ.get("EVENBATCH_RESULTS", os.devnull))
_LINES = [line.split("\t") for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []
PASSED = {name for verdict, _, name, *_ in _LINES if verdict == "passed"}


def marks_of(row):
    marks = [] if row.is_basic else [pytest.mark.slow]
    share = 10 * SHARE if row.id in EVER_FAILED else SHARE
    if marks and random.Random(row.id + SEED).random() >= share:
        marks.append(pytest.mark.skip("not in this share of the rows"))
    if row.id in PASSED:
        marks.append(pytest.mark.skip(f"it has passed, by {RESULTS}"))
    if row.id in FAULTS:
        marks.append(pytest.mark.xfail(reason="a known fault", strict=True))
    return marks


def write_result(verdict, start, row, error=""):
    with RESULTS.open("a") as file:
        seconds, text = time.monotonic() - start, " ".join(str(error).split())
        file.write(f"{verdict}\t{seconds:.1f}\t{row.id}\t{text[-300:]}\n")


@pytest.mark.parametrize("row", [pytest.param(r, id=r.id, marks=marks_of(r)) for r in HERE])
def test_row(row, tmp_path):
    if not hardware.can_run(row):
        pytest.skip("it needs other devices")
    start = time.monotonic()
    try:
        Trial(row, tmp_path, runs.preload_for(HERE)).check()
    except (Exception, pytest.fail.Exception) as error:  # the second is a timeout
        write_result("failed", start, row, error)
        raise
    write_result("passed", start, row)
