"""The whole layer between its projections. o, its gradient and those of q, k and v stay in fp32, where they fit."""

from typing import Any

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70 import chunked
from qwen_gdn.kernels.sm70.norms import gated_norm, gated_norm_backward
from qwen_gdn.kernels.sm70.operands import (
    Fields,
    Operands,
    aligned_rows,
    dense_fp32,
    gates_of,
    mixed_operands,
    parameter,
    sequences_of,
    split_heads,
)
from qwen_gdn.kernels.sm70.recurrent import recur
from qwen_gdn.kernels.sm70.runtime import cdiv, launch
from qwen_gdn.kernels.sm70.support import HEAD_SIZE
from qwen_gdn.kernels.spec import CONV_WIDTH, absent


def _operands(qkv: Tensor, z: Tensor, gates: Fields, cu_seqlens: Tensor | None) -> Operands:
    return mixed_operands(qkv, z.shape[2], gates, sequences_of(z.shape[0], z.shape[1], cu_seqlens), HEAD_SIZE**-0.5)


def _launch_conv(
    kernel: str, ops: Operands, x: Tensor, weight: Tensor, history: Tensor | None, *tensors: Tensor | None
) -> None:
    slots = ops.sequences.slots
    launch(
        kernel, x, cdiv(slots * (x.shape[2] // HEAD_SIZE), 4), 128,
        *ops.layout, slots, *aligned_rows(x), *parameter(weight), *parameter(history), *tensors,
    )  # fmt: skip


def _forward(
    stepping: bool, x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    key_dim: int, eps: float, gate: str, beta_scale: float, final: bool,
) -> list[Tensor]:  # fmt: skip
    qkv, o = x.new_empty(x.shape), z.new_empty(z.shape, dtype=torch.float32)
    ops = _operands(qkv, z, gates_of(a, b, A_log, dt_bias, beta_scale), cu_seqlens)
    history = x.new_empty((ops.sequences.total, x.shape[2], CONV_WIDTH)) if final else None
    _launch_conv("conv", ops, x, conv_weight, conv_state, qkv, history)
    state = (recur if stepping else chunked.forward)(ops, o, initial_state, final)
    states = [absent(x) if tensor is None else tensor for tensor in (history, state)]
    return [gated_norm(o, z, norm_weight, eps, gate), *states, qkv, o]


def mixer_forward(*args: Any) -> list[Tensor]:
    """See `spec`."""
    return _forward(False, *args)


mixer_infer = mixer_forward  # what it keeps exists anyway


def mixer_step(*args: Any) -> list[Tensor]:
    """See `spec`."""
    return _forward(True, *args)[:3]


def mixer_backward(
    dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, kept: list[Tensor],
    x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    key_dim: int, eps: float, gate: str, beta_scale: float, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    qkv, o = kept
    ops = _operands(qkv, z, gates_of(a, b, A_log, dt_bias, beta_scale), cu_seqlens)
    slots, channels = ops.sequences.slots, x.shape[2]
    do, dz, dnorm_weight = gated_norm_backward(o, z, norm_weight, eps, gate, dy)
    dqkv, da, db = ops.new_fp32(*x.shape), a.new_empty(a.shape), b.new_empty(b.shape)
    dq, dk, dv = split_heads(dqkv, ops.value_heads)
    gate_shares = ops.new_fp32(slots, 2, ops.value_heads).zero_()
    dinitial = chunked.backward(ops, do, initial_state, dstate, chunked.Gradients(dq, dk, dv, da, db, gate_shares))
    del do
    dx, conv_shares = x.new_empty(x.shape), ops.new_fp32(slots, channels, CONV_WIDTH)
    dhistory = None if conv_state is None else ops.new_fp32(*conv_state.shape)
    dnew_history = dense_fp32(dconv_state)
    _launch_conv("conv_backward", ops, x, conv_weight, conv_state, dqkv, dnew_history, dx, conv_shares, dhistory)
    return [
        dx, dz, da, db, conv_shares.sum(0).to(conv_weight.dtype),
        gate_shares[:, 0].sum(0).to(A_log.dtype), gate_shares[:, 1].sum(0).to(dt_bias.dtype), dnorm_weight,
        absent(x) if conv_state is None or dhistory is None else dhistory.to(conv_state.dtype),
        absent(x) if dinitial is None else dinitial,
    ]  # fmt: skip
