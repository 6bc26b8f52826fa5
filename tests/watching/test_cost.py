"""A learnt cost goes into plans, streams and files."""

import json
import pickle

import launch
import numpy as np
import pytest

from evenbatch import Calibration, DistributedBatchSampler, LearntCost, Plan, PlanError, Stream
from evenbatch.cli import main

GOLDEN = launch.ROOT / "tests/golden"
SIZES = np.random.default_rng(0).integers(1, 60, 400)
SQUARES = LearntCost(("size",), {"batch": 0.01, "samples": 0.0, "size^2": 2**-20})
EDGES = LearntCost(("atoms", "edges"), {"batch": 0.02, "atoms": 0.0, "edges": 3e-06})
OPTIONS = {"max_total": 200, "num_replicas": 4}


def test_the_golden_file_opens():
    assert LearntCost.load(GOLDEN / "cost_v1.json") == EDGES == pickle.loads(pickle.dumps(EDGES))


def test_it_and_its_path_give_the_same_batches(tmp_path, capsys):
    SQUARES.save(path := tmp_path / "cost.json")
    np.save(tmp_path / "sizes.npy", SIZES)

    def batches(cost):
        options = OPTIONS | {"cost": cost, "rank": 1}
        stream = Stream(SIZES.tolist(), measure=int, sharded=False, **options)
        return list(DistributedBatchSampler(SIZES, **options)), list(stream)

    assert batches(SQUARES) == batches(path) == batches(str(path))
    assert all(ours != default for ours, default in zip(batches(path), batches(None), strict=True))
    flags = ["--max-total", "200", "--ranks", "4", "--cost", str(path), "--json"]
    assert main(["plan", str(tmp_path / "sizes.npy"), *flags]) == 0
    assert str(Plan(SIZES, cost=SQUARES, **OPTIONS).stats().balance)[:6] in capsys.readouterr().out


def test_a_single_size_needs_no_name():
    assert SQUARES({"tokens": [1024]}).tolist() == [1]
    assert LearntCost(("tokens",), {"tokens": 2.0})([3]).tolist() == [6]


@pytest.mark.parametrize("sizes", [SIZES, {"atoms": SIZES}, {"a": SIZES, "b": SIZES}])
def test_other_sizes_are_refused(sizes):
    with pytest.raises(PlanError, match=r"learnt on the sizes \['atoms', 'edges'\]"):
        Plan(sizes, batch_size=4, cost=EDGES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved(tmp_path, encoding):
    text = (GOLDEN / "cost_v1.json").read_text().replace("\n", "\r\n")
    (path := tmp_path / "cost.json").write_bytes(text.encode(encoding))
    assert LearntCost.load(path) == EDGES


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "newer format"),
        ({"kind": "calibration"}, "holds a calibration"),
        ({"seconds": {"bonds": 1}}, "no whole saved cost"),
        ({"seconds": {"edges": "a"}}, "no whole saved cost"),
        ({"names": []}, "no whole saved cost"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, change, words):
    data = json.loads((GOLDEN / "cost_v1.json").read_text())
    (path := tmp_path / "cost.json").write_text(json.dumps(data | change))
    with pytest.raises(PlanError, match=words):
        Plan(SIZES, batch_size=4, cost=path)


def test_no_other_file_is_replaced(tmp_path):
    Calibration.load(GOLDEN / "calibration_v2.json").save(path := tmp_path / "a.json")
    with pytest.raises(PlanError, match="is kept"):
        EDGES.save(path)
