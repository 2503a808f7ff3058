"""Answer several prompts in one padded batch. Each gets the reply that it would get alone.

python examples/batch.py Qwen/Qwen3.5-0.8B
"""

import argparse

import torch
from transformers import AutoTokenizer

import qwen_gdn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B", help="a Hub name or a folder")
parser.add_argument("--max-new-tokens", type=int, default=128)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(args.model, device_map=device)
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")

prompts = ["Name three rivers.", "Translate into French: the kettle is on the stove.", "What is 17 + 25?"]
chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt").to(device)
output = model.generate(
    **inputs,
    max_new_tokens=args.max_new_tokens,
    do_sample=False,
    eos_token_id=tokenizer.eos_token_id,
    pad_token_id=tokenizer.pad_token_id,
)

replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
for prompt, reply in zip(prompts, replies, strict=True):
    print(f"> {prompt}\n{reply}\n")
