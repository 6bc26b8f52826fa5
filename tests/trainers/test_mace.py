"""`python -m evenbatch.integrations.mace`, as users run it. `scripts/test-trainers` runs these."""

import json

import ase.build
import ase.io
import crystals
import launch
import numpy as np
import pytest
import torch
from crystals import COUNT, VALID

MODEL = ["--hidden_irreps", "4x0e", "--r_max", 3.0, "--max_ell", 1, "--correlation", 1]
MODEL += ["--E0s", "{29: 0.0}", "--scaling", "no_scaling", "--name", "a", "--plot", "False"]
MODEL += ["--compute_avg_num_neighbors", "False", "--avg_num_neighbors", 12, "--loss", "weighted"]
TRAIN = ["-m", "evenbatch.integrations.mace", *MODEL, "--save_all_checkpoints"]
DISTRIBUTED = ["--distributed", "--launcher", "torchrun"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crystals.written(tmp_path_factory.mktemp("data"), "REF_energy", "REF_forces")


def files(data):
    return ["--train_file", data / "train.xyz", "--valid_file", data / "valid.xyz"]


def results(folder, mode):
    (path,) = folder.glob("results/*_train.txt")
    return [row for row in map(json.loads, path.read_text().splitlines()) if row["mode"] == mode]


def figures(folder):
    return [[row[name] for name in ("loss", "rmse_e", "rmse_f")] for row in results(folder, "eval")]


def weights(folder, epoch):
    (path,) = folder.glob(f"checkpoints/*epoch-{epoch}.pt")
    return torch.load(path, weights_only=False)["model"]


def test_two_ranks_under_a_cap_train_as_stock_mace_does_on_one_batch(data, tmp_path):
    """With all structures in each step, the order of a shuffle does not matter."""
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    stock.mkdir(), ours.mkdir()
    usual = [*files(data), "--max_num_epochs", 3, "--ema"]
    whole = ["--batch_size", COUNT, "--valid_batch_size", VALID, "--save_all_checkpoints"]
    launch.python("-m", "mace.cli.run_train", *MODEL, *usual, *whole, cwd=stock)
    caps = ["--max-atoms", 30, "--max-edges", 400, "--keep-batch-size", "--batch_size", COUNT // 2]
    launch.python(*launch.TWO_RANKS, *TRAIN, *DISTRIBUTED, *usual, *caps, cwd=ours)
    torch.testing.assert_close(weights(ours, 2), weights(stock, 2), rtol=1e-6, atol=1e-9)
    # Stock MACE divides a batch's mean loss by its structures once more.
    expected = np.array(figures(stock)) * [VALID, 1, 1]
    np.testing.assert_allclose(figures(ours)[-3:], expected[-3:], rtol=1e-6)
    assert len(results(ours, "opt")) == 3


def test_a_killed_run_on_shards_and_two_heads_goes_on(data, tmp_path):
    shards = [
        "--h5_prefix",
        f"{tmp_path}/",
        "--num_process",
        2,
        "--r_max",
        3.0,
        "--E0s",
        "{29: 0.0}",
    ]
    launch.python("-m", "mace.cli.preprocess_data", *files(data), *shards, cwd=tmp_path)
    heads = {
        "shards": {"train_file": str(tmp_path / "train"), "valid_file": str(tmp_path / "val")},
        "frames": {"train_file": str(data / "train.xyz"), "valid_file": str(data / "valid.xyz")},
    }
    command = [*TRAIN, "--heads", heads, "--atomic_numbers", "[29]", "--max-atoms", 40]
    command += ["--restart_latest", "--max_num_epochs"]
    launch.killed_when(
        lambda: (
            any(tmp_path.glob("results/*"))
            and any(row["epoch"] > 1 for row in results(tmp_path, "opt"))
        ),
        *command,
        1000,
        cwd=tmp_path,
    )
    before = results(tmp_path, "opt")
    launch.python(*command, last := before[-1]["epoch"] + 2, cwd=tmp_path)
    after = results(tmp_path, "opt")[len(before) :]
    atoms = 2 * sum(map(len, ase.io.read(data / "train.xyz", ":")))
    assert after[0]["epoch"] > 0
    assert sum(row["epoch"] == last - 1 for row in after) == -(-atoms // 40)


def test_a_memory_limit_takes_the_place_of_a_cap(data, tmp_path):
    steps = []
    for limit in ("12MB", "200MB"):
        (folder := tmp_path / limit).mkdir()
        done = launch.python(
            *TRAIN, *files(data), "--max_num_epochs", 1, "--memory-limit", limit, cwd=folder
        )
        assert "A full batch is predicted to leave" in done.stdout
        steps.append(len(results(folder, "opt")))
    assert steps[0] > steps[1] == 1
