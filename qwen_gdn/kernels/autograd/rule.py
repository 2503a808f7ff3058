"""The chunked gated delta rule, differentiable on every backend."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.registry import register

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, "
    "float scale, bool l2norm, bool final"
)
_forward = register("rule_forward", _ARGUMENTS)
_backward = register("rule_backward", f"Tensor do, Tensor? dstate, Tensor[] kept, {_ARGUMENTS}")


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *args: Any) -> tuple[Tensor, Tensor | None]:
        tensors, options = args[:7], args[7:]
        o, state, *kept = _forward(backend, *args)
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.options = backend, options
        return o, state if options[-1] else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor | None, dstate: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors, kept = saved[:7], list(saved[7:])
        do = torch.zeros_like(tensors[2]) if do is None else do
        grads = _backward(ctx.backend, do, dstate, kept, *tensors, *ctx.options)
        return None, *grads[:5], None if tensors[5] is None else grads[5], None, None, None, None


def chunk_rule(backend: str, *args: Any) -> tuple[Tensor, Tensor | None]:
    """Takes the arguments of `rule_forward` in `spec`; returns (o, final state or None)."""
    if backend == "reference":
        return dispatch.load(backend).chunk_rule(*args)
    return _Rule.apply(backend, *args)
