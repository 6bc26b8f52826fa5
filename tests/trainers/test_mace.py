"""`python -m evenbatch.integrations.mace`, as users run it. `scripts/test-trainers` runs these."""

import json
import re

import ase.build
import ase.io
import crystals
import launch
import pytest

MODEL = ["--hidden_irreps", "4x0e", "--r_max", 3.0, "--max_ell", 1, "--correlation", 1]
MODEL += ["--E0s", "{29: 0.0}", "--scaling", "no_scaling", "--name", "a", "--plot", "False"]
MODEL += ["--compute_avg_num_neighbors", "False", "--avg_num_neighbors", 12, "--loss", "weighted"]
TRAIN = ["-m", "evenbatch.integrations.mace", *MODEL, "--save_all_checkpoints"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crystals.written(tmp_path_factory.mktemp("data"), "REF_energy", "REF_forces")


def files(data):
    return ["--train_file", data / "train.xyz", "--valid_file", data / "valid.xyz"]


def results(folder, mode):
    (path,) = folder.glob("results/*_train.txt")
    return [row for row in map(json.loads, path.read_text().splitlines()) if row["mode"] == mode]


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


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    launch.python(*TRAIN, *files(data), "--max_num_epochs", 1, "--max-atoms", 40, cwd=folder)
    return folder / "a.model"


# The command, on a device that holds 30 atoms. It prints the atoms of each forward pass.
ON_A_SMALL_DEVICE = """
import runpy, torch
def check(module, arguments):
    if hasattr(module, "r_max") and hasattr(module, "interactions"):
        print("atoms", atoms := len(arguments[0]["positions"]))
        if atoms > 30:
            raise torch.OutOfMemoryError("CUDA out of memory.")
torch.nn.modules.module.register_module_forward_pre_hook(check)
runpy.run_module("evenbatch.integrations.mace", run_name="__main__")
"""


def test_eval_writes_what_mace_writes(data, model, tmp_path):
    flags = ["--configs", data / "train.xyz", "--model", model, "--info_prefix", "our_"]
    flags += ["--compute_stress", "--return_descriptors", "--return_node_energies"]
    launch.python("-m", "mace.cli.eval_configs", *flags, "--output", tmp_path / "stock.xyz")
    expected = ase.io.read(tmp_path / "stock.xyz", ":")
    ours = ["eval", *flags, "--output", tmp_path / "ours.xyz.gz"]

    def check_file():
        for stock, atoms in zip(expected, ase.io.read(ours[-1], ":"), strict=True):
            assert [*atoms.info, *atoms.arrays] == [*stock.info, *stock.arrays]
            for name, value in (atoms.info | atoms.arrays).items():
                assert value == pytest.approx((stock.info | stock.arrays)[name], abs=1e-7)
        ours[-1].unlink()

    done = launch.python("-c", ON_A_SMALL_DEVICE, *ours, "--max-atoms", 100, "--max-edges", 9999)
    assert 90 < max(map(int, re.findall(r"atoms (\d+)", done.stdout))) <= 100
    assert "the cap has settled at" in done.stderr
    check_file()
    launch.python("-m", "evenbatch.integrations.mace", *ours, "--memory-limit", "12MB")
    check_file()


def test_eval_keeps_what_came_before_a_structure_that_does_not_fit(data, model, tmp_path):
    structures = ase.io.read(data / "train.xyz", ":9")
    ase.io.write(source := tmp_path / "in.xyz", [*structures, ase.build.bulk("Cu") * 4] * 2)
    command = ["-c", ON_A_SMALL_DEVICE, "eval", "--configs", source, "--model", model]
    done = launch.python(*command, "--max-atoms", 25, "--output", tmp_path / "out.xyz", check=False)
    assert done.returncode == 1 and "position 9, with {'atoms': 64}" in done.stderr
    assert [*map(len, ase.io.read(tmp_path / "out.xyz", ":"))] == [*map(len, structures)]

    done = launch.python(*command, "--max-atoms", 25, "--output", source, check=False)
    assert "Name another file" in done.stderr and len(ase.io.read(source, ":")) == 20


def test_watching_alone_changes_no_batch(data, tmp_path):
    """MACE's loss waits for the other rank, which must not hide the rank's own time."""
    given = [*MODEL, *files(data), "--batch_size", 2, "--max_num_epochs", 1]
    given += ["--distributed", "--launcher", "torchrun"]
    commands = {"stock": ["-m", "mace.cli.run_train"], "watched": [*TRAIN[:2], "--watch"]}
    for name, command in commands.items():
        (tmp_path / name).mkdir()
        done = launch.python(*launch.TWO_RANKS, *command, *given, cwd=tmp_path / name)
    losses = [[row["loss"] for row in results(tmp_path / name, "opt")] for name in commands]
    assert losses[0] == losses[1] and len(losses[0]) == 6
    assert "is from uneven batches" in done.stdout and "steps of 2 ranks" in done.stdout


def test_eval_keeps_an_earlier_output_until_it_has_a_result(data, model, tmp_path):
    structures = ase.io.read(data / "train.xyz", ":3")
    ase.io.write(source := tmp_path / "in.xyz", [*structures, ase.build.bulk("Ag")])
    (output := tmp_path / "out.xyz").write_text("earlier")
    flags = ["--configs", source, "--model", model, "--output", output, "--max-atoms", 100]
    done = launch.python("-m", "evenbatch.integrations.mace", "eval", *flags, check=False)
    assert done.returncode and output.read_text() == "earlier"


def test_a_set_below_the_batch_size_trains_and_restarts_on_its_calibration(data, tmp_path):
    ase.io.write(tmp_path / "six.xyz", ase.io.read(data / "train.xyz", ":6"))
    command = [*TRAIN, *files(data), "--train_file", "six.xyz", "--memory-limit", "12MB"]
    log = launch.python(*command, "--max_num_epochs", 1, cwd=tmp_path).stdout
    assert results(tmp_path, "opt") and "A full batch is predicted" in log
    assert "Batch size" not in log and "gradient updates" not in log
    assert "from the training set" in log and "from the validation set 'Default'" in log
    again = launch.python(*command, "--max_num_epochs", 2, "--restart_latest", cwd=tmp_path).stdout
    assert "A full batch is predicted" not in again
    assert re.findall(r"\d+ steps? an epoch", again) == re.findall(r"\d+ steps? an epoch", log)


def test_a_version_that_steps_without_our_loss_is_refused(data, tmp_path):
    (script := tmp_path / "other_version.py").write_text(
        "import runpy, torch, mace.cli.run_train as run\n"
        "run.main = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1).step\n"
        "runpy.run_module('evenbatch.integrations.mace', run_name='__main__')\n"
    )
    done = launch.python(script, *MODEL, *files(data), "--max-atoms", 40, cwd=tmp_path, check=False)
    assert done.returncode and "weights do not reach mace-torch's loss" in done.stderr
