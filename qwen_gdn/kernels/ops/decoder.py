"""The elementwise ops of a decoder layer. Only this package's layers call them, so their arguments are not checked.

Each runs on the backend of `norm`. Their norms are RMS norms that scale by 1 + weight.
"""

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd import decoder
from qwen_gdn.kernels.autograd.loss import block_rows as loss_block_rows
from qwen_gdn.kernels.ops.loss import matmul_dtype

__all__ = ["add_norm", "gated", "loss_block_rows", "matmul_dtype", "norm_rotate"]


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(x + update in the dtype of x, its norm in `dtype`), for rows of up to spec.WIDEST_RESIDUAL.

    Use the first result even if there is no update. Its gradient is then added to the norm's in the same kernel.
    """
    return decoder.add_norm(dispatch.choose(None, "norm", x.device, x.dtype), x, update, weight, eps, dtype)


def gated(value: Tensor, gate: Tensor, silu: bool) -> Tensor:
    """value silu(gate), or value sigmoid(gate), for tensors of one shape."""
    return decoder.gated(dispatch.choose(None, "norm", value.device, value.dtype), value, gate, silu)


def norm_rotate(heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float) -> Tensor:
    """The norm of `heads` [B, T, H, D], with RoPE on its first R columns. The tables are [B or 1, T, 1, R]."""
    backend = dispatch.choose(None, "norm", heads.device, heads.dtype)
    return decoder.norm_rotate(backend, heads, weight, cos, signed_sin, eps)
