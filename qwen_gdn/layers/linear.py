"""Several projections of one input, with their LoRA adapters.

The input's gradient and each adapter's update are accumulated inside the GEMMs, not by passes of their own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen_gdn import kernels
from qwen_gdn.compat.modes import is_eager
from qwen_gdn.compat.torch import autocast_disabled, dispatch_mode_count
from qwen_gdn.kernels.descriptors import Adapter, Quantization, Weight
from qwen_gdn.layers.quantized import expand
from qwen_gdn.layers.weights import linear_weight

_Settings = tuple[float, Quantization | None]  # the scale of a layer's adapter, and how its weight is quantized


class _Projections(torch.autograd.Function):
    """x weight^T + scale low up^T for each layer, whose tensors come in threes. `low` and `up` may be None.

    A quantized weight comes as its codes, and the backward pass dequantizes it again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: tuple[_Settings, ...], *tensors: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::3]) else None, *tensors)
        ctx.settings, outputs = settings, []
        for place, (scale, quantization) in zip(range(0, len(tensors), 3), settings, strict=True):
            weight, low, up = tensors[place : place + 3]
            output = F.linear(x, weight) if quantization is None else kernels.quantized.linear(x, weight, quantization)
            if low is not None and dispatch_mode_count():  # selective checkpointing may keep `output`
                output = output.add(F.linear(low, up).view_as(output), alpha=scale)
            elif low is not None:
                output.flatten(0, -2).addmm_(low, up.T, alpha=scale)
            outputs.append(output)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, *tensors), (for_x, _, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        dx, grads = None, list[Tensor | None]()
        with autocast_disabled():  # it would narrow only some of the GEMMs
            for place, (scale, quantization), output in zip(
                range(0, len(tensors), 3), ctx.settings, outputs, strict=True
            ):
                (weight, low, up), (for_weight, for_low, for_up) = tensors[place : place + 3], wanted[place : place + 3]
                grad = output.reshape(-1, output.shape[-1])  # batched gradients have no flatten
                if for_x:
                    weight = weight if quantization is None else expand(Weight(weight, None, quantization), grad.dtype)
                    dx = grad @ weight if dx is None else dx.addmm_(grad, weight)
                grads.append(grad.T @ x.flatten(0, -2) if for_weight else None)
                grads.append(torch.addmm(low, grad, up, beta=0, alpha=scale) if for_low else None)
                grads.append(torch.addmm(up, grad.T, low, beta=0, alpha=scale) if for_up else None)
        return None if dx is None else dx.view(*outputs[0].shape[:-1], dx.shape[-1]), None, *grads


def project(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """Each layer's output. Unless all may be bypassed, they are called as modules."""
    shares_backward = len(layers) > 1 and x.requires_grad and torch.is_grad_enabled()
    if (shares_backward or any(type(layer) is not nn.Linear for layer in layers)) and _is_plain_call(x):
        found = [fusable_weight(layer, x.dtype) for layer in layers]
        weights = [weight for weight in found if not isinstance(weight, str)]
        if len(weights) == len(layers):
            lows = _down_projections(x, [weight.adapter for weight in weights if weight.adapter])
            tensors = list[Tensor | None]()
            for data, adapter, _ in weights:
                tensors += (data, lows.pop(0), adapter.up.to(x.dtype)) if adapter else (data, None, None)
            settings = tuple((adapter.scale if adapter else 0.0, quantization) for _, adapter, quantization in weights)
            return _Projections.apply(x, settings, *tensors)
    return tuple(layer(x) for layer in layers)


def fusable_weight(layer: nn.Module, dtype: torch.dtype) -> Weight | str:
    """The weight that `project` multiplies inputs of `dtype` by, or why it calls the layer."""
    weight = linear_weight(layer)
    if isinstance(weight, str):
        return weight
    if not weight.multiplies(dtype):
        return "autocast converts the weights at each call"
    if weight.adapter is None or kernels.decoder.matmul_dtype(weight.adapter.down) == dtype:
        return weight
    # Without autocast, PEFT multiplies in the adapter's own dtype. In bf16 inference, the sum is rounded anyway.
    may_round = dtype == torch.bfloat16 and not torch.is_grad_enabled() and not layer.training
    return weight if may_round else "an adapter has another dtype than the model, and autocast is off"


def _down_projections(x: Tensor, adapters: list[Adapter]) -> list[Tensor]:
    """dropout(x) down^T for each adapter, as [tokens, rank]."""
    if not adapters:
        return []
    rows, downs = x.flatten(0, -2), [adapter.down for adapter in adapters]
    if len(adapters) == 1 or any(adapter.dropout for adapter in adapters):
        return [F.linear(F.dropout(rows, adapter.dropout), adapter.down.to(x.dtype)) for adapter in adapters]
    return list(F.linear(rows, torch.cat(downs).to(x.dtype)).split([down.shape[0] for down in downs], 1))


def _is_plain_call(x: Tensor) -> bool:
    return is_eager() and type(x) is Tensor and x.ndim > 1 and kernels.decoder.matmul_dtype(x) == x.dtype
