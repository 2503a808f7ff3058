"""The whole Gated DeltaNet layer between its projections.

o is computed without its factor of K^-0.5. The gated norm would cancel that factor except for eps, so eps is multiplied
by K instead. This keeps o as large as v, clear of fp16's subnormals, and makes its gradient smaller by as much.
"""

from torch import Tensor

from qwen_gdn.kernels.spec import MixerArgs
from qwen_gdn.kernels.triton.chunk_grads import chunk_grads
from qwen_gdn.kernels.triton.conv import conv, conv_backward
from qwen_gdn.kernels.triton.gate_grads import gate_grads
from qwen_gdn.kernels.triton.gated_norm import GatedNorm, gated_norm, gated_norm_backward
from qwen_gdn.kernels.triton.operands import Operands, gates_of, mixed_operands
from qwen_gdn.kernels.triton.padding import zero_padding_
from qwen_gdn.kernels.triton.parameter_grads import parameter_grads
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.prepare import prepare
from qwen_gdn.kernels.triton.recurrent import recur
from qwen_gdn.kernels.triton.scan import scan, scan_backward
from qwen_gdn.kernels.triton.sequences import sequences_of


def mixer_operands(args: MixerArgs, qkv: Tensor) -> Operands:
    """The operands of the gated delta rule, as views of the convolution's output `qkv`."""
    gates, (heads, value_dim) = gates_of(args.a, args.b, args.A_log, args.dt_bias, args.beta_scale), args.z.shape[2:]
    return mixed_operands(qkv, heads, args.key_dim, value_dim, gates, sequences_of(qkv, args.cu_seqlens), 1.0, False)


def norm_of(args: MixerArgs) -> GatedNorm:
    """The gated norm, for an o that lacks its factor of K^-0.5."""
    return GatedNorm(args.z, args.norm_weight, args.eps * args.key_dim, args.gate)


def finish_backward(
    args: MixerArgs, ops: Operands, sums: Tensor, norm_sums: Tensor, dqkv: Tensor, dz: Tensor,
    dconv_state: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """Returns the gradients from x to conv_state, given those of the operands and the partial sums."""
    da, db, gate_sums = gate_grads(ops, sums)
    dx, conv_sums, dhistory = conv_backward(ops, args.x, args.conv_weight, args.conv_state, dqkv, dconv_state)
    zero_padding_(ops.sequences, dx, dz, da, db)
    parameters = args.conv_weight, args.A_log, args.dt_bias, args.norm_weight
    return [dx, dz, da, db, *parameter_grads(conv_sums, gate_sums, norm_sums, *parameters), dhistory]


@planned
def mixer_forward(args: MixerArgs) -> list[Tensor]:
    """See `spec`."""
    qkv = args.x.new_empty(args.x.shape)
    ops = mixer_operands(args, qkv)
    conv_state = conv(ops, args.x, args.conv_weight, args.conv_state, args.output_final_state)
    o, state = scan(ops, prepare(ops), args.initial_state, args.output_final_state)
    y = gated_norm(ops, o, norm_of(args))
    zero_padding_(ops.sequences, y)
    return [y, conv_state, state, qkv, o]


mixer_infer = mixer_forward  # the tensors that it saves exist anyway


@planned
def mixer_step(args: MixerArgs) -> list[Tensor]:
    """See `spec`."""
    ops = mixer_operands(args, args.x.new_empty(args.x.shape))
    conv_state = conv(ops, args.x, args.conv_weight, args.conv_state, args.output_final_state)
    o, state = recur(ops, args.initial_state, args.output_final_state)
    return [gated_norm(ops, o, norm_of(args)), conv_state, state]


@planned
def mixer_backward(
    dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, saved: list[Tensor], args: MixerArgs
) -> list[Tensor]:
    """See `spec`."""
    (qkv, o), initial = saved, args.initial_state
    ops = mixer_operands(args, qkv)
    do, dz, norm_sums = gated_norm_backward(ops, o, norm_of(args), dy)
    chunks, dqkv = prepare(ops, for_backward=True), qkv.new_empty(qkv.shape)
    dq, dk, dv = dqkv.split_with_sizes((ops.q.shape[2], ops.k.shape[2], ops.v.shape[2]), 2)
    scanned = scan_backward(ops, chunks, do, initial, dstate, dv)
    sums = chunk_grads(ops, chunks, scanned, do, dq, dk, dv)
    dinitial = scanned.dinitial if initial is None else scanned.dinitial.to(initial.dtype)
    del scanned, chunks, do  # the chunks' states are the largest buffers, and dx can reuse their memory
    return [*finish_backward(args, ops, sums, norm_sums, dqkv, dz, dconv_state), dinitial]
