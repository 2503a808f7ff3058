"""RMS norm and layer norm with an optional add, forward and backward; a program owns tiles of ROWS x BD.

    n = (x - mean) r,  with r = rsqrt(mean((x - mean)^2) + eps)         out = n w + bias + y
    dx = r (dn - shift - n tilt),  with dn = dout w, shift = mean(dn), tilt = mean(n dn)
    dw = sum of dout n over the rows                                    dbias = sum of dout over the rows

An RMS norm has no mean and no shift. The backward recomputes the statistics from the x that it has to read anyway, so
nothing is saved. A row that is wider than a tile gets them from a launch of its own.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.spec import absent
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE = 2048  # the fewest elements in a tile: 16 for each thread of four warps
_WIDEST = 8192
# Elements in the backward's tiles together: what an H100's 132 SMs hold at once. Fixed, so that the order of the sums
# over rows is the same on every GPU.
_RESIDENT = 132 * 8192


@triton.jit
def _tile(pointer, stride, row, column, exists):
    return tl.load(pointer + row * stride + column, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def _gain(weight, offset, column, D: tl.constexpr):
    gain = 1.0
    if weight is not None:
        gain = offset + tl.load(weight + column, mask=column < D, other=0.0).to(tl.float32)
    return gain


@triton.jit
def _normalized(x, statistics, row, count, exists, eps, D: tl.constexpr, LAYER: tl.constexpr):
    """(n, r) of a tile of x. n is 0 where the tile has no element."""
    if statistics is not None:
        x -= tl.load(statistics + row * 4, mask=row < count, other=0.0)
        r = tl.load(statistics + row * 4 + 1, mask=row < count, other=0.0)
    else:
        if LAYER:
            x = tl.where(exists, x - tl.sum(x, 1, keep_dims=True) / D, 0.0)
        r = tl.rsqrt(tl.where(row < count, tl.sum(x * x, 1, keep_dims=True) / D + eps, 1.0))
    return x * r, r


@triton.jit
def _wide_statistics(
    x, x_stride, dout, dout_stride, weight, offset, eps, statistics,
    D: tl.constexpr, BD: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """One row's (mean, r, shift, tilt); the last two only if there is a dout."""
    row = tl.program_id(0).to(tl.int64)
    mean = 0.0
    if LAYER:
        for first in range(0, D, BD):
            column = first + tl.arange(0, BD)
            mean += tl.sum(_tile(x, x_stride, row, column, column < D)) / D
    variance, shift, tilt = 0.0, 0.0, 0.0
    for first in range(0, D, BD):
        column = first + tl.arange(0, BD)
        centred = tl.where(column < D, _tile(x, x_stride, row, column, column < D) - mean, 0.0)
        variance += tl.sum(centred * centred) / D
        if dout is not None:
            dn = _tile(dout, dout_stride, row, column, column < D) * _gain(weight, offset, column, D)
            tilt += tl.sum(centred * dn) / D
            if LAYER:
                shift += tl.sum(dn) / D
    r = tl.rsqrt(variance + eps)
    tl.store(statistics + row * 4, mean)
    tl.store(statistics + row * 4 + 1, r)
    tl.store(statistics + row * 4 + 2, shift)
    tl.store(statistics + row * 4 + 3, tilt * r)


