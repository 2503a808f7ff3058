"""The MoE block of a small batch, in three launches that read only the chosen experts' weights.

One GEMM before them computes the router's logits and the shared expert's gate and up projections. `route` chooses a
row's experts and finishes that expert's SwiGLU, `expand` computes each chosen one's, and `contract` adds all their
outputs to the residual stream, in a fixed order. Each row reads its experts by itself; `moe_grouped.py` serves larger
batches. Which weights a program needs is a result of the step, so none are loaded ahead of the inputs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.gemm import lora_row, lora_tiles, times_row
from qwen_gdn.kernels.decode.lora import expert_lora_down, expert_up_arguments, lora_down, rank_tile
from qwen_gdn.kernels.decode.norm import Norm
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, pdl_options
from qwen_gdn.kernels.decode.tiles import quantized_contract_tiles, quantized_expand_tiles, tiles_for
from qwen_gdn.kernels.descriptors import Weight
from qwen_gdn.kernels.triton.codes import VECTOR, load_global_scales, load_inputs
from qwen_gdn.kernels.triton.maths import sigmoid, within
from qwen_gdn.kernels.triton.packed_gemm import fetch, finish, packed_gemv, products
from qwen_gdn.kernels.triton.packing import quantized_packing, tensors_of
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_CONTRACTED_BYTES = 4096  # of each expert's weights, for one program
_SHARED_COLUMNS = 256


@triton.jit
def _route(
    projected, chosen, routing_weights, shared, E: tl.constexpr, S: tl.constexpr, TOP: tl.constexpr,
    RENORMALIZE: tl.constexpr, BE: tl.constexpr, BT: tl.constexpr, BS: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    """A row's first program routes it, and each of the others takes BS columns of the shared expert."""
    enter(RELEASE)
    PROGRAMS: tl.constexpr = 1 + (S + BS - 1) // BS
    row, part = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    projected += row * (2 * S + E + 1)
    await_inputs(RELEASE)
    if part > 0:
        columns = (part - 1) * BS + tl.arange(0, BS)
        gate = tl.load(projected + columns, mask=columns < S, other=0.0)
        up = tl.load(projected + S + columns, mask=columns < S, other=0.0)
        tl.store(shared + row * S + columns, (gate * sigmoid(gate) * up).to(shared.dtype.element_ty), mask=columns < S)
        return
    logits, es, places = projected + 2 * S, tl.arange(0, BE), tl.arange(0, BT)
    shared_logit = tl.load(logits + E)
    scores = tl.load(logits + es, mask=es < E, other=-float("inf"))
    odds = tl.exp(scores - tl.max(scores))
    # The bits of such numbers sort as they do, and a warp finds the largest integer in one instruction.
    left = tl.where(es < E, odds.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    experts, taken = tl.zeros((BT,), tl.int32), tl.zeros((BT,), tl.float32)
    for place in tl.static_range(TOP):
        best = tl.max(left)
        expert = tl.min(tl.where(left == best, es, E - 1))
        experts = tl.where(places == place, expert, experts)
        taken = tl.where(places == place, best.to(tl.float32, bitcast=True), taken)
        left = tl.where(es == expert, -1, left)
    taken /= tl.sum(odds)
    if RENORMALIZE:
        taken /= tl.sum(taken)
    taken = tl.where(places == TOP, sigmoid(shared_logit), taken)
    tl.store(chosen + row * TOP + places, experts, mask=places < TOP)
    tl.store(routing_weights + row * (TOP + 1) + places, taken, mask=places <= TOP)


@triton.jit
def _expand(
    residual, norm_weight, eps, weights, scales, zero_points, global_scales,
    up, expert_stride, output_stride, rank_stride, low, chosen, active, out,
    K: tl.constexpr, N: tl.constexpr, R: tl.constexpr, TOP: tl.constexpr, P: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    pair, start, ns = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN, tl.arange(0, BN)
    row, exists = pair // TOP, start + ns < N
    await_inputs(RELEASE)
    if tl.load(active + row) != 0:
        expert = tl.load(chosen + pair)
        if P is None:
            left = weights + (expert.to(tl.int64) * (2 * N) + start) * K
            right = left + N * K
        else:
            tensors = weights, scales, zero_points, global_scales
            left, right = (tensors, expert, start), (tensors, expert, N + start)
        if up is not None:
            ups, lows = expert * expert_stride + (start + ns) * output_stride, low + pair * R + tl.arange(0, 1)
            left_lora = lora_tiles(up, ups, rank_stride, exists, lows, R, BR)
            right_lora = lora_tiles(up, ups + N * output_stride, rank_stride, exists, lows, R, BR)
        else:
            left_lora, right_lora = None, None
        x = residual + row * K
        gate, other = times_row(x, norm_weight, eps, left, right, left_lora, right_lora, ns, exists, K, P, P, BK, "")
        result = (gate * sigmoid(gate) * other).to(out.dtype.element_ty)
        tl.store(out + pair * N + (start + ns)[:, None], result, mask=exists[:, None])


@triton.jit
def _terms(weight, x, ns, exists, K: tl.constexpr, BK: tl.constexpr):
    """weight[ns] * x as a [BN, BK] tile, not yet summed."""
    ks = tl.arange(0, BK)
    inside = within(ks, K)[None, :]
    tile = tl.load(weight + (ns[:, None] * K + ks[None, :]), mask=exists[:, None] & inside, other=0.0)
    # Loaded in the tile's own layout: a conversion would put a barrier between one expert's loads and the next's.
    row = tl.load(x + tl.broadcast_to(ks[None, :], tile.shape), mask=inside, other=0.0)
    return tile.to(tl.float32) * row.to(tl.float32)


@triton.jit
def _packed_sums(
    tensors, chosen, routing_weights, x, start, TOP: tl.constexpr, P: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """The weighted sum of TOP experts' outputs [BN]. All their loads start before the first product."""
    tiles, factors = (), ()
    for place in tl.static_range(TOP):
        matrix = tensors, tl.load(chosen + place), start
        tiles += (fetch(matrix, 0, P, BN, BK),)  # type: ignore[assignment]  # Triton takes no annotation here
        factors += (tl.load(routing_weights + place) * load_global_scales(matrix, P, BN),)  # type: ignore[assignment]
    terms = tl.zeros((BN, BK // VECTOR), tl.float32)
    for place in tl.static_range(TOP):
        terms += factors[place] * products(tiles[place], load_inputs(x + place * P.inputs, 0, P.inputs, BK), P, BN)
    return tl.reshape(finish(terms, 1.0, P), (BN,))


@triton.jit
def _contract(
    routed, weights, scales, zero_points, global_scales, up, expert_stride, output_stride, rank_stride, low,
    shared, shared_weight, shared_scales, shared_zero_points, shared_global_scales, shared_up, shared_low,
    chosen, routing_weights, active, residual,
    N: tl.constexpr, K: tl.constexpr, S: tl.constexpr, R: tl.constexpr, SHARED_R: tl.constexpr, TOP: tl.constexpr,
    P: tl.constexpr, SHARED_P: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, BR: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    row, start = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN
    ns = start + tl.arange(0, BN)
    exists = ns < N
    await_inputs(RELEASE)
    if tl.load(active + row) != 0:
        routing_weights += row * (TOP + 1)
        if SHARED_P is not None:
            matrix = (shared_weight, shared_scales, shared_zero_points, shared_global_scales), 0, start
            shared_tile = fetch(matrix, 0, SHARED_P, BN, BS)
        if P is None:
            terms = tl.zeros((BN, BK), tl.float32)
            for place in tl.static_range(TOP):
                pair = row * TOP + place
                weight = weights + tl.load(chosen + pair).to(tl.int64) * (N * K)
                terms += tl.load(routing_weights + place) * _terms(weight, routed + pair * K, ns, exists, K, BK)
            update = tl.sum(terms, 1)
        else:
            tensors, x = (weights, scales, zero_points, global_scales), routed + row * (TOP * K)
            update = _packed_sums(tensors, chosen + row * TOP, routing_weights, x, start, TOP, P, BN, BK)
        if SHARED_P is None:
            shared_output = tl.sum(_terms(shared_weight, shared + row * S, ns, exists, S, BS), 1)
        else:
            sums = packed_gemv(shared + row * S, None, matrix, None, shared_tile, (), SHARED_P, None, BN, BS)[0]
            shared_output = tl.reshape(sums, (BN,))
        if up is not None:
            for place in tl.static_range(TOP):
                pair = row * TOP + place
                ups = tl.load(chosen + pair) * expert_stride + ns * output_stride
                lora = lora_tiles(up, ups, rank_stride, exists, low + pair * R + tl.arange(0, 1), R, BR)
                update += tl.load(routing_weights + place) * tl.reshape(lora_row(lora), (BN,))
        if shared_up is not None:
            lows = shared_low + row * SHARED_R + tl.arange(0, 1)
            shared_lora = lora_tiles(shared_up, ns * SHARED_R, 1, exists, lows, SHARED_R, BR)
            shared_output += tl.reshape(lora_row(shared_lora), (BN,))
        update += tl.load(routing_weights + TOP) * shared_output
        update += tl.load(residual + row * N + ns, mask=exists, other=0.0)
        tl.debug_barrier()  # several warps may hold the same output
        tl.store(residual + row * N + ns, update, mask=exists)


class Routing(NamedTuple):
    """Each row's experts, int32 [rows, top], and fp32 routing weights [rows, top + 1], the shared expert's last."""

    chosen: Tensor
    weights: Tensor


def route(projected: Tensor, renormalize: bool, routing: Routing, shared: Tensor) -> None:
    """Fills `routing`, and `shared` [rows, S] with the shared expert's SwiGLU.

    A row of the fp32 `projected` has that expert's gate and up projections, the router's logits, and the logit that
    weighs the shared expert.
    """
    (rows, top), width = routing.chosen.shape, shared.shape[1]
    experts = projected.shape[1] - 2 * width - 1
    launch(
        _route, rows * (1 + cdiv(width, _SHARED_COLUMNS)), projected, *routing, shared, E=experts, S=width, TOP=top,
        RENORMALIZE=renormalize, BE=padded(experts), BT=padded(top + 1), BS=_SHARED_COLUMNS, num_warps=1,
        **pdl_options(projected, "inputs"),
    )  # fmt: skip


def expand(
    residual: Tensor, norm: Norm, gate_up: Weight, routing: Routing, active: Tensor, low: Tensor, out: Tensor
) -> None:
    """Fills `out` [rows, top, N]. `gate_up` [experts, 2 N, K] holds each expert's gate, then its up projection."""
    (rows, top, size), width = out.shape, residual.shape[1]
    expert_lora_down(residual, norm, gate_up, routing.chosen, low)
    if packing := quantized_packing(gate_up):
        tiles = quantized_expand_tiles(residual.device, packing)
    else:
        tiles = tiles_for(residual.device, gate_up.data.dtype, 1, size, width, True)
        tiles = {name: tiles[name] for name in ("BN", "BK", "num_warps")}
    launch(
        _expand, rows * top * cdiv(size, tiles["BN"]),
        residual, norm.weight, norm.eps, *tensors_of(gate_up), *expert_up_arguments(gate_up), low,
        routing.chosen, active, out,
        K=width, N=size, R=gate_up.rank, TOP=top, P=packing, BR=rank_tile(gate_up), **tiles, **pdl_options(out, "end"),
    )  # fmt: skip


def contract(
    routed: Tensor, down: Weight, shared: Tensor, shared_down: Weight, routing: Routing, active: Tensor,
    low: Tensor, shared_low: Tensor, residual: Tensor,
) -> None:  # fmt: skip
    """Adds to `residual` the weighted down projections of `routed` [rows, top, K] and of `shared` [rows, S]."""
    (rows, top, width), size, shared_width = routed.shape, residual.shape[1], shared.shape[1]
    expert_lora_down(routed, None, down, routing.chosen, low)
    if shared_down.adapter:
        lora_down(shared, None, [shared_down], shared_low)
    depth = padded(max(width, shared_width))
    if down.quantization or shared_down.quantization:
        tiles = quantized_contract_tiles(depth, size)
    else:
        tiles = {"BN": min(max(_CONTRACTED_BYTES // (depth * down.data.itemsize), 1), padded(size)), "num_warps": 4}
    launch(
        _contract, rows * cdiv(size, tiles["BN"]),
        routed, *tensors_of(down), *expert_up_arguments(down), low,
        shared, *tensors_of(shared_down), shared_down.adapter and shared_down.adapter.up, shared_low,
        *routing, active, residual,
        N=size, K=width, S=shared_width, R=down.rank, SHARED_R=shared_down.rank, TOP=top,
        P=quantized_packing(down), SHARED_P=quantized_packing(shared_down),
        BK=padded(width), BS=padded(shared_width), BR=rank_tile(down, shared_down), **tiles,
        **pdl_options(residual, "inputs" if down.quantization else "end"),
    )  # fmt: skip
