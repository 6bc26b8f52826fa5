"""Each example, on two real processes: a rank is killed in mid-epoch, and the job is restarted."""

import collections
import functools
import json

import launch
import local_ray
import pytest
import torch
import toy

pytestmark = pytest.mark.frameworks


def check_training(folder):
    """Every sample once an epoch, new batches each epoch, and the weights of one process."""
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    resumed = next(entry for entry in log if not entry["doomed"])
    assert any(entry["doomed"] and entry["step"] >= resumed["step"] for entry in log)
    log = [entry for entry in log if not entry["doomed"] or entry["step"] < resumed["step"]]
    assert {entry["doomed"] for entry in log if entry["epoch"] == resumed["epoch"]} == {True, False}

    epochs, steps = collections.defaultdict(set), collections.defaultdict(list)
    for entry in log:
        epochs[entry["epoch"]].add(frozenset(entry["indices"]))
        steps[entry["step"]] += entry["indices"]
    for epoch in range(toy.EPOCHS):
        seen = [i for entry in log if entry["epoch"] == epoch for i in entry["indices"]]
        assert sorted(seen) == list(range(48))
    assert all(len(epochs[a] & epochs[b]) < len(epochs[a]) / 2 for a, b in [(0, 1), (1, 2), (0, 2)])

    model, dataset = toy.Model(), toy.Sequences()
    optimiser = torch.optim.SGD(model.parameters(), toy.RATE)
    for step in sorted(steps):
        optimiser.zero_grad()
        model(**toy.collate([dataset[i] for i in steps[step]]))["loss"].backward()
        optimiser.step()
    for ours, theirs in zip(model.parameters(), torch.load(folder / "final.pt"), strict=True):
        torch.testing.assert_close(ours.detach(), theirs, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "die_at", "ranks_after"),
    [
        ("with_ddp.py", 17, 2),
        ("with_ddp.py", 17, 3),
        ("with_ddp.py --fsdp", 17, 2),
        ("with_torchdata.py", 17, 2),
        ("with_pyg.py", 17, 2),
        ("with_lightning.py", 11, 2),
        ("with_lightning.py", 11, 1),
        ("with_accelerate.py", 11, 2),
        ("with_transformers.py", 11, 2),
    ],
)
def test_a_killed_job_goes_on(tmp_path, example, die_at, ranks_after):
    command = [*f"examples/frameworks/{example}".split(), "--folder", tmp_path]
    killed = launch.torchrun(*command, "--die-at", die_at, check=False, env=launch.STRICT)
    assert "SIGKILL" in killed.stderr, killed.stderr[-6000:]
    launch.torchrun(*command, ranks=ranks_after, env=launch.STRICT)
    check_training(tmp_path)


@pytest.mark.slow
def test_a_killed_ray_job_goes_on(tmp_path):
    with local_ray.running(cpus=3) as address:
        script = launch.ROOT / "examples/frameworks/with_ray.py"
        run = functools.partial(
            launch.python, script, "--folder", tmp_path, env={"RAY_ADDRESS": address}
        )
        assert run("--die-at", 17, check=False).returncode
        run()
    check_training(tmp_path)


@pytest.fixture(scope="module")
def newcomer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newcomer")
    launch.torchrun("tests/ranks/newcomer.py", folder)
    return launch.by_rank(folder)


@pytest.mark.xdist_group("newcomer")
@pytest.mark.parametrize(
    ("case", "fix"),
    [
        ("accelerate", "evenbatch.integrations.accelerate.prepare"),
        ("trainer, prepared", "EvenBatchTrainer"),
        ("trainer, unprepared", "Call set_epoch"),
        ("lightning", "use_distributed_sampler=False"),
        ("lightning, other cap", "ElasticResume"),
    ],
)
def test_a_newcomer_is_told_the_fix(newcomer, case, fix):
    assert all(fix in record[case] for record in newcomer)


@pytest.mark.xdist_group("newcomer")
def test_lightning_advances_the_epoch_by_itself(newcomer):
    epochs = [
        a + b for a, b in zip(*(record["lightning epochs"] for record in newcomer), strict=True)
    ]
    assert [sorted(i for batch in epoch for i in batch) for epoch in epochs] == [
        list(range(48))
    ] * 3
    assert len({frozenset(map(frozenset, epoch)) for epoch in epochs}) == 3


@pytest.mark.xdist_group("newcomer")
def test_a_filler_does_not_count_in_a_language_models_loss(newcomer):
    ours, alone = newcomer[0]["language model"]
    assert ours == pytest.approx(alone, rel=1e-4, abs=1e-7)


def test_the_processes_of_one_replica_get_the_same_batches(tmp_path):
    launch.torchrun("tests/ranks/meshes.py", tmp_path)
    first, second = launch.by_rank(tmp_path)
    assert first == second and len(first) == 3
    for batches in first.values():
        assert sorted(index for batch in batches for index in batch) == list(range(60))
