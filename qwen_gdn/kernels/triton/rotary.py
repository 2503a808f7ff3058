"""The RMS norm of attention's q or k and the rotation after it, forward and backward; a row is one head of one token.

    n = x r,  with r = rsqrt(mean(x^2) + eps)          y = n (1 + weight), in the parts y1, y2 (R / 2 each) and the rest
    out1 = y1 cos1 + y2 sin1                           out2 = y2 cos2 + y1 sin2;  the rest stays. sin carries the sign.

Each part is a tile of its own, so that no value changes threads.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.triton.parameter_grads import sum_rows
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE = 2048
_WORKERS = 132 * 8  # of the backward; fixed, so that every GPU sums in one order


@triton.jit
def _load(base, column, exists):
    return tl.load(base + column, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def _halves(base, pair, exists, HALF: tl.constexpr):
    return _load(base, pair, exists), _load(base + HALF, pair, exists)


@triton.jit
def _store(base, column, exists, tile):
    tl.store(base + column, tile.to(base.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["count", "angles"])
def _norm_rotate(
    x, x_stride, weight, cos, sin, eps, out, count, angles,
    H: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column, pair = tl.arange(0, BD)[None, :], tl.arange(0, BH)[None, :]
    whole, rotary = (row < count) & (column < D), (row < count) & (pair < HALF)
    source, target, angle = x + row * x_stride, out + row * D, (row // H).to(tl.int32) % angles * (2 * HALF)
    tile = _load(source, column, whole)
    x1, x2 = _halves(source, pair, rotary, HALF)
    cos1, cos2 = _halves(cos + angle, pair, rotary, HALF)
    sin1, sin2 = _halves(sin + angle, pair, rotary, HALF)
    w1, w2 = _halves(weight, pair, pair < HALF, HALF)
    r = tl.rsqrt(tl.where(row < count, tl.sum(tile * tile, 1, keep_dims=True) / D + eps, 1.0))
    y1, y2 = x1 * r * (1.0 + w1), x2 * r * (1.0 + w2)
    _store(target, pair, rotary, y1 * cos1 + y2 * sin1)
    _store(target + HALF, pair, rotary, y2 * cos2 + y1 * sin2)
    _store(target, column, whole & (column >= 2 * HALF), tile * r * (1.0 + _load(weight, column, column < D)))


@triton.jit(do_not_specialize=["count", "angles", "workers"])
def _norm_rotate_backward(
    dout, x, x_stride, weight, cos, sin, eps, dx, dweights, count, angles, workers,
    H: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    """Each worker takes every `workers`-th tile of rows, and leaves its partial sums of dweight in a row of its own."""
    worker, column, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :], tl.arange(0, BH)[None, :]
    rest = (column >= 2 * HALF) & (column < D)
    gain = 1.0 + _load(weight, column, rest)
    w1, w2 = _halves(weight, pair, pair < HALF, HALF)
    dw, dw1, dw2 = tl.zeros((ROWS, BD), tl.float32), tl.zeros((ROWS, BH), tl.float32), tl.zeros((ROWS, BH), tl.float32)
    for step in range(tl.cdiv(count - worker * ROWS, workers * ROWS).to(tl.int32)):
        row = ((step * workers + worker) * ROWS + tl.arange(0, ROWS))[:, None]
        passthrough, rotary = (row < count) & rest, (row < count) & (pair < HALF)
        source, target, angle = x + row * x_stride, dx + row * D, (row // H).to(tl.int32) % angles * (2 * HALF)
        tile, dy = _load(source, column, (row < count) & (column < D)), _load(dout + row * D, column, passthrough)
        x1, x2 = _halves(source, pair, rotary, HALF)
        dout1, dout2 = _halves(dout + row * D, pair, rotary, HALF)
        cos1, cos2 = _halves(cos + angle, pair, rotary, HALF)
        sin1, sin2 = _halves(sin + angle, pair, rotary, HALF)
        r = tl.rsqrt(tl.where(row < count, tl.sum(tile * tile, 1, keep_dims=True) / D + eps, 1.0))
        n, n1, n2 = tile * r, x1 * r, x2 * r
        dy1, dy2 = dout1 * cos1 + dout2 * sin2, dout2 * cos2 + dout1 * sin1
        dn, dn1, dn2 = dy * gain, dy1 * (1.0 + w1), dy2 * (1.0 + w2)
        tilt = (tl.sum(n * dn, 1, keep_dims=True) + tl.sum(n1 * dn1 + n2 * dn2, 1, keep_dims=True)) / D
        _store(target, pair, rotary, r * (dn1 - n1 * tilt))
        _store(target + HALF, pair, rotary, r * (dn2 - n2 * tilt))
        _store(target, column, passthrough, r * (dn - n * tilt))
        dw += dy * n
        dw1 += dy1 * n1
        dw2 += dy2 * n2
    if dweights is not None:
        _store(dweights + worker * D, pair, pair < HALF, tl.sum(dw1, 0, keep_dims=True))
        _store(dweights + worker * D + HALF, pair, pair < HALF, tl.sum(dw2, 0, keep_dims=True))
        _store(dweights + worker * D, column, rest, tl.sum(dw, 0, keep_dims=True))


@functools.cache
def _settings(heads: int, size: int, rotated: int) -> dict[str, int]:
    block = padded(size)
    sizes = {"H": heads, "D": size, "HALF": rotated // 2}
    return {**sizes, "ROWS": max(_TILE // block, 1), "BD": block, "BH": padded(rotated // 2), "num_warps": 4}


@planned
def norm_rotate_forward(heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float) -> list[Tensor]:
    """See `spec`."""
    (B, T, H, D), R = heads.shape, int(cos.shape[3])
    out, count, settings = heads.new_empty((B, T, H, D)), B * T * H, _settings(int(H), int(D), R)
    launch(
        _norm_rotate, cdiv(count, settings["ROWS"]), *rows(heads, 3), weight.contiguous(), cos.contiguous(),
        signed_sin.contiguous(), eps, out, count, cos.numel() // R, **settings,
    )  # fmt: skip
    return [out]


@planned
def norm_rotate_backward(
    dout: Tensor, heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float, for_weight: bool
) -> list[Tensor]:
    """See `spec`."""
    (B, T, H, D), R = heads.shape, int(cos.shape[3])
    dx, count, settings = heads.new_empty((B, T, H, D)), B * T * H, _settings(int(H), int(D), R)
    workers = torch.sym_min(cdiv(count, settings["ROWS"]), _WORKERS)
    partials = heads.new_empty((workers, D), dtype=torch.float32) if for_weight else None
    launch(
        _norm_rotate_backward, workers, dout.contiguous(), *rows(heads, 3), weight.contiguous(), cos.contiguous(),
        signed_sin.contiguous(), eps, dx, partials, count, cos.numel() // R, workers, **settings,
    )  # fmt: skip
    return [dx] if partials is None else [dx, sum_rows(partials, weight.dtype)]
