"""The chunked gated delta rule. Only the inputs are saved for the backward pass."""

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70 import chunked, norms
from qwen_gdn.kernels.sm70.operands import Operands, dense, gates_of, operands_of
from qwen_gdn.kernels.sm70.padding import zero_padding_
from qwen_gdn.kernels.spec import RuleArgs, absent


def _operands(args: RuleArgs) -> Operands:
    q, k = (norms.l2norm(args.q), norms.l2norm(args.k)) if args.l2norm else (args.q, args.k)
    return operands_of(q, k, args.v, gates_of(args.g, args.beta), args.cu_seqlens, args.scale)


def rule_forward(args: RuleArgs) -> list[Tensor]:
    """See `spec`."""
    ops, o = _operands(args), args.v.new_empty(args.v.shape)
    state = chunked.forward(ops, o, args.initial_state, args.output_final_state)
    zero_padding_(ops.sequences, o)
    return [o, absent(o) if state is None else state]


rule_infer = rule_forward  # it saves nothing


def rule_backward(do: Tensor, dstate: Tensor | None, saved: list[Tensor], args: RuleArgs) -> list[Tensor]:
    """See `spec`."""
    ops = _operands(args)
    dq, dk = (x.new_empty(x.shape, dtype=torch.float32 if args.l2norm else x.dtype) for x in (args.q, args.k))
    dv, dg, dbeta = (x.new_empty(x.shape) for x in (args.v, args.g, args.beta))
    grads = chunked.Gradients(dq, dk, dv, dg, dbeta, None)
    dinitial = chunked.backward(ops, dense(do.float()), args.initial_state, dstate, grads)
    if args.l2norm:
        dq, dk = norms.l2norm_backward(args.q, dq), norms.l2norm_backward(args.k, dk)
    zero_padding_(ops.sequences, dq, dk, dv, dg, dbeta)
    return [dq, dk, dv, dg, dbeta, absent(dv) if dinitial is None else dinitial]
