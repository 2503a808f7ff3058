"""The routed experts of a larger batch as grouped GEMMs, which read each chosen expert's weights once.

`group` lists each expert's (row, expert) pairs. In the two GEMMs a program owns a block of one expert's outputs, for
all of its pairs. `combine` then sums each row's outputs in a fixed order, so the result never depends on timing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.gemm import lora_tiles, times_rows
from qwen_gdn.kernels.decode.lora import expert_lora_down, expert_up_arguments, rank_tile
from qwen_gdn.kernels.decode.moe import Routing
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.decode.tiles import grouped_tiles_for
from qwen_gdn.kernels.descriptors import Weight
from qwen_gdn.kernels.triton.maths import sigmoid
from qwen_gdn.kernels.triton.packing import gemm_packings, tensors_of
from qwen_gdn.kernels.triton.runtime import cdiv, launch

_BLOCK = 512  # the pairs that `group` scans at a time, and the columns that one program of `combine` sums


@triton.jit(do_not_specialize=["rows"])
def _group(chosen, active, members, counts, rows, TOP: tl.constexpr, BP: tl.constexpr, RELEASE: tl.constexpr):
    enter(RELEASE)
    expert, count = tl.program_id(0), 0
    await_inputs(RELEASE)
    for start in range(0, rows * TOP, BP):
        pairs = start + tl.arange(0, BP)
        exists = pairs < rows * TOP
        hits = tl.load(chosen + pairs, mask=exists, other=-1) == expert
        hits &= tl.load(active + pairs // TOP, mask=exists, other=0) != 0
        places = count + tl.cumsum(hits.to(tl.int32), 0) - 1
        tl.store(
            members + expert * rows + places, pairs, mask=hits & (places < rows)
        )  # even if a row repeats an expert
        count += tl.sum(hits.to(tl.int32))
    tl.store(counts + expert, tl.minimum(count, rows))


@triton.jit(do_not_specialize=["rows"])
def _grouped_gemm(
    x, weights, scales, zero_points, global_scales, up, expert_stride, output_stride, rank_stride, low,
    members, counts, out, rows,
    K: tl.constexpr, N: tl.constexpr, R: tl.constexpr, PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr, P: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr, STAGES: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    expert, start, ns = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN, tl.arange(0, BN)
    exists = start + ns < N
    if P is None:
        left = weights + (expert.to(tl.int64) * (2 * N if GATED else N) + start) * K
        right = left + N * K if GATED else None
    else:
        tensors = weights, scales, zero_points, global_scales
        left = tensors, expert, start
        right = (tensors, expert, N + start) if GATED else None
    await_inputs(RELEASE)
    count = tl.load(counts + expert)
    for first in range(0, count, BM):
        ms = first + tl.arange(0, BM)
        pairs = tl.load(members + expert * rows + tl.minimum(ms, count - 1))
        if up is not None:
            ups, lows = expert * expert_stride + (start + ns) * output_stride, low + pairs * R
            left_lora = lora_tiles(up, ups, rank_stride, exists, lows, R, BR)
            right_lora = lora_tiles(up, ups + N * output_stride, rank_stride, exists, lows, R, BR) if GATED else None
        else:
            left_lora, right_lora = None, None
        lines = pairs // PAIRS_A_ROW
        result, other = times_rows(
            x, left, right, left_lora, right_lora, ns, exists, lines, K, P, P if GATED else None, BK, STAGES, ""
        )
        if GATED:
            result *= sigmoid(result) * other
        places, mask = pairs[:, None] * N + (start + ns)[None, :], (ms < count)[:, None] & exists[None, :]
        tl.store(out + places, tl.trans(result).to(out.dtype.element_ty), mask=mask)


@triton.jit
def _combine(
    routed, shared, routing_weights, active, residual, N: tl.constexpr, TOP: tl.constexpr, BN: tl.constexpr,
    RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    row, ns = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN)
    exists = ns < N
    await_inputs(RELEASE)
    if tl.load(active + row) != 0:
        routing_weights += row * (TOP + 1)
        update = tl.load(routing_weights + TOP) * tl.load(shared + row * N + ns, mask=exists, other=0.0)
        for place in tl.static_range(TOP):
            output = tl.load(routed + (row * TOP + place) * N + ns, mask=exists, other=0.0)
            update += tl.load(routing_weights + place) * output
        update += tl.load(residual + row * N + ns, mask=exists, other=0.0)
        tl.store(residual + row * N + ns, update, mask=exists)


class Groups(NamedTuple):
    """Each expert's pairs, int32 [experts, rows], and their number, int32 [experts]. A pair is row * top + place."""

    members: Tensor
    counts: Tensor


def group(routing: Routing, active: Tensor, groups: Groups) -> None:
    """Fills `groups` with the pairs of the active rows, in ascending order."""
    rows, top = routing.chosen.shape
    launch(
        _group, len(groups.counts), routing.chosen, active, *groups, rows,
        TOP=top, BP=_BLOCK, num_warps=4, **pdl_options(active, "inputs"),
    )  # fmt: skip


def _launch(x: Tensor, weight: Weight, routing: Routing, groups: Groups, low: Tensor, out: Tensor, gated: bool) -> None:
    (rows, top, size), experts, width = out.shape, len(groups.counts), x.shape[-1]
    expert_lora_down(x, None, weight, routing.chosen, low)
    kind = weight.quantization is not None, weight.adapter is not None
    tiles = grouped_tiles_for(x.device, x.dtype, rows * top / experts, width, gated, *kind)
    packing = gemm_packings(x, tiles, weight)[0] if weight.quantization else None
    launch(
        _grouped_gemm, experts * cdiv(size, tiles["BN"]),
        x, *tensors_of(weight), *expert_up_arguments(weight), low, *groups, out, rows,
        K=width, N=size, R=weight.rank, PAIRS_A_ROW=top if gated else 1, GATED=gated, P=packing,
        BR=rank_tile(weight), **tiles, **pdl_options(out, "end"),
    )  # fmt: skip


def expand_grouped(normed: Tensor, gate_up: Weight, routing: Routing, groups: Groups, low: Tensor, out: Tensor) -> None:
    """Fills `out` [rows, top, N] with each pair's SwiGLU. `gate_up` is [experts, 2 N, K]."""
    _launch(normed, gate_up, routing, groups, low, out, gated=True)


def contract_grouped(routed: Tensor, down: Weight, routing: Routing, groups: Groups, low: Tensor, out: Tensor) -> None:
    """Fills the fp32 `out` [rows, top, N] with each pair's down projection of `routed` [rows, top, K]."""
    _launch(routed, down, routing, groups, low, out, gated=False)


def combine(routed: Tensor, shared: Tensor, routing: Routing, active: Tensor, residual: Tensor) -> None:
    """Adds the weighted outputs of the routed experts [rows, top, N] and the shared one [rows, N] to `residual`."""
    rows, top, size = routed.shape
    launch(
        _combine, rows * cdiv(size, _BLOCK), routed, shared, routing.weights, active, residual,
        N=size, TOP=top, BN=_BLOCK, num_warps=4, **pdl_options(residual, "inputs"),
    )  # fmt: skip
