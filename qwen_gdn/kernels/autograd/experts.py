"""The ops around an MoE layer's grouped GEMMs, differentiable on every backend."""

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.compat.torch import is_functorch_active
from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register

_sum_routes = register("sum_routes", "Tensor rows, Tensor places")
_swiglu = register("weighted_swiglu_forward", "Tensor gate_up, Tensor routing_weights")
_swiglu_backward = register("weighted_swiglu_backward", "Tensor dout, Tensor gate_up, Tensor routing_weights")


class Spread(torch.autograd.Function):
    """x[tokens], the transpose of `Collect`."""

    @staticmethod
    def forward(ctx: Context, backend: str, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        ctx.backend = backend
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Context, drows: Tensor) -> tuple[Tensor | None, ...]:
        if is_functorch_active():
            return None, drows[ctx.saved_tensors[1]].sum(1), None, None
        return None, Collect.apply(ctx.backend, drows, *ctx.saved_tensors), None, None


class Collect(torch.autograd.Function):
    """rows[places].sum(1)."""

    @staticmethod
    def forward(ctx: Context, backend: str, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        if backend == "reference":
            return rows[places].sum(1, dtype=rows.dtype)
        return _sum_routes(backend, rows, places)[0]

    @staticmethod
    def backward(ctx: Context, dx: Tensor) -> tuple[Tensor | None, ...]:
        return None, dx.index_select(0, ctx.saved_tensors[0]), None, None


class _WeightedSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, backend: str, gate_up: Tensor, routing_weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, routing_weights)
        ctx.backend = backend
        return _swiglu(backend, gate_up, routing_weights)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_swiglu_backward(ctx.backend, dout, *ctx.saved_tensors)


def weighted_swiglu(backend: str, gate_up: Tensor, routing_weights: Tensor) -> Tensor:
    """Takes the arguments of `weighted_swiglu_forward` in `spec`."""
    if backend == "reference":
        return dispatch.load(backend).weighted_swiglu(gate_up, routing_weights)
    return _WeightedSwiglu.apply(backend, gate_up, routing_weights)
