"""Launches the kernels of `cuda/norms.cu`."""

import torch
from torch import Tensor

from qwen_gdn.kernels.sm70.operands import Fields, Sequences, aligned_rows, dense, parameter
from qwen_gdn.kernels.sm70.runtime import cdiv, launch
from qwen_gdn.kernels.sm70.support import HEAD_SIZE

_WARPS = 4
_SPAN = 2  # rows of a warp
_SUMMED_SPAN = 32  # the same where each warp leaves a partial sum


def _row_span(x: Tensor, span: int) -> tuple[int, int, Fields]:
    """The blocks, threads and `RowSpan` for the rows of a [B, T, heads, 128] tensor."""
    count = x.shape[0] * x.shape[1] * x.shape[2]
    return cdiv(count, _WARPS * span), 32 * _WARPS, (count, x.shape[2], span)


def gated_norm(o: Tensor, z: Tensor, weight: Tensor, eps: float, gate: str) -> Tensor:
    """y, from a dense fp32 `o`."""
    y, (blocks, threads, rows) = z.new_empty(z.shape), _row_span(z, _SPAN)
    launch("gated_norm", z, blocks, threads, *rows, o, *aligned_rows(z), *parameter(weight), eps, gate == "silu", y)
    return y


def gated_norm_backward(
    sequences: Sequences, o: Tensor, z: Tensor, weight: Tensor, eps: float, gate: str, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """(do in fp32, dz, the weight's gradient)."""
    blocks, threads, rows = _row_span(z, _SUMMED_SPAN)
    do, dz, partials = torch.empty_like(o), z.new_empty(z.shape), o.new_empty((blocks * _WARPS, HEAD_SIZE))
    launch(
        "gated_norm_backward", z, blocks, threads,
        *rows, o, *aligned_rows(z), *parameter(weight), eps, gate == "silu", *sequences, dense(dy), do, dz, partials,
    )  # fmt: skip
    return do, dz, partials.sum(0).to(weight.dtype)


def l2norm(x: Tensor) -> Tensor:
    """The unit rows of a [B, T, heads, 128] tensor."""
    out, (blocks, threads, rows) = x.new_empty(x.shape), _row_span(x, _SPAN)
    launch("l2norm", x, blocks, threads, *rows, *aligned_rows(x), out)
    return out


def l2norm_backward(x: Tensor, dout: Tensor) -> Tensor:
    """dx, from a dense fp32 `dout`."""
    dx, (blocks, threads, rows) = x.new_empty(x.shape), _row_span(x, _SPAN)
    launch("l2norm_backward", x, blocks, threads, *rows, *aligned_rows(x), dout, dx)
    return dx
