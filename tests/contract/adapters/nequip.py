"""`nequip-train`, with our loader's `_target_` or with one that replays."""

import inspect
import json
import runpy
import sys
from pathlib import Path

import ase.io
import lightning
import nequip.train
import nequip.train.callbacks
import numpy as np
from nequip.data.datamodule import NequIPDataModule
from nequip.nn import GraphModel

from contract import hardware
from contract.adapters import potentials
from contract.adapters.potentials import SAMPLES, VALID, caps  # noqa: F401
from contract.adapters.text import own_rank
from contract.row import COUNT

PRELOAD, RESUMES = ["nequip.scripts.train", "nequip.model", "nequip.data.datamodule"], "step"
SHARED = {"seed": 1, "model_dtype": "float64", "type_names": ["Cu", "Ag"], "l_max": 1}
SHARED |= {
    "r_max": potentials.CUTOFF,
    "num_layers": 1,
    "avg_num_neighbors": "${training_data_stats:num_neighbors_mean}",
    "per_type_energy_shifts": "${training_data_stats:per_atom_energy_mean}",
    "per_type_energy_scales": "${training_data_stats:forces_rms}",
}
MODELS = {
    "nequip": {"_target_": "nequip.model.NequIPGNNModel", "num_features": 4, "parity": False},
    "allegro": {
        "_target_": "allegro.model.AllegroModel",
        "num_scalar_features": 4,
        "num_tensor_features": 2,
        "radial_chemical_embed": {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"},
    },
}
SECTIONS = ("data", "trainer", "training_module", "loader")
figures, replayed = {}, []  # the config can only name code, so the job is handed on through these


def settings():
    kinds = NequIPDataModule, nequip.train.NequIPLightningModule, nequip.train.MetricsManager
    return [
        *(name for kind in kinds for name in inspect.signature(kind).parameters),
        *nequip.train.__all__,
        *nequip.train.callbacks.__all__,
    ]


def is_model(module):
    return isinstance(module, GraphModel)


def read(arguments, options):
    data = arguments[0]
    sizes = {"atoms": len(data["pos"]), "edges": data["edge_index"].shape[1]}
    return potentials.ids_of(data["cell"]), sizes


class Replay:
    def __init__(self, dataset, collate_fn, **_):
        self.dataset, self.collate = dataset, collate_fn

    def __iter__(self):
        if not replayed:  # for the statistics
            return iter([self.collate([self.dataset[i] for i in potentials.TRAIN])])
        return (self.collate([self.dataset[i] for i in step]) for step in replayed[0].steps)


class Watching(lightning.Callback):
    """Keeps the figures, and gives each term of a replayed step its scale."""

    job = None

    def setup(self, trainer, module, stage):
        if self.job.is_stock:
            replayed.append(self.job)
            self.scales = (potentials.scales(self.job, e, s) for e in self.job.replay for s in e)
            self.usual = {name: entry.coeff for name, entry in module.loss.entries.items()}

    def on_train_batch_start(self, trainer, module, *_):
        if self.job.is_stock:
            scales = next(self.scales)
            for name, coefficient in self.usual.items():
                module.loss.entries[name].coeff = coefficient * scales["force" in name]

    def on_test_end(self, trainer, module):
        found = trainer.callback_metrics
        figures.update({name: float(v) for name, v in found.items() if "0_epoch" in name})


def _config(job):
    change = globals().get(job.row.twist, lambda *_: None)
    train, valid = potentials.write(own_rank(), lambda cell, i: (_alloy(cell, i), change(cell, i)))
    if job.is_stock:
        loader, for_training = {"batch_size": len(VALID)}, {"_target_": f"{__name__}.Replay"}
    elif job.row.twist == "own_loader":
        for_training = loader = {"_target_": "torch.utils.data.DataLoader", "batch_size": 1}
    else:
        loader = {"_target_": "evenbatch.integrations.nequip.dataloader", **potentials.limits(job)}
        for_training = loader = loader | job.row.settings.get("loader", {})
        if job.row.mode == "count":
            for_training = loader | {"keep_batch_size": True, "batch_size": COUNT // job.ranks}
    types = {"type_names": SHARED["type_names"]}
    mapper = {"_target_": "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper"}
    saver = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": str(job.folder)}
    saver |= {"every_n_train_steps": 1, "filename": "last", "enable_version_counter": False}
    config = {
        "run": ["train", "test"],
        "data": {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 3,
            "train_file_path": train,
            "val_file_path": valid,
            "test_file_path": valid,
            "transforms": [
                mapper | {"model_type_names": SHARED["type_names"]},
                {"_target_": "nequip.data.transforms.NeighborListTransform", "r_max": 3.0},
            ],
            "train_dataloader": for_training,
            "val_dataloader": loader,
            "test_dataloader": loader,
            "stats_manager": {"_target_": "nequip.data.CommonDataStatisticsManager", **types},
        },
        "trainer": {
            "_target_": "lightning.Trainer",
            **hardware.lightning_devices(job),
            "max_epochs": potentials.EPOCHS,
            "logger": False,
            "enable_progress_bar": False,
            "callbacks": [{"_target_": f"{__name__}.Watching"}, saver],
        },
        "training_module": {
            "_target_": "nequip.train.EMALightningModule",
            "loss": {"_target_": "nequip.train.EnergyForceLoss"},
            "val_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "test_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.05},
            "model": MODELS.get(job.row.model, MODELS["nequip"]) | SHARED,
        },
    }
    for section in SECTIONS[:3]:
        given = dict(job.row.settings.get(section, {}))
        config["trainer"]["callbacks"] += given.pop("callbacks", [])
        config[section] |= given
    if job.row.twist in (
        "missing_forces",
        "few_forces",
    ):  # the statistic of the forces would be NaN
        config["training_module"]["model"]["per_type_energy_scales"] = 1.0
    if job.is_stock:
        config["trainer"] |= {"max_epochs": 1, "accumulate_grad_batches": 1, "strategy": "auto"}
    elif job.row.twist == "watched":
        config["trainer"]["callbacks"] += [{"_target_": "evenbatch.integrations.nequip.Watching"}]
    return config


def _alloy(cell, i):
    cell.symbols[: 1 + i % 2] = "Ag"


def missing_forces(cell, i):
    if i % 3 == 0:
        cell.arrays["forces"][1:] = np.nan


def few_forces(cell, i):
    if i % 2:
        cell.arrays["forces"][:] = np.nan


def rare_type(cell, i):
    if i % 5:
        cell.symbols[:] = "Cu"


def run(job):
    Watching.job = job
    name = f"config{own_rank()}"
    Path(f"{name}.yaml").write_text(json.dumps(_config(job)))
    sys.argv[1:] = ["--config-name", name, "--config-path", str(job.folder), "hydra.run.dir=."]
    sys.argv += [f"+ckpt_path={job.folder / 'last.ckpt'}"] * job.resumes
    runpy.run_module("nequip.scripts.train", run_name="__main__")
    for path in Path().glob("written*.xyz"):
        figures["order"] = [frame.get_volume() for frame in ase.io.read(path, ":")]
    return figures
