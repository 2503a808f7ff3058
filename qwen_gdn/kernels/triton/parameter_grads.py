"""Adds up the partial sums of parameter gradients, the mixer's in one launch; a program owns a few of their columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

# The convolution has columns enough to fill a GPU. The others have few, so their tiles are tall.
_WIDE, _NARROW, _TILE = 128, 8, 4096


@triton.jit
def _column_sums(partial, rows, block, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    """(the columns of a block, their sums over the rows of `partial` [rows, WIDTH])."""
    ROWS: tl.constexpr = TILE // COLUMNS
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total += tl.load(partial + row * WIDTH + columns[None, :], mask=(row < rows) & (columns < WIDTH), other=0.0)
    return columns, tl.sum(total, 0)


@triton.jit(do_not_specialize=["conv_rows", "gate_rows", "norm_rows"])
def _parameter_grads(
    conv, conv_rows, gate, gate_rows, norm, norm_rows, dconv_weight, dA_log, ddt_bias, dnorm_weight,
    CHANNELS: tl.constexpr, HV: tl.constexpr, V: tl.constexpr,
    WIDE: tl.constexpr, NARROW: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    NORM_BLOCKS: tl.constexpr = (V + NARROW - 1) // NARROW
    GATE_BLOCKS: tl.constexpr = (2 * HV + NARROW - 1) // NARROW
    block = tl.program_id(0)
    if block < NORM_BLOCKS:
        vs, dnorm = _column_sums(norm, norm_rows, block, V, NARROW, TILE)
        tl.store(dnorm_weight + vs, dnorm.to(dnorm_weight.dtype.element_ty), mask=vs < V)
    elif block < NORM_BLOCKS + GATE_BLOCKS:
        heads, dgate = _column_sums(gate, gate_rows, block - NORM_BLOCKS, 2 * HV, NARROW, TILE)
        tl.store(dA_log + heads, dgate.to(dA_log.dtype.element_ty), mask=heads < HV)
        tl.store(ddt_bias + (heads - HV), dgate.to(ddt_bias.dtype.element_ty), mask=(heads >= HV) & (heads < 2 * HV))
    else:
        taps, dconv = _column_sums(conv, conv_rows, block - NORM_BLOCKS - GATE_BLOCKS, 4 * CHANNELS, WIDE, TILE)
        place = taps % CHANNELS * 4 + taps // CHANNELS
        tl.store(dconv_weight + place, dconv.to(dconv_weight.dtype.element_ty), mask=taps < 4 * CHANNELS)


@triton.jit(do_not_specialize=["rows"])
def _sum_rows(partial, rows, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    columns, sums = _column_sums(partial, rows, tl.program_id(0), WIDTH, COLUMNS, TILE)
    tl.store(out + columns, sums.to(out.dtype.element_ty), mask=columns < WIDTH)


def sum_rows(partial: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of a norm's weight, from [_, D]."""
    size = int(partial.shape[1])
    out, columns = partial.new_empty(size, dtype=dtype), max(padded(size) // 128, _NARROW)
    launch(
        _sum_rows, cdiv(size, columns), partial, partial.shape[0], out,
        WIDTH=size, COLUMNS=columns, TILE=_TILE, num_warps=4,
    )  # fmt: skip
    return out


def parameter_grads(conv: Tensor, gate: Tensor, norm: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The gradients of (conv_weight, A_log, dt_bias, norm_weight), from [_, 4, channels], [_, 2, Hv] and [_, V]."""
    grads = [parameter.new_empty(parameter.shape) for parameter in parameters]
    channels, heads, size = int(conv.shape[2]), int(gate.shape[2]), int(norm.shape[1])
    launch(
        _parameter_grads, cdiv(size, _NARROW) + cdiv(2 * heads, _NARROW) + cdiv(4 * channels, _WIDE),
        conv, conv.shape[0], gate, gate.shape[0], norm, norm.shape[0], *grads,
        CHANNELS=channels, HV=heads, V=size, WIDE=_WIDE, NARROW=_NARROW, TILE=4 * _TILE, num_warps=16,
    )  # fmt: skip
    return grads
