"""`qwen-gdn generate`."""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import TextStreamer

from qwen_gdn.checkpoint.hub import load_tokenizer
from qwen_gdn.cli.models import load_model, short_of_memory


class _TimedStreamer(TextStreamer):
    """`generate` gives it the prompt, then each new token."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[tuple[float, int]] = []

    def put(self, value: Any) -> None:
        self.arrivals.append((time.perf_counter(), value.numel()))
        super().put(value)

    def summary(self) -> str:
        (start, prompt), (first, _), *rest = self.arrivals
        new = sum(count for _, count in self.arrivals[1:])
        line = f"{prompt:,} prompt tokens in {first - start:.2f} s; {new:,} new tokens"
        return f"{line} at {sum(count for _, count in rest) / (rest[-1][0] - first):,.1f} tokens/s" if rest else line


def run(args: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text.")
    if prompt.encode(errors="replace").decode() != prompt:
        raise ValueError("The prompt is not valid UTF-8. Convert it first.")
    tokenizer = load_tokenizer(args.model)
    ids = _encode(tokenizer, prompt, args)
    options: dict[str, Any] = {"max_new_tokens": args.max_new_tokens, "max_length": None, "use_cache": True}
    if args.temperature is not None:
        options |= {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}

    with short_of_memory("Shorten the prompt, or use a smaller model."):
        model, streamer = load_model(args.model), _TimedStreamer(tokenizer)
        # A checkpoint without generation_config.json names only the end of a document, not that of a turn.
        ends = model.generation_config.eos_token_id
        ends = [
            end for end in (tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])) if end is not None
        ]
        if ends:
            options |= {"eos_token_id": ends, "pad_token_id": ends[0]}
        if args.seed is not None:
            torch.manual_seed(args.seed)
        inputs = torch.tensor([ids], device="cuda" if torch.cuda.is_available() else "cpu")
        output = model.generate(inputs, attention_mask=torch.ones_like(inputs), streamer=streamer, **options)
    cut_short = "" if output[0, -1].item() in ends else "; stopped by --max-new-tokens"
    print(streamer.summary() + cut_short, file=sys.stderr)


def _encode(tokenizer: Any, prompt: str, args: argparse.Namespace) -> list[int]:
    if args.raw or not tokenizer.chat_template:
        if args.system is not None or args.thinking is not None:
            cause = "--raw leaves it out" if args.raw else f"{args.model} has none"
            raise ValueError(f"--system and --thinking need a chat template, and {cause}. Drop them.")
        return tokenizer(prompt).input_ids
    options = {}
    if args.thinking is not None:
        if "enable_thinking" not in tokenizer.get_chat_template():
            raise ValueError(f"The chat template of {args.model} has no switch for thinking. Drop that flag.")
        options["enable_thinking"] = args.thinking
    chat = [] if args.system is None else [{"role": "system", "content": args.system}]
    chat.append({"role": "user", "content": prompt})
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, **options)["input_ids"]
