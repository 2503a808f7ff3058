"""Loads the model that a command names. No code that came with it is run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from qwen_gdn.checkpoint.hub import half_precision
from qwen_gdn.modeling import QwenGDNForCausalLM


def load_model(name: str) -> Any:
    """In its stored dtype if the GPU has that, and spread over the GPUs and the host if one GPU is too small."""
    if not torch.cuda.is_available():
        return QwenGDNForCausalLM.from_pretrained(name)
    dtype = torch.float16 if half_precision() == torch.float16 else "auto"
    return QwenGDNForCausalLM.from_pretrained(name, dtype=dtype, device_map="auto")


@contextlib.contextmanager
def short_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError(f"The GPU is out of memory. {remedy}") from None
