"""`python -m evenbatch.integrations.mace`, and `mace_run_train` as its oracle."""

import importlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import mace.tools
from mace.tools.torch_geometric import Batch

from contract import hardware, recorder
from contract.adapters import potentials
from contract.adapters.potentials import SAMPLES, VALID, caps  # noqa: F401
from contract.adapters.text import own_rank
from contract.row import COUNT

PRELOAD = ["mace.cli.run_train"]
# MACE trains a checkpoint's last epoch again, so its own restarts change the weights too.
RESUMES, RESUMES_EXACTLY = "epoch", False
USUAL = {"name": "a", "hidden_irreps": "4x0e", "r_max": potentials.CUTOFF, "max_ell": 1}
USUAL |= {"correlation": 1, "radial_MLP": "[4]", "E0s": "{29: 0.0}", "scaling": "no_scaling"}
USUAL |= {"compute_avg_num_neighbors": False, "avg_num_neighbors": 12, "plot": False}
USUAL |= {"loss": "weighted", "forces_weight": 3, "max_num_epochs": potentials.EPOCHS}
USUAL |= {"save_all_checkpoints": True, "clip_grad": 1e9, "lr": 0.02}
BY_ATOM = ("forces_weight", "magforces_weight")


def settings():
    return [action.dest for action in mace.tools.build_default_arg_parser()._actions]


def is_model(module):
    return isinstance(module, mace.modules.MACE)


def read(arguments, options):
    data = arguments[0]
    sizes = {"atoms": len(data["positions"]), "edges": data["edge_index"].shape[1]}
    return potentials.ids_of(data["cell"]), sizes


def flags(options):
    parser = mace.tools.build_default_arg_parser()
    switches = {action.dest for action in parser._actions if action.nargs == 0} | {
        "keep_batch_size"
    }
    return [
        word
        for name, value in options.items()
        for word in ([f"--{name}"] * bool(value) if name in switches else [f"--{name}", str(value)])
    ]


def run(job):
    train, valid = potentials.write(
        own_rank(), _weigh if job.row.twist == "weighed" else lambda *_: 0, "REF_"
    )
    options = USUAL | {"train_file": train, "valid_file": valid} | job.row.settings
    options = {name: {"VALID": valid}.get(str(value), value) for name, value in options.items()}
    command = importlib.import_module("mace.cli.run_train")
    # Adam would hide a wrong scale of the gradient. Compiling the final model only takes time.
    command.get_optimizer = lambda _, groups: mace.tools.torch_tools.torch.optim.SGD(
        groups["params"], groups["lr"]
    )
    command.jit.compile = None
    if job.row.twist == "from_a_foundation":
        two_elements = {
            "E0s": "{29: 0.0, 47: 0.0}",
            "atomic_numbers": "[29, 47]",
        }  # MACE needs that
        options |= two_elements
        with recorder.paused():
            sys.argv[1:] = flags(
                USUAL | two_elements | {"name": "base", "train_file": train, "valid_file": valid}
            )
            command.main()
        shutil.rmtree("results")
        options |= {
            "pt_train_file": train,
            "pt_valid_file": valid,
            "foundation_model": "base.model",
        }
    if job.is_stock:
        _replay(job)
        sys.argv[1:] = flags(options | {"batch_size": SAMPLES, "valid_batch_size": len(VALID)})
        command.main()
    else:
        options |= {"restart_latest": job.resumes, "device": hardware.device.type}
        if job.ranks > 1:
            options |= {"distributed": True, "launcher": "torchrun"}
        if job.row.mode == "count":
            options |= {"batch_size": COUNT // job.ranks}
        ours = potentials.limits(job) | {"keep_batch_size": job.row.mode == "count"}
        if job.row.twist == "from_yaml":
            Path(path := f"config{own_rank()}.yaml").write_text(json.dumps(ours))
            ours = {"config": path}
        sys.argv[1:] = flags(options) + [word.replace("_", "-") for word in flags(ours)]
        runpy.run_module("evenbatch.integrations.mace", run_name="__main__")
    return _figures(job) if own_rank() == 0 else {}


def _weigh(cell, i):
    cell.info |= {"config_weight": 1 + i % 3, "config_forces_weight": i % 2}


def _figures(job):
    (path,) = Path("results").glob("*_train.txt")
    last = [row for row in map(json.loads, path.open()) if row["mode"] == "eval"][-1]
    figures = {name: last[name] for name in ("loss", "rmse_e", "rmse_f", "mae_f") if name in last}
    # Stock MACE divides a batch's mean loss by its structures once more.
    return figures | {"loss": last["loss"] * (len(VALID) if job.is_stock else 1)}


def _replay(job):
    training = importlib.import_module("mace.tools.train")
    stock, epochs = training.train_one_epoch, iter(job.replay)

    def batches(dataset, loss):
        epoch, by_id = next(epochs), {potentials.ids_of(s.cell)[0]: s for s in dataset}
        usual = {name: w.clone() for name, w in loss.named_buffers() if name.endswith("_weight")}
        for step in epoch:
            scales = potentials.scales(job, epoch, step)
            for name, weight in usual.items():
                setattr(loss, name, weight * scales[name in BY_ATOM])
            yield Batch.from_data_list([by_id[i] for i in step])
        for name, weight in usual.items():
            setattr(loss, name, weight)

    training.train_one_epoch = lambda data_loader, **given: stock(
        data_loader=batches(data_loader.dataset, given["loss_fn"]), **given
    )
