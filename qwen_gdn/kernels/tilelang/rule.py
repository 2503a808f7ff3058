"""The chunked gated delta rule. The inputs, the schedule and the states at the cuts are kept for the backward pass."""

from torch import Tensor

from qwen_gdn.kernels.tilelang import passes
from qwen_gdn.kernels.triton.gate_grads import gate_grads
from qwen_gdn.kernels.triton.l2norm import l2norm_backward_
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.rule import rule_operands


@passes.with_fade_limit
@planned
def rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, l2norm: bool, final: bool, faded: float,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    ops = rule_operands(q, k, v, g, beta, cu_seqlens, scale, l2norm)
    o = ops.new_values()
    state, kept = passes.forward(ops, initial_state, final, faded, o)
    return [o, state, *kept]


@passes.with_fade_limit
@planned
def rule_backward(
    do: Tensor, dstate: Tensor | None, kept: list[Tensor],
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, l2norm: bool, final: bool, faded: float,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    ops = rule_operands(q, k, v, g, beta, cu_seqlens, scale, l2norm)
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    sums, dinitial = passes.backward(ops, passes.Kept(*kept), do, initial_state, dstate, faded, dq, dk, dv)
    if l2norm:
        l2norm_backward_(q, dq, folded=ops.l2norm)
        l2norm_backward_(k, dk, folded=ops.l2norm)
    return [dq, dk, dv, *gate_grads(ops, sums), dinitial]