@triton.jit(do_not_specialize=["count", "length", "span", "frames"])
def _norm(
    x, x_stride, weight, offset, bias, eps, statistics, out, count, y, y_stride, length, span, frames,
    D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, LAYER: tl.constexpr, Y_HAS_COLUMNS: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (D + BD - 1) // BD
    row = ((tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % BLOCKS * BD + tl.arange(0, BD))[None, :]
    exists = (row < count) & (column < D)
    n, _ = _normalized(_tile(x, x_stride, row, column, exists), statistics, row, count, exists, eps, D, LAYER)
    result = n * _gain(weight, offset, column, D)
    if bias is not None:
        result += tl.load(bias + column, mask=column < D, other=0.0).to(tl.float32)
    if y is not None:
        frame = row // length * frames + row % length // span
        if Y_HAS_COLUMNS:
            result += _tile(y, y_stride, frame, column, exists)
        else:
            result += _tile(y, y_stride, frame, 0, row < count)
    tl.store(out + row * D + column, result.to(out.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["count", "workers"])
def _norm_backward(
    x, x_stride, dout, dout_stride, weight, offset, eps, statistics, dx, dweights, dbiases, count, workers,
    D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, LAYER: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each worker takes every `workers`-th tile of rows, and writes one row of partial sums of dw and dbias."""
    BLOCKS: tl.constexpr = (D + BD - 1) // BD
    worker = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = (tl.program_id(0) % BLOCKS * BD + tl.arange(0, BD))[None, :]
    dweight, dbias = tl.zeros([ROWS, BD], tl.float32), tl.zeros([ROWS, BD], tl.float32)
    gain = _gain(weight, offset, column, D)
    for step in tl.range(tl.cdiv(count - worker * ROWS, workers * ROWS).to(tl.int32), num_stages=STAGES):
        row = ((step * workers + worker) * ROWS + tl.arange(0, ROWS))[:, None]
        exists = (row < count) & (column < D)
        tile, grad = _tile(x, x_stride, row, column, exists), _tile(dout, dout_stride, row, column, exists)
        n, r = _normalized(tile, statistics, row, count, exists, eps, D, LAYER)
        dn = grad * gain
        if statistics is not None:
            dn -= tl.load(statistics + row * 4 + 2, mask=row < count, other=0.0)
            tilt = tl.load(statistics + row * 4 + 3, mask=row < count, other=0.0)
        else:
            tilt = tl.sum(n * dn, 1, keep_dims=True) / D
            if LAYER:
                dn -= tl.sum(dn, 1, keep_dims=True) / D
        tl.store(dx + row * D + column, (r * (dn - n * tilt)).to(dx.dtype.element_ty), mask=exists)
        dweight += grad * n
        dbias += grad
    if dweights is not None:
        tl.store(dweights + worker * D + column, tl.sum(dweight, 0, keep_dims=True), mask=column < D)
    if dbiases is not None:
        tl.store(dbiases + worker * D + column, tl.sum(dbias, 0, keep_dims=True), mask=column < D)


@functools.cache
def _settings(size: int) -> dict[str, int]:
    block = min(padded(size), _WIDEST)
    tile = max(block, _TILE)
    return {"D": size, "ROWS": tile // block, "BD": block, "num_warps": tile // 512}


def _rows(x: Tensor) -> tuple[Tensor, int]:
    return rows(x, x.ndim - 1) if x.ndim > 1 else rows(x[None], 1)


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _statistics(count: int, size: int, layer: bool, x: Tensor, *arguments: Tensor | float | None) -> Tensor | None:
    if size <= _WIDEST:
        return None
    statistics = x.new_empty((count, 4), dtype=torch.float32)
    launch(_wide_statistics, count, x, *arguments, statistics, D=size, BD=_WIDEST, LAYER=layer, num_warps=8)
    return statistics


def _addend(y: Tensor | None, x: Tensor) -> tuple[Tensor | None, int, int, int, int]:
    """(y, its row stride, S, the positions that partial a row of y, the rows of y from one batch entry to the next)."""
    if y is None:
        return None, 0, 1, 1, 0
    if 0 in y.stride():  # expanded by the caller: undo that, or it would be copied at full size
        y = y[tuple(slice(1 if stride == 0 else None) for stride in y.stride())]
    y, stride = rows(y)
    return y, stride, x.shape[1], x.shape[1] // torch.sym_max(y.shape[1], 1), 0 if y.shape[0] == 1 else y.shape[1]


@planned
def norm_forward(
    x: Tensor, y: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    layer: bool, eps: float, zero_centered: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    size = int(x.shape[-1])
    out, count, settings, addend = x.new_empty(x.shape), x.numel() // size, _settings(size), _addend(y, x)
    x, x_stride = _rows(x)
    statistics = _statistics(count, size, layer, x, x_stride, None, 0, None, 0.0, eps)
    launch(
        _norm, cdiv(count, settings["ROWS"]) * cdiv(size, _WIDEST),
        x, x_stride, _dense(weight), float(zero_centered), _dense(bias), eps, statistics, out, count, *addend,
        LAYER=layer, Y_HAS_COLUMNS=addend[0] is not None and addend[0].shape[2] != 1, **settings,
    )  # fmt: skip
    return [out]


def norm_backward(
    dout: Tensor, saved: list[Tensor], x: Tensor, y: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    layer: bool, eps: float, zero_centered: bool,
) -> list[Tensor]:  # fmt: skip
    """See `spec`."""
    size = int(x.shape[-1])
    dx, count, settings = x.new_empty(x.shape), x.numel() // size, _settings(size)
    workers = torch.sym_min(cdiv(count, settings["ROWS"]), _RESIDENT // (settings["ROWS"] * settings["BD"]))
    partials = [None if p is None else x.new_empty((workers, size), dtype=torch.float32) for p in (weight, bias)]
    arguments = (*_rows(x), *_rows(dout), _dense(weight), float(zero_centered), eps)
    statistics = _statistics(count, size, layer, *arguments)
    # Few workers fit an SM, so each fetches ahead: two tiles of x and dout, or one where two would pass 64 KiB.
    stages = 3 if settings["BD"] * x.dtype.itemsize <= 16384 else 2
    launch(
        _norm_backward, workers * cdiv(size, _WIDEST), *arguments, statistics, dx, *partials, count, workers,
        LAYER=layer, STAGES=stages, **settings,
    )  # fmt: skip
    dweight, dbias = (
        absent(x) if partial is None or parameter is None else partial.sum(0).to(parameter.dtype)
        for partial, parameter in zip(partials, (weight, bias), strict=True)
    )
    return [dx, absent(x) if y is None else _addend_gradient(dout, y), dweight, dbias]


def _addend_gradient(dout: Tensor, y: Tensor) -> Tensor:
    if y.shape == dout.shape:
        return dout.to(y.dtype, copy=True, memory_format=torch.contiguous_format)
    by_frame = dout.unflatten(1, (y.shape[1], dout.shape[1] // torch.sym_max(y.shape[1], 1)))
    axes = [axis for axis, size in ((0, y.shape[0]), (2, 1), (3, y.shape[2])) if size == 1]
    return by_frame.sum(axes, keepdim=True, dtype=torch.float32).squeeze(2).to(y.dtype).contiguous()
