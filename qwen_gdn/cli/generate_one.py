"""`qwen-gdn generate MODEL PROMPT`."""

import argparse
import re
import sys

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qwen_gdn.checkpoint.end_of_turn import stop_at_end_of_turn
from qwen_gdn.cli.encoding import Encoder, check_utf8
from qwen_gdn.cli.models import CausalLM, check_weights, input_device, load_model, set_drafter, short_of_memory
from qwen_gdn.cli.streamer import Streamer


def run(args: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text.")
    check_utf8(prompt, "The prompt")
    encoder = Encoder(args)
    ids = encoder.encode([{"role": "user", "content": prompt}])

    with short_of_memory("Shorten the prompt, or use a smaller model."):
        model, streamer = load_model(args.model, quantize=args.quantize), Streamer(encoder.tokenizer)
        check_weights(model, args.model)
        set_drafter(model, args.draft)
        eos_ids = stop_at_end_of_turn(model.generation_config, encoder.tokenizer)
        answer = _generate(model, torch.tensor([ids], device=input_device(model)), streamer, args)
    is_cut = len(answer) == args.max_new_tokens and answer[-1] not in eos_ids
    print(streamer.summary() + ("; stopped by --max-new-tokens" if is_cut else ""), file=sys.stderr)
    if model.last_acceptance is not None:
        print(model.last_acceptance, file=sys.stderr)


def _generate(model: CausalLM, ids: Tensor, streamer: Streamer, args: argparse.Namespace) -> list[int]:
    """Stream the answer, and return its tokens."""
    options: dict[str, object] = {
        "max_new_tokens": args.max_new_tokens,
        "max_length": None,
        "use_cache": True,
        "cache_implementation": None,
        "pad_token_id": 0,  # one row is never padded
        "return_dict_in_generate": True,
        "tokenizer": streamer.tokenizer,  # for the stop strings of the model's generation config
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
    return output.sequences[0, ids.shape[1] :].tolist()


def _overflow(model: PreTrainedModel, name: str) -> ValueError:
    remedy = "Check that its weights are sound."
    if model.dtype == torch.float16:
        remedy = "Its activations may overflow float16: use a GPU that has bfloat16."
    return ValueError(f"The logits of {name} are NaN or infinite, so any text above is wrong. {remedy}")
