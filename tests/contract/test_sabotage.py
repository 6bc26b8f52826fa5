"""The suite can fail: each promise is broken on purpose, and the suite names that promise."""

import pytest

from contract import runs
from contract.promises import PROMISES, Broken, Trial
from contract.rows import HERE


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize("row", [row for row in HERE if row.id == "loop: plan, cap, 2 ranks"])
def test_a_broken_promise_is_noticed(row, promise, tmp_path):
    with pytest.raises(Broken, match=f"^{promise}: "):
        Trial(row, tmp_path, runs.preload_for(HERE), sabotage=promise).check()
