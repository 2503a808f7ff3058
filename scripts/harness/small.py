"""A small byte-level Qwen3.5 with the real head size, and English text for it from Python's own documentation."""

from __future__ import annotations

from pydoc_data.topics import topics
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedConfig

VOCABULARY = 257  # the bytes, and an end of text


def small_config() -> PreTrainedConfig:
    from transformers import Qwen3_5TextConfig

    layers = ["linear_attention", "linear_attention", "full_attention"]
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    settings: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": len(layers),
        "layer_types": layers,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "rope_parameters": rope,
    }
    return Qwen3_5TextConfig(**settings)


@torch.no_grad()
def prepare_for_training(model: nn.Module) -> None:
    """The stock initial decay erases the state at every token. This gives heads that last about 10 and 100 tokens."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-4, -2, len(parameter)))
        elif name.endswith("dt_bias"):
            parameter.zero_()
        elif name.endswith("conv1d.weight"):
            parameter.uniform_(-0.5, 0.5)


def split_text() -> tuple[str, str]:
    """Text to train on, and every tenth paragraph held out. Topics repeat each other, so repeats are dropped first."""
    paragraphs = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    prose = list(dict.fromkeys(text for text in paragraphs if text.endswith(".") and len(text) > 80))
    return "\n".join(text for index, text in enumerate(prose) if index % 10), "\n".join(prose[::10])


def windows(tokens: Tensor, count: int, length: int) -> Tensor:
    """`count` random windows of the tokens, the same on every call."""
    starts = torch.randint(len(tokens) - length, (count, 1), generator=torch.Generator().manual_seed(0))
    return tokens[starts + torch.arange(length)]
