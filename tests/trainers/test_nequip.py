"""`nequip-train` with our `_target_`, as users run it. `scripts/test-trainers` runs these."""

import json

import ase.io
import crystals
import launch
import numpy as np
import pytest
import torch
from crystals import COUNT, VALID
from nequip.data.dataset import ASEDataset, NequIPLMDBDataset
from nequip.data.transforms import NeighborListTransform

from evenbatch import read_sizes, sizes_of

OURS = {"_target_": "evenbatch.integrations.nequip.dataloader"}
TRAIN = ["-m", "nequip.scripts.train", "--config-name", "config"]
SHARED = {"seed": 1, "model_dtype": "float64", "type_names": ["Cu"], "r_max": 3.0, "l_max": 1}
SHARED |= {
    "num_layers": 1,
    "avg_num_neighbors": "${training_data_stats:num_neighbors_mean}",
    "per_type_energy_shifts": "${training_data_stats:per_atom_energy_mean}",
    "per_type_energy_scales": "${training_data_stats:forces_rms}",
}
MODELS = {
    "nequip": {"_target_": "nequip.model.NequIPGNNModel", "num_features": 4, "parity": False},
    "allegro": {"_target_": "allegro.model.AllegroModel", "num_scalar_features": 4},
}
MODELS["allegro"] |= {
    "num_tensor_features": 2,
    "radial_chemical_embed": {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crystals.written(tmp_path_factory.mktemp("data"))


def command(folder, data, train, valid, model="nequip", stall_at=None, **trainer):
    """Writes the config into `folder`."""
    folder.mkdir(exist_ok=True)
    mapper = "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper"
    saver = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": str(folder)}
    config = {
        "run": ["train"],
        "data": {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 3,
            "train_file_path": str(data / "train.xyz"),
            "val_file_path": str(data / "valid.xyz"),
            "transforms": [
                {"_target_": mapper, "model_type_names": ["Cu"]},
                {"_target_": "nequip.data.transforms.NeighborListTransform", "r_max": 3.0},
            ],
            "train_dataloader": train,
            "val_dataloader": valid,
            "stats_manager": {
                "_target_": "nequip.data.CommonDataStatisticsManager",
                "type_names": ["Cu"],
            },
        },
        "trainer": {
            "_target_": "lightning.Trainer",
            "accelerator": "cpu",
            "max_epochs": 2,
            "logger": False,
            "enable_progress_bar": False,
            "num_sanity_val_steps": 0,
            "callbacks": [
                {"_target_": "trainers.nequip_watch.Watch", "stall_at": stall_at},
                saver
                | {"every_n_train_steps": 1, "filename": "last", "enable_version_counter": False},
            ],
            **trainer,
        },
        "training_module": {
            "_target_": "nequip.train.EMALightningModule",
            "loss": {"_target_": "nequip.train.EnergyForceLoss"},
            "val_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.05},
            "model": MODELS[model] | SHARED,
        },
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return [*TRAIN, "--config-path", folder]


def notes(folder, kind):
    lines = (line for path in sorted(folder.glob("?.jsonl")) for line in path.open())
    return [note for note in map(json.loads, lines) if kind in note]


def energies(folder, epoch):
    real = [n for n in notes(folder, "epoch") if n["epoch"] == epoch and n["weights"][0]]
    return sorted(energy for note in real for energy in note["energies"])


def all_energies(data):
    return sorted(cell.get_potential_energy() for cell in ase.io.read(data / "train.xyz", ":"))


@pytest.mark.parametrize(
    ("model", "strategy", "launcher"),
    [
        ("nequip", "ddp", []),
        ("allegro", {"_target_": "nequip.train.SimpleDDPStrategy"}, launch.TWO_RANKS),
    ],
)
def test_two_ranks_under_a_cap_train_as_stock_does_on_one_batch(
    data, tmp_path, model, strategy, launcher
):
    """The model's shifts and scales come from the statistics, so those are compared too."""
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    launch.python(
        *command(stock, data, {"batch_size": COUNT}, {"batch_size": VALID}, model), cwd=stock
    )
    caps = OURS | {"max_atoms": 30, "max_edges": 400}
    train = caps | {"keep_batch_size": True, "batch_size": COUNT // 2}
    launch.python(
        *launcher, *command(ours, data, train, caps, model, devices=2, strategy=strategy), cwd=ours
    )
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(ours / f"{rank}.pt"), torch.load(stock / "0.pt"))
    figures = [[note["figure"] for note in notes(folder, "figure")] for folder in (ours, stock)]
    np.testing.assert_allclose(figures[0], figures[1] * 2, rtol=1e-6)
    assert (np.max([note["sizes"] for note in notes(ours, "sizes")], axis=0) <= [30, 400]).all()


def test_lightnings_accumulation_gives_the_gradient_of_one_batch(data, tmp_path):
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    launch.python(*command(stock, data, {"batch_size": COUNT}, {"batch_size": VALID}), cwd=stock)
    caps = OURS | {"max_atoms": 64, "num_workers": 1}
    launch.python(*command(ours, data, caps, caps, accumulate_grad_batches=3), cwd=ours)
    torch.testing.assert_close(torch.load(ours / "0.pt"), torch.load(stock / "0.pt"))


@pytest.mark.parametrize(
    ("first", "second", "ranks"),
    [
        ({"max_atoms": 20}, {"max_atoms": 14}, 2),
        ({"memory_limit": "3MB"}, {"memory_limit": "2.5MB"}, 1),
    ],
)
def test_a_run_killed_in_an_epoch_goes_on_under_a_lower_limit(data, tmp_path, first, second, ranks):
    doomed = command(tmp_path, data, OURS | first, OURS | first, stall_at=2, devices=ranks)
    launch.killed_when((tmp_path / "stalled").exists, *doomed, cwd=tmp_path)
    assert 0 < len(energies(tmp_path, 0)) < COUNT
    again = command(tmp_path, data, OURS | second, OURS | second)
    launch.python(*again, f"+ckpt_path={tmp_path / 'last.ckpt'}", cwd=tmp_path)
    for epoch in (0, 1):
        np.testing.assert_allclose(energies(tmp_path, epoch), all_energies(data))
    each = [n["weights"][0] / len(n["energies"]) for n in notes(tmp_path, "epoch") if n["epoch"]]
    np.testing.assert_allclose(each, each[0])


def test_sizes_of_its_datasets_and_of_its_lmdb(data, tmp_path):
    expected = read_sizes(data / "train.xyz", ["atoms", "edges"], 3.0)
    frames = ASEDataset(str(data / "train.xyz"), [NeighborListTransform(3.0)])
    NequIPLMDBDataset.save_from_iterator(
        str(path := tmp_path / "train.lmdb"), (frames[i] for i in range(COUNT))
    )
    np.testing.assert_equal(read_sizes(path, ["atoms", "edges"], 3.0), expected)
    for dataset in (frames, NequIPLMDBDataset(str(path))):
        np.testing.assert_equal(sizes_of(dataset), expected["atoms"])
