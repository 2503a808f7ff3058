"""Train a LoRA adapter with TRL's GRPOTrainer, which rewards short replies here. It needs `pip install trl`.

python examples/grpo.py Qwen/Qwen3.5-0.8B --out brief
"""

import argparse
import os

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Trainer would otherwise split each batch over all GPUs

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import qwen_gdn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B", help="a Hub name or a folder")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--max-new-tokens", type=int, default=128)
parser.add_argument("--out", default="brief")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(args.model, device_map=device)
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")

subjects = ["a comet", "a glacier", "a compiler", "inflation", "a vaccine", "a sonnet", "an eclipse", "a prime number"]
dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": f"What is {subject}?"}]} for subject in subjects])


def brevity(completions: list[list[dict[str, str]]], **unused: object) -> list[float]:
    """The reward of each sampled reply. It is highest for 60 characters."""
    return [-abs(len(messages[0]["content"]) - 60) / 60 for messages in completions]


settings = GRPOConfig(
    args.out,
    max_steps=args.steps,
    learning_rate=1e-4,
    max_completion_length=args.max_new_tokens,
    use_transformers_continuous_batching=True,  # each reply ends on its own, and a prompt's samples share its prefill
    save_strategy="no",
    use_cpu=device == "cpu",
)
lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=qwen_gdn.lora_targets(model))
# Pass the model itself: from a name, TRL would load the stock class.
trainer = GRPOTrainer(model, brevity, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
trainer.train()
trainer.save_model(args.out)  # the adapter alone
