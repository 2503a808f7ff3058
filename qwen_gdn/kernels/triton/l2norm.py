"""The L2 norm of q and k, for `use_qk_l2norm_in_kernel`. With r = rsqrt(|x|^2 + eps):

    forward    n = r x          backward    dx = d - r^2 <x, d> x,  where d = r dn

bf16 and fp32 need only the backward, as `prepare` folds r into its factors. In fp16 those products can leave the
range, so there the rows are normalized first.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.launch import rows
from qwen_gdn.kernels.triton.maths import L2_EPS, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_ROWS = 16


@triton.jit(do_not_specialize=["total"])
def _l2norm(
    x, out, total,
    H: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    ks = tl.arange(0, BK)
    mask = (row < total.to(tl.int64) * H) & within(ks, K)[None, :]
    inputs = tl.load(x + row // H * STRIDE + row % H * K + ks[None, :], mask=mask, other=0.0).to(tl.float32)
    r = tl.rsqrt(tl.sum(inputs * inputs, 1, keep_dims=True) + L2_EPS)
    unit = inputs * r
    out += row * K + ks[None, :]
    if MODE == "forward":
        result = unit
    else:
        d = tl.load(out, mask=mask, other=0.0).to(tl.float32)
        result = d - unit * tl.sum(unit * d, 1, keep_dims=True)
        if MODE == "backward":
            result *= r
    tl.store(out, result.to(out.dtype.element_ty), mask=mask)


def _run(x: Tensor, out: Tensor, mode: str) -> Tensor:
    x, stride = rows(x)
    tokens, heads, size = x.shape[0] * x.shape[1], x.shape[2], x.shape[3]
    launch(
        _l2norm, cdiv(tokens * heads, _ROWS), x, out, tokens,
        H=heads, K=size, STRIDE=stride, ROWS=_ROWS, BK=padded(size), MODE=mode,
    )  # fmt: skip
    return out


def l2norm(x: Tensor) -> Tensor:
    """The unit rows of a [B, T, H, K] tensor."""
    return _run(x, x.new_empty(x.shape), "forward")


def l2norm_backward_(x: Tensor, grad: Tensor, folded: bool) -> None:
    """Turns a contiguous `grad` into dx in place. It holds d if r was `folded` into the factors, and otherwise dn."""
    _run(x, grad, "project" if folded else "backward")
