"""The checkpoint that a command names: checked, and its tokenizer loaded, before any weights are fetched."""

from typing import Any

import torch
from transformers import AutoTokenizer

from qwen_gdn.conversion import check_source


def load_tokenizer(name: str) -> Any:
    check_source(name)
    remedy = "Copy tokenizer.json and tokenizer_config.json from the model that it came from."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"The tokenizer of {name} does not load ({error}). {remedy}") from None
    if not tokenizer("a", add_special_tokens=False).input_ids:  # without its files, Transformers makes an empty one
        raise FileNotFoundError(f"{name} has no tokenizer. {remedy}")
    return tokenizer


def half_precision() -> torch.dtype | None:
    """The 16-bit type that the GPU computes in; None without a GPU."""
    if not torch.cuda.is_available():
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
