"""Convolves q, k and v where the GEMM does not, and puts Qwen3-Next's projections in the order that `advance` reads.

A program owns a block of one row's columns, and shifts their convolution state in place.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.linear import Convolution, shift
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.descriptors import FEW_ROWS
from qwen_gdn.kernels.triton.maths import sigmoid
from qwen_gdn.kernels.triton.runtime import cdiv, launch


@triton.jit
def _regroup(
    grouped, sources, taps, history, slots, active, out, N: tl.constexpr, CHANNELS: tl.constexpr, BN: tl.constexpr,
    RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = ((CHANNELS if sources is None else N) + BN - 1) // BN
    row, ns = tl.program_id(0) // BLOCKS, (tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN))[None, :]
    convolved, places = ns < CHANNELS, (ns * 4)[:, :, None] + tl.arange(0, 4)
    shifts = (convolved & (tl.load(active + row + tl.arange(0, 1)) != 0)[:, None])[:, :, None]
    history += tl.load(slots + row).to(tl.int64) * (CHANNELS * 4) + places
    window = tl.load(history, mask=shifts, other=0.0)
    weights = tl.load(taps + places, mask=convolved[:, :, None], other=0.0)
    source = ns if sources is None else tl.load(sources + ns, mask=ns < N, other=0)
    await_inputs(RELEASE)
    newest = tl.load(grouped + row * N + source, mask=ns < N, other=0.0)
    window = shift(window.to(tl.float32), newest)
    summed = tl.sum(window * weights.to(tl.float32), 2)
    tl.debug_barrier()
    tl.store(history, window.to(history.dtype.element_ty), mask=shifts)
    tl.store(out + row * N + ns, tl.where(convolved, summed * sigmoid(summed), newest), mask=ns < N)


def regroup(grouped: Tensor, sources: Tensor | None, convolution: Convolution, out: Tensor) -> None:
    """Fills `out` with the columns `sources` of `grouped`, both fp32 [rows, N]. The first ones are convolved.

    Without `sources`, `grouped` is `out` and already in order.
    """
    (rows, size), channels = out.shape, len(convolution.taps)
    block = 128 if rows <= FEW_ROWS else 512
    launch(
        _regroup, rows * cdiv(channels if sources is None else size, block), grouped, sources, *convolution, out,
        N=size, CHANNELS=channels, BN=block, num_warps=4, **pdl_options(out, "inputs"),
    )  # fmt: skip
