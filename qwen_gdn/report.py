"""`describe`: what will run on this machine, and whether a model really uses it."""

import collections
import contextlib
import importlib.metadata
import itertools
import platform
from collections.abc import Sequence
from typing import Any, get_args

import torch
from packaging.version import Version
from torch import nn

from qwen_gdn import kernels
from qwen_gdn.compat.hooks import wrapper_autocast
from qwen_gdn.compat.transformers import NEWEST_TESTED
from qwen_gdn.generation.decode_persistent import head_matrix, persistent_rows, why_not_persistent
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.paths import choose_decode, choose_prefill
from qwen_gdn.generation.prefill import max_tokens as max_prefill_tokens
from qwen_gdn.generation.step_weights import LayerWeights
from qwen_gdn.kernels.dispatch import explain, load
from qwen_gdn.kernels.spec import CONV_WIDTH, Op, OpSignature
from qwen_gdn.layers.attention import Attention
from qwen_gdn.layers.decoder import MLP, DecoderLayer, is_fusable_mlp, is_fusable_silu
from qwen_gdn.layers.gdn import GatedDeltaNet
from qwen_gdn.layers.linear import fusable_weight
from qwen_gdn.layers.moe import experts_fallback
from qwen_gdn.layers.norm import gated_norm_interception, is_fusable_norm
from qwen_gdn.layers.quantized import Quantized
from qwen_gdn.layers.types import DecoderLayerModule
from qwen_gdn.layers.weights import plain_matrix
from qwen_gdn.modeling.backbone import Backbone
from qwen_gdn.modeling.batching import describe_batching
from qwen_gdn.modeling.foreign import foreign_modules
from qwen_gdn.modeling.generate import Generation, defaults_fallback, loop_fallback, text_model_of
from qwen_gdn.modeling.hybrids.backbone import HybridBackbone, packing_refusal
from qwen_gdn.modeling.hybrids.layers import HybridGatedDeltaNet, OlmoGatedDeltaNet, QwenLikeGatedDeltaNet
from qwen_gdn.modeling.loss import FusedLoss, loss_fallback
from qwen_gdn.modeling.speculative import describe_drafting
from qwen_gdn.training.graphs import existing_graphs
from qwen_gdn.training.support import decoder_layers, max_tokens, model_fallback, setting_fallback

_PACKAGES = ("qwen-gdn", "torch", "transformers", "triton", "tilelang")
_MODEL_OPS: tuple[Op, ...] = ("gated_delta_mixer", "norm", "fused_linear_cross_entropy", "dequantize")
_FORWARDS = (GatedDeltaNet.forward, OlmoGatedDeltaNet.forward, QwenLikeGatedDeltaNet.forward)
_NOT_COMPILED = (
    "  tilelang is not compiled yet: until a training step or `qwen-gdn doctor` does it, Triton serves inference."
)
_HEADLESS_OPS = ("chunk_local_cumsum", "group_reduce_vector", "norm", "fused_linear_cross_entropy")


def describe(model: nn.Module | None = None) -> str:
    """A report to print: versions, the device, the backend that each op takes, and why a faster one declined.

    With a `model`, it says how many of its layers are ours, and how decode, prefill, training, the loss, the
    projections and the experts will run. Without one, it covers the default device and the released models' head sizes.
    """
    versions = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    lines = [f"{versions}, Python {platform.python_version()}", *_untested_versions()]
    if model is None:
        cuda = torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        return "\n".join(lines + _backends(get_args(Op), device, torch.bfloat16 if cuda else torch.float32, 128, 128))
    if not isinstance(model, nn.Module):
        raise TypeError(f"describe takes a loaded model or nothing, not a {type(model).__name__}.")
    with _forward_autocast(model):
        return "\n".join(lines + _model(model))


