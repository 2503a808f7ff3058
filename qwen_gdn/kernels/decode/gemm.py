"""The device functions that multiply a block of one weight matrix, or of a gate and an up matrix, by a few rows.

One row is a GEMV on plain multiplications: the weights wait in registers until the input is ready, and the RMS norm in
front is fused. More rows take the tensor cores. Either form adds a LoRA's up projection of the low-rank activations
that `lora.py` has computed. `few_rows.py` has a third form, for up to eight rows of a small model.

`left` and `right` point at a block's first weight. If their packings LEFT and RIGHT are given, one or both are
quantized, and they are the tuples that `triton/codes.py` describes.
"""

import triton
import triton.language as tl

from qwen_gdn.kernels.decode.pdl import await_inputs
from qwen_gdn.kernels.triton.maths import awaited_dot, dot, within
from qwen_gdn.kernels.triton.packed_gemm import fetch, packed_gemm, packed_gemv


@triton.jit
def lora_tiles(up, up_rows, rank_stride, exists, low_rows, rank, BR: tl.constexpr, PARTS: tl.constexpr = 1):
    """Pointers and masks for an adapter's up matrix [BN, BR] and its low-rank activations [BM, BR].

    Activations that come in several PARTS lie one part after another, and the up matrix is repeated for each.
    """
    rs = tl.arange(0, BR)[None, :]
    ups, inside = up + (up_rows[:, None] + (rs % rank if PARTS > 1 else rs) * rank_stride), rs < rank * PARTS
    return ups, exists[:, None] & inside, low_rows[:, None] + rs, inside


@triton.jit
def _load_up(lora):
    return tl.load(lora[0], mask=lora[1], other=0.0)


@triton.jit
def _load_low(lora):
    return tl.load(lora[2], mask=lora[3], other=0.0)


@triton.jit
def lora_row(lora):
    """One row's update as a [BN, 1] tile."""
    return tl.sum(_load_up(lora).to(tl.float32) * _load_low(lora), 1, keep_dims=True)


@triton.jit
def load_addend(addend):
    """What a product is added to, from a tile's pointers and mask, or None. Loaded early, it costs no latency."""
    return -0.0 if addend is None else tl.load(addend[0], mask=addend[1], other=0.0)


@triton.jit
def times_row(
    x, norm_weight, eps, left, right, left_lora, right_lora, ns, exists, K: tl.constexpr, LEFT: tl.constexpr,
    RIGHT: tl.constexpr, BK: tl.constexpr, RELEASE: tl.constexpr, addend=None,
):  # fmt: skip
    """(left x + addend, right x) as [BN, 1] tiles. `norm_weight`, `right`, the adapters and `addend` may be None."""
    BN: tl.constexpr = ns.shape[0]
    GATED: tl.constexpr = (right if LEFT is None else RIGHT) is not None  # Triton 3.6 cannot compare those tuples
    if LEFT is None:
        ks = tl.arange(0, BK)
        inside = within(ks, K)
        places, mask = ns[:, None] * K + ks[None, :], exists[:, None] & inside[None, :]
        left_tile = tl.load(left + places, mask=mask, other=0.0, eviction_policy="evict_first")
        if GATED:
            right_tile = tl.load(right + places, mask=mask, other=0.0, eviction_policy="evict_first")
        if norm_weight is not None:
            scale = tl.load(norm_weight + ks[None, :], mask=inside[None, :], other=0.0)
    else:
        left_tile, right_tile = fetch(left, 0, LEFT, BN, BK), fetch(right, 0, RIGHT, BN, BK)
    if left_lora is not None:
        left_up = _load_up(left_lora)
    if right_lora is not None:
        right_up = _load_up(right_lora)
    await_inputs(RELEASE)
    factor, earlier = 1.0, load_addend(addend)
    if LEFT is None:
        row = tl.load(x + ks[None, :], mask=inside[None, :], other=0.0).to(tl.float32)
    if left_lora is not None:
        left_low = _load_low(left_lora)
    if right_lora is not None:
        right_low = _load_low(right_lora)
    if LEFT is None:
        if norm_weight is not None:
            factor = tl.rsqrt(tl.sum(row * row, 1, keep_dims=True) * (1.0 / K) + eps)
            row *= 1.0 + scale.to(tl.float32)
        first = tl.sum(left_tile.to(tl.float32) * row, 1, keep_dims=True)
    else:
        first, right_sums, squares = packed_gemv(
            x, norm_weight, left, right, left_tile, right_tile, LEFT, RIGHT, BN, BK
        )
        if norm_weight is not None:
            factor = tl.rsqrt(squares * (1.0 / K) + eps)
    if left_lora is not None:
        first += tl.sum(left_up.to(tl.float32) * left_low, 1, keep_dims=True)
    second = first
    if GATED:
        second = tl.sum(right_tile.to(tl.float32) * row, 1, keep_dims=True) if LEFT is None else right_sums
        if right_lora is not None:
            second += tl.sum(right_up.to(tl.float32) * right_low, 1, keep_dims=True)
    return first * factor + earlier, second * factor


@triton.jit
def _add_product(total, tile, rows):
    return dot(tile, rows, total) if tile.dtype == rows.dtype else awaited_dot(tile.to(rows.dtype), rows, total)


@triton.jit
def times_rows(
    x, left, right, left_lora, right_lora, ns, exists, ms, K: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    BK: tl.constexpr, STAGES: tl.constexpr, RELEASE: tl.constexpr, split=0, SPLITS: tl.constexpr = 1,
):  # fmt: skip
    """(left x[ms]^T, right x[ms]^T) as [BN, BM] tiles. Like autocast, it rounds the weights to the dtype of x.

    The sums are over one of SPLITS equal ranges of K. The first of them has the adapters' updates.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    if left_lora is not None:
        left_up = _load_up(left_lora).to(DTYPE)
    if right_lora is not None:
        right_up = _load_up(right_lora).to(DTYPE)
    await_inputs(RELEASE)
    if left_lora is not None:
        left_low = _load_low(left_lora)
        if SPLITS > 1:
            left_low *= (split == 0).to(tl.float32)
    if right_lora is not None:
        right_low = _load_low(right_lora)
        if SPLITS > 1:
            right_low *= (split == 0).to(tl.float32)
    if LEFT is None:
        first = tl.zeros((ns.shape[0], ms.shape[0]), tl.float32)
        second = tl.zeros((ns.shape[0], ms.shape[0]), tl.float32)
        for offset in tl.range(0, K // SPLITS, BK, num_stages=STAGES):
            ks = split * (K // SPLITS) + offset + tl.arange(0, BK)
            inside = within(ks, K)[None, :]
            rows = tl.trans(tl.load(x + (ms[:, None] * K + ks[None, :]), mask=inside, other=0.0))
            places, mask = ns[:, None] * K + ks[None, :], exists[:, None] & inside
            tile = tl.load(left + places, mask=mask, other=0.0, eviction_policy="evict_first")
            first = _add_product(first, tile, rows)
            if right is not None:
                tile = tl.load(right + places, mask=mask, other=0.0, eviction_policy="evict_first")
                second = _add_product(second, tile, rows)
    else:
        first, second = packed_gemm(x, left, right, ms, LEFT, RIGHT, ns.shape[0], BK, STAGES, split, SPLITS)
    if left_lora is not None:
        first = dot(left_up, tl.trans(left_low.to(DTYPE)), first)
    if right_lora is not None:
        second = dot(right_up, tl.trans(right_low.to(DTYPE)), second)
    return first, second
