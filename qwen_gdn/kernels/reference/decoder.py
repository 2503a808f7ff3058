"""The elementwise ops of a decoder layer.

GPUs without Triton train on these, so the gates are computed in their own dtype rather than in fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.reference.maths import working_dtype


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    dtype = working_dtype(x)
    return F.rms_norm(x.to(dtype), x.shape[-1:], 1 + weight.to(dtype), eps)


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Takes the arguments of `add_norm_forward` in `spec`; returns (x + update, its norm)."""
    total = x if update is None else (x + update).to(x.dtype)
    return total, _norm(total, weight, eps).to(dtype)


def gated(value: Tensor, gate: Tensor, silu: bool) -> Tensor:
    """Takes the arguments of `gated_forward` in `spec`."""
    return (value * (F.silu(gate) if silu else gate.sigmoid())).to(value.dtype)


def norm_rotate(heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float) -> Tensor:
    """Takes the arguments of `norm_rotate_forward` in `spec`."""
    size = cos.shape[-1]
    rotary, passthrough = _norm(heads, weight, eps).split([size, heads.shape[-1] - size], dim=-1)
    rotated = rotary * cos + rotary.roll(size // 2, -1) * signed_sin
    return torch.cat((rotated.to(heads.dtype), passthrough.to(heads.dtype)), dim=-1)


def weighted_swiglu(gate_up: Tensor, routing_weights: Tensor) -> Tensor:
    """Takes the arguments of `weighted_swiglu_forward` in `spec`."""
    gate, up = gate_up.chunk(2, dim=-1)
    return (gated(up, gate, True) * routing_weights[:, None]).to(gate_up.dtype)
