"""The residual add and the RMS norm after it, forward and backward; a program owns tiles of whole rows.

total = x + update        n = total r,  with r = rsqrt(mean(total^2) + eps)        normed = n (1 + weight)
dx = dtotal + r (dn - n mean(n dn)),  with dn = dnormed (1 + weight)               dweight = sum of dnormed n
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.parameter_grads import sum_rows
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE = 2048  # the fewest elements in a tile: 16 for each thread of four warps
_RESIDENT = 132 * 8192  # elements in the backward's tiles together; fixed, so that every GPU sums in one order


@triton.jit(do_not_specialize=["count"])
def _add_norm(x, update, weight, eps, total, normed, count, D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BD)[None, :]
    place, exists = row * D + column, (row < count) & (column < D)
    tile = tl.load(x + place, mask=exists, other=0.0).to(tl.float32)
    gain = 1.0 + tl.load(weight + column, mask=column < D, other=0.0).to(tl.float32)
    if update is not None:
        rounded = (tile + tl.load(update + place, mask=exists, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + place, rounded, mask=exists)
        tile = rounded.to(tl.float32)  # what the backward will see
    r = tl.rsqrt(tl.where(row < count, tl.sum(tile * tile, 1, keep_dims=True) / D + eps, 1.0))
    tl.store(normed + place, (tile * r * gain).to(normed.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["count", "workers"])
def _add_norm_backward(
    dnormed, dtotal, total, weight, eps, dx, dweights, count, workers,
    D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each worker takes every `workers`-th tile of rows, and leaves its partial sums of dweight in a row of its own."""
    worker, column = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    gain = 1.0 + tl.load(weight + column, mask=column < D, other=0.0).to(tl.float32)
    dweight = tl.zeros((ROWS, BD), tl.float32)
    for step in tl.range(tl.cdiv(count - worker * ROWS, workers * ROWS).to(tl.int32), num_stages=STAGES):
        row = ((step * workers + worker) * ROWS + tl.arange(0, ROWS))[:, None]
        place, exists = row * D + column, (row < count) & (column < D)
        tile = tl.load(total + place, mask=exists, other=0.0).to(tl.float32)
        grad = tl.load(dnormed + place, mask=exists, other=0.0).to(tl.float32)
        r = tl.rsqrt(tl.where(row < count, tl.sum(tile * tile, 1, keep_dims=True) / D + eps, 1.0))
        n, dn = tile * r, grad * gain
        result = r * (dn - n * (tl.sum(n * dn, 1, keep_dims=True) / D))
        if dtotal is not None:
            result += tl.load(dtotal + place, mask=exists, other=0.0).to(tl.float32)
        tl.store(dx + place, result.to(dx.dtype.element_ty), mask=exists)
        dweight += grad * n
    if dweights is not None:
        tl.store(dweights + worker * D + column, tl.sum(dweight, 0, keep_dims=True), mask=column < D)


@functools.cache
def _settings(size: int) -> dict[str, int]:
    block = padded(size)
    tile = max(block, _TILE)
    return {"D": size, "ROWS": tile // block, "BD": block, "num_warps": tile // 512}


@planned
def add_norm_forward(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> list[Tensor]:
    """See `spec`."""
    x, size = x.contiguous(), int(x.shape[-1])
    normed, total, count, settings = torch.empty_like(x, dtype=dtype), None, x.numel() // size, _settings(size)
    if update is not None:
        update, total = update.contiguous(), torch.empty_like(x)
    launch(
        _add_norm, cdiv(count, settings["ROWS"]), x, update, weight.contiguous(), eps, total, normed, count, **settings
    )
    return [normed] if total is None else [normed, total]


@planned
def add_norm_backward(
    dnormed: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, eps: float, for_weight: bool
) -> list[Tensor]:
    """See `spec`."""
    total, size = total.contiguous(), int(total.shape[-1])
    dx, count, settings = torch.empty_like(total), total.numel() // size, _settings(size)
    workers = torch.sym_min(cdiv(count, settings["ROWS"]), _RESIDENT // (settings["ROWS"] * settings["BD"]))
    partials = total.new_empty((workers, size), dtype=torch.float32) if for_weight else None
    # Few workers fit an SM, so each fetches ahead: as many tiles of its three inputs as fit 48 KiB.
    stages = 1 + min(16384 // (settings["BD"] * max(total.itemsize, dnormed.itemsize)), 2)
    launch(
        _add_norm_backward, workers, dnormed.contiguous(), None if dtotal is None else dtotal.contiguous(), total,
        weight.contiguous(), eps, dx, partials, count, workers, STAGES=stages, **settings,
    )  # fmt: skip
    return [dx] if partials is None else [dx, sum_rows(partials, weight.dtype)]
