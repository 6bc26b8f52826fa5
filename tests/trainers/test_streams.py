"""litData's and MosaicML's datasets. `scripts/test-trainers streams` runs these."""

import pytest
import real_streams


@pytest.mark.parametrize("kind", ["litdata", "mosaic"])
def test_two_ranks_with_workers_are_killed_and_go_on(kind, tmp_path):
    real_streams.check_kill_and_restart(kind, "plain", tmp_path)
