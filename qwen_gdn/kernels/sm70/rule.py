"""The chunked gated delta rule. Only the inputs are kept between forward and backward."""

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70 import chunked, norms
from qwen_gdn.kernels.sm70.operands import Operands, dense, gates_of, operands_of
from qwen_gdn.kernels.spec import absent


def _operands(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, scale: float, l2norm: bool
) -> Operands:
    if l2norm:
        q, k = norms.l2norm(q), norms.l2norm(k)
    return operands_of(q, k, v, gates_of(g, beta), cu_seqlens, scale)


def rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, l2norm: bool, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    o = v.new_empty(v.shape)
    state = chunked.forward(_operands(q, k, v, g, beta, cu_seqlens, scale, l2norm), o, initial_state, final)
    return [o, absent(v) if state is None else state]


def rule_backward(
    do: Tensor, dstate: Tensor | None, kept: list[Tensor],
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, l2norm: bool, final: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    ops = _operands(q, k, v, g, beta, cu_seqlens, scale, l2norm)
    dq, dk = (x.new_empty(x.shape, dtype=torch.float32 if l2norm else x.dtype) for x in (q, k))
    dv, dg, dbeta = (x.new_empty(x.shape) for x in (v, g, beta))
    grads = chunked.Gradients(dq, dk, dv, dg, dbeta, None)
    dinitial = chunked.backward(ops, dense(do.float()), initial_state, dstate, grads)
    if l2norm:
        dq, dk = norms.l2norm_backward(q, dq), norms.l2norm_backward(k, dk)
    return [dq, dk, dv, dg, dbeta, absent(v) if dinitial is None else dinitial]
