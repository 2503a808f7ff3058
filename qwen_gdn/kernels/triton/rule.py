"""The chunked gated delta rule. Only the inputs are saved for the backward pass."""

import torch
from torch import Tensor

from qwen_gdn.kernels.spec import RuleArgs
from qwen_gdn.kernels.triton.chunk_grads import chunk_grads
from qwen_gdn.kernels.triton.gate_grads import gate_grads
from qwen_gdn.kernels.triton.l2norm import l2norm as normalize
from qwen_gdn.kernels.triton.l2norm import l2norm_backward_
from qwen_gdn.kernels.triton.operands import Operands, gates_of, operands_of
from qwen_gdn.kernels.triton.padding import zero_padding_
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.prepare import prepare
from qwen_gdn.kernels.triton.scan import scan, scan_backward
from qwen_gdn.kernels.triton.sequences import sequences_of


def rule_operands(args: RuleArgs) -> Operands:
    """The operands of the chunked kernels. In fp16, q and k are normalized first; see `l2norm.py`."""
    q, k, l2norm = args.q, args.k, args.l2norm
    if l2norm and q.dtype == torch.float16:
        q, k, l2norm = normalize(q), normalize(k), False
    sequences = sequences_of(args.v, args.cu_seqlens)
    return operands_of(q, k, args.v, gates_of(args.g, args.beta), sequences, args.scale, l2norm)


def finish_backward(args: RuleArgs, ops: Operands, sums: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> list[Tensor]:
    """Returns [dq, dk, dv, dg, dbeta], given the gradients of the operands and the gates' partial sums."""
    if args.l2norm:
        l2norm_backward_(args.q, dq, folded=ops.l2norm)
        l2norm_backward_(args.k, dk, folded=ops.l2norm)
    grads = [dq, dk, dv, *gate_grads(ops, sums)]
    zero_padding_(ops.sequences, *grads)
    return grads


@planned
def rule_forward(args: RuleArgs) -> list[Tensor]:
    """See `spec`."""
    ops = rule_operands(args)
    o, state = scan(ops, prepare(ops), args.initial_state, args.output_final_state)
    zero_padding_(ops.sequences, o)
    return [o, state]


rule_infer = rule_forward  # it saves nothing


@planned
def rule_backward(do: Tensor, dstate: Tensor | None, saved: list[Tensor], args: RuleArgs) -> list[Tensor]:
    """See `spec`."""
    ops, initial = rule_operands(args), args.initial_state
    chunks, do = prepare(ops, for_backward=True), do.contiguous()
    dq, dk, dv = (x.new_empty(x.shape) for x in (args.q, args.k, args.v))
    scanned = scan_backward(ops, chunks, do, initial, dstate, dv)
    sums = chunk_grads(ops, chunks, scanned, do, dq, dk, dv)
    dinitial = scanned.dinitial if initial is None else scanned.dinitial.to(initial.dtype)
    return [*finish_backward(args, ops, sums, dq, dk, dv), dinitial]
