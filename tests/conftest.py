import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from evenbatch.planning.base import _jit

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this binds to 127.0.0.1
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EVENBATCH_TEST_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests make thousands of small plans, which together repay the compiler.
_jit._LARGE_INPUT = 0


@pytest.fixture
def real_data():
    """The optional folder of real datasets that docs/benchmarks.md describes."""
    folder = os.environ.get("EVENBATCH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("EVENBATCH_DATA names no folder of real data")
    return Path(folder)


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EVENBATCH_CACHE", str(tmp_path_factory.mktemp("cache")))
