"""The whole layer between its projections: four launches forward, three for a one-token step, eight backward.

The rule runs without its K^-0.5, which the gated norm would cancel but for eps; eps is multiplied by K instead. That
keeps o at the size of v, clear of fp16's subnormals, and its gradient smaller by as much.
"""

from torch import Tensor

from qwen_gdn.kernels.triton.chunk_grads import chunk_grads
from qwen_gdn.kernels.triton.conv import conv, conv_backward
from qwen_gdn.kernels.triton.gate_grads import gate_grads
from qwen_gdn.kernels.triton.gated_norm import gated_norm, gated_norm_backward
from qwen_gdn.kernels.triton.operands import Gates, Operands, gates_of, mixed_operands
from qwen_gdn.kernels.triton.parameter_grads import parameter_grads
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.prepare import prepare
from qwen_gdn.kernels.triton.recurrent import recur
from qwen_gdn.kernels.triton.scan import scan, scan_backward
from qwen_gdn.kernels.triton.sequences import sequences_of


def mixer_operands(qkv: Tensor, z: Tensor, gates: Gates, cu_seqlens: Tensor | None, key_dim: int) -> Operands:
    """The operands within the convolution's output."""
    return mixed_operands(qkv, z.shape[2], key_dim, z.shape[3], gates, sequences_of(qkv, cu_seqlens), 1.0, False)


@planned
def mixer_forward(
    x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    key_dim: int, eps: float, gate: str, beta_scale: float, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    qkv = x.new_empty(x.shape)
    ops = mixer_operands(qkv, z, gates_of(a, b, A_log, dt_bias, beta_scale), cu_seqlens, key_dim)
    new_conv_state = conv(ops, x, conv_weight, conv_state, final)
    o, state = scan(ops, prepare(ops), initial_state, final)
    return [gated_norm(ops, o, z, norm_weight, eps * key_dim, gate), new_conv_state, state, qkv, o]


mixer_infer = mixer_forward  # what it keeps exists anyway


@planned
def mixer_step(
    x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    key_dim: int, eps: float, gate: str, beta_scale: float, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    ops = mixer_operands(x.new_empty(x.shape), z, gates_of(a, b, A_log, dt_bias, beta_scale), cu_seqlens, key_dim)
    new_conv_state = conv(ops, x, conv_weight, conv_state, final)
    o, state = recur(ops, initial_state, final)
    return [gated_norm(ops, o, z, norm_weight, eps * key_dim, gate), new_conv_state, state]


@planned
def mixer_backward(
    dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, kept: list[Tensor],
    x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    key_dim: int, eps: float, gate: str, beta_scale: float, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    qkv, o = kept
    ops = mixer_operands(qkv, z, gates_of(a, b, A_log, dt_bias, beta_scale), cu_seqlens, key_dim)
    do, dz, norm_sums = gated_norm_backward(ops, o, z, norm_weight, eps * key_dim, gate, dy)
    chunks, dqkv = prepare(ops, for_backward=True), qkv.new_empty(qkv.shape)
    dq, dk, dv = dqkv.split_with_sizes((ops.q.shape[2], ops.k.shape[2], ops.v.shape[2]), 2)
    walks = scan_backward(ops, chunks, do, initial_state, dstate, dv)
    da, db, gate_sums = gate_grads(ops, chunk_grads(ops, chunks, walks, do, dq, dk, dv))
    dinitial = walks.dinitial if initial_state is None else walks.dinitial.to(initial_state.dtype)
    del walks, chunks, do  # the chunks' states are the largest buffers; dx can take their place
    dx, conv_sums, dhistory = conv_backward(ops, x, conv_weight, conv_state, dqkv, dconv_state)
    dparameters = parameter_grads(conv_sums, gate_sums, norm_sums, conv_weight, A_log, dt_bias, norm_weight)
    return [dx, dz, da, db, *dparameters, dhistory, dinitial]
