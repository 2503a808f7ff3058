"""SwiGLU and the attention gate, forward and backward; a program owns a tile of ROWS x BD.

out = value f(gate),  with f = silu or sigmoid        dvalue = dout f(gate)        dgate = dout value f'(gate)
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.triton.maths import sigmoid
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE = 2048


@triton.jit
def _tile(count, D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr):
    BLOCKS: tl.constexpr = (D + BD - 1) // BD
    row = ((tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % BLOCKS * BD + tl.arange(0, BD))[None, :]
    return row, column, (row < count) & (column < D)


@triton.jit(do_not_specialize=["count"])
def _gated(
    value, gate, gate_stride, out, count, D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, SILU: tl.constexpr
):
    row, column, exists = _tile(count, D, ROWS, BD)
    g = tl.load(gate + row * gate_stride + column, mask=exists, other=0.0).to(tl.float32)
    result = tl.load(value + row * D + column, mask=exists, other=0.0).to(tl.float32) * sigmoid(g)
    if SILU:
        result *= g
    tl.store(out + row * D + column, result.to(out.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["count"])
def _gated_backward(
    dout, value, gate, gate_stride, dvalue, dgate, count,
    D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    row, column, exists = _tile(count, D, ROWS, BD)
    place = row * D + column
    g = tl.load(gate + row * gate_stride + column, mask=exists, other=0.0).to(tl.float32)
    grad = tl.load(dout + place, mask=exists, other=0.0).to(tl.float32)
    v = tl.load(value + place, mask=exists, other=0.0).to(tl.float32)
    f = sigmoid(g)
    slope = f * (1.0 - f)
    if SILU:
        slope = f + g * slope
        f *= g
    tl.store(dvalue + place, (grad * f).to(dvalue.dtype.element_ty), mask=exists)
    tl.store(dgate + place, (grad * v * slope).to(dgate.dtype.element_ty), mask=exists)


@functools.cache
def tile_settings(size: int) -> dict[str, int]:
    """For a gate over rows of `size`."""
    block = min(padded(size), 512)
    return {"D": size, "ROWS": _TILE // block, "BD": block, "num_warps": 4}


def _plan(gate: Tensor) -> tuple[Tensor, int, int, int, dict[str, int]]:
    """(the gate, its row stride, the rows, the programs, the settings). Attention's gate is every other row of q's."""
    size = int(gate.shape[-1])
    gate, stride = (gate, size) if gate.is_contiguous() else rows(gate[None], gate.ndim)
    count, settings = gate.numel() // size, tile_settings(size)
    return gate, stride, count, cdiv(count, settings["ROWS"]) * cdiv(size, settings["BD"]), settings


@planned
def gated_forward(value: Tensor, gate: Tensor, silu: bool) -> list[Tensor]:
    """See `spec`."""
    value = value.contiguous()
    out = torch.empty_like(value)
    gate, stride, count, programs, settings = _plan(gate)
    launch(_gated, programs, value, gate, stride, out, count, SILU=silu, **settings)
    return [out]


@planned
def gated_backward(dout: Tensor, value: Tensor, gate: Tensor, silu: bool) -> list[Tensor]:
    """See `spec`."""
    value = value.contiguous()
    grads = [torch.empty_like(value), torch.empty_like(value, dtype=gate.dtype)]
    gate, stride, count, programs, settings = _plan(gate)
    launch(_gated_backward, programs, dout.contiguous(), value, gate, stride, *grads, count, SILU=silu, **settings)
    return grads
