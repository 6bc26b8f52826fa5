"""`fairchem -c`, with our sampler's `_target_` or with one that replays."""

import dataclasses
import inspect
import json
import sys
from pathlib import Path

import ase.db
import ase.io
import numpy as np
from fairchem.core import _cli
from fairchem.core.components.common.dataloader_builder import get_dataloader
from fairchem.core.components.train.train_runner import TrainEvalRunner
from fairchem.core.datasets.atomic_data import AtomicData
from fairchem.core.launchers import slurm_launch
from fairchem.core.models.base import HydraModel
from fairchem.core.modules.loss import DDPMTLoss
from fairchem.core.units.mlip_unit.mlip_unit import MLIPTrainEvalUnit, Task
from torchtnt.framework.callback import Callback

from contract import hardware
from contract.adapters import potentials
from contract.adapters.potentials import SAMPLES, VALID, caps  # noqa: F401
from contract.adapters.text import own_rank
from contract.row import COUNT

PRELOAD, RESUMES = [__name__, "fairchem.core.models.uma.escn_md"], "step"
UMA = "fairchem.core.models.uma.escn_md"
BACKBONE = {"model": f"{UMA}.eSCNMDBackbone", "cutoff": potentials.CUTOFF, "lmax": 2, "mmax": 2}
BACKBONE |= dict.fromkeys(
    ("sphere_channels", "edge_channels", "hidden_channels", "num_distance_basis"), 4
)
BACKBONE |= {"num_layers": 1, "otf_graph": True, "direct_forces": True, "dataset_list": ["omat"]}
figures = {}


def settings():
    kinds = MLIPTrainEvalUnit, TrainEvalRunner, get_dataloader, DDPMTLoss
    names = [name for kind in kinds for name in inspect.signature(kind).parameters]
    return [*names, *(field.name for field in dataclasses.fields(Task))]


def tolerance(row):
    return 0.1 if row.settings.get("bf16") else 5e-3  # it computes in float32


def is_model(module):
    return isinstance(module, HydraModel)


def read(arguments, options):
    return potentials.ids_of(arguments[0].cell), {"atoms": len(arguments[0].pos)}


class Replay:
    """A batch sampler. fairchem shuffles its datasets, so it looks the ids up."""

    epoch = 0  # to count operations, fairchem takes a batch before it sets one

    def __init__(self, dataset, **_):
        self.places = {potentials.ids_of(dataset[n].cell)[0]: n for n in range(len(dataset))}

    def __len__(self):
        return len(Watching.job.replay[0])

    def set_epoch_and_start_iteration(self, epoch, _):
        self.epoch = epoch

    def __iter__(self):
        return ([self.places[i] for i in step] for step in Watching.job.replay[self.epoch])


class Watching(Callback):
    """Keeps the figures, and gives each term of a replayed step its scale."""

    job = None

    def on_train_start(self, state, unit):
        end = unit.eval_unit.on_eval_epoch_end

        def noted_end(state):
            found = end(state)
            figures.update({n: float(v) for n, v in found.items() if n.endswith(("loss", "mae"))})
            return found

        unit.eval_unit.on_eval_epoch_end = noted_end

    def on_train_step_start(self, state, unit):
        if self.job.is_stock and self.job.row.twist != "balanced":
            epoch = self.job.replay[unit.train_progress.num_epochs_completed]
            step = epoch[unit.train_progress.num_steps_completed_in_epoch]
            scales = potentials.scales(self.job, epoch, step)
            for task in unit.tasks:
                by_atom = task.level == "atom" and task.loss_fn.reduction == "mean"
                task.loss_fn.coefficient = scales[by_atom]

    def on_train_step_end(self, state, unit):
        for task in unit.tasks:
            task.loss_fn.coefficient = 1


def core(target, **arguments):
    return {"_target_": f"fairchem.core.{target}", **arguments}


def _task(name, level, width, loss, reduction="mean"):
    return core(
        "units.mlip_unit.mlip_unit.Task",
        **{"name": name, "level": level, "property": name, "datasets": ["omat"]},
        metrics=["mae"],
        out_spec={"dim": [width], "dtype": "float32"},
        normalizer=core("modules.normalization.normalizer.Normalizer", mean=0.0, rmsd=1.0),
        loss_fn=core(
            "modules.loss.DDPMTLoss", loss_fn=core(f"modules.loss.{loss}"), reduction=reduction
        ),
    )


