"""Adds up to four tokens times a narrow matrix to the residual stream; a program owns a block of outputs.

As in the GEMV of one row, the weights wait in registers until the inputs are ready, and the products are plain
multiplications. So few outputs give the tensor-core GEMM too few programs for its long pipeline. For the matrices that
widen, this form measured no faster than that GEMM on an H200.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.pdl import Release, await_inputs, enter, pdl_options
from qwen_gdn.kernels.decode.tiles import few_token_tiles
from qwen_gdn.kernels.descriptors import Weight
from qwen_gdn.kernels.triton.maths import within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_MOST_TOKENS, _WIDEST = 4, 4096  # a thread holds its part of every token
_RELEASE: Release = "inputs"


@triton.jit(do_not_specialize=["tokens"])
def _project_tokens(
    x, weight, out, tokens, K: tl.constexpr, N: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    ts, ns, ks = tl.arange(0, BT)[:, None], (tl.program_id(0) * BN + tl.arange(0, BN))[None, :], tl.arange(0, BK)
    inside, ks = within(ks, K)[None, None, :], ks[None, None, :]
    mask = (ns < N)[:, :, None] & inside
    tile = tl.load(weight + (ns[:, :, None] * K + ks), mask=mask, other=0.0, eviction_policy="evict_first")
    await_inputs(RELEASE)
    rows = tl.load(x + (ts[:, :, None] * K + ks), mask=(ts < tokens)[:, :, None] & inside, other=0.0)
    out, stores = out + (ts * N + ns), (ts < tokens) & (ns < N)
    residual = tl.load(out, mask=stores, other=0.0)
    tl.store(out, residual + tl.sum(tile.to(tl.float32) * rows.to(tl.float32), 2), mask=stores)


def takes_few_tokens(x: Tensor, weight: Weight) -> bool:
    """Whether `project_tokens_onto` computes this product, and does so faster than the GEMM."""
    is_plain = weight.adapter is None and weight.quantization is None and weight.data.dtype == x.dtype
    return is_plain and len(x) <= _MOST_TOKENS and weight.outputs <= weight.inputs <= _WIDEST


def project_tokens_onto(x: Tensor, weight: Weight, residual: Tensor) -> None:
    """Adds x weight^T to the fp32 `residual`."""
    tiles = few_token_tiles(x.dtype, weight.inputs)
    launch(
        _project_tokens, cdiv(weight.outputs, tiles["BN"]), x, weight.data, residual, len(x),
        K=weight.inputs, N=weight.outputs, BT=padded(len(x)), **tiles, **pdl_options(x, _RELEASE),
    )  # fmt: skip
