"""What other tools' keys are here. It is data only.

A key is first given Strop's name, even where Strop lacks the feature. A name that is an option is
never looked up further, so declaring the option is enough to honour all its spellings.
"""

from typing import Any

from strop.options.base import Options
from strop.options.data import DataOptions, ReadingOptions, TokenizerOptions
from strop.options.schema import EngineOptions, ModelOptions, TrainOptions

# Strop's name, and what others call it.
_SYNONYMS = {
    "model": "model_name_or_path model_path ckpt_dir",
    "adapter": "adapter_name_or_path adapters",
    "system": "default_system",
    "stage": "rlhf_type training_stage",
    "dataset": "dataset_name",
    "val_dataset": "eval_dataset",
    "val_size": "split_dataset_ratio",
    "dataset_weights": "interleave_probs interleave_prob",
    "max_length": "cutoff_len max_seq_length",
    "add_special_tokens": "new_special_tokens",
    "shuffle": "train_dataloader_shuffle",
    "dtype": "compute_type torch_dtype infer_dtype",
    "tuner_type": "finetuning_type train_type",
    "lora_rank": "lora_r",
    "lora_target": "target_modules lora_target_modules",
    "additional_target": "modules_to_save",
    "loraplus_lr_ratio": "lorap_lr_ratio",
    "pissa_init": "use_pissa",
    "quantization_bit": "quant_bits",
    "quantization_method": "quant_method",
    "neftune_noise_alpha": "neftune_alpha",
    "early_stopping_patience": "early_stopping_steps early_stop_interval",
    "resume": "resume_from_checkpoint",
    "learning_rate": "lr",
    "beta": "pref_beta dpo_beta kl_coef",
    "loss_type": "pref_loss",
    "sft_weight": "pref_ftx rpo_alpha cpo_alpha",
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
    "num_iterations": "ppo_epochs num_ppo_epochs",
    "steps_per_generation": "ppo_buffer_size",
    "target_kl": "ppo_target",
    "whiten_rewards": "ppo_whiten_rewards",
    "epsilon": "cliprange",
    "mask_truncated_completions": "overlong_filter",
    "max_completion_length": "max_new_tokens response_length",
    "stop": "stop_words",
    "nproc": "nproc_per_node ray_num_workers",
    "importance_sampling_cap": "vllm_importance_sampling_cap vllm_importance_sampling_clip_max",
    "vllm_max_model_len": "vllm_maxlen vllm_max_model_length",
    "vllm_gpu_memory_utilization": "vllm_gpu_util",
    "vllm_engine_kwargs": "vllm_config",
    "sglang_context_length": "sglang_maxlen",
    "sglang_mem_fraction_static": "sglang_mem_fraction",
    "sglang_engine_kwargs": "sglang_config",
}
RENAMED = {key: name for name, keys in _SYNONYMS.items() for key in keys.split()}

# Other names that hold only in commands with a certain option: `format` marks export, `port` serve,
# `truncate` infer and eval, and `pass_at` eval alone.
RENAMED_BESIDE = {
    "format": {
        "export_dir": "output_dir",
        "export_size": "max_shard_size",
        "exist_ok": "overwrite_output_dir",
        "device": "export_device",
    },
    "pass_at": {"eval_output_dir": "output_dir", "eval_limit": "max_samples"},
}

# Keys that are true or false: the option, its value for true, and for false. None says nothing.
SWITCHES: dict[str, tuple[str, Any, Any]] = {
    "bf16": ("dtype", "bfloat16", None),
    "pure_bf16": ("dtype", "bfloat16", None),
    "fp16": ("dtype", "float16", None),
    "disable_shuffling": ("shuffle", False, True),
    "disable_gradient_checkpointing": ("gradient_checkpointing", False, None),
    "resume_lora_training": ("create_new_adapter", False, True),
    "strict": ("skip_bad_rows", False, True),
    "use_chat_template": ("chat_template", None, "none"),
    "use_peft": ("tuner_type", "lora", "full"),
    "vllm_enable_sleep_mode": ("sleep_level", 2, 0),
}

