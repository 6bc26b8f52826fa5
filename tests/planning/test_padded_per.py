"""Samples whose entries are each padded to the batch's longest, as PET's atoms are."""

import itertools
import json

import launch
import numpy as np
import pytest
import torch

from evenbatch import Calibration, LearntCost, Plan, PlanError, Stream, calibrate, predict

GOLDEN = launch.ROOT / "tests/golden"


def structures(count, seed=0):
    random = np.random.default_rng(seed)
    atoms = np.clip(random.lognormal(3, 0.8, count).astype(int), 1, 200)
    return {"atoms": atoms, "neighbors": random.integers(5, 70, count)}


def computed(sizes, batch):
    return int(sizes["atoms"][batch].sum() * sizes["neighbors"][batch].max())


@pytest.mark.parametrize("ranks", [1, 8, 64])
def test_under_a_cap_little_is_padding_or_waiting_and_batches_are_fresh(ranks):
    sizes = structures(20_000)
    plan = Plan(sizes, padded_per="atoms", max_total={"neighbors": 24_000}, num_replicas=ranks)
    table = np.array([[computed(sizes, b) for b in plan.batches(0, r)] for r in range(ranks)])
    assert table.max() <= 24_000
    assert table.max(axis=0).sum() * ranks <= 1.07 * (sizes["atoms"] @ sizes["neighbors"])
    first, second = (
        {
            pair
            for r in range(ranks)
            for b in plan.batches(e, r)
            for pair in itertools.combinations(sorted(b), 2)
        }
        for e in (0, 1)
    )
    assert len(first & second) < 0.15 * len(first)


def test_a_count_keeps_its_random_steps_and_beats_the_best_cut_of_the_sorted_step():
    sizes = structures(240)
    sizes["neighbors"] = (
        np.random.default_rng(1).permutation(240) + 1
    )  # so that one order is sorted
    plan = Plan(sizes, padded_per="atoms", global_batch_size=12, num_replicas=3, cost="neighbors")
    plain = Plan(sizes["atoms"], global_batch_size=12)
    steps = zip(*(plan.batches(0, rank) for rank in range(3)), strict=True)
    for step, drawn in zip(steps, plain.batches(), strict=True):
        assert sorted(np.concatenate(step)) == sorted(drawn)
        order = drawn[np.argsort(sizes["neighbors"][drawn])]
        cuts = (np.split(order, at) for at in itertools.combinations(range(1, 12), 2))
        best = min(max(computed(sizes, run) for run in cut) for cut in cuts)
        assert max(computed(sizes, batch) for batch in step) <= best


def test_steps_under_a_window_are_cut_into_only_as_many_batches_as_pay():
    sizes, options = structures(4000), {"padded_per": "atoms", "window": 1, "cost": "neighbors"}
    plans = [
        Plan(sizes, max_total={"atoms": 512}, batch_overhead=overhead, num_replicas=2, **options)
        for overhead in (0.1, 1000)
    ]
    cheap, dear = (plan.batches_per_step(0) for plan in plans)
    assert len(cheap) == len(dear) and np.mean(cheap) > 2 and set(dear) == {1}
    work = [sum(computed(sizes, b) for r in (0, 1) for b in plan.batches(0, r)) for plan in plans]
    assert work[0] < 0.9 * work[1]


def test_streams_and_predict_keep_the_padded_cap():
    sizes = structures(500)
    options = {"padded_per": "atoms", "max_total": {"neighbors": 15_000}}
    options["measure"] = lambda index: {name: int(own[index]) for name, own in sizes.items()}
    batches = [list(batch) for batch in Stream(range(500), **options)]
    assert sorted(itertools.chain(*batches)) == [*range(500)]
    assert [*predict(lambda b: batches.append(b) or b, range(500), **options)] == [*range(500)]
    assert 14_000 < max(computed(sizes, batch) for batch in batches) <= 15_000


def test_oversize_by_size_skips_only_above_that_cap():
    sizes = {"atoms": [9, 2, 2, 2], "edges": [1, 90, 1, 1]}
    options = {"max_total": {"atoms": 6, "edges": 10}}
    plan = Plan(sizes, oversize={"atoms": "skip"}, **options)
    assert sorted(sorted(batch.tolist()) for batch in plan.batches()) == [[1], [2, 3]]
    assert plan.left_out().tolist() == [0]
    with pytest.raises(PlanError, match="Name only sizes that have a cap"):
        Plan(sizes, oversize={"bonds": "skip"}, **options)
    with pytest.raises(PlanError, match="one oversize for all caps"):
        Stream([], measure=len, oversize={"atoms": "skip"}, **options)


def test_calibration_finds_the_form_by_itself():
    sizes = structures(300)
    model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def collate(indices):
        return torch.ones(int(sizes["atoms"][indices].sum()), sizes["neighbors"][indices].max(), 4)

    def step(batch):
        model(batch).sum().backward()

    found = calibrate(step, range(300), collate, 12_000_000, state=model, sizes=sizes)
    assert found.padded_per == "atoms" and found.worst_memory_error < 0.05


def test_the_golden_files_open():
    cost = LearntCost.load(GOLDEN / "cost_v2.json")
    assert cost.padded_per == "atoms"
    assert cost({"atoms": [7], "neighbors": [10]}) == pytest.approx([2.4e-3])
    found = Calibration.load(GOLDEN / "calibration_v3.json")
    assert found.predict({"atoms": [2, 3], "neighbors": [10, 20]}) == pytest.approx(
        (1_012_500, 0.05)
    )


def test_the_command_shows_the_gain(tmp_path):
    import ase.build
    import ase.io

    cells = [ase.build.bulk("Cu", a=3 + n % 9 / 4) * (1 + n % 4, 2, 2) for n in range(2000)]
    ase.io.write(path := tmp_path / "cells.xyz", cells)
    flags = ["--cutoff", 4.5, "--padded-per", "atoms", "--json"]
    found = json.loads(launch.python("-m", "evenbatch", "plan", path, *flags).stdout)
    assert found["padding"] < found["random"]["padding"] / 2
