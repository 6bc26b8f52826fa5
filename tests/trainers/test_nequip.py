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
from evenbatch.integrations._cache_names import cache_name_for
from evenbatch.integrations.nequip import dataloader

OURS = {"_target_": "evenbatch.integrations.nequip.dataloader"}
TRAIN = ["-m", "nequip.scripts.train", "--config-name", "config"]
SHARED = {"seed": 1, "model_dtype": "float64", "type_names": ["Cu"], "r_max": 3.0, "l_max": 1}
SHARED |= {
    "num_layers": 1,
    "avg_num_neighbors": "${training_data_stats:num_neighbors_mean}",
    "per_type_energy_shifts": "${training_data_stats:per_atom_energy_mean}",
    "per_type_energy_scales": "${training_data_stats:forces_rms}",
}
MODEL = {"_target_": "nequip.model.NequIPGNNModel", "num_features": 4, "parity": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crystals.written(tmp_path_factory.mktemp("data"))


def command(folder, data, train, valid, **trainer):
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
                {"_target_": "trainers.nequip_watch.Watch"},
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
            "model": MODEL | SHARED,
        },
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return [*TRAIN, "--config-path", folder]


def notes(folder, kind):
    lines = (line for path in sorted(folder.glob("?.jsonl")) for line in path.open())
    return [note for note in map(json.loads, lines) if kind in note]


def test_statistics_see_all_data_under_lightnings_own_launcher(data, tmp_path):
    """The model's shifts and scales come from them, before the second rank is started."""
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    launch.python(*command(stock, data, {"batch_size": COUNT}, {"batch_size": VALID}), cwd=stock)
    caps = OURS | {"max_atoms": 30, "max_edges": 400}
    train = caps | {"keep_batch_size": True, "batch_size": COUNT // 2}
    launch.python(*command(ours, data, train, caps, devices=2, strategy="ddp"), cwd=ours)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(ours / f"{rank}.pt"), torch.load(stock / "0.pt"))
    figures = [[note["figure"] for note in notes(folder, "figure")] for folder in (ours, stock)]
    np.testing.assert_allclose(figures[0], figures[1] * 2, rtol=1e-6)
    assert (np.max([note["sizes"] for note in notes(ours, "sizes")], axis=0) <= [30, 400]).all()


def test_sizes_of_its_datasets_and_of_its_lmdb(data, tmp_path):
    expected = read_sizes(data / "train.xyz", ["atoms", "edges"], 3.0)
    frames = ASEDataset(str(data / "train.xyz"), [NeighborListTransform(3.0)])
    NequIPLMDBDataset.save_from_iterator(
        str(path := tmp_path / "train.lmdb"), (frames[i] for i in range(COUNT))
    )
    np.testing.assert_equal(read_sizes(path, ["atoms", "edges"], 3.0), expected)
    for dataset in (frames, NequIPLMDBDataset(str(path))):
        np.testing.assert_equal(sizes_of(dataset), expected["atoms"])


def test_watching_its_own_loader_changes_no_batch(data, tmp_path):
    for name in ("stock", "watched"):
        callbacks = [{"_target_": "trainers.nequip_watch.Watch"}]
        if name == "watched":
            callbacks.append({"_target_": "evenbatch.integrations.nequip.Watching"})
        loaders = {"batch_size": 2, "shuffle": True}, {"batch_size": VALID}
        trainer = {"devices": 2, "strategy": "ddp", "callbacks": callbacks}
        folder = tmp_path / name
        done = launch.python(*command(folder, data, *loaders, **trainer), cwd=folder)
    assert notes(tmp_path / "watched", "energies") == notes(tmp_path / "stock", "energies")
    log = done.stdout + done.stderr
    assert log.count("steps of 2 ranks") == 2 and "is from uneven batches" in log


def test_without_a_trainer_the_cap_and_the_shuffle_hold(data):
    frames = ASEDataset(str(data / "train.xyz"), [NeighborListTransform(3.0)])
    loader = dataloader(frames, collate_fn=list, max_atoms=50, shuffle=True)
    epochs = [[[len(frame["pos"]) for frame in batch] for batch in loader] for _ in range(2)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert sum(map(len, epoch)) == COUNT and max(map(sum, epoch)) <= 50


def test_figures_by_type_hold_where_a_rank_has_no_atom_of_a_type(data, tmp_path):
    cells = ase.io.read(data / "valid.xyz", ":")
    cells[0].symbols[0] = "Ag"
    ase.io.write(tmp_path / "valid.xyz", cells)
    cells = ase.io.read(data / "train.xyz", ":")
    for cell in cells:
        cell.symbols[0] = "Ag"
    ase.io.write(tmp_path / "train.xyz", cells)
    entry = {"name": "f", "field": "forces", "per_type": True, "coeff": 1}
    entry["metric"] = {"_target_": "nequip.train.MeanAbsoluteError"}
    found = []
    for ranks in (1, 2):
        folder, caps = tmp_path / str(ranks), OURS | {"max_atoms": 30}
        arguments = command(folder, tmp_path, caps, caps, devices=ranks, max_epochs=1)
        text = (path := folder / "config.yaml").read_text().replace('["Cu"]', '["Cu", "Ag"]')
        config = json.loads(text.replace('"lr": 0.05', '"lr": 0.0'))
        metrics = {"_target_": "nequip.train.MetricsManager", "metrics": [entry]}
        config["training_module"]["val_metrics"] = metrics
        path.write_text(json.dumps(config))
        launch.python(*arguments, cwd=folder)
        found.append(notes(folder, "figure")[0]["figure"])
    np.testing.assert_allclose(*found, rtol=1e-6)


def test_compiling_in_turns_is_refused_on_several_ranks(data, tmp_path):
    caps = OURS | {"max_atoms": 30}
    arguments = [
        *command(tmp_path, data, caps, caps, devices=2),
        "+training_module.model.compile_mode=compile",
    ]
    env = {"NEQUIP_NODE_PARALLEL_COMPILE": "1"}
    done = launch.python(*arguments, cwd=tmp_path, env=env, check=False)
    assert done.returncode and "Unset NEQUIP_NODE_PARALLEL_COMPILE" in done.stderr


def test_a_scan_is_kept_under_the_frames_and_the_transforms(data, tmp_path):
    cells, path = ase.io.read(data / "valid.xyz", ":"), tmp_path / "a.xyz"

    def name_under(*transforms):
        return cache_name_for(ASEDataset(str(path), list(transforms)), "edges")

    ase.io.write(path, cells)
    name = name_under(NeighborListTransform(3.0))
    assert isinstance(name, str) and name == name_under(NeighborListTransform(3.0))
    assert name != name_under(NeighborListTransform(4.0))
    assert name_under(NeighborListTransform(3.0), lambda frame: frame) is True
    loaded_before = ASEDataset(str(path), [NeighborListTransform(3.0)])
    ase.io.write(path, cells[::-1])
    assert name == cache_name_for(loaded_before, "edges")
    assert name != name_under(NeighborListTransform(3.0))


def test_a_step_that_goes_past_the_loss_is_refused(data, tmp_path):
    caps = OURS | {"max_atoms": 30}
    own = "training_module._target_=trainers.nequip_watch.OwnLoss"
    done = launch.python(*command(tmp_path, data, caps, caps), own, cwd=tmp_path, check=False)
    assert done.returncode and "OwnLoss.training_step does not call its loss" in done.stderr
