"""The device function that multiplies up to eight rows by a block of narrow 16-bit weights, on the tensor cores.

As in the GEMV of one row, the weights wait in registers until the inputs are ready, and the RMS norm in front is fused.
Each warp takes one range of K. A product does not depend on the order of its terms, so a thread loads 8 adjacent
numbers of a row, which stand for the columns that it holds in an MMA's operand. Neither operand goes through shared
memory. For one row, the GEMV measured faster.
"""

import triton
import triton.language as tl

from qwen_gdn.kernels.decode.gemm import load_addend
from qwen_gdn.kernels.decode.pdl import await_inputs
from qwen_gdn.kernels.triton.maths import divides, dot, within


@triton.jit
def _places(ROWS: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, WARPS: tl.constexpr, COUNT: tl.constexpr):
    """The rows, the columns and the mask of a flat load, whose threads take COUNT numbers at a time."""
    PARTS: tl.constexpr = 8 // COUNT
    STEPS: tl.constexpr = BK // (32 * WARPS)
    index = tl.arange(0, ROWS * BK)
    thread, turn = index // COUNT % (32 * WARPS), index // (COUNT * 32 * WARPS)
    first = thread // 32 * (32 * STEPS) + turn // PARTS % STEPS * 32 + thread % 4 * 8 + turn % PARTS * COUNT
    mask = within(first if divides(COUNT, K) else first + index % COUNT, K, BK)
    return turn // (PARTS * STEPS) * 8 + thread // 4 % 8, first + index % COUNT, mask


@triton.jit
def _in_ranges(flat, BK: tl.constexpr, WARPS: tl.constexpr, CHAINS: tl.constexpr, COUNT: tl.constexpr):
    """The result of such a load as [ranges of K, rows, columns]. A warp has CHAINS ranges, whose MMAs overlap."""
    ROWS: tl.constexpr = flat.shape[0] // BK
    DEPTH: tl.constexpr = BK // (WARPS * CHAINS)
    tile = tl.reshape(flat, (ROWS // 8, CHAINS, DEPTH // (4 * COUNT), WARPS, 8, 4, COUNT // 2, 2))
    return tl.reshape(tl.permute(tile, (1, 3, 0, 4, 2, 6, 5, 7)), (CHAINS * WARPS, ROWS, DEPTH))


@triton.jit
def times_few_rows(
    x, norm_weight, eps, left, right, addend, outputs, rows, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    WARPS: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    """As `times_row`, for [BN, 8] tiles of which `outputs` by `rows` exist. With a norm, x is in fp32."""
    COUNT: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    CHAINS: tl.constexpr = 4 if BN == 8 and BK >= 128 * WARPS and norm_weight is None else 1
    ns, ks, inside = _places(BN, K, BK, WARPS, 8)
    places, mask = ns * K + ks, inside & (ns < outputs)
    tile = tl.load(left + places, mask=mask, other=0.0, eviction_policy="evict_first")
    if right is not None:
        right_tile = tl.load(right + places, mask=mask, other=0.0, eviction_policy="evict_first")
    ms, columns, exists = _places(8, K, BK, WARPS, COUNT)
    if norm_weight is not None:
        gains = tl.load(norm_weight + columns, mask=exists, other=0.0)
    await_inputs(RELEASE)
    inputs = tl.load(x + (ms * K + columns), mask=exists & (ms < rows), other=0.0)
    earlier = load_addend(addend)
    inputs = _in_ranges(inputs, BK, WARPS, CHAINS, COUNT)
    if norm_weight is not None:
        squares = tl.sum(inputs * inputs, 2, keep_dims=True)
        inputs += inputs * _in_ranges(gains, BK, WARPS, CHAINS, COUNT).to(tl.float32)
        inputs *= tl.rsqrt(tl.sum(squares, 0, keep_dims=True) * (1.0 / K) + eps)
    inputs = inputs.to(tile.dtype)
    terms = dot(inputs, tl.permute(_in_ranges(tile, BK, WARPS, CHAINS, 8), (0, 2, 1)))
    if right is not None:
        others = dot(inputs, tl.permute(_in_ranges(right_tile, BK, WARPS, CHAINS, 8), (0, 2, 1)))
        first, second = tl.split(tl.sum(tl.join(terms, others), 0))
    else:
        first = tl.sum(terms, 0)
        second = first
    return tl.trans(first) + earlier, tl.trans(second)
