"""Several projections of one input, with their LoRA adapters.

The input's gradient and each adapter's update are accumulated inside the GEMMs, not by passes of their own.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen_gdn import kernels
from qwen_gdn.compat.modes import is_eager
from qwen_gdn.compat.torch import autocast_disabled, dispatch_mode_count
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.descriptors import Adapter, Quantization, Weight
from qwen_gdn.layers.quantized import expand
from qwen_gdn.layers.weights import linear_weight, plain_matrix


class _Settings(NamedTuple):
    rank: int  # of a layer's adapter, or 0
    scale: float
    quantization: Quantization | None


class _Projections(torch.autograd.Function):
    """x weight^T + scale low up^T for each layer, whose tensors come in pairs: `weight`, and `up` or None.

    The adapters' `low` [tokens, all their ranks] is either given, or is x down^T. A quantized weight comes as its
    codes, and the backward pass dequantizes it again.

    Where it can, the adapter's GEMM goes first and the weight's adds to its result, since only that one hides the read.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, settings: tuple[_Settings, ...], down: Tensor | None, low: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        low = low if down is None else F.linear(x.flatten(0, -2), down)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::2]) else None, down, low, *tensors)
        ctx.options, outputs = settings, []
        for (_, scale, quantization), weight, up, own in _layers(settings, tensors, low):
            if own is not None and quantization is None and not dispatch_mode_count():
                output = x.new_empty((*x.shape[:-1], len(weight)))
                output.flatten(0, -2).addmm_(own, up.T, beta=0, alpha=scale).addmm_(x.flatten(0, -2), weight.T)
            else:
                output = (
                    F.linear(x, weight) if quantization is None else kernels.quantized.linear(x, weight, quantization)
                )
                if own is not None and dispatch_mode_count():  # selective checkpointing may keep `output`
                    output = output.add(F.linear(own, up).view_as(output), alpha=scale)
                elif own is not None:
                    output.flatten(0, -2).addmm_(own, up.T, alpha=scale)
            outputs.append(output)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, down, low, *tensors), (for_x, _, for_down, for_low, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        grads = [output.reshape(-1, output.shape[-1]) for output in outputs]  # batched gradients have no flatten
        dx, ddown, dlow, results = None, None, None, list[Tensor | None]()
        with autocast_disabled():  # it would narrow only some of the GEMMs
            if for_down and torch.is_grad_enabled():
                low = F.linear(x.flatten(0, -2), down)  # for `create_graph=True`, since the saved one has no history
            layers = list(zip(_layers(ctx.options, tensors, low), grads, strict=True))
            if for_low or for_down:
                adapted = [(own, grad, up, setting.scale) for (setting, _, up, own), grad in layers if own is not None]
                dlow = _joined([torch.addmm(own, grad, up, beta=0, alpha=scale) for own, grad, up, scale in adapted], 1)
                if for_down:
                    ddown, dx = dlow.T @ x.flatten(0, -2), dlow @ down if for_x else None
            for place, (((_, scale, quantization), weight, up, own), grad) in enumerate(layers):
                if for_x:
                    weight = weight if quantization is None else expand(Weight(weight, None, quantization), grad.dtype)
                    dx = grad @ weight if dx is None else dx.addmm_(grad, weight)
                for_weight, for_up = wanted[2 * place : 2 * place + 2]
                results.append(grad.T @ x.flatten(0, -2) if for_weight else None)
                results.append(
                    torch.addmm(up, grad.T, own, beta=0, alpha=scale) if for_up and own is not None else None
                )
        dx = None if dx is None else dx.view(*outputs[0].shape[:-1], dx.shape[-1])
        return dx, None, ddown, dlow if for_low else None, *results


def _layers(
    settings: Sequence[_Settings], tensors: Sequence[Tensor], low: Tensor | None
) -> Iterator[tuple[_Settings, Tensor, Tensor, Tensor | None]]:
    """Each layer's settings, `weight` and `up`, and its part of `low` if it has an adapter."""
    parts = () if low is None else low.split([setting.rank for setting in settings], 1)
    for place, setting in enumerate(settings):
        yield setting, tensors[2 * place], tensors[2 * place + 1], parts[place] if setting.rank else None


def project(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """Each layer's output. Unless all may be bypassed, they are called as modules."""
    shares_backward = len(layers) > 1 and x.requires_grad and torch.is_grad_enabled()
    if (shares_backward or any(type(layer) is not nn.Linear for layer in layers)) and _is_plain_call(x):
        found = [fusable_weight(layer, x.dtype) for layer in layers]
        weights = [weight for weight in found if not isinstance(weight, str)]
        if len(weights) == len(layers):
            down, low = _down_projections(x, [weight.adapter for weight in weights if weight.adapter])
            tensors, settings = list[Tensor | None](), list[_Settings]()
            for data, adapter, quantization in weights:
                tensors += data, adapter.up.to(x.dtype) if adapter else None
                rank, scale = (len(adapter.down), adapter.scale) if adapter else (0, 0.0)
                settings.append(_Settings(rank, scale, quantization))
            return _Projections.apply(x, tuple(settings), down, low, *tensors)
    return tuple(layer(x) for layer in layers)


def project_swiglu(x: Tensor, gate: nn.Module, up: nn.Module) -> Tensor:
    """silu(gate(x)) up(x). In a long prefill, plain weights may take one GEMM for all of it."""
    weights = prefill_matrices(x, gate, up)
    if weights and (gated := kernels.decoder.swiglu_gemm(x, *weights)) is not None:
        return gated
    gates, values = project(x, gate, up)
    return kernels.decoder.gated(values, gates, True)


def prefill_matrices(x: Tensor, *layers: nn.Module) -> list[Tensor] | None:
    """Those of some of an MLP's layers, if its input `x` may take the GEMMs that have more work in their epilogues."""
    # Reentrant checkpointing runs a training layer without gradients first, and must get the same result again.
    is_inference = not (torch.is_grad_enabled() or layers[0].training)
    if not (is_inference and _is_plain_call(x) and not dispatch_mode_count() and kernels.decoder.suits_swiglu_gemm(x)):
        return None
    found = (plain_matrix(layer, x.dtype) for layer in layers)
    matrices = [each for each in found if not isinstance(each, str) and each.device == x.device]
    return matrices if len(matrices) == len(layers) else None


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


def _down_projections(x: Tensor, adapters: list[Adapter]) -> tuple[Tensor | None, Tensor | None]:
    """`down` and `low` for `_Projections`, which takes the adapters' down matrices if they train without dropout."""
    if not adapters:
        return None, None
    if any(adapter.dropout for adapter in adapters):
        rows = x.flatten(0, -2)
        return None, _joined([F.linear(F.dropout(rows, each.dropout), each.down.to(x.dtype)) for each in adapters], 1)
    down = _joined([adapter.down for adapter in adapters], 0).to(x.dtype)
    return (down, None) if down.requires_grad and torch.is_grad_enabled() else (None, F.linear(x.flatten(0, -2), down))


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _is_plain_call(x: Tensor) -> bool:
    return is_eager() and type(x) is Tensor and x.ndim > 1 and kernels.decoder.matmul_dtype(x) == x.dtype