def _forward_autocast(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """The autocast that Accelerate's wrapper would enter around the model's forward."""
    for module, device_type in itertools.product(model.modules(), ("cuda", "cpu")):
        if dtype := wrapper_autocast(module, device_type):
            return torch.autocast(device_type, dtype)
    return contextlib.nullcontext()


def _model(model: nn.Module) -> list[str]:
    layers: list[Any] = [module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    ours = [layer for layer in layers if _runs_our_forward(layer)]
    summary = f"{type(model).__name__}: {len(ours)} of {len(layers)} Gated DeltaNet layers run on qwen_gdn."
    if any(not isinstance(layer, (GatedDeltaNet, HybridGatedDeltaNet)) for layer in layers):
        summary += " Call qwen_gdn.patch(model) to change that."
    elif len(ours) < len(layers):
        summary += " Another library has replaced the forward of the others."
    lines = [summary]
    for ops, setting in dict.fromkeys((_ops(layer), _setting(layer)) for layer in ours):
        lines += _backends(ops, *setting)
    lines += [_extent(module.config) for module in model.modules() if isinstance(module, HybridBackbone)]
    for module in model.modules():
        if isinstance(module, Backbone):
            lines += _paths(module) + _training(module) + _layers(module) + _context_parallel(module)
        if isinstance(module, Generation):
            fallback = loop_fallback(module)
            lines += [f"generate() takes Transformers' slower loop: {fallback}"] if fallback else []
            lines.append(describe_batching(module))
            if isinstance(backbone := text_model_of(module), Backbone):
                lines += [*_head(backbone, module.lm_head), describe_drafting(backbone, module.lm_head, fallback)]
            if fallback := defaults_fallback(module.generation_config):
                lines.append(f"With the model's generation_config, generate() takes no CUDA graph: {fallback}")
        if isinstance(module, FusedLoss):
            lines.append(_loss(module))
    return lines + _quantized(model) + foreign_modules(model)


def _quantized(model: nn.Module) -> list[str]:
    modules = [module for module in model.modules() if isinstance(module, Quantized)]
    formats = collections.Counter(encoding.format for module in modules for encoding in module.encodings.values())
    counts = ", ".join(f"{count} in {format}" for format, count in formats.items())
    return [f"Quantized weights: {counts}."] if formats else []


def _ops(layer: nn.Module) -> tuple[Op, ...]:
    return _MODEL_OPS if isinstance(layer, GatedDeltaNet) else ("gated_delta_mixer",)


def _extent(config: Any) -> str:
    refusal = packing_refusal(config)
    return (
        f"In {config.model_type} only those layers are patched: attention, norms, the loss and decoding are stock.\n"
        f"Packed batches are {f'refused: {refusal}' if refusal else 'exact'}."
    )


def _persistent_line(backbone: Backbone, layers: Sequence[LayerWeights]) -> str:
    dtype = backbone.norm.weight.dtype
    if rows := persistent_rows(backbone, layers, dtype):
        return f"The step takes the persistent kernel for up to {rows} rows, and separate kernels for more."
    reason = why_not_persistent(backbone, layers, 1, dtype)
    return f"The step is made of separate kernels, since the persistent kernel declines: {reason}."


def _head(backbone: Backbone, head: nn.Module) -> list[str]:
    """Only the persistent step has a faster GEMM for it."""
    runner = choose_decode(backbone, None, None).runner
    weights = None if runner is None else runner.support.weights
    if weights is None or not persistent_rows(backbone, weights.layers, backbone.norm.weight.dtype):
        return []
    reason = head_matrix(backbone, head)
    if not isinstance(reason, str) and not Snapshot([head]).is_graphable(backbone.norm.weight.device):
        reason = "no CUDA graph on the last layer's device can hold it"
    return [f"The head takes torch's GEMM, not the decode GEMM: {reason}."] if isinstance(reason, str) else []


def _paths(backbone: Backbone) -> list[str]:
    """The answers of the functions that choose a forward's path, for a call without gradients."""
    decode, prefill = choose_decode(backbone, None, None), choose_prefill(backbone)
    if decode.runner is None:
        lines = [f"Decode runs layer by layer, without a CUDA graph: {decode.fallback}"]
    else:
        stages = len(decode.runner.support.stages)
        graphs = "a CUDA graph" if stages == 1 else f"{stages} CUDA graphs, one for each device,"
        work = f"the model's modules, not the fused step: {decode.fallback}" if decode.fallback else "the fused step."
        lines = [f"Decode replays {graphs} of {work}"]
        if decode.runner.support.weights is not None:
            lines.append(_persistent_line(backbone, decode.runner.support.weights.layers))
    if prefill.runner is None:
        lines.append(f"Prefill runs layer by layer, without a CUDA graph: {prefill.fallback}")
    else:
        most = max_prefill_tokens(backbone)
        lines.append(f"Prefill replays a CUDA graph for up to {most:,} tokens in all; more run layer by layer.")
    return lines


def _training(backbone: Backbone) -> list[str]:
    snapshot, graphs = Snapshot(decoder_layers(backbone), training=True), existing_graphs(backbone)
    if fallback := setting_fallback(backbone) or model_fallback(backbone, snapshot):
        return [f"Training runs layer by layer, without CUDA graphs: {fallback}"]
    lines = [f"Training replays CUDA graphs for up to {max_tokens(backbone):,} tokens a step; more run layer by layer."]
    if graphs is not None and graphs.fallback is not None:
        lines.append(f"The last training step ran layer by layer: {graphs.fallback}")
    elif graphs is not None and graphs.shapes:
        lines.append(f"The last training step did so. The graphs hold {graphs.nbytes / 2**30:.1f} GiB.")
    if not backbone.training:  # as `from_pretrained` leaves it, also inside a new PEFT wrapper
        lines.append(
            "The model is in evaluation mode, where it takes no training graphs. For those, call model.train()."
        )
    return lines


def _context_parallel(backbone: Backbone) -> list[str]:
    if (parallel := backbone.context_parallel) is None:
        return []
    whole = "with a cache" if parallel.in_evaluation else "with a cache, or in evaluation mode,"
    return [f"Groups of {parallel.size} processes share each sequence. A forward {whole} runs whole on each."]


def _layers(backbone: Backbone) -> list[str]:
    """What a forward that runs layer by layer, such as a training step, can fuse."""
    modules, device = dict(backbone.layers.named_modules()), backbone.norm.weight.device
    dtype = kernels.decoder.matmul_dtype(torch.empty(0, dtype=backbone.norm.weight.dtype, device=device))
    owners = [module for module in modules.values() if isinstance(module, (GatedDeltaNet, Attention, MLP))]
    found = [fusable_weight(x, dtype) for owner in owners for name, x in owner.named_children() if "_proj" in name]
    lines = [_count("Projections", "fused", "called as modules", [x if isinstance(x, str) else None for x in found])]
    norms = [gated_norm_interception(owner.norm) for owner in owners if isinstance(owner, GatedDeltaNet)]
    if any(norms):
        lines.append(_count("Gated norms", "fused", "called as modules, after an unfused mixer", norms))
    tokens = kernels.decoder.SWIGLU_GEMM_TOKENS
    prompt = torch.empty((), dtype=dtype, device=device).expand(tokens, backbone.config.hidden_size)
    dense = [layer for layer in modules.values() if isinstance(layer, DecoderLayer) and isinstance(layer.mlp, MLP)]
    if kernels.decoder.suits_swiglu_gemm(prompt) and dense:
        what, reasons = f"MLPs in a prefill of {tokens:,} tokens or more", [_mlp_fallback(x, dtype) for x in dense]
        lines.append(_count(what, "two GEMMs", "separate kernels", reasons))
    if experts := [experts_fallback(module) for name, module in modules.items() if name.endswith("mlp.experts")]:
        lines.append(_count("Routed experts", "fused around grouped GEMMs", "on Transformers' code", experts))
    return lines


def _mlp_fallback(layer: DecoderLayerModule, dtype: torch.dtype) -> str | None:
    mlp = layer.mlp
    if not (is_fusable_mlp(mlp) and is_fusable_silu(mlp.act_fn) and is_fusable_norm(layer.post_attention_layernorm)):
        return "an MLP, its norm or its activation is hooked or replaced"
    gate, up, down = (plain_matrix(each, dtype) for each in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    if isinstance(gate, str) or isinstance(up, str) or isinstance(down, str):
        return next(reason for reason in (gate, up, down) if isinstance(reason, str))
    return None if kernels.decoder.fit_one_tensor_map(gate, up) else "TMA cannot address the gate and up weights"


def _count(what: str, fast: str, slow: str, reasons: list[str | None]) -> str:
    """A line about modules of one kind, each of which has a reason to be slow, or None."""
    if not any(reasons):
        return f"{what} are {fast}."
    distinct = "; ".join(dict.fromkeys(filter(None, reasons)))
    return f"{what}: {sum(map(bool, reasons))} of {len(reasons)} are {slow}: {distinct}."


def _loss(model: FusedLoss) -> str:
    reason = loss_fallback(model) or ("set_return_logits(True) was called" if model.returns_logits else None)
    return (
        f"The loss is Transformers' own, on whole logits: {reason}." if reason else "The loss is fused with the head."
    )


def _untested_versions() -> list[str]:
    lines = []
    for name, tested in NEWEST_TESTED.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if Version(importlib.metadata.version(name)).release[:2] > tested:
                lines.append(f"{name} is newer than {tested[0]}.{tested[1]}, the last tested. Run `qwen-gdn doctor`.")
    return lines


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _runs_our_forward(layer: nn.Module) -> bool:
    forward = getattr(layer, "_old_forward", layer.forward)  # behind Accelerate's hook
    return getattr(forward, "__func__", None) in _FORWARDS


def _setting(layer: Any) -> tuple[torch.device, torch.dtype, int, int, int]:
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
        weight.shape[-1],
    )


def _backends(
    ops: tuple[Op, ...],
    device: torch.device,
    dtype: torch.dtype,
    key_dim: int,
    value_dim: int,
    conv_width: int = CONV_WIDTH,
) -> list[str]:
    gpu = ""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        gpu = f" ({torch.cuda.get_device_name(device)}, SM{major}{minor})"
    lines = [f"On {device}{gpu}, {str(dtype).removeprefix('torch.')}, heads of {key_dim} x {value_dim}:"]
    reasons: dict[str, None] = {}
    for op in ops:
        sizes = (0, 0) if op in _HEADLESS_OPS else (key_dim, value_dim)
        width = conv_width if op == "gated_delta_mixer" else CONV_WIDTH
        choice = explain(OpSignature(op, device, dtype, *sizes, conv_width=width))
        lines.append(f"  {op:<34}{choice.backend}")
        reasons |= dict.fromkeys(f"  {name} declined: {reason}" for name, reason in choice.declined.items())
        if choice.backend == "tilelang" and not load("tilelang").build.is_ready(dtype):
            reasons[_NOT_COMPILED] = None
    return lines + list(reasons)
