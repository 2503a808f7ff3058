"""Several projections of one input. Its gradient is summed inside their products, not by passes of its own."""

from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen_gdn import kernels
from qwen_gdn.modeling.hooks import is_bare, is_eager


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *weights)
        return tuple(F.linear(x, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), grads = ctx.saved_tensors, [grad.flatten(0, -2) for grad in outputs]
        with torch._C._DisableAutocast():  # it would narrow the first product alone
            dx = grads[0] @ weights[0]
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                dx.addmm_(grad, weight)
            wanted = ctx.needs_input_grad[1:]
            dweights = (grad.T @ x.flatten(0, -2) for grad in compress(grads, wanted))
            return dx.unflatten(0, outputs[0].shape[:-1]), *(next(dweights) if want else None for want in wanted)


def project(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Each layer's output. Unless all are plain products that nobody watches, they are called as modules."""
    if (
        x.requires_grad
        and torch.is_grad_enabled()
        and is_eager()
        and all(_is_plain(layer, x.dtype) for layer in layers)
        and type(x) is Tensor
        and x.ndim > 1
        and kernels.decoder.product_dtype(x) == x.dtype
    ):
        return _Projections.apply(x, *(layer.weight for layer in layers))
    return tuple(layer(x) for layer in layers)


def _is_plain(layer: Any, dtype: torch.dtype) -> bool:
    if type(layer) is not nn.Linear or layer.bias is not None or not is_bare(layer):
        return False
    return type(layer.weight) is nn.Parameter and layer.weight.dtype == dtype
