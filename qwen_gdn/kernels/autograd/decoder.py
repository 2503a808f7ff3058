"""The elementwise ops of a decoder layer, differentiable on every backend."""

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register

_add_norm = register("add_norm_forward", "Tensor x, Tensor? update, Tensor weight, float eps, ScalarType dtype")
_add_norm_backward = register(
    "add_norm_backward", "Tensor dnormed, Tensor? dtotal, Tensor total, Tensor weight, float eps, bool for_weight"
)
_gated = register("gated_forward", "Tensor value, Tensor gate, bool silu")
_gated_backward = register("gated_backward", "Tensor dout, Tensor value, Tensor gate, bool silu")
_ROTATION = "Tensor heads, Tensor weight, Tensor cos, Tensor signed_sin, float eps"
_norm_rotate = register("norm_rotate_forward", _ROTATION)
_norm_rotate_backward = register("norm_rotate_backward", f"Tensor dout, {_ROTATION}, bool for_weight")


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, backend: str, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        normed, *added = _add_norm(backend, x, update, weight, eps, dtype)
        total = added[0] if added else x
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.options = backend, eps, update is not None
        return total if added else x.view_as(x), normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, dtotal: Tensor | None, dnormed: Tensor | None) -> tuple[Tensor | None, ...]:
        backend, eps, updated = ctx.options
        dweight = []
        if dnormed is not None:
            dtotal, *dweight = _add_norm_backward(
                backend, dnormed, dtotal, *ctx.saved_tensors, eps, ctx.needs_input_grad[3]
            )
        return None, dtotal, dtotal if updated else None, dweight[0] if dweight else None, None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, backend: str, value: Tensor, gate: Tensor, silu: bool) -> Tensor:
        ctx.save_for_backward(value, gate)
        ctx.options = backend, silu
        return _gated(backend, value, gate, silu)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        backend, silu = ctx.options
        return None, *_gated_backward(backend, dout, *ctx.saved_tensors, silu), None


class _NormRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, backend: str, heads: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(heads, weight, cos, sin)
        ctx.options = backend, eps
        return _norm_rotate(backend, heads, weight, cos, sin, eps)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        backend, eps = ctx.options
        dheads, *dweight = _norm_rotate_backward(backend, dout, *ctx.saved_tensors, eps, ctx.needs_input_grad[2])
        return None, dheads, dweight[0] if dweight else None, None, None, None


def add_norm(
    backend: str, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns (x + update, its norm)."""
    if backend == "reference":
        return dispatch.load(backend).add_norm(x, update, weight, eps, dtype)
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (update is not None and update.requires_grad)
    ):
        return _AddNorm.apply(backend, x, update, weight, eps, dtype)
    results = _add_norm(backend, x, update, weight, eps, dtype)
    return x if update is None else results[1], results[0]


def gated(backend: str, value: Tensor, gate: Tensor, silu: bool) -> Tensor:
    """Takes the arguments of `gated_forward` in `spec`."""
    if backend == "reference":
        return dispatch.load(backend).gated(value, gate, silu)
    if torch.is_grad_enabled() and (value.requires_grad or gate.requires_grad):
        return _Gated.apply(backend, value, gate, silu)
    return _gated(backend, value, gate, silu)[0]


def norm_rotate(backend: str, heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float) -> Tensor:
    """Takes the arguments of `norm_rotate_forward` in `spec`."""
    if backend == "reference":
        return dispatch.load(backend).norm_rotate(heads, weight, cos, signed_sin, eps)
    if torch.is_grad_enabled() and (heads.requires_grad or weight.requires_grad):
        return _NormRotate.apply(backend, heads, weight, cos, signed_sin, eps)
    return _norm_rotate(backend, heads, weight, cos, signed_sin, eps)[0]
