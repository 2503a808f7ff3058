"""Numerical checks of the fused decode kernels: a model of two layers decodes a few tokens, beside itself in fp64."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import DynamicCache, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

from qwen_gdn import env
from qwen_gdn.compat.transformers import CACHE_KEYWORD
from qwen_gdn.generation import support
from qwen_gdn.generation.decode import GROUPED_ROWS
from qwen_gdn.generation.runner import runner_of
from qwen_gdn.kernels.descriptors import Format, Weight
from qwen_gdn.kernels.dispatch import explain
from qwen_gdn.kernels.spec import OpSignature
from qwen_gdn.layers.moe import Experts, QuantizedExperts
from qwen_gdn.layers.quantized import Quantized, QuantizedLinear
from qwen_gdn.modeling import QwenGDNForCausalLM, lora_targets
from qwen_gdn.quantization.rounding import quantize

_PROMPT, _STEPS = 5, 3
_SHAPE = {  # the released head sizes
    "vocab_size": 64,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.04,
}
_DENSE = {"intermediate_size": 512, "linear_num_value_heads": 8}  # sizes that the persistent kernel takes
# Each token takes every expert, since in 16 bits a near tie would choose another and swamp the error.
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_KINDS: dict[str, tuple[bool, Format | None]] = {
    "dense": (False, None),
    "MoE, LoRA": (True, None),
    "dense, fp8": (False, "fp8"),
    "MoE, int4": (True, "int4"),
}


def decode_checks(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], float]]]:
    """Each check's name, and a call that measures its relative error. There are none where the kernels are not used."""
    backend = explain(OpSignature("gated_delta_mixer", device, dtype, 128, 128)).backend
    if device.type in support.DEVICES and backend in ("tilelang", "triton") and env.flag(env.GRAPHS, True):
        for kind, (moe, format) in _KINDS.items():
            for rows in (1, GROUPED_ROWS):
                yield f"decode, {kind}, batch {rows}", functools.partial(_measure, moe, format, rows, device, dtype)


def _make_model(moe: bool, format: Format | None, dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(0)
    config = Qwen3_5MoeTextConfig.from_dict(_SHAPE | _EXPERTS) if moe else Qwen3_5TextConfig.from_dict(_SHAPE | _DENSE)
    model = QwenGDNForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(-3)  # the state fades slowly, so that a lost one shows
        elif name.endswith("conv1d.weight"):
            parameter.normal_(0, 0.5)
    if format is not None:
        _quantize(model, format)
    if moe:
        inject_adapter_in_model(LoraConfig(r=8, target_modules=lora_targets(model), init_lora_weights=False), model)
    return model.to(dtype).eval().model


def _quantize(model: nn.Module, format: Format) -> None:
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and path.endswith(("_proj", "in_proj_qkv", "in_proj_z")):
            QuantizedLinear.adopt(module, "weight", quantize(module.weight, format))
        for name in ("gate_up_proj", "down_proj") if isinstance(module, Experts) else ():
            stack = module.get_parameter(name)
            codes, _, rows = quantize(stack.flatten(0, 1), format)  # an int4 group lies within one row
            assert rows is not None
            stacked = rows._replace(scales=rows.scales.unflatten(0, stack.shape[:2]))
            QuantizedExperts.adopt(module, name, Weight(codes.unflatten(0, stack.shape[:2]), None, stacked))


@torch.no_grad()
def _measure(moe: bool, format: Format | None, rows: int, device: torch.device, dtype: torch.dtype) -> float:
    model = _make_model(moe, format, dtype)
    exact, ids = copy.deepcopy(model).double(), torch.randint(64, (rows, _PROMPT + _STEPS))
    for module in exact.modules():
        if isinstance(module, Quantized):
            module.dequantize(torch.float64)
    want = exact(ids, use_cache=False).last_hidden_state[:, _PROMPT:]
    if fallback := runner_of(model.to(device)).support.fused:  # type: ignore[arg-type]
        raise RuntimeError(f"The fused kernels declined: {fallback}")
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)}  # type: ignore[arg-type]
    parts: list[Tensor] = [
        model(x, **cache).last_hidden_state for x in ids.to(device).split([_PROMPT] + [1] * _STEPS, 1)
    ]
    return ((torch.cat(parts[1:], 1).cpu().double() - want).norm() / want.norm()).item()
