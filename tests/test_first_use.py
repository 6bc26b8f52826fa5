"""What a fresh process meets."""

import shutil

import launch
import pytest

from evenbatch import Plan
from evenbatch.planning.base import _machine_code

ALWAYS = {"EVENBATCH_COMPILE": "always"}
KEEPS_OBJECT_CODE = _machine_code.is_usable(launch.python)


def with_own_cache(program, folder):
    settings = {"NUMBA_CACHE_DIR": str(folder), "EVENBATCH_COMPILE": "auto"}
    start = "import logging, sys, evenbatch, numpy as np; logging.basicConfig(level='INFO')\n"
    return launch.python("-c", start + program, env=settings)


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
    (package / "planning" / "base" / "__pycache__").touch()
    (tmp_path / "home").touch()
    blocked = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    done = launch.python(
        "-c",
        "import evenbatch; plan = evenbatch.Plan([1] * 30_000, batch_size=8)\n"
        "print(evenbatch.__file__, len(next(plan.batches())))",
        env={**blocked, **ALWAYS, "PYTHONPATH": str(tmp_path)},
    )
    assert done.stdout.split() == [str(package / "__init__.py"), "8"]
    assert not [*tmp_path.rglob("*.nbi"), *tmp_path.rglob("*.kernel")]


@pytest.mark.skipif(not KEEPS_OBJECT_CODE, reason="Numba's own cache is used here")
def test_later_processes_need_no_numba_and_damaged_code_is_compiled_again(tmp_path):
    def run():
        program = (
            "import sys, evenbatch; plan = evenbatch.Plan([1] * 30_000, batch_size=8)\n"
            "print(next(plan.batches()).sum(), 'numba' in sys.modules)"
        )
        settings = {**ALWAYS, "NUMBA_CACHE_DIR": str(tmp_path)}
        return launch.python("-c", program, env=settings).stdout.split()

    total, compiled = run()
    assert compiled == "True" and run() == [total, "False"]
    for path in tmp_path.rglob("*.kernel"):
        path.write_bytes(path.read_bytes()[:-20])
    assert run() == [total, "True"] and run() == [total, "False"]


def test_a_loop_of_small_plans_never_compiles(tmp_path):
    program = (
        "from evenbatch.planning.base import _jit; _jit._PATIENCE = 0.5\n"
        "step = 0\n"
        "while _jit._work.seconds_in_all < 1:\n"
        "    step += 1\n"
        "    sizes = np.random.default_rng(step).integers(1, 500, 256)\n"
        "    list(evenbatch.Plan(sizes, max_total=2048, num_replicas=8).batches())\n"
        "assert 'numba' not in sys.modules"
    )
    assert "compiling" not in with_own_cache(program, tmp_path).stderr


@pytest.mark.skipif(not KEEPS_OBJECT_CODE, reason="Numba's own cache is used here")
def test_a_large_plan_compiles_in_its_first_run_and_says_so_on_a_terminal(tmp_path):
    program = (
        "sys.stderr.isatty = lambda: True\n"
        "large = evenbatch.Plan(np.arange(100_000) % 50, batch_size=8, num_replicas=2)\n"
        "evenbatch.Plan([1, 2], batch_size=1)\n"
        "list(large.batches())"
    )
    first, second = (with_own_cache(program, tmp_path).stderr for _ in range(2))
    assert first.count("compiling the planner") == 1 and "compiling split_sums" in first
    assert "compiling" not in second


def test_a_smaller_plan_leaves_nothing_for_later_runs(tmp_path):
    program = "list(evenbatch.Plan(np.arange(90_000) % 50, batch_size=8, num_replicas=2).batches())"
    assert "compiling" not in with_own_cache(program, tmp_path).stderr
    assert not [*tmp_path.iterdir()]


def test_kernels_compile_in_a_zip_archive(tmp_path):
    archive = shutil.make_archive(tmp_path / "code", "zip", launch.ROOT / "src", "evenbatch")
    program = (
        "import evenbatch; plan = evenbatch.Plan(range(1, 300), batch_size=8)\n"
        "print(evenbatch.__file__, next(plan.batches()).tolist())"
    )
    done = launch.python("-c", program, env={**ALWAYS, "PYTHONPATH": archive})
    expected = next(Plan(range(1, 300), batch_size=8).batches()).tolist()
    assert done.stdout.startswith(archive) and done.stdout.endswith(f" {expected}\n")


def test_kernels_of_one_name_are_kept_apart(tmp_path):
    for number in (1, 2):
        (tmp_path / f"module{number}.py").write_text(
            "from evenbatch.planning.base import kernel\n"
            f"@kernel\ndef first(values):\n    return values[0] + {number}\n"
        )
    program = (
        "import module1, module2, numpy as np; zero = np.zeros(1, np.int64)\n"
        "print(module1.first(zero), module2.first(zero))"
    )
    settings = {**ALWAYS, "NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    for _ in ("compiled", "cached"):
        assert launch.python("-c", program, env=settings).stdout.split() == ["1", "2"]
