"""`groups` and `min_samples`."""

import json
import pickle

import numpy as np
import pytest
from oracle import all_batches, heavy_tailed, quiet_plan, served

from evenbatch import Chunks, Plan, PlanError
from evenbatch.cli import main

SIZES = heavy_tailed(101, top=40)
BUCKETS = np.array(["wide", "tall", "square"])[np.arange(101) % 3]
MODES = [
    {"batch_size": 4},
    {"global_batch_size": 9, "padded": True},
    {"max_total": 120},
    {"max_total": 120, "padded": True},
]


@pytest.mark.parametrize("mode", MODES)
def test_a_step_holds_one_label(mode):
    options = {"groups": BUCKETS, "num_replicas": 2, **mode}
    plan = quiet_plan(SIZES, **options)
    orders = set()
    for epoch in range(6):
        served(plan, SIZES, options, epoch)
        steps = zip(plan.batches(epoch, 0), plan.batches(epoch, 1), strict=True)
        labels = [set(BUCKETS[np.concatenate(step)]) for step in steps]
        assert all(len(label) == 1 for label in labels)
        orders.add(str(labels))
    assert len(orders) > 1


def test_labels_of_any_kind_and_stored_plans_give_the_same_batches(tmp_path):
    numbers = np.arange(101) % 3
    plan = Plan(SIZES, batch_size=4, groups=numbers)
    plan.save(tmp_path / "plan")
    others = [Plan.load(tmp_path / "plan"), pickle.loads(pickle.dumps(plan))]
    for labels in (numbers * 1e6, [f"head {n}" for n in numbers], [(n, "x") for n in numbers]):
        others.append(Plan(SIZES, batch_size=4, groups=labels))
    for other in others:
        assert other.fingerprint == plan.fingerprint != Plan(SIZES, batch_size=4).fingerprint
        assert all(map(np.array_equal, all_batches(other), all_batches(plan)))


def test_a_number_and_its_text_are_different_labels():
    assert Plan([1] * 4, batch_size=4, groups=[1, "1", 1, "1"]).num_steps == 2


def test_a_group_below_one_step_is_dropped_and_listed():
    plan = Plan([1] * 9, batch_size=4, groups=[0] * 8 + [1], drop_last=True)
    assert (plan.num_steps, plan.left_out().tolist()) == (2, [8])


def test_draws_keep_their_sources_shares_across_groups():
    options = {"sources": [80, 21], "weights": [1, 1], "num_samples": 60, "groups": BUCKETS}
    plan = Plan(SIZES, batch_size=4, **options)
    drawn = np.concatenate([batch for epoch in range(50) for batch in plan.batches(epoch)])
    assert len(drawn) == 3000 and abs((drawn < 80).mean() - 0.5) < 0.01


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"groups": BUCKETS[1:]}, "a label for each of the 101"),
        ({"groups": [None] * 101}, r"groups\[0\] is None"),
        ({"groups": [0.5] * 100 + [np.nan]}, r"groups\[100\] is nan"),
        ({"groups": BUCKETS, "chunks": Chunks(10)}, "chunks=None"),
        ({"min_samples": 5}, "above batch_size"),
        ({"min_samples": 4}, "remainder='drop'"),
        ({"groups": [0] * 100 + [1], "min_samples": 2}, "the group of sample 100"),
        ({"batch_size": None, "max_total": 41, "min_samples": 9}, "Raise the cap"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(PlanError, match=words):
        Plan(SIZES, **{"batch_size": 4} | options)


@pytest.mark.parametrize("mode", [*MODES, {"batch_size": 4, "chunks": Chunks(30)}])
def test_no_batch_is_below_min_samples(mode):
    options = {"min_samples": 3, "num_replicas": 2, **mode}
    served(quiet_plan(SIZES, **options), SIZES, options)


def test_one_giant_does_not_get_a_rank_to_itself():
    sizes, options = [1000] + [1] * 15, {"global_batch_size": 16, "num_replicas": 2}
    assert sorted(map(len, all_batches(Plan(sizes, **options), 2))) == [1, 15]
    assert sorted(map(len, all_batches(Plan(sizes, min_samples=2, **options), 2))) == [2, 14]


def test_the_command_reads_labels_as_they_are_saved(tmp_path, capsys):
    np.save(tmp_path / "sizes.npy", SIZES)
    (tmp_path / "labels.txt").write_bytes(("\r\n".join(BUCKETS) + "\r\n\r\n").encode("utf-16"))
    flags = ["--groups", tmp_path / "labels.txt", "--global-batch-size", 8, "--max-total", 90]
    main(
        [
            "plan",
            *map(str, [tmp_path / "sizes.npy", *flags, "--json", "--html", tmp_path / "a.html"]),
        ]
    )
    plan = Plan(SIZES, global_batch_size=8, max_total=90, groups=BUCKETS)
    assert json.loads(capsys.readouterr().out)["fingerprint"] == plan.fingerprint


@pytest.mark.parametrize("mode", MODES)
def test_a_groups_batches_do_not_depend_on_what_was_asked_before(mode):
    """Groups make steps ahead, and keep them for the rank that asked."""
    sizes = heavy_tailed(1200, top=40)

    def plan():
        return quiet_plan(sizes, groups=np.arange(1200) % 12, num_replicas=2, **mode)

    expected = [[batch.tolist() for batch in plan().batches(rank=rank)] for rank in (0, 1)]
    shared = plan()
    for step in np.random.default_rng(0).permutation(shared.num_steps).tolist():
        for rank in (0, 1):
            batch = next(iter(shared.batches(rank=rank, start_step=step)))
            assert batch.tolist() == expected[rank][step]
            batch[:] = 0  # it is the caller's own
