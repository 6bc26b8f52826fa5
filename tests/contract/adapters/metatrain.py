"""Our command for metatrain, and `mtt` as its oracle."""

import csv
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

import ase.io
import numpy as np
import torch
from metatrain.utils import architectures
from metatrain.utils.abc import ModelInterface
from metatrain.utils.distributed import distributed_data_parallel, slurm

from contract import hardware, recorder
from contract.adapters import potentials
from contract.adapters.potentials import SAMPLES, VALID, caps  # noqa: F401
from contract.adapters.text import own_rank
from contract.row import COUNT

PRELOAD, RESUMES = ["metatrain.__main__", "metatrain.soap_bpnn", "metatrain.pet"], "epoch"
CUTOFF = potentials.CUTOFF
MODELS = {
    "soap_bpnn": {
        "soap": {"cutoff": {"radius": CUTOFF}, "max_angular": 1, "max_radial": 1},
        "bpnn": {"num_hidden_layers": 1, "num_neurons_per_layer": 4},
    },
    "pet": {"cutoff": CUTOFF, "num_heads": 1, "num_attention_layers": 1, "num_gnn_layers": 1}
    | dict.fromkeys(("d_pet", "d_head", "d_node", "d_feedforward"), 4),
    "experimental.space": {"cutoff": CUTOFF, "num_gnn_layers": 1, "num_tensor_products": 2}
    | {"num_element_channels": 2, "radial_basis": {"max_eigenvalue": 8.0}},
    "llpr": {},
    "experimental.classifier": {"hidden_sizes": [4]},
}
ON_A_TRAINED_MODEL = ("llpr", "experimental.classifier")
USUAL = {"num_epochs": potentials.EPOCHS, "num_workers": 0, "log_interval": 1}
USUAL |= {"checkpoint_interval": 1, "learning_rate": 0.02, "warmup_fraction": 0.0}
NOT_INSTALLED = ("gap", "experimental.dpa3", "experimental.mace")  # they need further libraries


def settings():
    names = architectures.find_all_architectures()
    hypers = [architectures.get_default_hypers(n) for n in names if n not in NOT_INSTALLED]
    return [*names, *(name for own in hypers for name in own["training"])]


def is_model(module):
    name = getattr(module, "original_name", type(module).__name__)
    is_baseline = name in ("CompositionModel", "Scaler", "ZBL")
    return name == "AtomisticModel" or (isinstance(module, ModelInterface) and not is_baseline)


def read(arguments, options):
    systems = arguments[0]
    edges = [s.get_neighbor_list(s.known_neighbor_lists()[0]) for s in systems]
    sizes = {"atoms": sum(map(len, systems)), "edges": sum(len(own.values) for own in edges)}
    return potentials.ids_of(torch.stack([system.cell for system in systems])), sizes


def _without_slurm(job):
    """metatrain itself starts only NCCL, and only under Slurm."""
    ranks = job.ranks

    def start(port):
        hardware.start_group(job)
        return hardware.device, ranks, own_rank()

    def without_devices(self, model, device_ids=None, **options):
        torch.nn.parallel.DistributedDataParallel.__init__(self, model, **options)

    os.environ |= {"SLURM_JOB_ID": "1", "SLURM_PROCID": str(own_rank()), "SLURM_NTASKS": str(ranks)}
    distributed_data_parallel.DistributedDataParallel.__init__ = without_devices
    _replace_everywhere(slurm.initialize_slurm_nccl_process_group, start)


def _wrap_before_calibration():
    """dpa3 puts its model into DDP before it builds its loaders. It needs further libraries."""
    from evenbatch.integrations.metatrain import _training

    stock, wrapped = _training.variables_of_train, {}

    def variables_of_train():
        variables = stock()
        if "train_samplers" not in variables or "train_dataloader" in variables:
            return variables
        if not wrapped:
            wrapped["model"] = distributed_data_parallel.DistributedDataParallel(variables["model"])
        return variables | wrapped

    _training.variables_of_train = variables_of_train


def _replace_everywhere(function, new):
    for name, module in list(sys.modules.items()):
        if name.startswith("metatrain") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, new)


