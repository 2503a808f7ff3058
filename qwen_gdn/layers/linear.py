"""Several projections of one input, with their LoRA adapters.

The input's gradient and each adapter's share of an output are summed inside the products, not by passes of their own.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen_gdn import kernels
from qwen_gdn.compat.hooks import is_bare, is_eager
from qwen_gdn.compat.peft import LORA_MODULE


class _Adapter(NamedTuple):
    """Adds scale dropout(x) down^T up^T."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float


class _Projections(torch.autograd.Function):
    """x weight^T + scale low up^T for each layer, whose tensors come in threes. `low` and `up` may be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: tuple[float, ...], *tensors: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::3]) else None, *tensors)
        ctx.scales, outputs = scales, []
        for scale, weight, low, up in zip(scales, tensors[::3], tensors[1::3], tensors[2::3], strict=True):
            output = F.linear(x, weight)
            if low is not None and torch._C._len_torch_dispatch_stack():  # selective checkpointing may keep `output`
                output = output.add(F.linear(low, up).view_as(output), alpha=scale)
            elif low is not None:
                output.flatten(0, -2).addmm_(low, up.T, alpha=scale)
            outputs.append(output)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, *tensors), (for_x, _, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        dx, grads = None, list[Tensor | None]()
        with torch._C._DisableAutocast():  # it would narrow some products alone
            for place, scale, output in zip(range(0, len(tensors), 3), ctx.scales, outputs, strict=True):
                (weight, low, up), (for_weight, for_low, for_up) = tensors[place : place + 3], wanted[place : place + 3]
                grad = output.reshape(-1, output.shape[-1])  # batched gradients have no flatten
                if for_x:
                    dx = grad @ weight if dx is None else dx.addmm_(grad, weight)
                grads.append(grad.T @ x.flatten(0, -2) if for_weight else None)
                grads.append(torch.addmm(low, grad, up, beta=0, alpha=scale) if for_low else None)
                grads.append(torch.addmm(up, grad.T, low, beta=0, alpha=scale) if for_up else None)
        return None if dx is None else dx.view(*outputs[0].shape[:-1], dx.shape[-1]), None, *grads


def project(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Each layer's output. Unless all are plain products that nobody watches, they are called as modules."""
    shares = len(layers) > 1 and x.requires_grad and torch.is_grad_enabled()
    if (shares or any(type(layer) is not nn.Linear for layer in layers)) and _is_plain_call(x):
        parts: list[Any] = [_take_apart(layer, x) for layer in layers]
        if all(parts):
            adapters = [adapter for _, adapter in parts]
            lows, tensors = _lower(x, [adapter for adapter in adapters if adapter]), list[Tensor | None]()
            for weight, adapter in parts:
                tensors += (weight, lows.pop(0), adapter.up.to(x.dtype)) if adapter else (weight, None, None)
            return _Projections.apply(x, tuple(adapter.scale if adapter else 0.0 for adapter in adapters), *tensors)
    return tuple(layer(x) for layer in layers)


def _lower(x: Tensor, adapters: list[_Adapter]) -> list[Tensor]:
    """dropout(x) down^T for each adapter, as [tokens, rank]."""
    if not adapters:
        return []
    rows, downs = x.flatten(0, -2), [adapter.down for adapter in adapters]
    if len(adapters) == 1 or any(adapter.dropout for adapter in adapters):
        return [F.linear(F.dropout(rows, adapter.dropout), adapter.down) for adapter in adapters]
    return list(F.linear(rows, torch.cat(downs)).split([down.shape[0] for down in downs], 1))


def _is_plain_call(x: Tensor) -> bool:
    return is_eager() and type(x) is Tensor and x.ndim > 1 and kernels.decoder.product_dtype(x) == x.dtype


def _weight_of(layer: Any) -> Tensor | None:
    """The weight, if the layer is one product with it and nobody watches."""
    if type(layer) is not nn.Linear or not is_bare(layer):
        return None
    weight = layer._parameters.get("weight")
    return weight if type(weight) is nn.Parameter and layer.bias is None else None


def _take_apart(layer: Any, x: Tensor) -> tuple[Tensor, _Adapter | None] | None:
    """A linear layer's weight and its one active adapter of plain LoRA, if any. None for anything else."""
    adapter = None
    if type(layer).__name__ == "Linear" and getattr(type(layer).forward, "__module__", None) == LORA_MODULE:
        if (adapter := _adapter_of(layer, x)) is None:
            return None
        layer = layer.base_layer
    weight = _weight_of(layer)
    return (weight, adapter) if weight is not None and weight.dtype == x.dtype else None


def _adapter_of(layer: Any, x: Tensor) -> _Adapter | None:
    """Without autocast, PEFT multiplies in the adapter's own dtype, so a wider one is left to it."""
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or layer.merged or getattr(layer, "lora_variant", True):
        return None
    name = names[0]
    if name not in layer.lora_A or not is_bare(layer):
        return None
    down, up, dropout = _weight_of(layer.lora_A[name]), _weight_of(layer.lora_B[name]), layer.lora_dropout[name]
    if down is None or up is None or type(dropout) not in (nn.Identity, nn.Dropout) or not is_bare(dropout):
        return None
    if up.dtype != down.dtype or kernels.decoder.product_dtype(down) != x.dtype:
        return None
    if not isinstance(scale := layer.scaling[name], (int, float)):
        return None
    return _Adapter(down, up, scale, dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0)
