"""Every setting of every trainer, and every place that builds a loader or calls the model.

A setting that a row sets or covers is tested or refused by that row. All others are listed here.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Avoided:
    """A place that the stock trainer enters under this row's settings, and that we must not."""

    row: str
    why: str


@dataclasses.dataclass(frozen=True)
class Unreached:
    """A place that no row goes through."""

    why: str


def row_in(claim):
    """Return the name of the row in an entry of PLACES, if it has one."""
    return claim if isinstance(claim, str) else getattr(claim, "row", None)


UNRELATED = {
    # How a loader's processes start and copy. They are handed on, and no batch depends on them.
    "loop": "pin_memory pin_memory_device timeout worker_init_fn multiprocessing_context generator "
    # torch itself refuses these beside a batch sampler or a stream.
    "shuffle sampler drop_last",
    "lightning": "accelerator num_nodes logger log_every_n_steps enable_progress_bar "
    "enable_model_summary deterministic benchmark profiler detect_anomaly barebones plugins "
    "sync_batchnorm default_root_dir enable_autolog_hparams model_registry",
    "accelerate": "cpu rng_types log_with project_dir project_config kwargs_handlers "
    "step_scheduler_with_optimizer",
    # The optimiser and its schedule.
    "trainer": "learning_rate lr_scheduler_kwargs warmup_steps optim optim_args weight_decay "
    "adam_beta1 adam_beta2 adam_epsilon optim_target_modules optimizers optimizer_cls_and_kwargs "
    # Kernels and memory, which change no value beyond rounding.
    "tf32 use_liger_kernel liger_kernel_config torch_empty_cache_steps full_determinism use_cpu "
    "bf16_full_eval fp16_full_eval dataloader_pin_memory ddp_bucket_cap_mb ddp_broadcast_buffers "
    "ddp_timeout local_rank use_configured_state "
    # Logs, and the choice among checkpoints.
    "output_dir logging_strategy logging_first_step log_on_each_node log_level log_level_replica "
    "disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id "
    "trackio_static_space_id debug skip_memory_metrics metric_for_best_model greater_is_better "
    "hub_token hub_private_repo hub_model_id hub_always_push hub_revision "
    # What the user's script reads, and the trainer's parts.
    "do_train do_eval do_predict model args processing_class callbacks",
    # How the model is loaded and the text is tokenised, before sizes are taken.
    "sft": "model_init_kwargs trust_remote_code chat_template_path dataset_num_proc eos_token "
    "pad_token disable_dropout activation_offloading "
    # Constants in the loss of one pair.
    "f_divergence_type f_alpha_divergence_coef label_smoothing beta discopop_tau "
    "ref_model_mixup_alpha",
    # Files, logs and devices.
    "mace": "help name work_dir log_dir model_dir checkpoints_dir results_dir downloads_dir device "
    "default_dtype log_level plot_interaction_e error_table keep_checkpoints save_all_checkpoints "
    "save_cpu dry_run wandb wandb_dir wandb_project wandb_entity wandb_name wandb_log_hypers "
    "skip_evaluate_heads "
    # The model.
    "model radial_type num_radial_basis num_cutoff_basis pair_repulsion distance_transform "
    "apply_cutoff use_last_readout_only use_embedding_readout interaction interaction_first "
    "max_ell correlation use_reduced_cg use_so3 use_agnostic_product num_interactions MLP_irreps "
    "radial_MLP hidden_irreps edge_irreps use_edge_irreps_first num_channels max_L gate "
    "kspace_cutoff_factor atomic_multipoles_max_l atomic_multipoles_smearing_width "
    "field_feature_max_l field_feature_widths field_feature_norms num_recursion_steps field_si "
    "include_electrostatic_self_interaction add_local_electron_energy "
    "quadrupole_feature_corrections return_electrostatic_potentials field_norm_factor "
    "fixedpoint_update_config field_readout_config avg_num_neighbors compute_stress "
    "compute_forces compute_polarizability compute_atomic_dipole compute_magforces atomic_numbers "
    "mean std statistics_file les_arguments E0s lora lora_rank lora_alpha embedding_specs freeze "
    "foundation_model_kwargs foundation_model_readout foundation_model_elements foundation_head "
    "finetune_dipoles_polarizabilities enable_cueq only_cueq cueq_conv_fusion enable_oeq "
    "num_mag_radial_basis_one_body m_max max_m_ell num_mag_radial_basis use_magmom_one_body "
    "train_one_body_contribution "
    # Which structures and labels its datasets hold. Sizes are taken from those datasets.
    "valid_fraction test_dir multi_processed_test keep_isolated_atoms energy_key forces_key "
    "virials_key stress_key dipole_key polarizability_key magmom_key magforces_key head_key "
    "charges_key elec_temp_key total_spin_key total_charge_key weight_pt_head num_samples_pt "
    "real_pt_data_ratio_threshold subselect_pt filter_type_pt allow_random_padding_pt "
    "pseudolabel_replay_compute_stress data_aug_magmom data_aug_magmom_mode "
    # Constants in the loss, and the optimiser.
    "forces_weight magforces_weight swa_magforces_weight energy_weight virials_weight "
    "swa_virials_weight stress_weight swa_stress_weight dipole_weight swa_dipole_weight "
    "swa_polarizability_weight polarizability_weight huber_delta optimizer beta "
    "beta1_schedulefree beta2_schedulefree warmup_steps_schedulefree weight_decay "
    "lr_params_factors amsgrad scheduler lr_factor scheduler_patience lr_scheduler_gamma "
    "ema_decay force_mh_ft_lr",
    "nequip": "train_dataset val_dataset test_dataset predict_dataset split_dataset model "
    "predict_dataloader num_datasets optimizer lr_scheduler info_dict type_names "
    "ScheduleFreeLightningModule MuonWithAuxAdam LossCoefficientScheduler "
    "LinearLossCoefficientScheduler TF32Scheduler WandbWatch TrainingStatsMonitor "
    "TorchProfilerCallback",
    # GAP takes all data at once, and the others are constants, files and logs.
    "metatrain": "gap distributed_port regularizer train_all_parameters learning_rate weight_decay "
    "log_interval checkpoint_interval log_separate_blocks best_model_metric calibration_method "
    "fixed_scaling_weights fixed_weights additive_models finetune timestep masses compile",
    "fairchem": "job_config model optimizer_fn tasks print_every debug_checksums_save_path "
    "save_inference_ckpt tf32 ddp_broadcast_buffers ddp_gradient_as_bucket_view train_eval_unit "
    "stop_before_timeout_min dataset collate_fn name property out_spec normalizer "
    "element_references metrics inference_only",
}

