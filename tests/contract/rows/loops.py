"""Rows for the loops that a user writes: plain DDP, Lightning and Accelerate."""

import functools

from contract.row import Row, basic_rows

SOURCES = ("plan", "stream", "parts")
WORKERS = {"num_workers": 2, "prefetch_factor": 3}
# Under this cap most batches hold one sample, and a step has more batches than there are samples.
FILLERS = {"ours": {"max_total": 24, "accumulation_steps": 13}, "warns": "fillers"}
loop, lightning, accelerate = (
    functools.partial(Row, n) for n in ("loop", "lightning", "accelerate")
)

ROWS = [
    *basic_rows("loop", SOURCES, covers=("dataset", "batch_sampler", "batch_size", "collate_fn")),
    loop("accumulation", ours={"accumulation_steps": 2}, elastic=True),
    loop("fillers", **FILLERS),
    loop("workers", WORKERS, elastic=True),
    loop("persistent workers", WORKERS | {"persistent_workers": True}, elastic=True),
    loop("workers of a stream", WORKERS | {"persistent_workers": True}, source="stream"),
    loop("out of order", WORKERS | {"in_order": False}, refused="in_order"),
    loop("a subclass of the loader", twist="subclass"),
    loop("a subclass of the loader, on a stream (B18)", twist="subclass", source="stream"),
    #
    *basic_rows("lightning", SOURCES, covers=("devices", "strategy", "max_epochs", "callbacks")),
    lightning("accumulation", {"accumulate_grad_batches": 2}, elastic=True),
    lightning("accumulation of a stream", {"accumulate_grad_batches": 2}, source="stream"),
    lightning("fillers", {"accumulate_grad_batches": 13}, **FILLERS),
    lightning(
        "accumulation that the sampler does not know of",
        {"accumulate_grad_batches": 2},
        {"accumulation_steps": 1},
        refused="accumulation_steps=2",
    ),
    lightning(
        "accumulation under a count",
        {"accumulate_grad_batches": 2},
        {"accumulation_steps": 1},
        mode="count",
        refused="accumulate_grad_batches",
    ),
    lightning("manual optimisation", twist="manual", mode="count"),
    lightning("clipping", {"gradient_clip_val": 0.3}, mode="count"),
    lightning("clipping by value", {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    lightning("float64", {"precision": "64-true"}, mode="count"),
    lightning("bfloat16", {"precision": "bf16-mixed"}),
    lightning("reloaded loaders", {"reload_dataloaders_every_n_epochs": 1}, elastic=True),
    lightning("a reloaded stream", {"reload_dataloaders_every_n_epochs": 1}, source="stream"),
    lightning(
        "a count of steps",
        {"max_steps": 3, "min_steps": 1, "min_epochs": 1},
        mode="count",
        epochs=1,
    ),
    lightning("a time limit", {"max_time": "00:01:00:00"}),
    lightning("short epochs", {"limit_train_batches": 2}, epochs=None),
    lightning(
        "short evaluations",
        dict.fromkeys(["limit_val_batches", "limit_test_batches", "limit_predict_batches"], 1),
    ),
    lightning(
        "a quick check", {"fast_dev_run": 2}, epochs=None, no_restart="it saves no checkpoint"
    ),
    lightning("overfitting", {"overfit_batches": 2}, {"shuffle": False}, epochs=None),
    lightning("validation in mid-epoch", {"val_check_interval": 2}, mode="count", elastic=True),
    lightning("rare validation", {"check_val_every_n_epoch": 2, "num_sanity_val_steps": -1}),
    lightning("no sampler of its own", {"use_distributed_sampler": False}),
    lightning(
        "no checkpoints",
        {"enable_checkpointing": False, "inference_mode": False},
        no_restart="it saves no checkpoint",
    ),
    lightning("a schedule from the estimated steps", twist="estimated_steps", elastic=True),
    lightning("a thin wrapper (B16)", twist="wrapper", elastic=True),
    lightning("a thin wrapper under a count", twist="wrapper", mode="count", elastic=True),
    lightning("ranks in different epochs (B17)", twist="rank_1_runs_ahead", refused="epoch is"),
    lightning("a writer of predictions (B25)", twist="writer"),
    #
    *basic_rows("accelerate", SOURCES, covers=("dataloader_config",)),
    accelerate("accumulation", {"gradient_accumulation_steps": 2}, elastic=True),
    accelerate("accumulation of a stream", {"gradient_accumulation_steps": 2}, source="stream"),
    accelerate("fillers", {"gradient_accumulation_steps": 13}, **FILLERS),
    accelerate(
        "accumulation that the sampler does not know of",
        {"gradient_accumulation_steps": 2},
        {"accumulation_steps": 1},
        refused="accumulation_steps=2",
    ),
    accelerate(
        "a plugin for accumulation",
        {"gradient_accumulation_plugin": {"num_steps": 2, "sync_each_batch": True}},
    ),
    accelerate(
        "its own ways to share batches",
        {"split_batches": True, "dispatch_batches": True, "even_batches": False},
    ),
    accelerate("a seedable sampler", {"use_seedable_sampler": True, "data_seed": 3}),
    accelerate("a stateful loader", {"use_stateful_dataloader": True}, elastic=True),
    accelerate("no placement", {"device_placement": False, "non_blocking": True}),
    *(
        accelerate(
            f"ranks in different epochs of a {source} (B17)",
            twist="rank_1_runs_ahead",
            source=source,
            refused="epoch is",
        )
        for source in ("plan", "parts")
    ),
    accelerate("bfloat16", {"mixed_precision": "bf16"}),
]
