"""Stream the reply to a chat message.

python examples/chat.py Qwen/Qwen3.5-0.8B --prompt "Why is the sky blue?"
"""

import argparse

import torch
from transformers import AutoTokenizer, TextStreamer

import qwen_gdn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B", help="a Hub name or a folder")
parser.add_argument("--prompt", default="Explain linear attention in three sentences.")
parser.add_argument("--max-new-tokens", type=int, default=256)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(args.model, device_map=device)
tokenizer = AutoTokenizer.from_pretrained(args.model)

messages = [{"role": "user", "content": args.prompt}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
model.generate(
    **inputs,
    max_new_tokens=args.max_new_tokens,
    eos_token_id=tokenizer.eos_token_id,  # the end of a turn; a model's config may name only the end of a document
    pad_token_id=tokenizer.pad_token_id,
    streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
)
