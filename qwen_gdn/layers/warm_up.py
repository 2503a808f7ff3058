"""Compiles a model's Triton kernels side by side, before its first forward pass would need them one by one.

The launchers get stand-ins of one token, so no module is called and no weight is read. A kernel that is missed
here compiles at its first launch.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from qwen_gdn.compat.modes import call_observer
from qwen_gdn.kernels import decoder, dispatch
from qwen_gdn.kernels.autograd.warm_up import compile_variants
from qwen_gdn.kernels.spec import WIDEST_RESIDUAL, MixerArgs, OpSignature
from qwen_gdn.layers.types import TextBackbone

DEVICES: tuple[str, ...] = ("cuda",)  # the interpreter compiles nothing
_EPS = 1e-6  # a run-time argument of every kernel
_SCALARS = ("linear_attn.A_log", "linear_attn.dt_bias", "linear_attn.norm.weight")  # checkpoints keep some in fp32


class _Call(NamedTuple):
    """All that the kernels' variants depend on, besides the config's sizes."""

    device: torch.device
    stored: torch.dtype  # of the residual stream and most parameters
    scalars: tuple[torch.dtype, ...]  # of the parameters in _SCALARS
    projected: torch.dtype  # of the projections' inputs and outputs
    rotated: int  # the columns of a head that RoPE turns
    training: bool
    trains_norms: bool

    def maker(self, dtype: torch.dtype) -> Callable[..., Tensor]:
        return lambda *shape: torch.empty(shape, dtype=dtype, device=self.device)


_seen: set[tuple[object, ...]] = set()


def compile_layers(backbone: TextBackbone, hidden: Tensor, cos: Tensor, training: bool) -> None:
    """Does nothing after the first call of its kind, and nothing for one token, which may be a decode step."""
    if call_observer(modes=True, device=hidden.device) or hidden.device.type not in DEVICES or hidden.shape[1] == 1:
        return
    # The hidden size tells the models of one process apart.
    if (key := (hidden.device, hidden.dtype, decoder.matmul_dtype(hidden), hidden.shape[2], training)) in _seen:
        return
    _seen.add(key)
    if dispatch.choose(None, "norm", hidden.device, hidden.dtype) == "triton":
        call = _call_of(backbone, hidden, cos, training)
        with torch.no_grad(), dispatch.load("triton").compiling_ahead():
            for trace in (_trace_mixer, _trace_norms, _trace_gates, _trace_rotations, _trace_loss):  # the slowest first
                trace(backbone.config, call)


def _call_of(backbone: TextBackbone, hidden: Tensor, cos: Tensor, training: bool) -> _Call:
    parameters = dict(backbone.layers.named_parameters())
    scalars = (next((x for name, x in parameters.items() if name.endswith(end)), hidden).dtype for end in _SCALARS)
    training = training and any(tensor.requires_grad for tensor in (hidden, *parameters.values()))
    trains_norms = training and any(weight.requires_grad for weight in backbone.norm.parameters())
    projected = decoder.matmul_dtype(hidden)
    return _Call(hidden.device, hidden.dtype, tuple(scalars), projected, cos.shape[-1], training, trains_norms)


def _trace_mixer(config: PreTrainedConfig, call: _Call) -> None:
    heads, key_dim, value_dim = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    channels, width = 2 * config.linear_num_key_heads * key_dim + heads * value_dim, config.linear_conv_kernel_dim
    projected, taps = call.maker(call.projected), call.maker(call.stored)(channels, width)
    A_log, dt_bias, gains = (
        call.maker(x)(size) for x, size in zip(call.scalars, (heads, heads, value_dim), strict=True)
    )
    args = MixerArgs(
        projected(1, 1, channels), projected(1, 1, heads, value_dim), projected(1, 1, heads), projected(1, 1, heads),
        taps, A_log, dt_bias, gains, None, None, None, key_dim, _EPS, "silu", 1.0, not call.training,
    )  # fmt: skip
    signature = OpSignature("gated_delta_mixer", call.device, call.projected, key_dim, value_dim, width)
    compile_variants(signature, args, call.training)


def _trace_norms(config: PreTrainedConfig, call: _Call) -> None:
    kernels, size = dispatch.load("triton"), config.hidden_size
    if size > WIDEST_RESIDUAL:
        return
    x, update = call.maker(call.stored)(1, 1, size), call.maker(call.projected)(1, 1, size)
    weight = x[0, 0]
    for addend in (None, update):
        kernels.add_norm_forward(x, addend, weight, _EPS, call.projected)
    kernels.norm_forward(x, None, weight, None, False, _EPS, True)
    if call.training:
        kernels.add_norm_backward(update, x, x, weight, _EPS, call.trains_norms)
        kernels.norm_backward(x, [], x, None, weight, None, False, _EPS, True)


def _trace_gates(config: PreTrainedConfig, call: _Call) -> None:
    kernels = dispatch.load("triton")
    shared = getattr(config, "shared_expert_intermediate_size", 0)
    inner = shared if getattr(config, "num_experts", 0) else getattr(config, "intermediate_size", 0)
    for size, silu in ((inner, True), (config.head_dim, False)):
        x = call.maker(call.projected)(1, 1, max(size, 1))  # an MoE model may have no shared expert
        kernels.gated_forward(x, x, silu)
        if call.training:
            kernels.gated_backward(x, x, x, silu)


def _trace_rotations(config: PreTrainedConfig, call: _Call) -> None:
    kernels, stored = dispatch.load("triton"), call.maker(call.stored)
    weight, table = stored(config.head_dim), stored(1, 1, 1, call.rotated)
    for count in (config.num_attention_heads, config.num_key_value_heads) if call.rotated else ():
        heads = call.maker(call.projected)(1, 1, count, config.head_dim)
        kernels.norm_rotate_forward(heads, weight, table, table, _EPS)
        if call.training:
            kernels.norm_rotate_backward(heads, heads, weight, table, table, _EPS, call.trains_norms)


def _trace_loss(config: PreTrainedConfig, call: _Call) -> None:
    if call.training:
        kernels, wide = dispatch.load("triton"), call.maker(torch.float32)
        kernels.softmax_loss(call.maker(call.projected)(1, config.vocab_size), call.maker(torch.int64)(1), wide(1))
        kernels.scaled(wide(1, config.hidden_size), wide(), call.stored)
