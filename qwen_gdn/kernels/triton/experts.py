"""The ops around an MoE layer's grouped GEMMs; a program owns whole rows.

out = weight silu(gate) up        dweight = sum(dout silu(gate) up)        the other gradients are SwiGLU's
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.gating import tile_settings
from qwen_gdn.kernels.triton.maths import sigmoid
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE = 2048


@triton.jit
def _sum_routes(rows, places, out, TOP: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    for start in range(0, D, BD):
        column, total = start + tl.arange(0, BD), tl.zeros((BD,), tl.float32)
        for choice in tl.static_range(TOP):
            row = tl.load(places + token * TOP + choice)
            total += tl.load(rows + row * D + column, mask=column < D, other=0.0).to(tl.float32)
        tl.store(out + token * D + column, total.to(out.dtype.element_ty), mask=column < D)


@triton.jit(do_not_specialize=["count"])
def _weighted_swiglu(gate_up, routing_weights, out, count, D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    weight = tl.load(routing_weights + row, mask=row < count, other=0.0).to(tl.float32)
    for start in range(0, D, BD):
        column = (start + tl.arange(0, BD))[None, :]
        place, exists = row * 2 * D + column, (row < count) & (column < D)
        gate = tl.load(gate_up + place, mask=exists, other=0.0).to(tl.float32)
        up = tl.load(gate_up + place + D, mask=exists, other=0.0).to(tl.float32)
        tl.store(out + row * D + column, (weight * gate * sigmoid(gate) * up).to(out.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["count"])
def _weighted_swiglu_backward(
    dout,
    gate_up,
    routing_weights,
    dgate_up,
    drouting_weights,
    count,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BD: tl.constexpr,
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    weight, dweight = (
        tl.load(routing_weights + row, mask=row < count, other=0.0).to(tl.float32),
        tl.zeros((ROWS, 1), tl.float32),
    )
    for start in range(0, D, BD):
        column = (start + tl.arange(0, BD))[None, :]
        place, exists = row * 2 * D + column, (row < count) & (column < D)
        gate = tl.load(gate_up + place, mask=exists, other=0.0).to(tl.float32)
        up = tl.load(gate_up + place + D, mask=exists, other=0.0).to(tl.float32)
        grad = tl.load(dout + row * D + column, mask=exists, other=0.0).to(tl.float32)
        f = sigmoid(gate)
        dup, dgate = grad * gate * f, grad * up * f * (1.0 + gate * (1.0 - f))
        dweight += tl.sum(dup * up, 1, keep_dims=True)
        tl.store(dgate_up + place, (weight * dgate).to(dgate_up.dtype.element_ty), mask=exists)
        tl.store(dgate_up + place + D, (weight * dup).to(dgate_up.dtype.element_ty), mask=exists)
    tl.store(drouting_weights + row, dweight.to(drouting_weights.dtype.element_ty), mask=row < count)


def sum_routes(rows: Tensor, places: Tensor) -> list[Tensor]:
    """See `spec`."""
    tokens, top, size = places.shape[0], int(places.shape[1]), int(rows.shape[1])
    out, block = rows.new_empty((tokens, size)), min(padded(size), _TILE)
    launch(_sum_routes, tokens, rows.contiguous(), places.contiguous(), out, TOP=top, D=size, BD=block, num_warps=8)
    return [out]


def _plan(gate_up: Tensor) -> tuple[int, int, dict[str, int]]:
    """(the rows, the programs, the settings)."""
    count, settings = gate_up.shape[0], tile_settings(int(gate_up.shape[1]) // 2)
    return count, cdiv(count, settings["ROWS"]), settings


def weighted_swiglu_forward(gate_up: Tensor, routing_weights: Tensor) -> list[Tensor]:
    """See `spec`."""
    count, programs, settings = _plan(gate_up)
    out = gate_up.new_empty((count, settings["D"]))
    launch(_weighted_swiglu, programs, gate_up.contiguous(), routing_weights.contiguous(), out, count, **settings)
    return [out]


def weighted_swiglu_backward(dout: Tensor, gate_up: Tensor, routing_weights: Tensor) -> list[Tensor]:
    """See `spec`."""
    inputs, (count, programs, settings) = (gate_up.contiguous(), routing_weights.contiguous()), _plan(gate_up)
    grads = [torch.empty_like(tensor) for tensor in inputs]
    launch(_weighted_swiglu_backward, programs, dout.contiguous(), *inputs, *grads, count, **settings)
    return grads
