"""The device functions that multiply BN rows of a quantized matrix, or of a gate and an up matrix, by a few rows.

One row is a GEMV in fp32 that never forms the weights. It multiplies the raw codes by inputs that are scaled up to
match, and applies the scale and the zero point to each vector's sum:

    sum((code - zero point) scale x) = scale (sum(code x) - zero point sum(x))

More rows decode the weights, round them to the inputs' dtype and take the tensor cores. `codes.py` describes the
arguments. `right` and RIGHT may be None.
"""

# Tuples grow in unrolled loops, and Triton takes no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from qwen_gdn.kernels.triton.codes import (
    NVFP4_SHORTFALL,
    VECTOR,
    deficit,
    gemm_operand,
    int4_place,
    load_codes,
    load_global_scales,
    load_inputs,
    load_scales,
    operand_columns,
    power_of_two,
    raw_weights,
    vector_scales,
    zero_points,
)
from qwen_gdn.kernels.triton.maths import awaited_dot, opaque, within

_LIFT = tl.constexpr(96)  # a GEMV's inputs are scaled by 2^96, so they must be below 2^32


@triton.jit
def fetch(matrix, start, P: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Starts the loads of a tile."""
    tile = ()
    if P is not None:
        tile = (load_codes(matrix, start, P, BN, BK), load_scales(matrix, start, P, BN, BK))
    return tile


@triton.jit
def products(tile, xs, P: tl.constexpr, BN: tl.constexpr):
    """Each vector's product with the inputs `xs`, as a tile [BN, BK / 16] in the units that `finish` takes."""
    weights = raw_weights(tile[0], P, BN)
    if P.format == "int4":
        total = xs[0]
        for index in tl.static_range(1, VECTOR):
            total += xs[index]
        sums = zero_points(tile[1], P, BN) * (total * -power_of_two(_LIFT - deficit(P)))
        for index in tl.static_range(VECTOR):
            sums += weights[index] * (xs[index] * power_of_two(_LIFT - int4_place(index)))
    else:
        LIFT: tl.constexpr = power_of_two(_LIFT if deficit(P) else 0)
        sums = weights[0] * (xs[0] * LIFT)
        for index in tl.static_range(1, VECTOR):
            sums += weights[index] * (xs[index] * LIFT)
    if P.format != "dense":
        sums *= vector_scales(tile[1], P, BN, False)
    return sums


@triton.jit
def finish(terms, global_scales, P: tl.constexpr):
    """The sums of `terms`, as a [BN, 1] tile."""
    sums = tl.sum(terms, 1, keep_dims=True)
    if P.format != "dense":
        sums = sums * power_of_two(deficit(P) - _LIFT if deficit(P) else 0) * global_scales
    return sums


@triton.jit
def _gemv_step(
    x, norm_weight, start, left_tile, right_tile, first, second, squares, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    xs = load_inputs(x, start, LEFT.inputs, BK)
    if norm_weight is not None:
        gains, scaled = load_inputs(norm_weight, start, LEFT.inputs, BK), ()
        for index in tl.static_range(VECTOR):
            squares += xs[index] * xs[index]
            scaled += (xs[index] + xs[index] * gains[index],)
        xs = scaled
    first += products(left_tile, xs, LEFT, first.shape[0])
    if RIGHT is not None:
        second += products(right_tile, xs, RIGHT, first.shape[0])
    return first, second, squares


@triton.jit
def packed_gemv(
    x, norm_weight, left, right, left_tile, right_tile, LEFT: tl.constexpr, RIGHT: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    """(left y, right y) as [BN, 1] tiles, where y = x (1 + norm_weight), and then the sum of x^2 if there is a norm.

    The caller has fetched the first tiles. Each later one is on its way while the one before it is multiplied.
    """
    LAST: tl.constexpr = (LEFT.inputs - 1) // BK * BK
    left_factors = load_global_scales(left, LEFT, BN)
    if RIGHT is not None:
        right_factors = load_global_scales(right, RIGHT, BN)
    first, second = tl.zeros((BN, BK // VECTOR), tl.float32), tl.zeros((BN, BK // VECTOR), tl.float32)
    squares = tl.zeros((1, BK // VECTOR), tl.float32)
    for start in tl.range(0, LAST, BK, num_stages=1):
        next_left, next_right = fetch(left, start + BK, LEFT, BN, BK), fetch(right, start + BK, RIGHT, BN, BK)
        first, second, squares = _gemv_step(
            x, norm_weight, start, left_tile, right_tile, first, second, squares, LEFT, RIGHT, BK
        )
        left_tile, right_tile = next_left, next_right
    first, second, squares = _gemv_step(
        x, norm_weight, LAST, left_tile, right_tile, first, second, squares, LEFT, RIGHT, BK
    )
    left_sums = finish(first, left_factors, LEFT)
    right_sums = left_sums if RIGHT is None else finish(second, right_factors, RIGHT)
    return left_sums, right_sums, tl.sum(squares, 1, keep_dims=True)


@triton.jit
def _gemm_step(total, rows, matrix, start, scales, P: tl.constexpr):
    """Triton pipelines the loads of the codes, and each step loads the next one's scales.

    Several lanes read each scale, and an asynchronous copy would serve them one by one, which doubled the GEMM's time.
    """
    BN: tl.constexpr = total.shape[0]
    BK: tl.constexpr = rows.shape[0]
    next_scales = load_scales(matrix, tl.minimum(start + BK, (P.inputs - 1) // BK * BK), P, BN, BK)
    tile = gemm_operand(load_codes(matrix, start, P, BN, BK), scales, P, BN)
    # Behind a join, Triton lays out the operands of mma so that ldmatrix cannot load them, which takes up to four more
    # instructions for each weight.
    return awaited_dot(opaque(tile).to(rows.dtype), rows, total), next_scales


@triton.jit
def _finish_gemm(total, global_scales, P: tl.constexpr):
    return total * (global_scales * power_of_two(NVFP4_SHORTFALL)) if P.format == "nvfp4" else total


@triton.jit
def packed_gemm(
    x, left, right, ms, LEFT: tl.constexpr, RIGHT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, split=0, SPLITS: tl.constexpr = 1,
):  # fmt: skip
    """(left x[ms]^T, right x[ms]^T) as [BN, BM] tiles, summed over one of SPLITS equal ranges of whole tiles."""
    K: tl.constexpr = LEFT.inputs
    begin = split * (K // SPLITS)
    left_scales, left_factors = load_scales(left, begin, LEFT, BN, BK), load_global_scales(left, LEFT, BN)
    if RIGHT is not None:
        right_scales, right_factors = load_scales(right, begin, RIGHT, BN, BK), load_global_scales(right, RIGHT, BN)
    first, second = tl.zeros((BN, ms.shape[0]), tl.float32), tl.zeros((BN, ms.shape[0]), tl.float32)
    for offset in tl.range(0, K // SPLITS, BK, num_stages=STAGES):
        start, ks = begin + offset, operand_columns(LEFT, BK)
        inside = within(start + ks, K)[None, :]
        rows = tl.trans(tl.load(x + start + (ms[:, None] * K + ks[None, :]), mask=inside, other=0.0))
        first, left_scales = _gemm_step(first, rows, left, start, left_scales, LEFT)
        if RIGHT is not None:
            second, right_scales = _gemm_step(second, rows, right, start, right_scales, RIGHT)
    if RIGHT is not None:
        second = _finish_gemm(second, right_factors, RIGHT)
    return _finish_gemm(first, left_factors, LEFT), second
