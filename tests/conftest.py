import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EVENBATCH_TEST_EXAMPLES", "250")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def real_data():
    """The optional folder of real datasets that docs/benchmarks.md describes."""
    folder = os.environ.get("EVENBATCH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("EVENBATCH_DATA names no folder of real data")
    return Path(folder)
