"""x rsqrt(mean(x^2) + eps) (1 + weight), from the fp32 residual stream; a program owns a row."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.triton.maths import within
from qwen_gdn.kernels.triton.runtime import launch, padded


@triton.jit
def _normalize(x, weight, out, eps, D: tl.constexpr, BD: tl.constexpr, RELEASE: tl.constexpr):
    enter(RELEASE)
    ds = tl.arange(0, BD)
    inside, places = within(ds, D), tl.program_id(0) * D + ds
    scale = 1.0 + tl.load(weight + ds, mask=inside, other=0.0).to(tl.float32)
    await_inputs(RELEASE)
    row = tl.load(x + places, mask=inside, other=0.0)
    row *= scale * tl.rsqrt(tl.sum(row * row) * (1.0 / D) + eps)
    tl.store(out + places, row.to(out.dtype.element_ty), mask=inside)


class Norm(NamedTuple):
    """A zero-centered RMS norm, and a buffer [rows, D] for its result."""

    weight: Tensor
    eps: float
    output: Tensor


def normalize(x: Tensor, norm: Norm, first: bool = False) -> None:
    """Fills `norm.output` from `x` [rows, D]."""
    rows, size = x.shape
    launch(
        _normalize, rows, x, norm.weight, norm.output, norm.eps, D=size, BD=padded(size), num_warps=4,
        **pdl_options(x, "start" if rows == 1 else "inputs", first),
    )  # fmt: skip
