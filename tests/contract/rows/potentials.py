"""Rows for MACE, NequIP, metatrain and fairchem."""

import functools

from contract.row import Row, basic_rows

mace, nequip, metatrain, fairchem = (
    functools.partial(Row, name) for name in ("mace", "nequip", "metatrain", "fairchem")
)
EDGES = {"max_edges": 300}
ENERGY = {"name": "energy", "field": "total_energy", "coeff": 0.01}
ENERGY["metric"] = {"_target_": "nequip.train.MeanSquaredError"}
SMALL = {"max_atoms": 15}
ONE_STEP_AN_EPOCH = "the limit holds a whole epoch, so no step comes after a checkpoint and a kill"


def limited(memory_limit, **others):
    """No cap is known beforehand, and the measuring itself passes any."""
    return {
        "ours": {"max_atoms": None, "memory_limit": memory_limit, **others},
        "without": ("cap",),
    }


def module(name, **options):
    return {"training_module": {"_target_": f"nequip.train.{name}", **options}}


def callback(name, **options):
    return {"trainer": {"callbacks": [{"_target_": f"nequip.train.callbacks.{name}", **options}]}}


def loss(name="EnergyForceLoss", **options):
    return {"training_module": {"loss": {"_target_": f"nequip.train.{name}", **options}}}


def force_loss(metric, beside=(), **options):
    entry = {"name": "force", "field": "forces", "coeff": 1, **options}
    entry["metric"] = {"_target_": f"nequip.train.{metric}"}
    if "Stratified" in metric:
        entry["metric"]["delta_dict"] = {
            "_target_": "builtins.dict",
            "_args_": [[[0, 0.5], [2, 0.1]]],
        }
    return loss("MetricsManager", metrics=[entry, *beside])


