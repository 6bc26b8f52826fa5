"""Rows for Hugging Face's Trainer and Seq2SeqTrainer."""

import functools

from contract.row import Row, basic_rows

FAMILIES = {
    "dense": "llama, qwen3, gpt2, gemma3_text, phi3, opt, falcon, bloom, gpt_neox",
    "mixture of experts": "mixtral, qwen3_moe, olmoe",
    "state space": "mamba, mamba2, jamba, lfm2",
    "encoder": "bert masked, roberta classes, modernbert tags, deberta-v2 regression, "
    "electra choices, llama classes",
    "encoder-decoder": "t5 pairs, bart pairs, marian pairs, pegasus pairs",
    "speech": "whisper transcripts, wav2vec2 ctc, hubert ctc",
    "vision and text": "llava pictures",
}
MODELS = [model for listed in FAMILIES.values() for model in listed.split(", ")]
FILLERS = {"settings": {"gradient_accumulation_steps": 13}, "ours": {"max_total": 24}}
NO_EFFECT = "has no effect"
COMPILED = {"torch_compile": True, "torch_compile_backend": "eager"}
ONE_EPOCH = {"num_train_epochs": 1}
row, seq2seq = (
    functools.partial(Row, "trainer"),
    functools.partial(Row, "seq2seq", model="t5 pairs"),
)
SET_BY_THE_ADAPTER = (
    *("train_dataset", "eval_dataset", "data_collator", "compute_metrics", "max_steps"),
    *("num_train_epochs", "resume_from_checkpoint", "save_steps", "save_strategy"),
    *("save_total_limit", "lr_scheduler_type", "ddp_backend"),
)

