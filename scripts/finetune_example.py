"""LoRA on packed texts with Transformers' Trainer: a start for your own script.

    python scripts/finetune_example.py Qwen/Qwen3.5-0.8B texts.jsonl tuned

Each line of the file is {"text": "..."}. For a ready-made command, see `qwen-gdn finetune --help`.
"""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

import qwen_gdn

MAX_LENGTH = 2048


def main(name: str, data: str, out: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    with Path(data).open(encoding="utf-8-sig") as lines:
        texts = [json.loads(line)["text"] + tokenizer.eos_token for line in lines if line.strip()]
    samples = [{"input_ids": ids} for ids in tokenizer(texts, truncation=True, max_length=MAX_LENGTH).input_ids]

    # The only lines that are particular to qwen_gdn.
    model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(name)
    targets = qwen_gdn.lora_targets(model)

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=targets))
    settings = TrainingArguments(
        out,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        learning_rate=2e-4,
        bf16=torch.cuda.is_available(),
        logging_steps=10,
        save_total_limit=1,
    )
    # The collator joins each batch into one row without padding. The model keeps its samples apart.
    trainer = Trainer(model, settings, DataCollatorWithFlattening(), samples)
    if settings.n_gpu > 1:
        raise SystemExit("One row cannot be split over GPUs. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES.")
    trainer.train()

    if trainer.is_world_process_zero():
        merged = model.merge_and_unload()
        merged.config.use_cache = True  # Trainer turns it off
        merged.save_pretrained(out)
        tokenizer.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("model", "data", "out"):
        parser.add_argument(argument)
    main(*vars(parser.parse_args()).values())
