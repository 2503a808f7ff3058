"""The mixer. The gated norm rides on the scan; the convolution and the norm's backward are the Triton backend's.

As there, the rule runs without its K^-0.5, and eps is multiplied by K.
"""

from typing import Any

from torch import Tensor

from qwen_gdn.kernels.tilelang import passes
from qwen_gdn.kernels.triton.conv import conv, conv_backward
from qwen_gdn.kernels.triton.gate_grads import gate_grads
from qwen_gdn.kernels.triton.gated_norm import gated_norm_backward
from qwen_gdn.kernels.triton.mixer import mixer_operands
from qwen_gdn.kernels.triton.operands import gates_of
from qwen_gdn.kernels.triton.parameter_grads import parameter_grads
from qwen_gdn.kernels.triton.plans import planned


@passes.with_fade_limit
@planned
def _forward(
    x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    key_dim: int, eps: float, gate: str, beta_scale: float, final: bool, keep: bool, faded: float,
) -> list[Tensor]:  # fmt: skip
    qkv = x.new_empty(x.shape)
    ops = mixer_operands(qkv, z, gates_of(a, b, A_log, dt_bias, beta_scale), cu_seqlens, key_dim)
    new_conv_state = conv(ops, x, conv_weight, conv_state, final)
    y, o = ops.new_values(), ops.new_values() if keep else None
    state, kept = passes.forward(
        ops, initial_state, final, faded, o, passes.Norm(z, norm_weight, eps * key_dim, gate, y)
    )
    return [y, new_conv_state, state, *(() if o is None else (qkv, o, *kept))]


def mixer_forward(*args: Any) -> list[Tensor]:
    """See `spec`."""
    return _forward(*args, True)


def mixer_infer(*args: Any) -> list[Tensor]:
    """See `spec`."""
    return _forward(*args, False)


@passes.with_fade_limit
@planned
def mixer_backward(
    dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, kept: list[Tensor],
    x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    key_dim: int, eps: float, gate: str, beta_scale: float, final: bool, faded: float,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    qkv, o, *rest = kept
    ops = mixer_operands(qkv, z, gates_of(a, b, A_log, dt_bias, beta_scale), cu_seqlens, key_dim)
    do, dz, norm_sums = gated_norm_backward(ops, o, z, norm_weight, eps * key_dim, gate, dy)
    dqkv = qkv.new_empty(qkv.shape)
    grads = dqkv.split_with_sizes((ops.q.shape[2], ops.k.shape[2], ops.v.shape[2]), 2)
    sums, dinitial = passes.backward(ops, passes.Kept(*rest), do, initial_state, dstate, faded, *grads)
    del do
    da, db, gate_sums = gate_grads(ops, sums)
    dx, conv_sums, dhistory = conv_backward(ops, x, conv_weight, conv_state, dqkv, dconv_state)
    dparameters = parameter_grads(conv_sums, gate_sums, norm_sums, conv_weight, A_log, dt_bias, norm_weight)
    return [dx, dz, da, db, *dparameters, dhistory, dinitial]
