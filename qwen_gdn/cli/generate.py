"""`qwen-gdn generate`."""

import argparse
import re
import sys
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.end_of_turn import stop_at_end_of_turn
from qwen_gdn.checkpoint.hub import load_tokenizer
from qwen_gdn.cli.models import CausalLM, input_device, load_model, short_of_memory
from qwen_gdn.cli.streamer import Streamer


def run(args: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text.")
    if prompt.encode(errors="replace").decode() != prompt:
        raise ValueError("The prompt is not valid UTF-8. Convert it first.")
    tokenizer = load_tokenizer(args.model)
    ids = _encode(tokenizer, prompt, args)
    vocabulary = load_config(args.model, {}).get_text_config().vocab_size
    if not ids:
        raise ValueError(f"The chat template of {args.model} gives no token for this prompt. Repair it, or add --raw.")
    if max(ids) >= vocabulary:
        raise ValueError(
            f"The tokenizer gives token {max(ids)}, but {args.model} has a vocabulary of only {vocabulary}. Check "
            f"that they belong together."
        )

    with short_of_memory("Shorten the prompt, or use a smaller model."):
        model, streamer = load_model(args.model), Streamer(tokenizer)
        _check_weights(model, args.model)
        eos_ids = stop_at_end_of_turn(model.generation_config, tokenizer)
        last = _generate(model, torch.tensor([ids], device=input_device(model)), streamer, args)
    print(streamer.summary() + ("" if last in eos_ids else "; stopped by --max-new-tokens"), file=sys.stderr)


def _generate(model: CausalLM, ids: Tensor, streamer: Streamer, args: argparse.Namespace) -> int:
    """Stream the answer, and return its last token."""
    options: dict[str, object] = {
        "max_new_tokens": args.max_new_tokens,
        "max_length": None,
        "use_cache": True,
        "cache_implementation": None,
        "pad_token_id": 0,  # one row is never padded
        "return_dict_in_generate": True,
    }
    if args.temperature is not None:
        options |= {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    if args.seed is not None:
        torch.manual_seed(args.seed)
    try:
        output = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)
    except RuntimeError as error:
        if not re.search(r"\bnan\b", str(error), re.IGNORECASE):
            raise
        raise _overflow(model, args.model) from None
    # Greedy search picks a token even from NaN, and a check at each step would slow it. NaN stays in the cache, so
    # one more step shows it.
    cache = "cache" if "cache" in output else "past_key_values"  # the name depends on Transformers' version
    with torch.no_grad():
        if not model(output.sequences[:, -1:], **{cache: output[cache]}).logits.isfinite().all():
            raise _overflow(model, args.model)
    return int(output.sequences[0, -1])


def _check_weights(model: PreTrainedModel, name: str) -> None:
    """Takes about as long as one token, and needs no memory. Offloaded and quantized weights are not read."""
    for tensor_name, tensor in model.named_parameters():
        readable = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and not tensor.is_meta
        if readable and not torch.stack(tensor.detach().aminmax()).isfinite().all():
            raise ValueError(
                f"{tensor_name} of {name} holds NaN or infinity in {str(tensor.dtype).removeprefix('torch.')}. Copy "
                f"or download the model again; if you trained it, go back to a checkpoint from before it diverged."
            )


def _overflow(model: PreTrainedModel, name: str) -> ValueError:
    remedy = "Check that its weights are sound."
    if model.dtype == torch.float16:
        remedy = "Its activations may overflow float16: use a GPU that has bfloat16."
    return ValueError(f"The logits of {name} are NaN or infinite, so any text above is wrong. {remedy}")


def _encode(tokenizer: PreTrainedTokenizerBase, prompt: str, args: argparse.Namespace) -> list[int]:
    if args.raw or not tokenizer.chat_template:
        if args.system is not None or args.thinking is not None:
            cause = "--raw leaves it out" if args.raw else f"{args.model} has none"
            raise ValueError(f"--system and --thinking need a chat template, and {cause}. Drop them.")
        return tokenizer(prompt).input_ids
    options: dict[str, Any] = {}
    if args.thinking is not None:
        if "enable_thinking" not in tokenizer.get_chat_template():
            raise ValueError(f"The chat template of {args.model} has no switch for thinking. Drop that flag.")
        options["enable_thinking"] = args.thinking
    chat = [] if args.system is None else [{"role": "system", "content": args.system}]
    chat.append({"role": "user", "content": prompt})
    try:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"The chat template of {args.model} fails ({error}). Repair it, or add --raw.") from None
    return tokenizer(str(text), add_special_tokens=False).input_ids