# Other spellings of an option's values, in lower case.
VALUES: dict[str, dict[Any, Any]] = {
    "dtype": {"bf16": "bfloat16", "pure_bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    | {"auto": None},  # so that `bf16` may stand beside it
    "stage": {"supervised fine-tuning": "sft", "pre-training": "pt", "reward modeling": "rm"}
    | {stage: stage for stage in ("dpo", "kto", "ppo")},  # the web form has them in capitals
    "infer_backend": {"pt": "auto", "huggingface": "auto"},
    "truncation_strategy": {"delete": "drop"},
    "lora_target": {"all-linear": "all"},
    "scale_rewards": {True: "group", False: "none"},
    "report_to": {"all": None},
    "max_steps": {-1: None},
    "sglang_tp_size": {-1: None},
}

# Keys that `rules.py` turns into options, because their meaning depends on other keys.
COMBINED = """
    per_device_train_batch_size gradient_accumulation_steps template enable_thinking neat_packing
    use_vllm vllm_server_base_url
"""

# Features that change the result and that Strop lacks, under the options that they bear on. Each
# is refused unless it has a value listed after `=` or, with no such list, is false, 0 or empty.
_LACKING: dict[type[Options], str] = {
    TokenizerOptions: """
        model_revision=main tool_format agent_template response_prefix preserve_thinking
        split_special_tokens new_special_tokens_config adapter_folder custom_register_path
    """,
    ReadingOptions: """
        tokenized_path cached_dataset cached_val_dataset custom_dataset_info dataset_config
        model_name model_author disable_auto_column_mapping
    """,
    DataOptions: """
        streaming mix_strategy=concat loss_scale=default packing_length max_prompt_length
    """,
    EngineOptions: "do_sample=true length_penalty=1 skip_special_tokens=true load_data_args",
    ModelOptions: """
        load_in_4bit load_in_8bit rope_scaling shift_attn mixture_of_depths train_from_scratch
        init_strategy model_kwargs fp8 checkpoint_path
    """,
    TrainOptions: """
        do_train=true do_predict external_plugins callbacks max_epochs lora_bias target_regex
        target_parameters pissa_init pissa_convert init_weights=true use_llama_pro freeze_parameters
        freeze_parameters_regex freeze_parameters_ratio trainable_parameters
        trainable_parameters_regex freeze_language_model freeze_llm lisa_activated_layers
        init_special_tokens=noise_init optim=adamw_torch,adamw_torch_fused,adamw_hf optim_args
        optimizer use_galore use_apollo use_badam use_adam_mini use_muon label_smoothing_factor
        use_dft_loss enable_dft_loss use_asft_loss use_eaft_loss moe_aux_loss_coef
        router_aux_loss_coef group_by_length dataloader_drop_last pref_bco_weight
        dpo_label_smoothing label_smoothing ld_alpha ref_model ref_model_adapters ref_adapters
        sync_ref_model teacher_model reward_model_adapters reward_adapters reward_model_plugin delta
        generation_batch_size importance_sampling_level=token kl_in_reward ppo_score_norm
        problem_type=single_label_classification top_entropy_quantile=1 multi_turn_scheduler
        vllm_structured_outputs_regex vllm_guided_decoding_regex vllm_importance_sampling_clip_min
        vllm_importance_sampling_correction=true vllm_importance_sampling_mode=token_truncate
    """,
}
# The same for commands with a certain option. Other commands honour these keys, or don't need to.
_LACKING_BESIDE = {
    "format": _LACKING[ModelOptions]
    + """
        quantization_bit export_quantization_bit export_legacy_format safe_serialization=true
        merge_lora=true export_hub_model_id push_to_hub to_mcore to_peft_format to_cached_dataset
    """,
    "port": "ssl_keyfile ssl_certfile",
    "truncate": "val_size truncation_strategy",
    "pass_at": "task n_shot eval_dataset_args eval_generation_config extra_eval_args eval_url",
}


def _allowed(entries: str) -> dict[str, list[str]]:
    pairs = (entry.partition("=") for entry in entries.split())
    return {name: values.split(",") if values else [] for name, _, values in pairs}


LACKING = {
    name: (schema, allowed)
    for schema, entries in _LACKING.items()
    for name, allowed in _allowed(entries).items()
}
LACKING_BESIDE = {option: _allowed(entries) for option, entries in _LACKING_BESIDE.items()}

# Keys that change speed, logs or extra outputs, or that tune a feature which is refused if it is
# turned on. They are listed to the user. `*` stands for any ending.
NO_EFFECT = """
    logging_steps logging_strategy logging_first_step logging_dir plot_loss project trackio_space_id
    use_swanlab swanlab_* log_level log_completions log_entropy disable_tqdm print_param_status
    include_num_input_tokens_seen include_effective_tokens_per_second

    save_strategy save_only_model save_safetensors add_version create_checkpoint_symlink
    safe_serialization max_shard_size merge_lora export_* push_to_hub hub_model_id hub_private_repo
    commit_message exist_ok to_ollama to_hf to_mcore to_peft_format to_cached_dataset
    quant_n_samples quant_batch_size group_size

    verbose log_interval owned_by max_logprobs ssl_keyfile ssl_certfile eval_human eval_backend
    eval_num_proc eval_limit eval_output_dir eval_dataset_args eval_generation_config eval_url
    extra_eval_args task task_dir n_shot lang save_dir download_mode

    do_eval eval_strategy evaluation_strategy eval_on_each_dataset eval_on_start eval_num_beams
    per_device_eval_batch_size predict_with_generate compute_accuracy acc_strategy
    ignore_pad_token_for_loss

    deepspeed ds_stage ds_offload ds3_gather_for_generation fsdp_config ddp_* ray_*
    device_count device_map local_rank sequence_parallel_size

    preprocessing_num_workers preprocessing_batch_size dataset_num_proc dataloader_num_workers
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor overwrite_cache
    load_from_cache_file lazy_tokenize buffer_size remove_unused_columns data_seed dataset_shuffle
    val_dataset_shuffle

    cache_dir use_hf hub_name hub_token hf_hub_token ms_hub_token om_hub_token model_type
    check_model load_args use_fast_tokenizer resize_vocab low_cpu_mem_usage tuner_backend

    flash_attn attn_impl attn_implementation booster use_unsloth use_unsloth_gc enable_liger_kernel
    use_liger_kernel use_reentrant_gc gradient_checkpointing_kwargs padding_free padding_side tf32
    torch_compile use_logits_to_keep upcast_lmhead_output use_cache use_kv_cache

    vllm_limit_mm_per_prompt vllm_mm_processor_cache_gb vllm_reasoning_parser vllm_model_impl
    vllm_group_port vllm_server_group_port vllm_server_pass_dataset unused_vllm_*
    sglang_lora_backend move_model_batches stream

    quantization_method quantization_type double_quantization bnb_4bit_* galore_* apollo_* badam_*
    loraplus_lr_embedding pissa_iter reward_model_type num_labels

    freeze_vision_tower freeze_multi_modal_projector freeze_vit freeze_aligner media_dir max_pixels
    image_max_pixels image_min_pixels video_max_pixels video_min_pixels video_fps video_maxlen
"""

# Flags that take several words, though they don't name an option that is a list.
SEVERAL_WORDS = """
    adapters external_plugins custom_register_path custom_dataset_info target_modules
    lora_target_modules target_parameters modules_to_save freeze_parameters trainable_parameters
    model_name model_author cached_dataset callbacks
"""
