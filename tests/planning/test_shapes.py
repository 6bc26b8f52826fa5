"""`shapes` and `rows`."""

import itertools
import json
import pickle

import numpy as np
import pytest
from cases import job
from oracle import all_batches, heavy_tailed, quiet_plan, rows_of, served
from torch.utils.data import DataLoader

from evenbatch import Chunks, DistributedBatchSampler, Plan, PlanError, WeightedLoader
from evenbatch.cli import main

SIZES = heavy_tailed(2000)
GRAPHS = {
    "atoms": heavy_tailed(8000, top=150),
    "edges": heavy_tailed(8000, top=150) * heavy_tailed(8000, 1, 60),
}


def padded_size(plan, sizes, ranks):
    return ranks * sum(np.prod(plan.shape_of(sizes[batch])) for batch in plan.batches())


@pytest.mark.parametrize(
    "mode",
    [
        {"max_total": 900},
        {"max_total": 900, "pad_to_multiple_of": 8, "max_samples": 40},
        {"max_total": 300, "oversize": "skip", "remainder": "drop"},
        {"batch_size": 7, "accumulation_steps": 2},
        {"global_batch_size": 20, "groups": np.arange(2000) % 2},
    ],
)
def test_a_step_has_one_of_a_few_shapes(mode):
    options = {"padded": True, "shapes": 4, "num_replicas": 3, **mode}
    plan = quiet_plan(SIZES, **options)
    assert len(plan.shapes) == plan.stats().shapes == 4
    for rows, width in plan.shapes:
        assert rows * width <= mode.get("max_total", np.inf)
        assert width % mode.get("pad_to_multiple_of", 1) == 0
    for epoch in (0, 1):
        served(plan, SIZES, options, epoch)
        for step in zip(*(plan.batches(epoch, rank) for rank in range(3)), strict=True):
            ((rows, width),) = {plan.shape_of(SIZES[batch]) for batch in step}
            assert all(len(batch) <= rows and SIZES[batch].max() <= width for batch in step)


@pytest.mark.parametrize("mode", [{"max_total": 60}, {"batch_size": 5}])
def test_no_other_widths_waste_less(mode):
    sizes, options = heavy_tailed(300, top=25), {"padded": True, "num_replicas": 2, **mode}
    others = itertools.combinations(range(1, 25), 2)
    least = min(
        padded_size(quiet_plan(sizes, shapes=[*w, 25], **options), sizes, 2) for w in others
    )
    assert padded_size(quiet_plan(sizes, shapes=3, **options), sizes, 2) == least


def test_a_resumed_epoch_on_other_ranks_keeps_to_the_shapes():
    options = {"max_total": 900, "padded": True, "shapes": 3, "num_replicas": 2}
    samplers = job(SIZES, options | {"num_replicas": 3}, job(SIZES, options)[0].state_dict(9))
    passes = [
        [info.shape for _, info in WeightedLoader(DataLoader(range(2000), batch_sampler=sampler))]
        for sampler in samplers
    ]
    assert passes[0] == passes[1] == passes[2] and set(passes[0]) == set(samplers[0].plan.shapes)


def test_given_widths_survive_every_way_of_storing(tmp_path):
    plan = Plan(SIZES, max_total=900, padded=True, shapes=np.array([512, 32, 128, 600]))
    plan.save(tmp_path / "plan")
    for other in (plan, Plan.load(tmp_path / "plan"), pickle.loads(pickle.dumps(plan))):
        assert (other.shapes, other.fingerprint) == (
            [(28, 32), (7, 128), (1, 512)],
            plan.fingerprint,
        )
    sampler = DistributedBatchSampler(plan)
    sampler.load_state_dict(json.loads(json.dumps(sampler.state_dict(3))))
    assert list(sampler) == [batch.tolist() for batch in plan.batches()][3:]


def test_widths_suit_what_a_mixture_draws():
    sizes = np.concatenate([np.full(50, 10), np.full(1000, 50), np.full(1000, 100)])
    mixture = {"sources": [50, 2000], "weights": [20, 1], "num_samples": 4200}
    assert Plan(sizes, max_total=400, padded=True, shapes=2).shapes == [(8, 50), (4, 100)]
    assert Plan(sizes, max_total=400, padded=True, shapes=2, **mixture).shapes == [
        (40, 10),
        (4, 100),
    ]


