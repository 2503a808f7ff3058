"""What `qwen-gdn finetune` does: `records` to `samples` to `batches`, which `job` trains on."""
