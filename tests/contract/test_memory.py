"""Nothing that we run needs more memory than the stock trainer does on batches at the cap."""

import os

import launch
import pytest
import torch

from contract import memory, runs
from contract.meter import Meter

WAYS = memory.WAYS.get(os.environ.get("EVENBATCH_ENVIRONMENT", "main"), ())
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """All cases share one launch."""
    folder = tmp_path_factory.mktemp("memory")
    env = runs.ENVIRONMENT | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    launch.python(*launch.TWO_RANKS, "-m", "contract.memory", folder, *WAYS, env=env)
    first, second = launch.by_rank(folder)
    return first, second


@pytest.mark.parametrize("case", memory.CASES)
@pytest.mark.parametrize("way", WAYS)
def test_the_peak_is_no_higher_than_the_stock_trainers(ranks, way, case):
    for peaks in (rank[f"{way}, {case}"] for rank in ranks):
        assert not memory.broken(peaks["ours"], peaks["stock"]), peaks
        # A meter that missed our run would pass too.
        assert all(peaks["ours"][phase] > 0.8 * peak for phase, peak in peaks["stock"].items())


@pytest.mark.parametrize(("way", "case"), [pair for pair in memory.SABOTAGED if pair[0] in WAYS])
def test_a_sabotage_is_caught(ranks, way, case):
    for peaks in (rank[f"{way}, {case}"] for rank in ranks):
        assert "training" in memory.broken(peaks["sabotaged"], peaks["stock"]), peaks


def test_the_meter_counts_what_is_alive():
    def work():
        first = torch.ones(1000)
        view = first[:10]  # it keeps all 4,000 bytes, and adds none
        del first
        torch.ones(500), view
        torch.ones(250)

    with Meter() as meter:
        weight = torch.ones(100)
        assert meter.peak_of(work) == 400 + 4000 + 2000
        weight.untyped_storage().resize_(0)
        assert meter.peak_of(lambda: torch.ones(1)) == 4
