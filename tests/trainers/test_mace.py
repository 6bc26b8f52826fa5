"""`python -m evenbatch.integrations.mace`, as users run it. `scripts/test-trainers` runs these."""

import json
import subprocess
import sys
import time

import ase.build
import ase.io
import launch
import numpy as np
import pytest
import torch

COUNT, VALID = 24, 5
MODEL = ["--hidden_irreps", "4x0e", "--r_max", 3.0, "--max_ell", 1, "--correlation", 1]
MODEL += ["--E0s", "{29: 0.0}", "--scaling", "no_scaling", "--name", "a", "--plot", "False"]
MODEL += ["--compute_avg_num_neighbors", "False", "--avg_num_neighbors", 12, "--loss", "weighted"]
TRAIN = ["-m", "evenbatch.integrations.mace", *MODEL, "--save_all_checkpoints"]
TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
TWO_RANKS += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
DISTRIBUTED = ["--distributed", "--launcher", "torchrun"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random, cells = tmp_path_factory.mktemp("data"), np.random.RandomState(0), []
    for n in range(COUNT + VALID):
        cell = ase.build.bulk("Cu", a=3.3 + n % 7 / 10) * (2 + n % 4, 1 + n % 3, 1)
        cell.rattle(0.05, seed=n)
        cell.info["REF_energy"] = random.normal() * len(cell)
        cell.arrays["REF_forces"] = random.normal(size=(len(cell), 3))
        cells.append(cell)
    ase.io.write(folder / "train.xyz", cells[:COUNT])
    ase.io.write(folder / "valid.xyz", cells[COUNT:])
    return folder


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
    launch.python(*TWO_RANKS, *TRAIN, *DISTRIBUTED, *usual, *caps, cwd=ours)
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
    with subprocess.Popen([sys.executable, *map(str, [*command, 1000])], cwd=tmp_path) as doomed:
        while doomed.poll() is None and not any(tmp_path.glob("results/*")):
            time.sleep(0.05)
        while doomed.poll() is None and not any(
            row["epoch"] > 1 for row in results(tmp_path, "opt")
        ):
            time.sleep(0.05)
        doomed.kill()
    before = results(tmp_path, "opt")
    launch.python(*command, last := before[-1]["epoch"] + 2, cwd=tmp_path)
    after = results(tmp_path, "opt")[len(before) :]
    atoms = 2 * sum(map(len, ase.io.read(data / "train.xyz", ":")))
    assert after[0]["epoch"] > 0
    assert sum(row["epoch"] == last - 1 for row in after) == -(-atoms // 40)
