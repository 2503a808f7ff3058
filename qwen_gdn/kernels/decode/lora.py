"""The down projections of LoRA adapters: low = scale * down x, in fp32. A program owns a few ranks of a few rows.

The kernel that follows multiplies by the base weights, and adds the up projection in its epilogue. It fetches those
weights while this one runs, so the adapters are read in place and no merged copy of a weight exists.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.norm import Norm
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.decode.tiles import lora_tiles_for
from qwen_gdn.kernels.descriptors import Weight
from qwen_gdn.kernels.triton.maths import within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_MOST_PARTIALS = 1024  # each program of the projection reads them all


@triton.jit(do_not_specialize=["rows"])
def _lora_down(
    x, norm_weight, eps, normed, d0, d1, d2, d3, s0, s1, s2, s3, low, rows,
    K: tl.constexpr, R0: tl.constexpr, R1: tl.constexpr, R2: tl.constexpr, R3: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    END0: tl.constexpr = (R0 + BN - 1) // BN
    END1: tl.constexpr = END0 + (R1 + BN - 1) // BN
    END2: tl.constexpr = END1 + (R2 + BN - 1) // BN
    BLOCKS: tl.constexpr = END2 + (R3 + BN - 1) // BN
    block, first_row = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS * BM
    down, scale, start, rank, column = d0, s0, block * BN, R0, 0
    if R1 > 0 and block >= END0:
        down, scale, start, rank, column = d1, s1, (block - END0) * BN, R1, R0
    if R2 > 0 and block >= END1:
        down, scale, start, rank, column = d2, s2, (block - END1) * BN, R2, R0 + R1
    if R3 > 0 and block >= END2:
        down, scale, start, rank, column = d3, s3, (block - END2) * BN, R3, R0 + R1 + R2
    ks, rs = tl.arange(0, BK), (start + tl.arange(0, BN))[:, None]
    inside, ks = within(ks, K)[None, :], ks[None, :]
    tile = tl.load(down + (rs * K + ks), mask=(rs < rank) & inside, other=0.0).to(tl.float32)
    if norm_weight is not None:
        gain = 1.0 + tl.load(norm_weight + ks, mask=inside, other=0.0).to(tl.float32)
    await_inputs(RELEASE)
    for index in tl.static_range(BM):
        row = tl.minimum(first_row + index, rows - 1)
        values, factor = tl.load(x + row * K + ks, mask=inside, other=0.0).to(tl.float32), 1.0
        if normed is not None:
            factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / K) + eps)
        if norm_weight is not None:
            values *= gain
        result = tl.sum(tile * values, 1, keep_dims=True) * (factor * scale)
        tl.store(low + row * (R0 + R1 + R2 + R3) + column + rs, result, mask=rs < rank)
        if normed is not None:
            tl.store(normed + row * K + ks, (values * factor).to(normed.dtype.element_ty), mask=inside & (block == 0))


@triton.jit
def _expert_lora_down(
    x, norm_weight, down, scale, chosen, low,
    K: tl.constexpr, R: tl.constexpr, PAIRS_A_ROW: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = (R + BN - 1) // BN
    pair, rs = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN)
    await_inputs(RELEASE)
    down += tl.load(chosen + pair).to(tl.int64) * (R * K)
    ks = tl.arange(0, BK)[None, :]
    tile = tl.load(down + (rs[:, None] * K + ks), mask=(rs < R)[:, None] & (ks < K), other=0.0).to(tl.float32)
    values = tl.load(x + pair // PAIRS_A_ROW * K + ks, mask=ks < K, other=0.0).to(tl.float32)
    if norm_weight is not None:
        values *= 1.0 + tl.load(norm_weight + ks, mask=ks < K, other=0.0).to(tl.float32)
    result = tl.sum(tile * values, 1, keep_dims=True)
    tl.store(low + pair * R + rs[:, None], result * scale, mask=(rs < R)[:, None])


@triton.jit
def load_down(down, columns, exists, K: tl.constexpr, R: tl.constexpr, BR: tl.constexpr):
    """The `columns` [1, _] of a down matrix [R, K]."""
    rs = tl.arange(0, BR)[:, None]
    return tl.load(down + (rs * K + columns), mask=(rs < R) & exists, other=0.0).to(tl.float32)


@triton.jit
def store_partial_low(low, down_tile, values, scale, R: tl.constexpr):
    """Stores this program's part of the down projection: that of the inputs `values` [1, _], which it has computed."""
    rs = tl.arange(0, down_tile.shape[0])[:, None]
    tl.store(low + tl.program_id(0) * R + rs, tl.sum(down_tile * values, 1, keep_dims=True) * scale, mask=rs < R)