ROWS = [
    *basic_rows("trainer", ("plan", "stream", "parts"), covers=SET_BY_THE_ADAPTER),
    *basic_rows("seq2seq", ("plan", "stream"), model="t5 pairs"),
    *(row(model, {"gradient_accumulation_steps": 2}, model=model) for model in MODELS),
    *(row(f"{model} lora", model=f"{model} lora", mode="count") for model in MODELS),
    # The loss.
    *(
        row(f"fillers, {model}", model=model, **FILLERS)
        for model in ("llama", "bert masked", "bert classes", "wav2vec2 ctc")
    ),
    row("accumulation", {"gradient_accumulation_steps": 3}, elastic=True),
    row("accumulation of a stream", {"gradient_accumulation_steps": 2}, source="stream"),
    row(
        "accumulation under a count",
        {"gradient_accumulation_steps": 2},
        mode="count",
        refused="gradient_accumulation_steps",
    ),
    row("tokens not averaged over devices", {"average_tokens_across_devices": False}),
    row("clipping", {"max_grad_norm": 0.3}, mode="count"),
    *(
        row(f"label smoothing, {model}", {"label_smoothing_factor": 0.2}, model=model)
        for model in ("llama", "bert classes")
    ),
    seq2seq("label smoothing", {"label_smoothing_factor": 0.2}, twist="decoder_inputs"),
    *(
        row(
            f"a router's loss, cap {cap}, {ranks} (B12)",
            ONE_EPOCH,
            {"max_total": cap},
            model="mixtral router",
            mode="count",
            ranks=ranks,
            epochs=1,
            twist="only_logits",
            no_restart="the run is a single step",
        )
        for cap in (64, 16)
        for ranks in (1, 2)
    ),
    row("a softmax over the padding", model="distilbert spans", without=("gradient", "figures")),
    row("named labels", {"label_names": ["labels"], "remove_unused_columns": False}),
    row("bfloat16", {"bf16": True}, mode="count"),
    row(
        "gradient checkpointing",
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
        mode="count",
    ),
    row(
        "activation checkpointing",
        {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"use_reentrant": True},
        },
    ),
    row("unused parameters", {"ddp_find_unused_parameters": True}, mode="count"),
    row("a static graph", {"ddp_static_graph": True}),
    row("a cache", {"use_cache": True}, twist="packed"),
    row("noisy embeddings", {"neftune_noise_alpha": 5}, without=("gradient", "figures")),
    row("tokens seen", {"include_num_input_tokens_seen": "non_padding"}, mode="count"),
    row(
        "every step logged",
        {"logging_steps": 1, "logging_nan_inf_filter": False},
        **{"mode": "count"},
    ),
    # How batches are made.
    row("its own batch size", {"per_device_train_batch_size": 3}, warns=NO_EFFECT),
    *(
        row(f"sampling {way}", {"train_sampling_strategy": way}, warns=NO_EFFECT)
        for way in ("group_by_length", "batch_rebalance")
    ),
    row("sampling in sequence", {"train_sampling_strategy": "sequential"}, refused="sequential"),
    row("dropping the last batch", {"dataloader_drop_last": True}, warns=NO_EFFECT),
    seq2seq("a sortish sampler", {"sortish_sampler": True}),
    row("seeds", {"seed": 1, "data_seed": 2}, elastic=True),
    row(
        "workers",
        {
            "dataloader_num_workers": 2,
            "dataloader_prefetch_factor": 3,
            "dataloader_persistent_workers": True,
            "dataloader_multiprocessing_context": "fork",
        },
        elastic=True,
    ),
    row("workers of a stream", {"dataloader_num_workers": 1}, source="stream", elastic=True),
    row("workers out of order", {"dataloader_num_workers": 2, "dataloader_in_order": False}),
    row(
        "Accelerate's ways to share batches",
        {
            "accelerator_config": {
                "split_batches": True,
                "dispatch_batches": True,
                "even_batches": False,
                "use_seedable_sampler": False,
                "non_blocking": True,
            }
        },
    ),
    row(
        "every batch synchronised",
        {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}},
        mode="count",
    ),
    row("a column of lengths", {"length_column_name": "n"}, twist="length_column"),
    row("only a cap", twist="usual_batching", elastic=True),
    row("only a cap, for a stream", twist="usual_batching", source="stream", elastic=True),
    row("evaluated first", twist="evaluated_first"),
    row("evaluated first, compiled", COMPILED, twist="evaluated_first"),
    *(
        row(f"looked at, {source}", twist="looked_at", source=source, elastic=True)
        for source in ("plan", "stream", "parts")
    ),
    row("sizes that are given", twist="given_sizes"),
    row("packed rows", twist="packed", elastic=True),
    row("several packed rows", ours={"rows": 2}, twist="packed"),
    row(
        "packed rows that leak",
        twist="packed",
        model="bloom",
        refused="see each other|other outputs",
    ),
    row("fixed shapes", ours={"shapes": 2}),
    row("groups (B9)", twist="groups"),
    row(
        "groups of the training set alone (B9)",
        twist="groups_of_training_only",
    ),
    row(
        "a subclass's own sampler (B6)", twist="own_sampler", refused="_get_train_sampler.*weights"
    ),
    row("a subclass's own sampler, replaced on request", twist="own_sampler_replaced"),
    row("a subclass's own loader", twist="own_loader", refused="get_train_dataloader"),
    row("a subclass that only logs", twist="logging_subclass", mode="count"),
    row(
        "running out of memory (B5)",
        {"auto_find_batch_size": True, "lr_scheduler_type": "constant"},
        twist="out_of_memory",
        ranks=1,
        warns="max_total",
        epochs=2,
    ),
    row(
        "running out of memory in mid-epoch",
        {"auto_find_batch_size": True, "lr_scheduler_type": "constant"},
        twist="out_of_memory_later",
        warns="max_total=51",
        without=("figures",),
    ),
    row("a memory limit (B19)", twist="memory_limit", without=("cap",), elastic=True),
    row("a misspelt option (B19)", ours={"max_sample": 4}, refused="max_samples"),
    row(
        "after a run with other accumulation (B21)",
        {"gradient_accumulation_steps": 4},
        twist="after_other_accumulation",
        ranks=1,
    ),
    row("after a run on other data (B21)", twist="after_other_data", ranks=1),
    row("a model from a function", twist="model_init", covers=("model_init",)),
    # Checkpoints.
    row(
        "a checkpoint on SIGTERM (B22)",
        {"enable_jit_checkpoint": True, "save_total_limit": 1},
        twist="sigterm",
        ranks=1,
        elastic=True,
    ),
    row(
        "a checkpoint from the hub (B22)",
        {"push_to_hub": True, "hub_strategy": "checkpoint"},
        twist="uploaded",
        elastic=True,
    ),
    row(
        "callbacks' states restored",
        {"restore_callback_states_from_checkpoint": True, "save_on_each_node": True},
        elastic=True,
    ),
    row(
        "the best model at the end",
        {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"},
        without=("figures",),
    ),
    row(
        "skipping nothing, without a restart",
        {"ignore_data_skip": True, "save_only_model": True},
        no_restart="its checkpoints hold only the model",
    ),
    row("a fraction of an epoch", {"num_train_epochs": 1.5}, epochs=None),
    # Evaluation.
    row(
        "evaluation during training",
        {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "eval_delay": 1},
        elastic=True,
    ),
    row("its own batch size for evaluation", {"per_device_eval_batch_size": 64}),
    row("only the loss", {"prediction_loss_only": True}),
    row(
        "outputs moved to the CPU", {"eval_accumulation_steps": 1, "eval_use_gather_object": False}
    ),
    row("outputs not joined", {"eval_do_concat_batches": False}),
    row("metrics by batch", {"batch_eval_metrics": True}, twist="metrics_by_batch"),
    row(
        "inputs and losses for metrics",
        {"include_for_metrics": ["inputs", "loss"]},
        twist="with_inputs_and_losses",
    ),
    row("reduced logits", twist="reduced_logits", covers=("preprocess_logits_for_metrics",)),
    row("named evaluation sets", twist="named_evaluations"),
    row("a streamed evaluation set", twist="streamed_evaluation"),
    row(
        "two evaluations with persistent workers (B23)",
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        twist="two_evaluations",
    ),
    seq2seq(
        "generation",
        {"predict_with_generate": True, "generation_max_length": 5, "generation_num_beams": 2},
        covers=("generation_config",),
    ),
    seq2seq(
        "prediction without labels (B3)",
        {"predict_with_generate": True, "generation_max_length": 5},
        twist="unlabelled",
    ),
    seq2seq("another cap for evaluation (B3)", twist="evaluation_cap"),
]
