"""Train a LoRA adapter with TRL's SFTTrainer, merge it and save the model. It needs `pip install trl`.

python examples/sft_lora.py Qwen/Qwen3.5-0.8B --out tuned
"""

import argparse
import os

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Trainer would otherwise split each batch over all GPUs

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import qwen_gdn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B", help="a Hub name or a folder")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--out", default="tuned")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(args.model, device_map=device)
tokenizer = AutoTokenizer.from_pretrained(args.model)

# Put your own data here. The loss is computed on the completions alone.
dataset = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": f"Write {number} in binary."}],
            "completion": [{"role": "assistant", "content": f"{number:b}"}],
        }
        for number in range(256)
    ]
)
settings = SFTConfig(
    args.out,
    max_steps=args.steps,
    learning_rate=2e-4,
    padding_free=True,  # each batch is packed into one row, and the model keeps its samples apart
    max_length=None,
    save_strategy="no",
    use_cpu=device == "cpu",
)
lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=qwen_gdn.lora_targets(model))
# Pass the model itself: from a name, TRL would load the stock class.
trainer = SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
trainer.train()

merged = trainer.model.merge_and_unload()
merged.config.use_cache = True  # Trainer turns it off
merged.save_pretrained(args.out)
tokenizer.save_pretrained(args.out)