# No row can set these: fairchem's FSDP is the first version, which does not run on the CPU.
UNTESTED = {"fairchem": "train_strategy"}

# For each package: the files that are searched, and for each place the row that goes through it.
# Whenever that row runs, it is checked that it does.
PLACES = {
    "trainer": (
        ("transformers", "trainer*.py"),
        {
            "trainer.py: _get_dataloader": "workers",
            "trainer.py: compute_loss": "accumulation",
            "trainer.py: prediction_step": "only the loss",
            "trainer_seq2seq.py: prediction_step": "generation",
        },
    ),
    "accelerate": (
        ("accelerate", "accelerator.py", "data_loader.py"),
        {
            "accelerator.py: _prepare_one": "accumulation",
            "accelerator.py: prepare_data_loader": Avoided(
                "its own ways to share batches", "it would share our batches out again"
            ),
            "data_loader.py: __init__": "a stateful loader",
            "data_loader.py: skip_first_batches": Unreached(
                "our loaders never get there, which integrations/test_prepared_loaders.py tests"
            ),
        },
    ),
    "lightning": (
        ("lightning", *(f"pytorch/{part}/**/*.py" for part in ("loops", "trainer", "callbacks"))),
        {
            "pytorch/loops/evaluation_loop.py: _evaluation_step": "validation in mid-epoch",
            "pytorch/loops/evaluation_loop.py: _on_evaluation_end": "rare validation",
            "pytorch/loops/evaluation_loop.py: _on_evaluation_start": "rare validation",
            "pytorch/loops/evaluation_loop.py: setup_data": "short evaluations",
            "pytorch/loops/fit_loop.py: setup_data": "reloaded loaders",
            "pytorch/loops/optimization/automatic.py: _training_step": "clipping",
            "pytorch/loops/optimization/manual.py: advance": "manual optimisation",
            "pytorch/loops/prediction_loop.py: _predict_step": "a writer of predictions (B25)",
            "pytorch/loops/prediction_loop.py: setup_data": "a writer of predictions (B25)",
            "pytorch/trainer/connectors/data_connector.py: _prepare_dataloader": (
                "no sampler of its own"
            ),
            "pytorch/trainer/connectors/data_connector.py: _resolve_overfit_batches": "overfitting",
        },
    ),
    "sft": (
        ("trl", *(f"trainer/{name}_trainer.py" for name in ("sft", "dpo", "reward", "base"))),
        {
            "trainer/sft_trainer.py: compute_loss": "dynamic fine-tuning",
            "trainer/dpo_trainer.py: _compute_loss": "several losses",
            "trainer/dpo_trainer.py: _precompute_ref_logps": "reference values beforehand (B2)",
            "trainer/dpo_trainer.py: compute_ref_log_probs": "reference values beforehand (B2)",
            "trainer/reward_trainer.py: compute_loss": "margins, centred",
        },
    ),
    "mace": (
        ("mace", "cli/run_train.py", "cli/visualise_train.py", "tools/*.py", "data/*.py"),
        {
            "cli/run_train.py: run": "a test set",
            "cli/visualise_train.py: model_inference": "plots (B1)",
            "tools/multihead_tools.py: generate_pseudolabels_for_configs": (
                "fine-tuning on replayed labels"
            ),
            "tools/train.py: evaluate": "a test set",
            "tools/train.py: take_step": "small batches",
            "tools/train.py: take_step_lbfgs": Avoided("L-BFGS", "it is refused"),
            "data/atomic_data.py: get_data_loader": Unreached("training never calls it"),
            "data/augmentation.py: create_random_rotation_loader": Unreached(
                "only its dataset is used"
            ),
            "data/utils.py: estimate_e0s_from_foundation": Unreached(
                "it takes one structure at a time"
            ),
        },
    ),
    "nequip": (
        ("nequip", "train/**/*.py", "data/datamodule/*.py", "scripts/train.py"),
        {
            "data/datamodule/_base_datamodule.py: _get_dloader": "workers",
            "train/config.py: _ConFIG_training_step": "conflict-free gradients",
            "train/lightning.py: test_step": "frames that are written, 2 (B10)",
            "train/lightning.py: training_step": "accumulation",
            "train/lightning.py: validation_step": "a cap on edges",
        },
    ),
    "metatrain": (
        ("metatrain", "**/trainer.py", "cli/*.py", "utils/data/*.py", "llpr/model.py"),
        {
            "cli/eval.py: _eval_targets": "a cap on edges",
            "composition/trainer.py: train": "workers",
            "scaler/trainer.py: _get_dataloader": "workers",
            "soap_bpnn/trainer.py: train": "a warm-up",
            "pet/trainer.py: train": "PET",
            "experimental/space/trainer.py: train": "SPACE",
            "experimental/classifier/trainer.py: train": "a classifier",
            **dict.fromkeys(
                (
                    "llpr/model.py: _get_dataloader",
                    "llpr/model.py: forward",
                    "llpr/trainer.py: train",
                ),
                "uncertainties",
            ),
            **{
                f"experimental/{name}/trainer.py: train": Unreached(
                    "by reading, its loop is PET's: the same builders of loaders, loss and calls"
                )
                for name in ("dpa3", "flashmd", "flashmd_symplectic", "mace")
            },
            "utils/data/dataloaders.py: build_train_dataloaders": Avoided(
                "a floor", "we build the loaders in its place"
            ),
            "utils/data/dataloaders.py: build_val_dataloaders": "balanced on edges",
        },
    ),
    "fairchem": (
        ("fairchem", "core/units/mlip_unit/mlip_unit.py", "core/components/[tc]*/*.py"),
        {
            "core/components/common/dataloader_builder.py: get_dataloader": "workers",
            "core/components/common/flops_profile.py: get_flops_profile": "counted operations",
            "core/units/mlip_unit/mlip_unit.py: eval_step": "evaluation in mid-epoch",
            "core/units/mlip_unit/mlip_unit.py: train_step": "clipping and averaged weights",
        },
    ),
}
