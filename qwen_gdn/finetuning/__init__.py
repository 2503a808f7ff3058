"""What `qwen-gdn finetune` does: `inputs` are tokenized into `samples`, and `job` trains on `batches` of them."""
