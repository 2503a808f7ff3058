"""The small steps of a decoder layer. They serve `qwen_gdn.modeling` alone, so their arguments are not checked.

Each takes the backend of `norm`. Their norms are RMS norms that scale by 1 + weight.
"""

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd import decoder
from qwen_gdn.kernels.ops.loss import product_dtype

__all__ = ["add_norm", "gated", "norm_rotate", "product_dtype"]


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(x + update in the dtype of x, its norm in `dtype`), for rows of up to spec.WIDEST_RESIDUAL.

    Go on with the first result even without an update: its gradient then joins the norm's in one pass.
    """
    return decoder.add_norm(dispatch.choose(None, "norm", x.device, x.dtype), x, update, weight, eps, dtype)


def gated(value: Tensor, gate: Tensor, silu: bool) -> Tensor:
    """value silu(gate), or value sigmoid(gate), for tensors of one shape."""
    return decoder.gated(dispatch.choose(None, "norm", value.device, value.dtype), value, gate, silu)


def norm_rotate(heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float) -> Tensor:
    """The norm of `heads` [B, T, H, D], with its first R columns turned by the constant tables [B or 1, T, 1, R]."""
    backend = dispatch.choose(None, "norm", heads.device, heads.dtype)
    return decoder.norm_rotate(backend, heads, weight, cos, signed_sin, eps)
