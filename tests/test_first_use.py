"""What a fresh process meets."""

import shutil

import launch
import pytest

from evenbatch.planning import _machine_code


def test_small_plans_load_neither_torch_nor_numba():
    launch.python(
        "-c",
        "import sys, evenbatch\n"
        "list(evenbatch.Plan(range(3000), max_total=30_000, num_replicas=4).batches())\n"
        "assert not {'torch', 'numba'} & set(sys.modules)",
    )


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    # Files in the place of the folders stop root too, which permissions would not.
    package = tmp_path / "evenbatch"
    shutil.copytree(
        launch.ROOT / "src" / "evenbatch", package, ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "planning" / "__pycache__").touch()
    (tmp_path / "home").touch()
    blocked = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    done = launch.python(
        "-c",
        "import evenbatch; plan = evenbatch.Plan([1] * 30_000, batch_size=8)\n"
        "print(evenbatch.__file__, len(next(plan.batches())))",
        env={**blocked, "PYTHONPATH": str(tmp_path)},
    )
    assert done.stdout.split() == [str(package / "__init__.py"), "8"]
    assert not [*tmp_path.rglob("*.nbi"), *tmp_path.rglob("*.kernel")]


@pytest.mark.skipif(not _machine_code.SUPPORTED, reason="Numba's own cache is used here")
def test_later_processes_need_no_numba_and_damaged_code_is_compiled_again(tmp_path):
    def run():
        program = (
            "import sys, evenbatch; plan = evenbatch.Plan([1] * 30_000, batch_size=8)\n"
            "print(next(plan.batches()).sum(), 'numba' in sys.modules)"
        )
        return launch.python("-c", program, env={"NUMBA_CACHE_DIR": str(tmp_path)}).stdout.split()

    total, compiled = run()
    assert compiled == "True" and run() == [total, "False"]
    for path in tmp_path.rglob("*.kernel"):
        path.write_bytes(path.read_bytes()[:-20])
    assert run() == [total, "True"] and run() == [total, "False"]