ROWS = [
    *basic_rows(
        "mace",
        covers=(
            "train_file",
            "valid_file",
            "distributed",
            "launcher",
            "batch_size",
            "valid_batch_size",
            "restart_latest",
            "max_num_epochs",
            "seed",
            "r_max",
        ),
    ),
    mace("a cap on edges", ours=EDGES),
    mace("small batches", ours=SMALL, mode="count"),
    mace("a memory limit", no_restart=ONE_STEP_AN_EPOCH, **limited(12e6)),
    mace("limits in the config (B19)", twist="from_yaml", covers=("config",)),
    mace("plots (B1)", {"plot": True, "plot_frequency": 1}),
    mace("a test set", {"test_file": "VALID", "eval_interval": 1}),
    *(
        mace(f"the loss {name}", {"loss": name})
        for name in ("forces_only", "stress", "huber", "universal", "l1l2energyforces")
    ),
    mace("weighted structures", twist="weighed", covers=("config_type_weights",)),
    mace("averaged weights and clipping", {"ema": True, "clip_grad": 0.5}, mode="count"),
    mace(
        "a second stage",
        {"swa": True, "start_swa": 1, "swa_forces_weight": 2, "swa_energy_weight": 3},
    ),
    mace(
        "a second stage that comes early (B17)",
        {"swa": True, "start_swa": 3, "patience": 1, "max_num_epochs": 6, "lr": 0, "swa_lr": 1e-9},
        epochs=None,
        without=("gradient", "figures"),
    ),
    mace(
        "statistics",
        {"scaling": "rms_forces_scaling", "compute_avg_num_neighbors": True},
        ranks=1,
        without=("gradient", "figures"),
    ),
    mace(
        "fine-tuning on replayed labels",
        {"multiheads_finetuning": True, "pseudolabel_replay": True},
        twist="from_a_foundation",
        ranks=1,
        without=("once", "gradient", "figures"),
        covers=("foundation_model", "pt_train_file", "pt_valid_file", "heads"),
    ),
    mace("workers", {"num_workers": 1, "pin_memory": False}),
    mace("L-BFGS", {"lbfgs": True}, refused="lbfgs"),
    #
    *basic_rows(
        "nequip",
        covers=(
            "train_dataloader",
            "val_dataloader",
            "test_dataloader",
            "stats_manager",
            "seed",
            "EMALightningModule",
            "EnergyForceLoss",
            "EnergyForceMetrics",
            "loss",
            "val_metrics",
            "test_metrics",
        ),
    ),
    nequip(
        "Allegro with simple DDP",
        {"trainer": {"strategy": {"_target_": "nequip.train.SimpleDDPStrategy"}}},
        model="allegro",
        mode="count",
        covers=("SimpleDDPStrategy",),
    ),
    nequip("a cap on edges", ours=EDGES),
    nequip("small batches", ours=SMALL, mode="count"),
    nequip("a memory limit", elastic=True, **limited(3e6)),
    nequip("accumulation", {"trainer": {"accumulate_grad_batches": 2}}),
    nequip("workers", {"loader": {"num_workers": 1, "drop_last": True}}),
    nequip(
        "no averaged weights", module("NequIPLightningModule"), covers=("NequIPLightningModule",)
    ),
    nequip("stresses", loss("EnergyForceStressLoss"), covers=("EnergyForceStressLoss",)),
    nequip("energies alone", loss("EnergyOnlyLoss")),
    nequip(
        "Huber's loss",
        force_loss(
            "HuberLoss",
        ),
    ),
    nequip("Huber's loss by strata", force_loss("StratifiedHuberForceLoss")),
    nequip(
        "other figures",
        {
            "training_module": {
                "train_metrics": {"_target_": "nequip.train.EnergyOnlyMetrics"},
                "test_metrics": {"_target_": "nequip.train.EnergyForceStressMetrics"},
            }
        },
        covers=("MaximumAbsoluteError",),
    ),
    nequip(
        "absolute errors",
        force_loss("MeanAbsoluteError"),
        mode="count",
        covers=("MetricsManager", "metrics", "MeanAbsoluteError"),
    ),
    nequip(
        "missing forces",
        force_loss("MeanSquaredError", ignore_nan=True),
        twist="missing_forces",
        mode="count",
    ),
    nequip(
        "a loss by type",
        force_loss("MeanSquaredError", per_type=True),
        mode="count",
    ),
    nequip("a loss by type under a cap", force_loss("MeanSquaredError", per_type=True)),
    nequip(
        "a type that most batches lack",
        force_loss("MeanSquaredError", per_type=True, ignore_nan=True),
        twist="rare_type",
        mode="count",
        ours=SMALL,
    ),
    nequip(
        "batches without any force",
        force_loss("MeanSquaredError", beside=[ENERGY], ignore_nan=True),
        twist="few_forces",
        mode="count",
        ours=SMALL,
    ),
    nequip(
        "missing forces under accumulation",
        force_loss("MeanSquaredError", ignore_nan=True)
        | {"trainer": {"accumulate_grad_batches": 2}},
        twist="missing_forces",
    ),
    nequip("a root of a mean under a cap", force_loss("RootMeanSquaredError")),
    nequip(
        "a root of a mean",
        force_loss("RootMeanSquaredError"),
        mode="count",
        refused="RootMeanSquaredError",
        covers=("RootMeanSquaredError",),
    ),
    nequip(
        "conflict-free gradients",
        module("ConFIGLightningModule"),
        covers=("ConFIGLightningModule", "EMAConFIGLightningModule"),
        ranks=1,
        without=("gradient", "figures"),
    ),
    nequip(
        "conflict-free gradients under a count",
        module("ConFIGLightningModule"),
        mode="count",
        refused="ConFIG",
    ),
    *(
        nequip(
            f"frames that are written, {ranks} (B10)",
            callback("TestTimeXYZFileWriter", out_file="written", chemical_symbols=["Cu", "Ag"]),
            ranks=ranks,
            covers=("TestTimeXYZFileWriter", "ValTimeXYZFileWriter"),
        )
        for ranks in (1, 2)
    ),
    nequip(
        "a monitor of coefficients",
        callback("LossCoefficientMonitor", interval="batch", frequency=1),
        mode="count",
        covers=("LossCoefficientMonitor",),
    ),
    nequip(
        "adapting coefficients",
        callback("SoftAdapt", beta=1.1, interval="batch", frequency=1),
        mode="count",
        without=("gradient", "figures"),
        covers=("SoftAdapt",),
    ),
    #
    *basic_rows(
        "metatrain",
        covers=(
            "soap_bpnn",
            "max_atoms_per_batch",
            "batch_size",
            "num_epochs",
            "composition",
            "scaler",
            "atomic_baseline",
            "scale_targets",
        ),
    ),
    metatrain("balanced on edges", ours={"edges": True}),
    metatrain("a cap on edges", ours=EDGES),
    metatrain("a memory limit", ranks=1, no_restart=ONE_STEP_AN_EPOCH, **limited(30e6)),
    metatrain(
        "a memory limit inside DDP (C13)",
        twist="wrapped_early",
        no_restart=ONE_STEP_AN_EPOCH,
        **limited(30e6),
    ),
    metatrain("a floor", {"min_atoms_per_batch": 20}),
    metatrain(
        "PET",
        {"grad_clip_norm": 0.5},
        model="pet",
        elastic=True,
        covers=(
            "pet",
            *(f"experimental.{n}" for n in ("dpa3", "flashmd", "flashmd_symplectic", "mace")),
        ),
    ),
    metatrain("PET under a count", {"grad_clip_norm": 0.5}, model="pet", mode="count"),
    metatrain(
        "SPACE",
        {"gradient_clipping": 0.5, "ema_decay": 0.9},
        model="experimental.space",
        ranks=1,
        no_restart="after a restart, its trainer runs all of num_epochs once more",
        covers=("experimental.space",),
    ),
    metatrain(
        "uncertainties",
        {"num_epochs": None},
        model="llpr",
        ranks=1,
        without=("once", "gradient", "figures"),
        no_restart="it fits in one pass, and takes no step",
        covers=("llpr", "model_checkpoint"),
    ),
    metatrain(
        "a classifier",
        model="experimental.classifier",
        ranks=1,
        without=("figures",),
        no_restart="metatrain cannot restart a classifier",
        covers=("experimental.classifier",),
    ),
    metatrain(
        "two training sets",
        twist="two_sets",
        mode="count",
        no_restart="metatrain orders the sets by a generator that it does not restore",
        without=("gradient", "figures"),
    ),
    metatrain("stresses", twist="stress"),
    metatrain("missing stresses", twist="missing_stress"),
    metatrain("missing stresses in PET", twist="missing_stress", model="pet", mode="count"),
    metatrain("PET with a cap on edges", ours=EDGES | {"max_edges": 700}, model="pet"),
    metatrain("PET with a floor", {"min_atoms_per_batch": 12}, model="pet"),
    metatrain("PET with a memory limit", model="pet", elastic=True, **limited(4e6)),
    metatrain("PET with an adaptive cutoff", model="pet", twist="adaptive"),
    *(
        metatrain(
            f"{model} without a cap",
            model=model,
            mode="count",
            twist="no_flag",
            ours={"max_atoms": None},
            without=("cap",),
        )
        for model in ("pet", "soap_bpnn")
    ),
    metatrain("a warm-up", {"warmup_fraction": 0.4}, mode="count"),
    metatrain("absolute errors", {"loss": "mae", "log_mae": True}),
    metatrain("energies by structure", {"per_structure_targets": ["energy"]}),
    metatrain("workers", {"num_workers": 1}),
    #
    *basic_rows(
        "fairchem",
        covers=(
            "train_dataloader",
            "eval_dataloader",
            "batch_sampler_fn",
            "max_epochs",
            "cosine_lr_scheduler_fn",
            "callbacks",
            "level",
            "loss_fn",
            "coefficient",
        ),
    ),
    fairchem("balanced on edges", ours={"cutoff": 3.0, **EDGES}),
    fairchem("a fixed count", twist="balanced", without=("cap",), elastic=True),
    fairchem("a floor", ours={"min_atoms": 20}),
    fairchem("a memory limit", elastic=True, **limited(4e6, cutoff=3.0)),
    fairchem(
        "clipping and averaged weights", {"clip_grad_norm": 0.3, "ema_decay": 0.5}, mode="count"
    ),
    fairchem("forces by structure", {"reduction": "per_structure"}),
    fairchem(
        "fixed atoms",
        twist="fixed_atoms",
        mode="count",
        covers=("train_on_free_atoms", "eval_on_free_atoms", "datasets"),
    ),
    fairchem("fixed atoms under a cap", twist="fixed_atoms"),
    fairchem("bfloat16", {"bf16": True}),
    fairchem("workers", {"num_workers": 1}, elastic=True),
    fairchem("evaluation in mid-epoch", {"evaluate_every_n_steps": 2}),
    fairchem(
        "a count of steps",
        {"max_steps": 2},
        mode="count",
        epochs=None,
        without=("gradient", "figures"),
    ),
    fairchem("a short evaluation", {"max_eval_steps_per_epoch": 1}, without=("figures",)),
    fairchem("counted operations", {"profile_flops": True}, elastic=True),
]