def _replay(job):
    loaders = importlib.import_module("metatrain.utils.data.dataloaders")
    aggregator = importlib.import_module("metatrain.utils.loss").LossAggregator
    compute, now = aggregator.compute, {"epoch": 0, "scales": (1, 1)}

    class Loader:
        def __init__(self, dataset, collate):
            samples = [dataset[n] for n in range(len(dataset))]  # metatrain has shuffled them
            self.dataset = {potentials.ids_of(s.system.cell)[0]: s for s in samples}
            self.collate = collate

        def __len__(self):
            return len(job.replay[0])

        def set_epoch(self, epoch):
            now["epoch"] = epoch

        def __iter__(self):
            epoch = job.replay[now["epoch"]]
            for step in epoch:
                now["scales"] = potentials.scales(job, epoch, step)
                yield self.collate([self.dataset[i] for i in step])

    def build(train_datasets, collate_fn_train, **_):
        return ([Loader(train_datasets[0], collate_fn_train)],) * 2

    def scaled(loss, *arguments):
        usual, scales = (
            {term: term.weight for term in loss.losses.values()},
            now.pop("scales", (1, 1)),
        )
        for term in usual:
            term.weight *= 1 if term.reduction == "sum" else scales[term.gradient == "positions"]
        value = compute(loss, *arguments)
        for term, weight in usual.items():
            term.weight = weight
        return value

    _replace_everywhere(loaders.build_train_dataloaders, build)
    aggregator.compute = scaled
    of_classes = torch.nn.CrossEntropyLoss.forward  # the classifier's loss
    torch.nn.CrossEntropyLoss.forward = lambda *given: (
        of_classes(*given) * now.pop("scales", (1,))[0]
    )


def _arguments(name, training, targets, paths, in_two=False):
    """Those of `mtt`, for options that this writes."""
    known = architectures.get_default_hypers(name)["training"]
    training = {key: value for key, value in training.items() if key in {*known, "distributed"}}
    options = {"seed": 0, "base_precision": 64, "test_set": 0.0}
    options["architecture"] = {"name": name, "model": MODELS[name], "training": training}
    for kind, path in zip(("training", "validation"), paths, strict=True):
        parts = _halves(path) if in_two else [path]
        systems = [{"read_from": part, "length_unit": "angstrom"} for part in parts]
        options[f"{kind}_set"] = [{"systems": each, "targets": targets} for each in systems]
    Path(path := f"options{own_rank()}.yaml").write_text(json.dumps(options))
    return ["train", path]


def _halves(path):
    """Two files, of which the first has two thirds of the structures."""
    cells = ase.io.read(path, ":")
    cut = 2 * len(cells) // 3
    ase.io.write(f"a{path}", cells[:cut])
    ase.io.write(f"b{path}", cells[cut:])
    return [f"a{path}", f"b{path}"]


def _label(cell, i):
    cell.info["kind"] = np.eye(2)[int(i % 3 == 0)]


def _unlabel(cell, i):
    if i % 3:
        cell.info["stress"] = np.full((3, 3), np.nan)


def run(job):
    name = job.row.model if job.row.model in MODELS else "soap_bpnn"
    training = USUAL | job.row.settings | {"batch_size": len(VALID)}
    targets = {
        "energy": {"key": "energy", "unit": "eV", "stress": "stress" in (job.row.twist or "")}
    }
    paths = potentials.write(own_rank(), _unlabel if job.row.twist == "missing_stress" else _label)
    if job.row.twist == "adaptive":
        MODELS["pet"]["num_neighbors_adaptive"] = 4
    # Adam would hide a wrong scale of the gradient, and random rotations have no oracle.
    torch.optim.Adam = torch.optim.AdamW = torch.optim.SGD
    for kind in vars(importlib.import_module("metatrain.utils.augmentation")).values():
        if hasattr(kind, "apply_random_augmentations"):
            kind.apply_random_augmentations = lambda self, *parts: parts
    if name in ON_A_TRAINED_MODEL:
        sys.argv[1:] = [*_arguments("pet", USUAL, targets, paths), "-o", "base.pt"]
        with recorder.paused():
            runpy.run_module("metatrain", run_name="__main__")
        training["model_checkpoint"] = "base.ckpt"
    if name == "experimental.classifier":
        targets = {"mtt::kind": {"key": "kind", "num_subtargets": 2}}
    if job.ranks > 1:
        _without_slurm(job)
        training["distributed"] = True
    if job.row.twist == "wrapped_early" and not job.is_stock:
        _wrap_before_calibration()
    if job.is_stock:
        _replay(job)
        training |= {"max_atoms_per_batch": None, "min_atoms_per_batch": 0}
        command, flags = "metatrain", []
    else:
        command, limits = "evenbatch.integrations.metatrain", potentials.limits(job)
        training["max_atoms_per_batch"] = limits.pop("max_atoms", None)
        flags = [f"--{n.replace('_', '-')}" + f"={v}" * (v is not True) for n, v in limits.items()]
        if job.row.mode == "count":
            training["batch_size"] = COUNT // job.ranks
            flags += [] if job.row.twist == "no_flag" else ["--keep-batch-size"]
    sys.argv[1:] = [
        *flags,
        *_arguments(name, training, targets, paths, job.row.twist == "two_sets"),
    ]
    if job.resumes:
        sys.argv += ["--restart", str(min(Path().glob("outputs/*/*/model_0.ckpt")))]
    runpy.run_module(command, run_name="__main__")
    if own_rank() or name in ON_A_TRAINED_MODEL:
        return {}
    last = [*csv.DictReader(max(Path().glob("outputs/*/*/train.csv")).open())][-1]
    return {name: float(value) for name, value in last.items() if name.startswith("validation")}
