"""`describe`: what will run on this machine, and whether a model really uses it."""

import importlib.metadata
import platform
from typing import Any, get_args

import torch
from torch import nn

from qwen_gdn.generation.runner import MOST_ROUTED_ROWS, runner_of
from qwen_gdn.kernels.dispatch import explain, load
from qwen_gdn.kernels.spec import Op, OpSignature
from qwen_gdn.layers.gdn import GatedDeltaNet
from qwen_gdn.modeling.backbone import Backbone
from qwen_gdn.modeling.generate import Generation, loop_obstacle
from qwen_gdn.modeling.hybrids.backbone import HybridBackbone, packing_obstacle
from qwen_gdn.modeling.hybrids.layers import HybridGatedDeltaNet, OlmoGatedDeltaNet, QwenLikeGatedDeltaNet

_PACKAGES = ("qwen-gdn", "torch", "transformers", "triton", "tilelang")
_MODEL_OPS: tuple[Op, ...] = ("gated_delta_mixer", "norm", "fused_linear_cross_entropy")
_FORWARDS = (GatedDeltaNet.forward, OlmoGatedDeltaNet.forward, QwenLikeGatedDeltaNet.forward)
_NOT_COMPILED = (
    "  tilelang is not compiled yet: until a training step or `qwen-gdn doctor` does it, Triton serves inference."
)
_HEADLESS_OPS = ("chunk_local_cumsum", "group_reduce_vector", "norm", "fused_linear_cross_entropy")


def describe(model: nn.Module | None = None) -> str:
    """A report to print: versions, the device, the backend that each op takes, and why a faster one declined.

    With a `model`, it says how many of its layers are ours and covers their devices, dtype and head sizes. Without
    one, it covers the default device and the released models' heads.
    """
    versions = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    lines = [f"{versions}, Python {platform.python_version()}"]
    if model is None:
        cuda = torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        return "\n".join(lines + _backends(get_args(Op), device, torch.bfloat16 if cuda else torch.float32, 128, 128))
    if not isinstance(model, nn.Module):
        raise TypeError(f"describe takes a loaded model or nothing, not a {type(model).__name__}.")

    layers: list[Any] = [module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    ours = [layer for layer in layers if _runs_our_forward(layer)]
    summary = f"{type(model).__name__}: {len(ours)} of {len(layers)} Gated DeltaNet layers run on qwen_gdn."
    if any(not isinstance(layer, (GatedDeltaNet, HybridGatedDeltaNet)) for layer in layers):
        summary += " Call qwen_gdn.patch(model) to change that."
    elif len(ours) < len(layers):
        summary += " Another library has replaced the forward of the others."
    lines.append(summary)
    for ops, setting in dict.fromkeys((_ops(layer), _setting(layer)) for layer in ours):
        lines += _backends(ops, *setting)
    lines += [_extent(module.config) for module in model.modules() if isinstance(module, HybridBackbone)]
    lines += [_decoding(module) for module in model.modules() if isinstance(module, Backbone)]
    obstacles = (loop_obstacle(module) for module in model.modules() if isinstance(module, Generation))
    lines += [f"generate() takes Transformers' slower loop: {obstacle}." for obstacle in obstacles if obstacle]
    return "\n".join(lines)


def _ops(layer: nn.Module) -> tuple[Op, ...]:
    return _MODEL_OPS if isinstance(layer, GatedDeltaNet) else ("gated_delta_mixer",)


def _extent(config: Any) -> str:
    obstacle = packing_obstacle(config)
    return (
        f"In {config.model_type} only those layers are patched: attention, norms, the loss and decoding are stock.\n"
        f"Packed batches are {f'refused: {obstacle}' if obstacle else 'exact'}."
    )


def _decoding(backbone: Backbone) -> str:
    engine = runner_of(backbone)
    if engine.obstacle:
        return f"Decoding runs layer by layer, without a graph: {engine.obstacle}."
    if engine.unfused:
        return f"Decoding replays a CUDA graph of the model's modules, not the fused step: {engine.unfused}."
    limit = f", for up to {MOST_ROUTED_ROWS} rows" if engine.routes else ""
    return f"Decoding replays a CUDA graph of the fused step{limit}."


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _runs_our_forward(layer: nn.Module) -> bool:
    forward = getattr(layer, "_old_forward", layer.forward)  # behind Accelerate's hook
    return getattr(forward, "__func__", None) in _FORWARDS


def _setting(layer: Any) -> tuple[torch.device, torch.dtype, int, int]:
    """Where and in what type the layer computes. An offloaded layer's weights are elsewhere between calls."""
    weight = layer.conv1d.weight
    place = getattr(getattr(layer.conv1d, "_hf_hook", None), "execution_device", None)
    device = weight.device if place is None else torch.device(place)
    autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return (
        device,
        torch.get_autocast_dtype(device.type) if autocast else weight.dtype,
        layer.head_k_dim,
        layer.head_v_dim,
    )


def _backends(ops: tuple[Op, ...], device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> list[str]:
    card = ""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        card = f" ({torch.cuda.get_device_name(device)}, SM{major}{minor})"
    lines = [f"On {device}{card}, {str(dtype).removeprefix('torch.')}, heads of {key_dim} x {value_dim}:"]
    reasons: dict[str, None] = {}
    for op in ops:
        choice = explain(OpSignature(op, device, dtype, *((0, 0) if op in _HEADLESS_OPS else (key_dim, value_dim))))
        lines.append(f"  {op:<34}{choice.backend}")
        reasons |= dict.fromkeys(f"  {name} declined: {reason}" for name, reason in choice.declined.items())
        if choice.backend == "tilelang" and not load("tilelang").build.is_ready(dtype):
            reasons[_NOT_COMPILED] = None
    return lines + list(reasons)
