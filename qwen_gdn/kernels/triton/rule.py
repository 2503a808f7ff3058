"""The chunked gated delta rule: two launches forward and five backward. Only the inputs are kept between them."""

import torch
from torch import Tensor

from qwen_gdn.kernels.triton.chunk_grads import chunk_grads
from qwen_gdn.kernels.triton.gate_grads import gate_grads
from qwen_gdn.kernels.triton.l2norm import l2norm as normalize
from qwen_gdn.kernels.triton.l2norm import l2norm_backward_
from qwen_gdn.kernels.triton.operands import Operands, gates_of, operands_of
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.prepare import prepare
from qwen_gdn.kernels.triton.scan import scan, scan_backward
from qwen_gdn.kernels.triton.sequences import sequences_of


def rule_operands(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, scale: float, l2norm: bool
) -> Operands:
    """The operands of the rule's arguments."""
    if l2norm and q.dtype == torch.float16:
        q, k, l2norm = normalize(q), normalize(k), False
    return operands_of(q, k, v, gates_of(g, beta), sequences_of(v, cu_seqlens), scale, l2norm)


@planned
def rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, l2norm: bool, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    ops = rule_operands(q, k, v, g, beta, cu_seqlens, scale, l2norm)
    return [*scan(ops, prepare(ops), initial_state, final)]


@planned
def rule_backward(
    do: Tensor, dstate: Tensor | None, kept: list[Tensor],
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, l2norm: bool, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    ops = rule_operands(q, k, v, g, beta, cu_seqlens, scale, l2norm)
    chunks, do = prepare(ops, for_backward=True), do.contiguous()
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    walks = scan_backward(ops, chunks, do, initial_state, dstate, dv)
    sums = chunk_grads(ops, chunks, walks, do, dq, dk, dv)
    if l2norm:
        l2norm_backward_(q, dq, folded=ops.l2norm)
        l2norm_backward_(k, dk, folded=ops.l2norm)
    dinitial = walks.dinitial if initial_state is None else walks.dinitial.to(initial_state.dtype)
    return [dq, dk, dv, *gate_grads(ops, sums), dinitial]
