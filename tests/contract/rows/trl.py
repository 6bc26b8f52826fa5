"""Rows for TRL's trainers, and for other subclasses of the Trainer."""

import functools

from contract.row import Row, basic_rows

SOURCES = ("plan", "stream")
ONE_STEP = {"settings": {"num_train_epochs": 1}, "mode": "count", "epochs": 1}
ONE_STEP["no_restart"] = "the run is a single step"
WITH_SFT = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}
SIMPO = {"loss_type": "simpo", "cpo_alpha": 0.0}
BY_COUNT = {"ranks": 1, "without": ("cap",)}  # each step is then one batch, as in the replay
sft, dpo = functools.partial(Row, "sft"), functools.partial(Row, "dpo")
reward = functools.partial(Row, "reward", model="llama regression")

ROWS = [
    *(row("a streamed evaluation set", twist="streamed_evaluation") for row in (sft, dpo, reward)),
    *basic_rows("sft", SOURCES),
    sft("fillers", {"gradient_accumulation_steps": 13}, {"max_total": 24}),
    sft("lora", model="llama lora", mode="count"),
    sft(
        "raw text",
        {"dataset_text_field": "words", "max_length": 16, "truncation_mode": "keep_start"},
        twist="raw_text",
    ),
    sft("completions", {"completion_only_loss": True}, twist="completions"),
    sft("chats", {"assistant_only_loss": True}, twist="chats"),
    sft("an unprepared dataset", {"dataset_kwargs": {"skip_prepare_dataset": True}}),
    sft("a shuffled dataset", {"shuffle_dataset": True}, without=("gradient", "figures")),
    sft("a multiple", {"pad_to_multiple_of": 16}),
    sft("no padding", {"padding_free": True, "max_length": None}),
    sft(
        "no padding, a multiple",
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 24},
    ),
    sft(
        "no padding, and a model that leaks (B13)",
        {"padding_free": True, "max_length": None},
        model="bloom",
        refused="see each other|other outputs",
    ),
    sft(
        "TRL's packing",
        {"packing": True, "eval_packing": True, "packing_strategy": "bfd", "max_length": 32},
        twist="packs_as_samples",
    ),
    sft(
        "TRL's packing, and a model that leaks",
        {"packing": True, "max_length": 32},
        model="bloom",
        refused="see each other|other outputs",
    ),
    sft("dynamic fine-tuning", {"loss_type": "dft"}),
    sft(
        "a router's loss (B11)",
        ours={"max_total": 16},
        model="qwen3_moe router",
        covers=("router_aux_loss_coef",),
        **ONE_STEP,
    ),
    sft("looked at", twist="looked_at"),
    sft("evaluated first", twist="evaluated_first"),
    sft("images and text (B4)", twist="pictures", model="llava pictures"),
    #
    *basic_rows("dpo", SOURCES),
    dpo("fillers", {"gradient_accumulation_steps": 13}, {"max_total": 34}),
    dpo("lora", model="llama lora", mode="count"),
    dpo("cut pairs", {"max_length": 8, "truncation_mode": "keep_start", "pad_to_multiple_of": 4}),
    dpo(
        "several losses", {"loss_type": ["ipo", "hinge", "apo_zero"], "loss_weights": [0.01, 1, 2]}
    ),
    dpo("weighted pairs", {"use_weighting": True, "ld_alpha": 0.5}),
    dpo("a loss over a whole batch", {"loss_type": "aot"}, refused="'aot'.*batch_size"),
    dpo(
        "a loss over a whole batch, by count",
        {"loss_type": "aot"},
        twist="equal_counts",
        **BY_COUNT,
    ),
    dpo("with sft", WITH_SFT, twist="terms_of_dpo", mode="count"),
    dpo(
        "with sft, and a router",
        ONE_STEP["settings"] | WITH_SFT,
        {"max_total": 24},
        twist="terms_of_dpo",
        model="mixtral router",
        mode="count",
        epochs=1,
        no_restart=ONE_STEP["no_restart"],
    ),
    dpo("only sft", {"loss_type": ["sft"]}),
    dpo("with weighted sft", WITH_SFT | {"use_weighting": True}, refused="no single unit"),
    dpo(
        "a reference that follows",
        {"sync_ref_model": True, "ref_model_sync_steps": 2},
        mode="count",
    ),
    dpo(
        "reference values beforehand (B2)",
        {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 16},
        twist="in_a_shared_cache",
    ),
    dpo("a router's loss", ours={"max_total": 24}, model="mixtral router", **ONE_STEP),
    dpo("fixed shapes (B14)", ours={"shapes": 2}, refused="cannot.*shapes"),
    #
    *basic_rows("reward", SOURCES, model="llama regression"),
    reward("margins, centred", {"center_rewards_coefficient": 0.1}, twist="margins"),
    reward("mixed in (B8)", twist="mixed_in", refused="EvenBatchRewardTrainer"),
    dpo("KTO mixed in (B8)", twist="kto", refused="KTOTrainer"),
    dpo("GRPO mixed in (B8)", twist="grpo", refused="GRPOTrainer"),
    dpo(
        "distillation mixed in",
        twist="distillation",
        refused="DistillationTrainer.*without evenbatch.$",
    ),
    dpo("SimPO mixed in", SIMPO, twist="cpo", refused="CPOTrainer gathers.*drop_last"),
    dpo("SimPO mixed in, by count", SIMPO, twist="cpo_by_count", without=("cap", "figures")),
    dpo(
        "SimPO mixed in, on one rank",
        SIMPO,
        twist="cpo",
        ranks=1,
        mode="count",
        without=("figures",),
    ),
    dpo("CPO mixed in", twist="cpo", ranks=1, refused="no single unit"),
    dpo("ORPO mixed in", twist="orpo", ranks=1, refused="no single unit"),
    dpo("ORPO mixed in, by count", twist="orpo_by_count", **BY_COUNT),
    sft(
        "in-batch negatives",
        twist="negatives",
        model="bert masked",
        refused="RankingLoss.*batch_size",
    ),
    sft(
        "in-batch negatives, by count", twist="negatives_by_count", model="bert masked", **BY_COUNT
    ),
    sft("sentence-transformers", twist="sentence_transformer", model="bert masked"),
    sft(
        "sentence-transformers without duplicates (B7)",
        {"batch_sampler": "no_duplicates"},
        twist="sentence_transformer",
        model="bert masked",
        refused="no_duplicates",
    ),
    sft(
        "sentence-transformers on named sets (B24)",
        twist="named_training_sets",
        model="bert masked",
        refused="several training sets",
    ),
]
