"""Models of the released shapes with random weights, and the calls that the benchmarks make on them.

Qwen3.5-0.8B.json is the `config.json` of the Qwen team's Qwen3.5-0.8B, as copied in the GitHub repository
ohdearquant/lattice (crates/inference/tests/fixtures/qwen35_0_8b_config.json, commit 8dd827d82b). Qwen3.5-4B.json is
that of Qwen3.5-4B, as quoted in kevinduh/hfmt (features/17_fix_qwen-3.5_loading_float32/request.md, commit 031aa3d7d6).
Qwen3.5-35B-A3B-8-layers.json is that of Qwen3.5-35B-A3B, as copied in ai-dynamo/aiconfigurator
(aic-core/src/aiconfigurator_core/model_configs, commit 095f58a51c), cut to its first 8 layers.
"""

from __future__ import annotations

import argparse
import gc
import inspect
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from harness.measure import DEVICE, ON_GPU

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

RELEASED_CONFIG = Path(__file__).with_name("Qwen3.5-0.8B.json")
PROMPTS = (512, 8192)
TRAINING_BATCH = (2, 4096)
STEP_SIZES = ((1, 512), (1, 2048), TRAINING_BATCH)


def hide_peers() -> None:
    """Keeps stock Transformers on its own PyTorch code. Call it before Transformers is imported."""
    for package in ("fla", "causal_conv1d"):
        sys.modules[package] = None  # type: ignore[assignment]


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, default=RELEASED_CONFIG, help="another Qwen3.5 config.json")


def read_config(path: Path = RELEASED_CONFIG) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def has_experts(path: Path) -> bool:
    return "num_experts" in read_config(path)["text_config"]


def one_layer_of_each_kind(vocabulary: int) -> dict[str, Any]:
    """Changes to a text config that leave a small model with the kernels of the whole."""
    layers = ["linear_attention", "full_attention"]
    return {"num_hidden_layers": len(layers), "layer_types": layers, "vocab_size": vocabulary, "eos_token_id": None}


def release() -> None:
    """Leaves the memory that this process no longer uses to the other processes on the GPU."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()


def draw(name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Random fp32 values for a checkpoint's tensor. A state lasts from a few tokens to a thousand, by head."""
    noise = torch.randn(size, generator=generator, device=DEVICE)
    if name.endswith("A_log"):
        return torch.linspace(-7, -1, size[0], device=DEVICE) + noise / 10
    if name.endswith("conv1d.weight"):
        return noise / 2
    if len(size) > 1:
        return noise.mul_(0.02)
    scales_by_weight = name.endswith("linear_attn.norm.weight") or ("visual" in name and name.endswith("weight"))
    return noise / 10 + float(scales_by_weight)  # the other norms scale by 1 + weight


def random_model(text_config: dict[str, Any], ours: bool) -> PreTrainedModel:
    """A bf16 language model built on the device, with the same weights whether ours or stock."""
    from transformers import AutoConfig, AutoModelForCausalLM

    maker: Any = AutoModelForCausalLM
    if ours:
        from qwen_gdn import QwenGDNForCausalLM

        maker = QwenGDNForCausalLM
    with DEVICE:
        model = maker.from_config(AutoConfig.for_model(**text_config), dtype=torch.bfloat16)
    generator = torch.Generator(DEVICE).manual_seed(0)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            parameter.copy_(draw(name, tuple(parameter.shape), generator))
    release()
    return model


def random_tokens(model: PreTrainedModel, rows: int, length: int) -> Tensor:
    """The same tokens on every call, from the lower half of the vocabulary, where none is special."""
    size = model.config.get_text_config().vocab_size // 2
    return torch.randint(size, (rows, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def generate(model: PreTrainedModel, prompt: Tensor, count: int, **options: Any) -> Any:
    """Exactly `count` greedy tokens."""
    model.eval()
    return model.generate(  # type: ignore[operator]
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        **options,
    )


def cache_keyword() -> str:
    """The name that this Transformers gives the cache argument of a forward pass."""
    from transformers.masking_utils import create_causal_mask

    return "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"


def set_activation_checkpointing(model: PreTrainedModel, enabled: bool, offload: bool = False) -> None:
    """Turns non-reentrant checkpointing on or off. Older versions of Transformers call it gradient checkpointing."""
    prefix = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if enabled:
        getattr(model, f"{prefix}_checkpointing_enable")({"use_reentrant": False}, offload=offload)
    else:
        getattr(model, f"{prefix}_checkpointing_disable")()


def train_step(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Forward and backward, without an optimizer. Returns the loss."""
    model.train().zero_grad()
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()
