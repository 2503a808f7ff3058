"""The norms, differentiable on every backend."""

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register
from qwen_gdn.kernels.spec import needs_gradient

_SCHEMA = "Tensor x, Tensor? y, Tensor? weight, Tensor? bias, bool layer, float eps, bool zero_centered"
_forward = register("norm_forward", _SCHEMA)
_backward = register("norm_backward", f"Tensor dout, Tensor[] saved, {_SCHEMA}")


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, backend: str, x: Tensor, y: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        *options: float,
    ) -> Tensor:  # fmt: skip
        out, *saved = _forward(backend, x, y, weight, bias, *options)
        ctx.save_for_backward(x, y, weight, bias, *saved)
        ctx.backend, ctx.options = backend, options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight, bias, *saved = ctx.saved_tensors
        # No other gradient depends on y, so leaving out a y that needs no gradient saves its sum.
        tensors = (x, y if ctx.needs_input_grad[2] else None, weight, bias)
        grads = _backward(ctx.backend, dout, saved, *tensors, *ctx.options)
        present = [None if tensor is None else grad for tensor, grad in zip(tensors, grads, strict=True)]
        return None, *present, None, None, None


def normalize(
    backend: str, x: Tensor, y: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    layer: bool, eps: float, zero_centered: bool,
) -> Tensor:  # fmt: skip
    """Returns the result of `NormKernels.norm_forward`."""
    args = x, y, weight, bias, layer, eps, zero_centered
    if backend == "reference":
        return dispatch.load(backend).norm(*args)
    if needs_gradient((x, y, weight, bias)):
        return _Norm.apply(backend, *args)
    return _forward(backend, *args)[0]
