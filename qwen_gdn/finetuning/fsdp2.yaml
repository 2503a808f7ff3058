# Shards the weights, gradients and optimizer state over the GPUs of one machine:
#     accelerate launch --config_file fsdp2.yaml --num_processes 8 -m qwen_gdn finetune MODEL DATA OUT
# It serves a Trainer or TRL script as well. On V100 and T4, add --mixed_precision fp16.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: true
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false