def _loader(job, path, sampler, tasks):
    folder = Path(path).with_suffix("")
    if not folder.exists():
        folder.mkdir()
        with ase.db.connect(folder / "a.aselmdb") as database:
            cells = ase.io.read(path, ":")
            for cell in cells:
                database.write(cell)
        np.savez(folder / "metadata.npz", natoms=[len(cell) for cell in cells])
    config = {"splits": {"a": {"src": str(folder)}}, "format": "ase_db"}
    config["a2g_args"] = {"r_energy": True, "r_forces": True}
    config["transforms"] = {"common_transform": {"dataset_name": "omat"}}
    return core(
        "components.common.dataloader_builder.get_dataloader",
        dataset=core(
            "datasets.mt_concat_dataset.create_concat_dataset",
            dataset_configs={"omat": config},
            combined_dataset_config={"sampling": {"type": "temperature", "temperature": 1.0}},
        ),
        batch_sampler_fn={**sampler, "_partial_": True, "seed": 0},
        collate_fn=core("units.mlip_unit.mlip_unit.mt_collater_adapter", tasks=tasks),
        num_workers=job.row.settings.get("num_workers", 0),
    )


def _samplers(job):
    if job.is_stock:
        whole = core("common.data_parallel.BalancedBatchSampler", batch_size=len(VALID))
        return {"_target_": f"{__name__}.Replay"}, whole
    if job.row.twist == "balanced":
        kind = {"_target_": "evenbatch.integrations.fairchem.BalancedBatchSampler"}
        return kind | {"batch_size": COUNT // job.ranks}, kind | {"batch_size": 1}
    capped = {"_target_": "evenbatch.integrations.fairchem.MaxAtomDistributedBatchSampler"}
    capped |= {"max_atoms": None, **potentials.limits(job)}
    return capped | ({"batch_size": COUNT // job.ranks} if job.row.mode == "count" else {}), capped


def _fix_some(cell, i):
    cell.set_constraint(ase.constraints.FixAtoms(range(i % len(cell))))


def run(job):
    Watching.job, given = job, job.row.settings
    tasks = [_task("energy", "system", 1, "PerAtomMAELoss")]
    tasks.append(_task("forces", "atom", 3, "L2NormLoss", given.get("reduction", "mean")))
    heads = {"energy": {"module": f"{UMA}.MLP_Energy_Head"}}
    heads["forces"] = {"module": f"{UMA}.Linear_Force_Head"}
    schedule = {"warmup_factor": 1.0, "warmup_epochs": 0.01, "lr_min_factor": 0.1, "epochs": 2}
    unit = core(
        "units.mlip_unit.mlip_unit.MLIPTrainEvalUnit",
        job_config="${job}",
        tasks=tasks,
        model=core("models.base.HydraModel", backbone=BACKBONE, heads=heads),
        optimizer_fn={"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.05},
        cosine_lr_scheduler_fn=core(
            "units.mlip_unit.mlip_unit._get_consine_lr_scheduler", _partial_=True, **schedule
        ),
        save_inference_ckpt=False,
        **{n: v for n, v in given.items() if n in inspect.signature(MLIPTrainEvalUnit).parameters},
    )
    paths = potentials.write(own_rank(), *[_fix_some] * (job.row.twist == "fixed_atoms"))
    train, valid = (_loader(job, *pair, tasks) for pair in zip(paths, _samplers(job), strict=True))
    saver = core(
        "components.train.train_runner.TrainCheckpointCallback", checkpoint_every_n_steps=1
    )
    runner = core(
        "components.train.train_runner.TrainEvalRunner",
        **{"train_dataloader": train, "eval_dataloader": valid, "train_eval_unit": unit},
        max_epochs=potentials.EPOCHS,
        callbacks=[{"_target_": f"{__name__}.Watching"}] + [saver] * job.row.restarts,
        **{n: v for n, v in given.items() if n in inspect.signature(TrainEvalRunner).parameters},
    )
    place = {"run_dir": str(job.folder), "timestamp_id": "run"}
    place["device_type"] = hardware.device.type.upper()
    config = {"job": place | {"scheduler": {"ranks_per_node": job.ranks}}, "runner": runner}
    Path(path := f"config{own_rank()}.yaml").write_text(json.dumps(config))
    slurm_launch.write_environment_report = lambda **_: None  # it takes seconds
    if job.ranks > 1:  # the ranks are launched already
        slurm_launch.local_launch = lambda config, _: slurm_launch.runner_wrapper(config)
    if given.get("profile_flops"):  # it would divide by the edges, which only the model makes here
        has = AtomicData.__contains__
        AtomicData.__contains__ = lambda data, key: key != "edge_index" and has(data, key)
    sys.argv[1:] = ["-c", str(job.folder / path)]
    _cli.main()
    return figures
