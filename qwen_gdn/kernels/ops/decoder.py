"""The fused ops of a decoder layer. Only this package's layers call them, so their arguments are not checked.

Each runs on the backend of `norm`. Their norms are RMS norms that scale by 1 + weight.
"""

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd import decoder
from qwen_gdn.kernels.autograd.loss import block_rows as loss_block_rows
from qwen_gdn.kernels.ops.loss import matmul_dtype

__all__ = [
    "SWIGLU_GEMM_TOKENS",
    "add_norm",
    "fit_one_tensor_map",
    "gated",
    "loss_block_rows",
    "matmul_dtype",
    "norm_rotate",
    "suits_swiglu_gemm",
    "swiglu_gemm",
]

# With fewer tokens or longer sums, cuBLAS and a separate gate were as fast or faster on an H200.
SWIGLU_GEMM_TOKENS, _WIDEST = 2048, 1024
_LONGEST_STRIDE = 2**40  # bytes, in a tensor map


def add_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(x + update in the dtype of x, its norm in `dtype`), for rows of up to spec.WIDEST_RESIDUAL.

    Use the first result even if there is no update. Its gradient is then added to the norm's in the same kernel.
    """
    return decoder.add_norm(dispatch.choose(None, "norm", x.device, x.dtype), x, update, weight, eps, dtype)


def gated(value: Tensor, gate: Tensor, silu: bool) -> Tensor:
    """value silu(gate), or value sigmoid(gate), for tensors of one shape."""
    return decoder.gated(dispatch.choose(None, "norm", value.device, value.dtype), value, gate, silu)


def suits_swiglu_gemm(x: Tensor) -> bool:
    """Whether `swiglu_gemm` is faster for `x` than two GEMMs and `gated`."""
    if not (x.is_cuda and x.itemsize == 2 and x.shape[-1] <= _WIDEST and x.numel() >= SWIGLU_GEMM_TOKENS * x.shape[-1]):
        return False
    is_hopper = torch.cuda.get_device_capability(x.device) == (9, 0)
    return is_hopper and dispatch.choose(None, "norm", x.device, x.dtype) == "triton"


def _is_addressable(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def fit_one_tensor_map(gate: Tensor, up: Tensor) -> bool:
    """Whether TMA can read both weights of `swiglu_gemm` as one tensor."""
    are_apart = gate.nbytes <= abs(up.data_ptr() - gate.data_ptr()) < _LONGEST_STRIDE
    is_even = up.shape == gate.shape and not any(size % 8 for size in gate.shape)
    return are_apart and is_even and _is_addressable(gate) and _is_addressable(up)


def swiglu_gemm(x: Tensor, gate: Tensor, up: Tensor) -> Tensor | None:
    """silu(x gate^T) x up^T, without a gradient. It is None for shapes that differ, or that TMA cannot address."""
    if not (fit_one_tensor_map(gate, up) and _is_addressable(x) and x.shape[-1] == gate.shape[1]):
        return None
    return dispatch.load("triton").swiglu_gemm(x.flatten(0, -2), gate, up).unflatten(0, x.shape[:-1])


def norm_rotate(heads: Tensor, weight: Tensor, cos: Tensor, signed_sin: Tensor, eps: float) -> Tensor:
    """The norm of `heads` [B, T, H, D], with RoPE on its first R columns. The tables are [B or 1, T, 1, R]."""
    backend = dispatch.choose(None, "norm", heads.device, heads.dtype)
    return decoder.norm_rotate(backend, heads, weight, cos, signed_sin, eps)
