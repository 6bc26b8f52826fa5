"""Every row keeps every promise."""

import os
import random

import pytest

from contract import hardware, runs
from contract.promises import Trial
from contract.rows import EVER_FAILED, FAULTS, HERE

# CI has no time for all rows. Another seed gives another share.
SHARE = float(os.environ.get("EVENBATCH_SHARE", 1))
SEED = os.environ.get("EVENBATCH_SEED", "")


def marks_of(row):
    is_basic = row.name.startswith(("plan, ", "stream, ", "parts, "))
    marks = [] if is_basic and row.ranks == 2 else [pytest.mark.slow]
    is_drawn = random.Random(row.id + SEED).random() < SHARE
    if marks and not (is_drawn or row.id in EVER_FAILED):
        marks.append(pytest.mark.skip("not in this share of the rows"))
    if row.id in FAULTS:
        marks.append(pytest.mark.xfail(reason="a known fault", strict=True))
    return marks


@pytest.mark.parametrize("row", [pytest.param(r, id=r.id, marks=marks_of(r)) for r in HERE])
def test_row(row, tmp_path):
    if (row := hardware.fitted(row)) is None:
        pytest.skip("it needs other devices")
    Trial(row, tmp_path, runs.preload_for(HERE)).check()
