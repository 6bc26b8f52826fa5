import json

import launch
import numpy as np
import pytest
from oracle import heavy_tailed

from evenbatch import Plan
from evenbatch.cli import main

SIZES = heavy_tailed(500)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", SIZES)
    np.save("b.npy", SIZES[::-1])


def test_the_built_in_example(capsys):
    assert main(["plan", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["samples"], data["steps"], data["left_out"]) == (1_580_312, 6018, 0)
    assert min(data["fill"], data["balance"]) > 0.999
    assert 0.79 < data["random"]["balance"] < 0.81


def test_the_table(capsys):
    assert main(["plan", "a.npy", "--max-total", "200", "--oversize", "skip"]) == 0
    out = capsys.readouterr().out
    for word in ("steps", "fill", "balance", "is predicted", "heaviest batch", "random fixed-size"):
        assert word in out
    assert f"Left out: samples {np.flatnonzero(SIZES > 200)[0]}" in out


@pytest.mark.parametrize(
    ("flags", "sizes", "options"),
    [
        (
            "a.npy --max-total 900 --min-total 9 --max-samples 40 --ranks 2 --cost-power 2",
            SIZES,
            {
                "max_total": 900,
                "min_total": 9,
                "max_samples": 40,
                "num_replicas": 2,
                "cost": lambda n: n**2,
            },
        ),
        (
            "a.npy b.npy --batch-size 4 --padded --pad-to-multiple-of 8 --window 3 --drop-last",
            np.append(SIZES, SIZES[::-1]),
            {
                "batch_size": 4,
                "padded": True,
                "pad_to_multiple_of": 8,
                "window": 3,
                "drop_last": True,
            },
        ),
        (
            "x=a.npy y=b.npy --max-total x=500 --max-total y=600 --cost y --seed 3 --no-shuffle",
            {"x": SIZES, "y": SIZES[::-1]},
            {"max_total": {"x": 500, "y": 600}, "cost": "y", "seed": 3, "shuffle": False},
        ),
        (
            "a.npy --global-batch-size 9 --accumulation-steps 2 --cost b.npy",
            SIZES,
            {"global_batch_size": 9, "accumulation_steps": 2, "cost": SIZES[::-1]},
        ),
    ],
)
def test_flags_reach_the_plan(capsys, flags, sizes, options):
    assert main(["plan", *flags.split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["fingerprint"] == Plan(sizes, **options).fingerprint


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.npy --max-total 10", "exceed max_total=10"),
        ("a.npy", "exactly one of"),
        ("a.npy --max-total ten", "takes a whole number"),
        ("missing.npy --batch-size 2", "missing.npy"),
    ],
)
def test_errors_come_without_a_traceback(flags, message):
    done = launch.python("-m", "evenbatch", "plan", *flags.split(), check=False)
    assert done.returncode == 1
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("padded", [[], ["--padded"]])
def test_padding_is_shown_only_where_it_applies(padded, tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.arange(1, 200))
    main(["plan", str(tmp_path / "a.npy"), "--max-total", "400", *padded])
    assert ("\npadding " in capsys.readouterr().out) == bool(padded)


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        ("a.npy --max-total 500 --in-memory 2", "--samples-per-chunk"),
        ("a.npy --max-total 500 --loader-workers 0", "--samples-per-chunk"),
        ("a.npy --batch-size 5 --padded --short-batches", "--samples-per-chunk"),
        ("--cutoff 5", "a SOURCE"),
        ("--column length", "a SOURCE"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_an_error(arguments, needed, capsys):
    assert main(["plan", *arguments.split()]) == 1
    assert f"has no effect without {needed}" in capsys.readouterr().err


def test_numbers_are_spelt_as_in_python(capsys):
    assert main(["plan", "a.npy", "--max-total", "1e3", "--max-samples", "1_000", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == Plan(SIZES, max_total=1000).num_steps