class PartialLora(NamedTuple):
    """For a batch of one, the kernel before an output projection also computes that projection's LoRA down projection.

    Each of its programs stores a partial sum, and the projection adds these `parts` up. That saves a launch. With 0
    parts, the kernel does none of this.
    """

    parts: int
    arguments: tuple[Tensor | None, float, Tensor | None]
    constants: dict[str, int]


def partial_lora(weight: Weight, low: Tensor, rows: int, programs: int) -> PartialLora:
    if (
        weight.adapter is None
        or rows > 1
        or weight.rank > 32
        or programs * weight.rank > min(_MOST_PARTIALS, low.numel())
    ):
        return PartialLora(0, (None, 0.0, None), {"R": 0, "BR": 1})
    arguments = weight.adapter.down, weight.adapter.scale, low
    return PartialLora(programs, arguments, {"R": weight.rank, "BR": padded(weight.rank)})


def rank_constants(weights: Sequence[Weight]) -> dict[str, int]:
    """The constants R0 to R3: the rank of each weight's adapter, or 0."""
    return {f"R{index}": weights[index].rank if index < len(weights) else 0 for index in range(4)}


def rank_tile(*weights: Weight) -> int:
    """The width of a tile that holds any of these adapters' ranks, and that the tensor cores take."""
    return max(padded(max(1, *(weight.rank for weight in weights))), 16)


def adapter_arguments(weights: Sequence[Weight], field: str) -> list[Tensor | float | None]:
    """One field of four adapters. A kernel picks among pointers of one type, so another adapter fills each gap."""
    adapters = [weight.adapter for weight in weights] + [None] * (4 - len(weights))
    filler = next((adapter for adapter in adapters if adapter is not None), None)
    return [None if filler is None else getattr(adapter or filler, field) for adapter in adapters]


def lora_down(x: Tensor, norm: Norm | None, weights: Sequence[Weight], low: Tensor, first: bool = False) -> None:
    """Fills `low` with each row's low-rank activations, one adapter after another.

    With a norm and several rows it also fills `norm.output`, which saves the norm's own launch. With one row it leaves
    out the division by the RMS, which `times_row` applies to the whole result.
    """
    (rows, width), ranks = x.shape, rank_constants(weights)
    tiles, release = lora_tiles_for(rows, width)
    blocks = sum(cdiv(rank, tiles["BN"]) for rank in ranks.values())
    launch(
        _lora_down, cdiv(rows, tiles["BM"]) * blocks,
        x, *((norm.weight, norm.eps) if norm else (None, 0.0)), norm.output if norm and rows > 1 else None,
        *adapter_arguments(weights, "down"), *adapter_arguments(weights, "scale"), low, rows,
        K=width, **ranks, **tiles, **pdl_options(x, release, first),
    )  # fmt: skip


def expert_lora_down(x: Tensor, norm: Norm | None, weight: Weight, chosen: Tensor, low: Tensor) -> None:
    """Fills `low` for each (row, expert) pair of `chosen`, if `weight` has an adapter.

    x holds an input for each row or for each pair. As for one row above, the division by the RMS is left out.
    """
    if weight.adapter is None:
        return
    pairs, width = chosen.numel(), x.shape[-1]
    tiles, _ = lora_tiles_for(pairs, width)
    launch(
        _expert_lora_down, pairs * cdiv(weight.rank, tiles["BN"]),
        x, norm.weight if norm else None, weight.adapter.down, weight.adapter.scale, chosen, low,
        K=width, R=weight.rank, PAIRS_A_ROW=pairs * width // x.numel(), BN=tiles["BN"], BK=tiles["BK"],
        num_warps=tiles["num_warps"], **pdl_options(x, "inputs"),
    )  # fmt: skip


def expert_up_arguments(weight: Weight) -> tuple[Tensor | None, int, int, int]:
    """The up matrices of routed experts' adapters, and their strides by expert, output and rank."""
    if weight.adapter is None:
        return None, 0, 0, 0
    up = weight.adapter.up
    return up, up.stride(0), up.stride(1), up.stride(2)
