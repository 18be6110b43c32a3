"""Every field of `TrainingArguments`, in transformers 4 and 5: used, harmless, or asked about.

A field that is in none of these lists is asked about too.
"""

from collections.abc import Mapping
from typing import Any

# Read here, or held by the saved optimizer and the trainer's state.
USED = [
    "adafactor",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "bf16",
    "fp16",
    "gradient_accumulation_steps",
    "learning_rate",
    "lr_scheduler_kwargs",
    "lr_scheduler_type",
    "max_grad_norm",
    "max_steps",
    "mixed_precision",
    "num_train_epochs",
    "optim",
    "optim_args",
    "warmup_ratio",
    "warmup_steps",
    "weight_decay",
]

_DATA = """
    accelerator_config auto_find_batch_size data_seed dataloader_drop_last dataloader_in_order
    dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor dispatch_batches group_by_length
    ignore_data_skip label_names length_column_name per_device_train_batch_size
    per_gpu_train_batch_size remove_unused_columns seed sortish_sampler split_batches
    train_sampling_strategy
"""
_DEVICES_AND_SPEED = """
    activation_checkpointing activation_checkpointing_kwargs average_tokens_across_devices
    ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph
    ddp_timeout deepspeed_plugin distributed_state fp16_backend fp16_opt_level fsdp fsdp_config
    fsdp_min_num_params fsdp_plugin_args fsdp_transformer_layer_cls_to_wrap full_determinism
    gradient_checkpointing gradient_checkpointing_kwargs half_precision_backend liger_kernel_config
    local_rank mp_parameters no_cuda parallelism_config ray_scope tf32 torch_compile
    torch_compile_backend torch_compile_mode torch_empty_cache_steps torchdynamo tp_size
    tpu_metrics_debug tpu_num_cores use_cache use_cpu use_ipex use_liger_kernel use_mps_device
    xpu_backend
"""
_EVALUATION = """
    batch_eval_metrics bf16_full_eval do_eval do_predict do_train eval_accumulation_steps eval_delay
    eval_do_concat_batches eval_on_start eval_steps eval_strategy eval_use_gather_object
    evaluation_strategy fp16_full_eval generation_config generation_max_length generation_num_beams
    greater_is_better include_for_metrics include_inputs_for_metrics jit_mode_eval
    load_best_model_at_end metric_for_best_model per_device_eval_batch_size per_gpu_eval_batch_size
    predict_with_generate prediction_loss_only use_legacy_prediction_loop
"""
_LOGS_AND_FILES = """
    debug disable_tqdm enable_jit_checkpoint hub_always_push hub_model_id hub_private_repo
    hub_revision hub_strategy hub_token include_num_input_tokens_seen include_tokens_per_second
    log_level log_level_replica log_on_each_node logging_dir logging_first_step
    logging_nan_inf_filter logging_steps logging_strategy output_dir overwrite_output_dir project
    push_to_hub push_to_hub_model_id push_to_hub_organization push_to_hub_token report_to
    restore_callback_states_from_checkpoint resume_from_checkpoint run_name save_on_each_node
    save_only_model save_safetensors save_steps save_strategy save_total_limit skip_memory_metrics
    trackio_bucket_id trackio_space_id trackio_static_space_id
"""
# These choose the batches, which the user brings, or change no update.
HARMLESS = (_DATA + _DEVICES_AND_SPEED + _EVALUATION + _LOGS_AND_FILES).split()

# With the value at which each does nothing.
ASKED = {
    "label_smoothing_factor": (0, "smooths the labels, which your loss_fn must do"),
    "neftune_noise_alpha": (None, "adds noise to the embeddings, which your loss_fn must do"),
    "optim_target_modules": (None, "gives some layers another optimizer"),
    "deepspeed": (None, "leaves the update to DeepSpeed"),
    "past_index": (-1, "feeds each step's state to the next, which your loss_fn must do"),
}


def to_confirm(arguments: Mapping[str, Any]) -> dict[str, str]:
    known, effects = {*USED, *HARMLESS}, {}
    for name, value in arguments.items():
        if name in ASKED:
            idle, effect = ASKED[name]
            if value != idle:
                effects[name] = f"is {value!r:.40}, and {effect}"
        elif name not in known and not name.startswith("_"):
            effects[name] = f"is {value!r:.40}, and is an argument that functrain does not know"
    return effects
