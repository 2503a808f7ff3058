"""The cross-entropy of a block of logits, which become their own gradient in place; a program owns a row.

loss = log(sum(exp(x))) - x[label]         x <- dloss (softmax(x) - onehot(label))
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.triton.maths import LOG2_E, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_TILE, _WARPS = 8192, 8  # on an H100 this reads and writes at 2.9 TB/s
_SCALED_TILE = 2048


@triton.jit
def _softmax_loss(logits, labels, dlosses, losses, V: tl.constexpr, BV: tl.constexpr):
    TILES: tl.constexpr = (V + BV - 1) // BV
    row = tl.program_id(0).to(tl.int64)
    logits += row * V
    label = tl.load(labels + row)
    picked = tl.load(logits + label, mask=(label >= 0) & (label < V), other=float("nan")).to(tl.float32)
    top, sums = tl.full((), -1e38, tl.float32), tl.zeros((BV,), tl.float32)
    for tile in range(TILES):
        column = tile * BV + tl.arange(0, BV)
        exists = within(column, V)
        x = tl.where(exists, tl.load(logits + column, mask=exists, other=0.0).to(tl.float32), float("-inf"))
        higher = tl.maximum(top, tl.max(x))
        sums = sums * tl.exp2((top - higher) * LOG2_E) + tl.exp2((x - higher) * LOG2_E)
        top = higher
    total = tl.sum(sums)
    tl.store(losses + row, top - picked + tl.log(total))
    if dlosses is not None:
        dloss = tl.load(dlosses + row).to(tl.float32)
        scale, place = dloss / total, label.to(tl.int32)
        tl.debug_barrier()  # every warp has read the label's logit
        for step in range(TILES):  # backwards: the row's end is likeliest to be still in the L2 cache
            column = (TILES - 1 - step) * BV + tl.arange(0, BV)
            exists = within(column, V)
            x = tl.load(logits + column, mask=exists, other=0.0).to(tl.float32)
            grad = tl.exp2(tl.minimum(x - top, 0.0) * LOG2_E) * scale - tl.where(column == place, dloss, 0.0)
            tl.store(logits + column, grad.to(logits.dtype.element_ty), mask=exists)


def softmax_loss(logits: Tensor, labels: Tensor, dlosses: Tensor | None) -> Tensor:
    """See `spec`."""
    count, size = logits.shape
    losses, tile = logits.new_empty(count, dtype=torch.float32), min(padded(size), _TILE)
    launch(
        _softmax_loss, count, logits, labels, dlosses, losses, V=size, BV=tile, num_warps=max(tile * _WARPS // _TILE, 1)
    )
    return losses


@triton.jit(do_not_specialize=["rows"])
def _scaled(x, factor, out, rows, D: tl.constexpr, BLOCK: tl.constexpr):
    count = tl.cast(rows, tl.int64) * D
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    product = tl.load(x + place, mask=place < count) * tl.load(factor)
    tl.store(out + place, product.to(out.dtype.element_ty), mask=place < count)


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """See `spec`. PyTorch's multiplication with a cast takes twice as long."""
    x, out = x.contiguous(), x.new_empty(x.shape, dtype=dtype)
    launch(_scaled, cdiv(x.numel(), _SCALED_TILE), x, factor, out, len(x), D=x.shape[1], BLOCK=_SCALED_TILE)
    return [out]