@pytest.mark.parametrize("caps", [{"atoms": 900}, {"edges": 24_000}])
def test_a_budget_leaves_room_for_padding_graphs_and_little_else(caps):
    plan = Plan(GRAPHS, max_total=caps, shapes=1)
    (shape,) = plan.shapes
    assert caps.items() <= shape.items() and plan.stats().shapes == 1
    for batch in all_batches(plan):
        free_slots = shape["samples"] - len(batch)
        assert 1 <= free_slots <= shape["atoms"] - GRAPHS["atoms"][batch].sum()
        assert plan.shape_of({name: own[batch] for name, own in GRAPHS.items()}) == shape
    spare, fills = shape["samples"] - 8000 / plan.num_steps, plan.stats().fills
    assert spare < 5 and min(fills["edges"], fills["atoms"] + spare / shape["atoms"]) > 0.985


@pytest.mark.parametrize("name", ["qm9", "mad"])
def test_real_graphs_waste_a_hundredth_at_most(real_data, name):
    atoms, edges = (
        np.resize(np.load(real_data / f"sizes/{n}.npy"), 16_000) for n in (name, f"{name}.edges")
    )
    plan = Plan(
        {"atoms": atoms, "edges": edges}, max_total={"atoms": int(32 * atoms.mean())}, shapes=1
    )
    (shape,), fills = plan.shapes, plan.stats().fills
    spare = shape["samples"] - 16_000 / plan.num_steps
    assert min(fills["edges"], fills["atoms"] + spare / shape["atoms"]) >= 0.99


def test_a_batch_lists_its_full_rows_one_after_another():
    options = {"max_total": 512, "rows": 4, "num_replicas": 2}
    plan = Plan(SIZES, **options)
    real = served(plan, SIZES, options)
    assert all(len(rows_of(SIZES, batch, options)) == 4 for mine in real for batch in mine)
    assert plan.num_steps == plan.stats().lower_bound == -(-SIZES.sum() // 4096)


@pytest.mark.parametrize(
    ("sizes", "options", "fix"),
    [
        (SIZES, {"padded": True, "shapes": [64, 128]}, "Add the width 348"),
        (SIZES, {"padded": True, "shapes": [1000]}, "Raise the cap to 1000"),
        (SIZES, {"padded": True, "shapes": [404], "pad_to_multiple_of": 8}, "Round it up"),
        (SIZES, {"padded": True, "shapes": []}, "empty list"),
        (SIZES, {"padded": True, "shapes": 0}, "at least 1"),
        (SIZES, {"padded": True, "shapes": 2, "chunks": Chunks(99)}, "chunks=None"),
        (SIZES, {"padded": True, "shapes": 2, "oversize": "alone"}, "oversize='skip'"),
        (SIZES, {"padded": True, "shapes": 2, "global_batch_size": 9}, "Remove max_total or"),
        (SIZES, {"shapes": 2}, "shapes=1, or padded=True"),
        (SIZES, {"shapes": 1, "max_total": None, "batch_size": 4}, "Give max_total"),
        (SIZES, {"rows": 2, "padded": True}, "max_total alone"),
        (
            GRAPHS,
            {"shapes": 1, "max_total": {"atoms": 150}},
            "Raise it to 157 and pass max_samples=7",
        ),
    ],
)
def test_refusals(sizes, options, fix):
    with pytest.raises(PlanError, match=fix):
        Plan(sizes, **{"max_total": 900} | options)


def test_graphs_of_one_node_get_as_many_slots_as_leave_room():
    assert Plan({"nodes": [1] * 500}, max_total=64, shapes=1).shapes == [
        {"nodes": 64, "samples": 63}
    ]


def test_the_advice_for_a_budget_without_room_works():
    assert Plan(GRAPHS, shapes=1, max_total={"atoms": 157}, max_samples=7).shapes[0]["samples"] == 8


def test_sizes_that_fit_no_shape_are_refused():
    plan = Plan(SIZES, max_total=900, padded=True, shapes=[32, 400])
    for sizes in ([401], [33] * 3):
        with pytest.raises(PlanError, match="do not fit"):
            plan.shape_of(sizes)


def test_the_command_shows_shapes_and_waste(tmp_path, capsys):
    np.save(tmp_path / "sizes.npy", SIZES)
    command = ["plan", str(tmp_path / "sizes.npy"), "--max-total", "900", "--padded", "--shapes"]
    main([*command, "4", "--json"])
    data, plan = (
        json.loads(capsys.readouterr().out),
        Plan(SIZES, max_total=900, padded=True, shapes=4),
    )
    waste = pytest.approx(1 - SIZES.sum() / padded_size(plan, SIZES, 1))
    assert (data["shapes"], data["waste"]["size"], data["waste_by_shapes"]["4"]) == (
        4,
        waste,
        waste,
    )
    main([*command, "32,400", "--html", str(tmp_path / "plan.html")])
    for shown in (capsys.readouterr().out, (tmp_path / "plan.html").read_text()):
        assert "Shapes: 28 × 32; 2 × 400" in shown and "Least waste by number of shapes" in shown
