"""One token of a mixture of experts, in three launches that read only the chosen experts' weights.

`route` chooses a row's experts, `expand` computes each one's SwiGLU, and `contract` adds their outputs and the shared
expert's to the residual stream, in a fixed order. Rows share no reads, so this suits a few of them. Which weights a
program needs is a result of the step, so none are loaded ahead of the inputs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.linear import Norm, times_row
from qwen_gdn.kernels.decode.pdl import await_inputs, enter, overlap_options
from qwen_gdn.kernels.decode.tiles import tiles_for
from qwen_gdn.kernels.triton.maths import sigmoid, within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded

_CONTRACTED_BYTES = 4096  # of each expert's weights, for one program


@triton.jit
def _route(
    logits, chosen, shares, E: tl.constexpr, TOP: tl.constexpr, RENORMALISE: tl.constexpr, BE: tl.constexpr,
    BT: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    row, es, slots = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BT)
    await_inputs(RELEASE)
    logits += row * (E + 1)
    scores = tl.load(logits + es, mask=es < E, other=-float("inf"))
    odds = tl.exp(scores - tl.max(scores))
    left = tl.where(es < E, odds, -1.0)
    experts, taken = tl.zeros((BT,), tl.int32), tl.zeros((BT,), tl.float32)
    for slot in tl.static_range(TOP):
        expert = tl.min(tl.where(left == tl.max(left), es, E - 1))  # within the weights even if all are NaN
        experts = tl.where(slots == slot, expert, experts)
        taken = tl.where(slots == slot, tl.sum(tl.where(es == expert, odds, 0.0)), taken)
        left = tl.where(es == expert, -1.0, left)
    taken /= tl.sum(odds)
    if RENORMALISE:
        taken /= tl.sum(taken)
    taken = tl.where(slots == TOP, sigmoid(tl.load(logits + E)), taken)
    tl.store(chosen + row * TOP + slots, experts, mask=slots < TOP)
    tl.store(shares + row * (TOP + 1) + slots, taken, mask=slots <= TOP)


@triton.jit
def _expand(
    residual, norm_weight, eps, weights, chosen, live, out,
    K: tl.constexpr, N: tl.constexpr, TOP: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    pair, start, ns = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN, tl.arange(0, BN)
    row, exists = pair // TOP, start + ns < N
    await_inputs(RELEASE)
    if tl.load(live + row) != 0:
        gates = weights + (tl.load(chosen + pair).to(tl.int64) * (2 * N) + start) * K
        gate, up = times_row(residual + row * K, norm_weight, eps, gates, gates + N * K, ns, exists, K, BK, "")
        result = (gate * sigmoid(gate) * up).to(out.dtype.element_ty)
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
def _contract(
    routed, weights, shared, shared_weight, chosen, shares, live, residual,
    N: tl.constexpr, K: tl.constexpr, S: tl.constexpr, TOP: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    row, ns = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN)
    exists = ns < N
    await_inputs(RELEASE)
    if tl.load(live + row) != 0:
        shares += row * (TOP + 1)
        terms = tl.zeros((BN, BK), tl.float32)
        for slot in tl.static_range(TOP):
            pair = row * TOP + slot
            weight = weights + tl.load(chosen + pair).to(tl.int64) * (N * K)
            terms += tl.load(shares + slot) * _terms(weight, routed + pair * K, ns, exists, K, BK)
        update = tl.sum(terms, 1)
        update += tl.load(shares + TOP) * tl.sum(_terms(shared_weight, shared + row * S, ns, exists, S, BS), 1)
        update += tl.load(residual + row * N + ns, mask=exists, other=0.0)
        tl.debug_barrier()  # several warps may hold the same output
        tl.store(residual + row * N + ns, update, mask=exists)


class Routing(NamedTuple):
    """Each row's experts, int32 [rows, top], and their fp32 shares [rows, top + 1], the shared expert's last."""

    chosen: Tensor
    shares: Tensor


def route(logits: Tensor, renormalize: bool, routing: Routing) -> None:
    """Fills `routing` from the fp32 `logits` [rows, experts + 1], whose last column gates the shared expert."""
    (rows, top), experts = routing.chosen.shape, logits.shape[1] - 1
    launch(
        _route, rows, logits, *routing, E=experts, TOP=top, RENORMALISE=renormalize, BE=padded(experts),
        BT=padded(top + 1), num_warps=1, **overlap_options(logits, "inputs"),
    )  # fmt: skip


def expand(residual: Tensor, norm: Norm, weights: Tensor, routing: Routing, live: Tensor, out: Tensor) -> None:
    """Fills `out` [rows, top, N]. `weights` [experts, 2 N, K] holds each expert's gate, then its up projection."""
    (rows, top, size), width = out.shape, residual.shape[1]
    tiles = tiles_for(residual.device, weights.dtype, 1, size, width, True)
    launch(
        _expand, rows * top * cdiv(size, tiles["BN"]),
        residual, norm.weight, norm.eps, weights, routing.chosen, live, out,
        K=width, N=size, TOP=top, BN=tiles["BN"], BK=tiles["BK"], num_warps=tiles["num_warps"],
        **overlap_options(out, "end"),
    )  # fmt: skip


def contract(
    routed: Tensor, weights: Tensor, shared: Tensor, shared_weight: Tensor, routing: Routing, live: Tensor,
    residual: Tensor,
) -> None:  # fmt: skip
    """Adds to `residual` the shares of `routed` [rows, top, K] times `weights` [experts, N, K], and of `shared`."""
    (rows, top, width), size, shared_width = routed.shape, residual.shape[1], shared.shape[1]
    row_bytes = padded(max(width, shared_width)) * weights.itemsize
    block = min(max(_CONTRACTED_BYTES // row_bytes, 1), padded(size))
    launch(
        _contract, rows * cdiv(size, block), routed, weights, shared, shared_weight, *routing, live, residual,
        N=size, K=width, S=shared_width, TOP=top, BN=block, BK=padded(width), BS=padded(shared_width), num_warps=4,
        **overlap_options(residual, "end"),
    )  # fmt: skip
