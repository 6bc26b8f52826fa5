"""Rows for sharded models, for a second device, and for what else comes with GPUs."""

import math

from contract.row import Row
from contract.rows.loops import FILLERS

FRAMEWORKS = ("trainer", "accelerate", "lightning")
ALL = (*FRAMEWORKS, "loop")
SPLITS = {
    "FSDP2": {"fsdp": 2},
    "tensor parallelism": {"tp": 2},
    "FSDP2 with tensor parallelism": {"fsdp": 2, "tp": 2},
}
ZERO = {f"ZeRO {stage}": {"zero": stage} for stage in (1, 2, 3)}
ZERO |= {f"{name} with offload": split | {"offload": True} for name, split in ZERO.items()}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
CONSTANT = {"lr_scheduler_type": "constant"}
BFLOAT16 = {"bf16": True}
PLUGINS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "parallelism_config")
PLUGINS += ("torch_tp_plugin",)  # an older way to say parallelism_config


def accumulating(trainer, batches):
    """Return a row's options for steps of so many batches."""
    if trainer == "loop":
        return {"ours": {"accumulation_steps": batches}}
    name = "accumulate_grad_batches" if trainer == "lightning" else "gradient_accumulation_steps"
    return {"settings": {name: batches}}


def with_fillers(trainer):
    options = accumulating(trainer, FILLERS["ours"]["accumulation_steps"])
    if trainer == "trainer":  # it applies the weights itself, and so gives no warning
        return options | {"ours": {"max_total": FILLERS["ours"]["max_total"]}}
    return options | FILLERS


def split_rows(trainer, name, split):
    """Return rows under a count and with fillers, and for a mesh also with both kinds of stream."""
    ranks = 2 if "zero" in split else math.prod(split.values())
    ways = {"count": {"mode": "count"}, "fillers": with_fillers(trainer)}
    if ranks == 4:
        ways |= {source: {"source": source} for source in ("stream", "parts")}
    covers = ("deepspeed", *PLUGINS)
    return [
        Row(trainer, f"{name}, {way}", split=split, ranks=ranks, covers=covers, **options)
        for way, options in ways.items()
    ]


def second(trainer, name, *settings, **options):
    return Row(trainer, f"a second device, {name}", *settings, on_second_device=True, **options)


ROWS = [
    *(row for t in ALL for name, split in SPLITS.items() for row in split_rows(t, name, split)),
    *(
        row
        for t in FRAMEWORKS
        for name, split in ZERO.items()
        for row in split_rows(t, name, split)
    ),
    *(Row(t, "ZeRO 2, accumulation", split={"zero": 2}, **accumulating(t, 2)) for t in FRAMEWORKS),
    *(Row(t, "ZeRO 2, a stream", split={"zero": 2}, source="stream") for t in FRAMEWORKS),
    *(Row(t, "ZeRO 1, restarted", split={"zero": 1}, elastic=True) for t in FRAMEWORKS),
    Row("trainer", "ZeRO 2, clipping", {"max_grad_norm": 0.3}, split={"zero": 2}, mode="count"),
    Row("trainer", "ZeRO 3, an encoder", split={"zero": 3}, model="bert tags"),
    Row("trainer", "ZeRO 3, packed rows", split={"zero": 3}, twist="packed"),
    Row("trainer", "FSDP2 by Accelerate", FSDP, split={"fsdp": 2}, mode="count", elastic=True),
    Row("trainer", "FSDP2, clipping", {"max_grad_norm": 0.3}, split={"fsdp": 2}, mode="count"),
    Row("trainer", "FSDP2, packed rows", split={"fsdp": 2}, twist="packed"),
    Row("sft", "tensor parallelism", split={"tp": 2}),
    # What is refused.
    Row("trainer", "nn.DataParallel (C4)", twist="several_gpus", ranks=1, refused="torchrun"),
    Row("trainer", "evaluation beside a second GPU", twist="evaluated_on_several_gpus", ranks=1),
    Row("trainer", "context parallelism", FSDP, split={"cp": 2}, refused="context parallelism"),
    Row("trainer", "pipeline parallelism", split={"pp": 2}, refused="pipeline parallelism"),
    Row(
        "accelerate",
        "Megatron-LM",
        twist="megatron",
        ranks=1,
        refused="Megatron-LM and its pipeline",
        covers=("megatron_lm_plugin",),
    ),
    Row("accelerate", "the batches of context parallelism", split={"cp": 2}),
    *(
        Row(t, "sequence parallelism (C11)", split={"zero": 1, "sp": 2}, refused="sequence paral")
        for t in ("trainer", "accelerate")
    ),
    # Precision and compiling.
    *(
        Row(t, "fillers whose loss is not finite", twist="fillers_are_nan", **with_fillers(t))
        for t in FRAMEWORKS
    ),
    *(
        Row(
            "trainer",
            f"fillers whose loss is not finite, {name}",
            twist="fillers_are_nan",
            split=split,
            **with_fillers("trainer"),
        )
        for name, split in (SPLITS | ZERO).items()
        if name in ("FSDP2", "tensor parallelism", "ZeRO 3")
    ),
    *(
        Row(t, "a skipped step", settings, stand_ins=("overflow",), epochs=None, mode="count")
        for t, settings in {
            "trainer": CONSTANT | {"fp16": False},
            "accelerate": {},
            "lightning": {"precision": "16-mixed"},
            "loop": {},
        }.items()
    ),
    *(
        Row("trainer", f"bfloat16, {model}", BFLOAT16, model=model)
        for model in ("bert masked", "t5 pairs")
    ),
    Row(
        "trainer",
        "compiled",
        {"torch_compile": True, "torch_compile_backend": "aot_eager", "torch_compile_mode": None},
        mode="count",
    ),
    Row("accelerate", "compiled", {"dynamo_backend": "aot_eager"}, covers=("dynamo_plugin",)),
    Row("loop", "compiled", twist="compiled", mode="count"),
    # Flash attention.
    *(
        Row(
            "trainer",
            f"flash attention, {model}, {rows} rows",
            ours={"rows": rows},
            twist="packed_under_flash",
            stand_ins=("flash_attention",),
            model=model,
            refused="With several rows" if (model, rows) == ("falcon", 2) else None,
        )
        for model in ("llama", "falcon")
        for rows in (1, 2)
    ),
    # A second device.
    *(second(t, "count", mode="count") for t in ALL),
    *(second(t, "parts", source="parts") for t in ALL),
    second("trainer", "fillers", twist="fillers_are_nan", **with_fillers("trainer")),
    second("trainer", "an encoder", model="bert tags", source="stream"),
    second("trainer", "packed rows", ours={"rows": 2}, twist="packed"),
    second("trainer", "fixed shapes", ours={"shapes": 2}),
    second("trainer", "metrics by batch", {"batch_eval_metrics": True}, twist="metrics_by_batch"),
    *(second(t, "cap") for t in ("sft", "dpo")),
    second("reward", "cap", model="llama regression"),
    Row("lightning", "inputs that DDP moves (C7)", stand_ins=("moved_inputs",), mode="count"),
]
