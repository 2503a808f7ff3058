"""The whole Gated DeltaNet layer between its projections.

o, its gradient and the gradients of q, k and v stay in fp32, because they can overflow fp16.
"""

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70 import chunked
from qwen_gdn.kernels.sm70.norms import gated_norm, gated_norm_backward
from qwen_gdn.kernels.sm70.operands import (
    Operands,
    aligned_rows,
    dense_fp32,
    gates_of,
    mixed_operands,
    parameter,
    sequences_of,
    split_heads,
)
from qwen_gdn.kernels.sm70.padding import zero_padding_
from qwen_gdn.kernels.sm70.recurrent import recur
from qwen_gdn.kernels.sm70.runtime import cdiv, launch
from qwen_gdn.kernels.sm70.support import HEAD_SIZE
from qwen_gdn.kernels.spec import CONV_WIDTH, MixerArgs, absent


def _operands(args: MixerArgs, qkv: Tensor) -> Operands:
    batch_size, length, heads, _ = args.z.shape
    gates = gates_of(args.a, args.b, args.A_log, args.dt_bias, args.beta_scale)
    return mixed_operands(qkv, heads, gates, sequences_of(batch_size, length, args.cu_seqlens), HEAD_SIZE**-0.5)


def _launch_conv(kernel: str, ops: Operands, args: MixerArgs, *tensors: Tensor | None) -> None:
    x, slots = args.x, ops.sequences.slots
    launch(
        kernel, x, cdiv(slots * (x.shape[2] // HEAD_SIZE), 4), 128,
        *ops.layout, slots, *aligned_rows(x), *parameter(args.conv_weight), *parameter(args.conv_state), *tensors,
    )  # fmt: skip


def _forward(args: MixerArgs, decoding: bool) -> list[Tensor]:
    x, z = args.x, args.z
    qkv, o = x.new_empty(x.shape), z.new_empty(z.shape, dtype=torch.float32)
    ops = _operands(args, qkv)
    history = x.new_empty((ops.sequences.total, x.shape[2], CONV_WIDTH)) if args.output_final_state else None
    _launch_conv("conv", ops, args, qkv, history)
    state = (recur if decoding else chunked.forward)(ops, o, args.initial_state, args.output_final_state)
    y = gated_norm(o, z, args.norm_weight, args.eps, args.gate)
    zero_padding_(ops.sequences, y)
    return [y, *(absent(x) if tensor is None else tensor for tensor in (history, state)), qkv, o]


def mixer_forward(args: MixerArgs) -> list[Tensor]:
    """See `spec`."""
    return _forward(args, decoding=False)


mixer_infer = mixer_forward  # the tensors that it saves exist anyway


def mixer_step(args: MixerArgs) -> list[Tensor]:
    """See `spec`."""
    return _forward(args, decoding=True)[:3]


def mixer_backward(
    dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, saved: list[Tensor], args: MixerArgs
) -> list[Tensor]:
    """See `spec`."""
    (qkv, o), x, conv_state = saved, args.x, args.conv_state
    ops = _operands(args, qkv)
    slots, channels = ops.sequences.slots, x.shape[2]
    do, dz, dnorm_weight = gated_norm_backward(ops.sequences, o, args.z, args.norm_weight, args.eps, args.gate, dy)
    dqkv, da, db = ops.new_fp32(*x.shape), args.a.new_empty(args.a.shape), args.b.new_empty(args.b.shape)
    dq, dk, dv = split_heads(dqkv, ops.value_heads)
    gate_sums = ops.new_fp32(slots, 2, ops.value_heads).zero_()
    dinitial = chunked.backward(ops, do, args.initial_state, dstate, chunked.Gradients(dq, dk, dv, da, db, gate_sums))
    del do
    dx, conv_sums = x.new_empty(x.shape), ops.new_fp32(slots, channels, CONV_WIDTH)
    dhistory = None if conv_state is None else ops.new_fp32(*conv_state.shape)
    _launch_conv("conv_backward", ops, args, dqkv, dense_fp32(dconv_state), dx, conv_sums, dhistory)
    zero_padding_(ops.sequences, dx, dz, da, db)
    return [
        dx, dz, da, db, conv_sums.sum(0).to(args.conv_weight.dtype),
        gate_sums[:, 0].sum(0).to(args.A_log.dtype), gate_sums[:, 1].sum(0).to(args.dt_bias.dtype), dnorm_weight,
        absent(x) if conv_state is None or dhistory is None else dhistory.to(conv_state.dtype),
        absent(x) if dinitial is None else dinitial,
    ]  # fmt: skip
