"""The norms, differentiable on every backend."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.registry import register

_ARGUMENTS = "Tensor x, Tensor? y, Tensor? weight, Tensor? bias, bool layer, float eps, bool zero_centered"
_forward = register("norm_forward", _ARGUMENTS)
_backward = register("norm_backward", f"Tensor dout, Tensor[] kept, {_ARGUMENTS}")


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *args: Any) -> Tensor:
        out, *kept = _forward(backend, *args)
        ctx.save_for_backward(*args[:4], *kept)
        ctx.backend, ctx.options = backend, args[4:]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        (x, y, weight, bias), kept = saved[:4], list(saved[4:])
        # No other gradient depends on y, so one that needs none is left out and its sum is saved.
        tensors = (x, y if ctx.needs_input_grad[2] else None, weight, bias)
        grads = _backward(ctx.backend, dout, kept, *tensors, *ctx.options)
        present = [None if tensor is None else grad for tensor, grad in zip(tensors, grads, strict=True)]
        return None, *present, None, None, None


def normalize(backend: str, *args: Any) -> Tensor:
    """Takes the arguments of `norm_forward` in `spec`."""
    if backend == "reference":
        return dispatch.load(backend).norm(*args)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in args[:4]):
        return _Norm.apply(backend, *args)
    return _forward(backend, *args)[0]
