"""The chunked gated delta rule, differentiable on every backend."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.compat.torch import is_jit_tracing
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register
from qwen_gdn.kernels.spec import RuleArgs

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, "
    "float scale, bool l2norm, bool output_final_state"
)
_forward = register("rule_forward", SCHEMA, record=RuleArgs)
_infer = register("rule_infer", SCHEMA, record=RuleArgs)
_backward = register("rule_backward", f"Tensor do, Tensor? dstate, Tensor[] saved, {SCHEMA}", record=RuleArgs)
_TENSORS = RuleArgs._fields.index("scale")  # the tensors come first


class _Rule(torch.autograd.Function):
    """Autograd tracks only the tensors that `apply` gets directly, so it gets the fields of `RuleArgs`."""

    @staticmethod
    def forward(ctx: Context, backend: str, *fields: Any) -> tuple[Tensor, Tensor | None]:
        args = RuleArgs(*fields)
        o, state, *saved = _forward(backend, args)
        ctx.save_for_backward(*fields[:_TENSORS], *saved)
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.options = backend, fields[_TENSORS:]
        return o, state if args.output_final_state else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, do: Tensor | None, dstate: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        fields: tuple[Any, ...] = tensors[:_TENSORS] + ctx.options
        args, saved = RuleArgs(*fields), list(tensors[_TENSORS:])
        do = torch.zeros_like(args.v) if do is None else do
        *grads, dstate = _backward(ctx.backend, do, dstate, saved, args)
        return None, *grads, None if args.initial_state is None else dstate, None, *[None] * len(ctx.options)


def chunk_rule(backend: str, args: RuleArgs, training: bool) -> tuple[Tensor, Tensor | None]:
    """Returns o, and the final state or None. A backward pass may follow if `training`."""
    if backend == "reference":
        return dispatch.load(backend).chunk_rule(args)
    if training or (not torch.compiler.is_compiling() and is_jit_tracing()):  # a trace may be run with gradients
        return _Rule.apply(backend, *args)
    o, state = _infer(backend, args)[:2]
    return o, state if args.output_final_state else None
